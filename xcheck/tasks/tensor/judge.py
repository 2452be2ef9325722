"""Compares any outputs element by element."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import FrameEvidence, Gate
from xcheck.records.tensors import Array, Stack, TensorSpec, format_shape
from xcheck.tasks.drawing import MAP_SIDE, Drawing, heat_colors, largest_errors
from xcheck.tasks.judge import Block, Judge, UnusedMaskError, kept_elements
from xcheck.tasks.pairing import pair_full_outputs, without_leading_ones
from xcheck.tasks.tensor.output_errors import OutputErrors
from xcheck.tasks.tensor.tolerances import DEFAULT_ATOL, DEFAULT_RTOL, Tolerance, default_tolerance

_DROWNED_DB, _SOUND_DB = 3, 20


class _Run(NamedTuple):
    """Neighboring frames that have one shape on each side."""

    rows: slice
    a: Array
    b: Array
    kept: Array | None

    @property
    def shapes_agree(self) -> bool:
        return without_leading_ones(self.a.shape[1:]) == without_leading_ones(self.b.shape[1:])

    @property
    def shapes(self) -> str:
        return f"{format_shape(self.a.shape[1:])} against {format_shape(self.b.shape[1:])}"


class TensorJudge(Judge):
    kinds = ("shape", "delta")
    grave_kinds = ("shape",)
    measure = "largest error"

    def prepare(self) -> None:
        pairs = pair_full_outputs(self.a.experiment, self.b.experiment, self.criteria, self.findings)
        if "steps" in self.criteria.tolerances and pairs and not any(a.scale or b.scale for a, b in pairs):
            raise InputError("--steps needs a quantized output, and neither side has one. Use --atol and --rtol.")
        self._outputs: list[OutputErrors] = []
        self._stated: dict[str, Tolerance] = {}
        for a, b in pairs:
            default = default_tolerance(self.a, a, self.b, b)
            stated = self._stated[a.name] = Tolerance(
                self.tolerance("atol", default.absolute), self.tolerance("rtol", default.relative)
            )
            self._outputs.append(OutputErrors(a, b, self._widened(stated, a, b), min(default.absolute, DEFAULT_ATOL)))
        self._misshapen: dict[str, str] = {}
        self._masked: set[str] = set()
        self._wholly_masked = 0
        atol, rtol = np.max(list(self._stated.values()) or [Tolerance(DEFAULT_ATOL, DEFAULT_RTOL)], axis=0).tolist()
        self.findings.tolerances = {"atol": atol, "rtol": rtol, "steps": self.criteria.tolerances.get("steps")}

    def judge(self, in_a: Array, in_b: Array) -> Block:
        marks = {kind: np.zeros(len(in_a), bool) for kind in (*self.kinds, "nonfinite")}
        distance, noise = np.full(len(in_a), np.nan), {}
        masks = self.mask(in_a) if self.mask else None
        self._wholly_masked += 0 if masks is None else sum(not mask.any() for mask in masks)
        for output in self._outputs:
            rms, largest = np.full(len(in_a), np.nan), np.full(len(in_a), np.nan)
            for run in self._runs(output, in_a, in_b, masks):
                if not run.shapes_agree:
                    marks["shape"][run.rows] = True
                    self._misshapen.setdefault(output.a.name, run.shapes)
                    continue
                with np.errstate(all="ignore"):
                    errors = output.add(run.a, run.b, run.kept, self.measures_noise)
                marks["delta"][run.rows] |= errors.exceeds
                marks["nonfinite"][run.rows] |= errors.nonfinite
                rms[run.rows], largest[run.rows] = errors.rms, errors.largest
            distance = np.fmax(distance, largest)
            if self.measures_noise:
                noise[output.a.name] = output.noise(rms, largest)
        return Block(marks, distance, noise)

    def conclude(self) -> None:
        for name, shapes in self._misshapen.items():
            self.findings.failures.append(
                f"The output {name} has another shape: {shapes}. Nothing is transposed or reshaped unasked; "
                "declare that with --postprocess, or with the importer's options."
            )
        if self.mask and self._outputs and not self._masked:
            raise UnusedMaskError(
                f"No output has the axes of the input {self.criteria.mask}, so --mask cannot apply. Drop it."
            )
        if self._wholly_masked:
            self.findings.doubts.append(
                f"In {counted(self._wholly_masked, 'frame')}, {self.criteria.mask} is all zeros, so --mask left "
                "nothing to compare. Name the input that is 1 at the real positions, or check those frames."
            )
        for output in self._outputs:
            figures = self.findings.outputs[output.a.name] = output.metrics()
            if figures and len(set(self._stated.values())) > 1:
                figures["atol"], figures["rtol"] = self._stated[output.a.name]
            self.findings.scales[output.a.name] = dataclasses.replace(
                output.scale(), extreme_measure="a largest error", unlike_slices=True
            )
        self.findings.notes += self._drowned_channels()
        # Among probabilities nothing is large, and a rare class rounds to zero in any quantized port.
        is_probabilities = self.a.experiment.scores == "probabilities" and any(o.b.scale for o in self._outputs)
        dead = [f"{output.a.name} {channel}" for output in self._outputs for channel in output.dead_channels()]
        if dead and not is_probabilities:
            detail = (
                f"{self.b.experiment.label} has {counted(len(dead), 'dead channel')}, constant where "
                f"{self.a.experiment.label} varies: {some(dead, 3)}."
            )
            self.findings.gates.append(Gate("dead_channels", "fail", len(dead), 0, "max", detail))

    def _drowned_channels(self) -> Iterator[str]:
        """A channel that is all error, but not constant, while the whole output looks sound."""
        for output in self._outputs if self.a.experiment.scores != "probabilities" else ():
            figures = self.findings.outputs[output.a.name]
            is_drowned = figures and figures["channel_sqnr_db"] < _DROWNED_DB and figures["sqnr_db"] > _SOUND_DB
            if is_drowned and figures["max_error"] > DEFAULT_ATOL and not output.dead_channels():
                yield (
                    f"In {output.a.name} ({figures['worst_channel']}) the error is about as large as the values, which "
                    "the other channels hide. The gate min_channel_sqnr_db of a policy fails that."
                )

    def evidence(self, in_a: Array, in_b: Array) -> list[FrameEvidence]:
        return [self._evidence(in_a[row : row + 1], in_b[row : row + 1]) for row in range(len(in_a))]

    @np.errstate(all="ignore")
    def drawing(self, in_a: Array, in_b: Array) -> Drawing:
        """Of the first output that is out of tolerance."""
        for output in self._outputs:
            run = next(self._runs(output, in_a, in_b, None))
            if run.shapes_agree and run.a.size > 1 and output.worst_element(run.a, run.b, None):
                a, b = output.a.dequantize(run.a[0]), output.b.dequantize(run.b[0])
                errors, axes = largest_errors(a, b.reshape(a.shape), MAP_SIDE)
                colors, peak = heat_colors(errors)
                caption = f"Difference in {output.a.name}, {axes}: black is 0, white is {peak:.3g}"
                if not np.isfinite(errors).all():
                    caption += ", cyan is not finite"
                note = "Difference maps include the positions that --mask leaves out." if self.criteria.mask else None
                return Drawing([(caption, colors)], note=note)
        return Drawing()

    def _evidence(self, in_a: Array, in_b: Array) -> FrameEvidence:
        lines, details = [], {}
        masks = self.mask(in_a) if self.mask else None
        for output in self._outputs:
            run = next(self._runs(output, in_a, in_b, masks))
            if not run.shapes_agree:
                lines.append(f"{output.a.name}: shape {run.shapes}")
                continue
            with np.errstate(all="ignore"):
                worst = output.worst_element(run.a, run.b, run.kept)
            if worst:
                details[output.a.name] = worst
                lines.append(
                    f"{output.a.name}{worst['index'] or ''}: {worst['a']:.6g} against {worst['b']:.6g}; "
                    f"{worst['over']:,} of {worst['of']:,} out of tolerance"
                )
        return FrameEvidence(lines=tuple(lines), details=details)

    def _widened(self, stated: Tolerance, a: TensorSpec, b: TensorSpec) -> Tolerance:
        atol, rtol = stated
        steps = self.tolerance("steps", 0) * max(a.scale or 0, b.scale or 0) * (1 + 1e-9)
        return Tolerance(
            atol + steps + a.print_error + b.print_error, rtol + a.relative_print_error + b.relative_print_error
        )

    def _runs(self, output: OutputErrors, in_a: Array, in_b: Array, masks: Stack | None) -> Iterator[_Run]:
        a, b = self.a.output(output.a.name, in_a), self.b.output(output.b.name, in_b)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and masks is None:
            yield _Run(slice(None), a, b, None)
            return
        for row in range(len(a)):
            kept = None if masks is None else kept_elements(np.asarray(masks[row]), a[row].shape)
            if kept is not None:
                self._masked.add(output.a.name)
            frame_a, frame_b = np.asarray(a[row])[None], np.asarray(b[row])[None]
            yield _Run(slice(row, row + 1), frame_a, frame_b, None if kept is None else kept[None])
