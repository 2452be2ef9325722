"""Compares embeddings by direction, length and neighbors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from xcheck.records.errors import counted
from xcheck.records.evidence import FrameEvidence, Gate
from xcheck.records.tensors import Array, Stack, format_shape
from xcheck.tasks.embedding.vectors import Vectors, VectorTotals, common_cosine, vector_length
from xcheck.tasks.judge import Block, Judge, NoiseBlock, UnusedMaskError, kept_elements, sample_of
from xcheck.tasks.pairing import pair_full_outputs, usable_pairs

DEFAULT_COSINE, DEFAULT_RTOL, DEFAULT_NEIGHBORS = 0.99, 0.02, 10
# Vectors that share a large offset have a cosine near 1 whatever else they hold. It is large from this cosine on.
_OFFSET_COSINE = 0.5
_LEAST_SPREAD = 1e-9  # vectors that differ by less are one vector, with rounding
_LEAST_OVERLAP, _LEAST_NEIGHBOR_FRAMES = 0.5, 20
_LOOSEST_RTOL, _ROUNDING = 0.3, 1e-12


class EmbeddingJudge(Judge):
    kinds = ("shape", "cosine", "norm")
    grave_kinds = ("shape",)
    measure = "cosine distance"

    def prepare(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        self._cosine = self.tolerance("min_cosine", DEFAULT_COSINE)
        self._rtol = self.tolerance("rtol", _default_rtol(self._cosine))
        self._k = int(self.tolerance("top_k", DEFAULT_NEIGHBORS))
        self.findings.tolerances = {"min_cosine": self._cosine, "rtol": self._rtol}
        pairs = pair_full_outputs(a, b, self.criteria, self.findings)
        pairs = usable_pairs(pairs, lambda spec: vector_length(spec) > 1, "vectors of one length", self.findings)
        self._outputs = [VectorTotals(*pair, min(a.frames, b.frames)) for pair in pairs]
        self._misshapen: dict[str, str] = {}
        self._is_masked = False
        self._least_cosine = {output.a.name: self._without_offset(output) for output in self._outputs}
        self.threshold = 1 - max(self._least_cosine.values(), default=self._cosine)

    def _without_offset(self, output: VectorTotals) -> float:
        """The cosine that vectors need to have for `--min-cosine` to hold of what is left without their offset."""
        positions, frames = sample_of(self.a, len(self.a)), []
        masks = self.mask(positions) if self.mask else None
        for row, frame in enumerate(self.a.output(output.a.name, positions)):
            vectors = output.a.dequantize(frame).reshape(-1, output.width)
            kept = None if masks is None else kept_elements(np.asarray(masks[row]), frame.squeeze().shape[:-1] or (1,))
            frames.append(vectors if kept is None else vectors[kept.ravel()])
        common = common_cosine(np.concatenate(frames))
        if common < _OFFSET_COSINE or 1 - common < _LEAST_SPREAD:
            return self._cosine
        least = 1 - (1 - self._cosine) * (1 - common)
        self.findings.notes.append(
            f"The vectors of {output.a.name} share an offset, so that unrelated ones have a cosine of {common:.6g}. "
            f"A cosine of {self._cosine:g} without it is {least:.8g} with it, which is the limit."
        )
        return least

    def judge(self, in_a: Array, in_b: Array) -> Block:
        marks = {kind: np.zeros(len(in_a), bool) for kind in (*self.kinds, "nonfinite")}
        distance, noise = np.full(len(in_a), np.nan), {}
        masks = self.mask(in_a) if self.mask else None
        for output in self._outputs:
            typical, extreme = np.full((2, len(in_a)), np.nan)
            growth, is_misshapen = np.zeros((len(in_a), 1)), np.ones(len(in_a), bool)
            with np.errstate(all="ignore"):
                for rows, a, b in self._runs(output, in_a, in_b, masks):
                    found = Vectors.of(a, b)
                    output.add(a, b, found)
                    is_misshapen[rows] = False
                    marks["nonfinite"][rows] |= found.nonfinite
                    marks["cosine"][rows] |= found.worst_cosine < self._least_cosine[output.a.name] - _ROUNDING
                    marks["norm"][rows] |= found.worst_growth > self._rtol
                    distance[rows] = np.fmax(distance[rows], 1 - found.worst_cosine)
                    if self.measures_noise:
                        typical[rows], extreme[rows], growth[rows, 0] = found.noise()
            marks["shape"] |= is_misshapen
            if self.measures_noise:
                noise[output.a.name] = NoiseBlock.of(typical, growth, extreme)
        return Block(marks, distance, noise)

    def conclude(self) -> None:
        if self.mask and self._outputs and not self._is_masked and not self._misshapen:
            raise UnusedMaskError(
                f"No output has a vector for each position of {self.criteria.mask}, so --mask cannot apply. Drop it."
            )
        for name, shapes in self._misshapen.items():
            self.findings.failures.append(
                f"The output {name} has another shape: {shapes}. Nothing is pooled or transposed unasked; "
                "declare that with --postprocess."
            )
        for output in self._outputs:
            name = output.a.name
            self.findings.outputs[name], self.findings.scales[name] = output.metrics(self._k), output.scale()
            self._check_neighbors(output, self.findings.outputs[name].get("neighbor_overlap"))
            if output.empty_frames:
                self.findings.doubts.append(
                    f"In {counted(output.empty_frames, 'frame')}, {name} is zero on both sides or wholly masked, so it "
                    "has no direction to compare. Check those inputs."
                )

    def evidence(self, in_a: Array, in_b: Array) -> list[FrameEvidence]:
        lines: list[dict[str, str]] = [{o.a.name: f"{o.a.name}: another shape" for o in self._outputs} for _ in in_a]
        details: list[dict[str, Any]] = [{} for _ in in_a]
        masks = self.mask(in_a) if self.mask else None
        for output in self._outputs:
            name = output.a.name
            with np.errstate(all="ignore"):
                for rows, a, b in self._runs(output, in_a, in_b, masks):
                    for offset, row in enumerate(range(len(in_a))[rows]):
                        found = Vectors.of(a[offset : offset + 1], b[offset : offset + 1])
                        lines[row][name], details[row][name] = self._worst_vector(name, found)
        return [FrameEvidence(lines=tuple(text.values()), details=figures) for text, figures in zip(lines, details)]

    def _worst_vector(self, name: str, frame: Vectors) -> tuple[str, dict[str, float]]:
        if not frame.is_compared[0]:
            return f"{name}: {'NaN or infinity' if frame.nonfinite[0] else 'zero on both sides'}", {}
        is_turned = frame.worst_cosine[0] < self._least_cosine[name]
        at = int(np.nanargmin(frame.cosine[0]) if is_turned else np.nanargmax(np.abs(frame.growth[0])))
        cosine, norm_a, norm_b = (float(values[0, at]) for values in (frame.cosine, frame.norm_a, frame.norm_b))
        where = f"[{at}]" if frame.cosine.shape[1] > 1 else ""
        line = f"{name}{where}: cosine {cosine:.5f}, norm {norm_a:.4g} against {norm_b:.4g}"
        return line, {"position": at, "cosine": cosine, "norm_a": norm_a, "norm_b": norm_b}

    def _check_neighbors(self, output: VectorTotals, overlap: float | None) -> None:
        if overlap is not None and overlap < _LEAST_OVERLAP and len(output.neighbors) >= _LEAST_NEIGHBOR_FRAMES:
            name = "neighbors" if len(self._outputs) == 1 else f"neighbors:{output.a.name}"
            detail = (
                f"By {output.a.name}, a frame keeps only {overlap:.0%} of its "
                f"{counted(output.neighbors.depth(self._k), 'nearest neighbor')} in {self.b.experiment.label}."
            )
            self.findings.gates.append(Gate(name, "fail", overlap, _LEAST_OVERLAP, "min", detail))

    def _runs(
        self, output: VectorTotals, in_a: Array, in_b: Array, masks: Stack | None
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Neighboring frames of one shape, as frames x positions x width. Skips those whose shapes differ."""
        a, b = self.a.output(output.a.name, in_a), self.b.output(output.b.name, in_b)
        is_whole = isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and masks is None
        for rows in [slice(None)] if is_whole else [slice(row, row + 1) for row in range(len(a))]:
            real_a, real_b = output.a.dequantize(np.asarray(a[rows])), output.b.dequantize(np.asarray(b[rows]))
            shape_a, shape_b = real_a[0].squeeze().shape, real_b[0].squeeze().shape
            if shape_a != shape_b:
                self._misshapen.setdefault(output.a.name, f"{format_shape(shape_a)} against {format_shape(shape_b)}")
                continue
            kept = None if masks is None else kept_elements(np.asarray(masks[rows.start]), shape_a[:-1] or (1,))
            shape = (len(real_a), real_a[0].size // output.width, output.width)
            real_a, real_b = real_a.reshape(shape), real_b.reshape(shape)
            if kept is not None:
                self._is_masked = True
                real_a, real_b = (np.where(kept.reshape(1, -1, 1), side, 0) for side in (real_a, real_b))
            yield rows, real_a, real_b


def _default_rtol(min_cosine: float) -> float:
    """Noise that may turn a vector further than the default may stretch it by as much."""
    return DEFAULT_RTOL if min_cosine >= DEFAULT_COSINE else min(round((2 - 2 * min_cosine) ** 0.5, 2), _LOOSEST_RTOL)
