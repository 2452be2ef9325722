"""Compares pose and landmark models joint by joint."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xcheck.records.evidence import FrameEvidence
from xcheck.records.noise import Scale
from xcheck.records.tensors import Array, TensorSpec, format_shape
from xcheck.tasks.joints import (
    DEFAULT_SHIFT,
    JOINT,
    JOINT_SCORE,
    JointRules,
    JointTotals,
    Pose,
    PosePair,
    joint_distance,
    joint_scale,
)
from xcheck.tasks.judge import Block, Judge, NoiseBlock, sample_of
from xcheck.tasks.keypoints.poses import PoseForm, holds_joints, paired_poses
from xcheck.tasks.pairing import pair_full_outputs, usable_pairs

DEFAULT_SCORE, DEFAULT_DELTA = 0.25, 0.05
_ROUNDING = 1e-7


@dataclass(frozen=True)
class _JointOutput:
    form: PoseForm  # the reference's, which the port must have too
    b: TensorSpec
    totals: JointTotals
    scale: Scale

    @property
    def name(self) -> str:
        return self.form.spec.name


@dataclass(frozen=True)
class _PosedFrame:
    fault: tuple[str, str] | None = None  # its kind, and in words
    pairs: list[PosePair] = field(default_factory=list)
    lone: list[tuple[str, Pose]] = field(default_factory=list)  # missed or extra


class KeypointsJudge(Judge):
    kinds = ("shape", "missed", "extra", JOINT, JOINT_SCORE)
    grave_kinds = ("shape",)
    measure = "largest shift of a joint"

    def prepare(self) -> None:
        defaults = {"max_shift": DEFAULT_SHIFT, "min_score": DEFAULT_SCORE, "delta": DEFAULT_DELTA}
        limits = self.findings.tolerances = {name: self.tolerance(name, value) for name, value in defaults.items()}
        self._rules = JointRules(limits["max_shift"], limits["min_score"], limits["delta"] + _ROUNDING)
        self.threshold = self._rules.max_shift
        pairs = pair_full_outputs(self.a.experiment, self.b.experiment, self.criteria, self.findings)
        self._outputs: list[_JointOutput] = []
        for a, b in usable_pairs(pairs, holds_joints, "joints", self.findings):
            form = PoseForm.of(a, self.a.output(a.name, sample_of(self.a, len(self.a))))
            self.findings.scales[a.name] = scale = joint_scale(a, form.joints, form.coordinates)
            self._outputs.append(_JointOutput(form, b, JointTotals(form.joints, self._rules), scale))
            self.findings.notes.append(f"The output {a.name} was read as {form.words}.")
        self._misshapen: dict[str, str] = {}

    def judge(self, in_a: Array, in_b: Array) -> Block:
        marks = {kind: np.zeros(len(in_a), bool) for kind in (*self.kinds, "nonfinite")}
        distance, noise = np.full(len(in_a), np.nan), {}
        for output in self._outputs:
            typical = np.full(len(in_a), np.nan)
            errors = np.zeros((len(in_a), output.scale.slice_count))
            for row, frame in enumerate(self._frames(output, in_a, in_b)):
                if frame.fault:
                    marks[frame.fault[0]][row] = True
                    if frame.fault[0] == "shape":
                        self._misshapen.setdefault(output.name, frame.fault[1])
                    continue
                for pair in frame.pairs:
                    output.totals.add(pair)
                for kind in (*(kind for pair in frame.pairs for kind in pair.kinds), *(k for k, _ in frame.lone)):
                    marks[kind][row] = True
                shifts = [*(pair.worst_shift for pair in frame.pairs), float(bool(frame.lone))]
                distance[row] = np.fmax(distance[row], max(shifts))
                if self.measures_noise:
                    typical[row], errors[row] = _distance(frame)
            if self.measures_noise:
                noise[output.name] = NoiseBlock.of(typical, errors)
        return Block(marks, distance, noise)

    def conclude(self) -> None:
        a, b = self.a.experiment.label, self.b.experiment.label
        for name, shapes in self._misshapen.items():
            self.findings.failures.append(f"The output {name} has {shapes}. Convert it with --postprocess.")
        for output in self._outputs:
            self.findings.outputs[output.name] = output.totals.metrics()
            self.findings.gates += output.totals.gates(a, b)
            if not output.totals.counted and output.name not in self._misshapen:
                self.findings.doubts.append(
                    f"No joint of {output.name} was compared, as none has a partner and a score of "
                    f"{self._rules.min_score:g} in {a}. Use frames that show some, or lower --min-score."
                )

    def evidence(self, in_a: Array, in_b: Array) -> list[FrameEvidence]:
        lines: list[list[str]] = [[] for _ in in_a]
        for output in self._outputs:
            start = f"{output.name}: " if len(self._outputs) > 1 else ""
            for found, frame in zip(lines, self._frames(output, in_a, in_b)):
                found += [start + line for line in _lines(frame)]
        return [FrameEvidence(lines=tuple(found)) for found in lines]

    def _frames(self, output: _JointOutput, in_a: Array, in_b: Array) -> Iterator[_PosedFrame]:
        form = output.form
        for stored_a, stored_b in zip(self.a.output(output.name, in_a), self.b.output(output.b.name, in_b)):
            a, b = form.spec.dequantize(stored_a), output.b.dequantize(stored_b)
            if not form.fits(b):
                yield _PosedFrame(("shape", f"another shape: {format_shape(a.shape)} against {format_shape(b.shape)}"))
            elif not (np.isfinite(a).all() and np.isfinite(b).all()):
                yield _PosedFrame(("nonfinite", "NaN or infinity"))
            else:
                yield self._paired(form.poses(a), form.poses(b))

    @np.errstate(over="ignore")
    def _paired(self, a: list[Pose], b: list[Pose]) -> _PosedFrame:
        places = paired_poses(a, b)
        lone = [
            (kind, pose)
            for side, (kind, poses) in enumerate((("missed", a), ("extra", b)))
            for at, pose in enumerate(poses)
            if at not in {pair[side] for pair in places} and pose.scores.max() >= self._rules.min_score
        ]
        return _PosedFrame(None, [PosePair(a[i], b[j], self._rules) for i, j in places], lone)


def _distance(frame: _PosedFrame) -> tuple[float, Array | float]:
    """An object that only one side has costs all its scores."""
    paired, errors = joint_distance(frame.pairs) if frame.pairs else (0.0, 0.0)
    total = paired * len(frame.pairs) + sum(pose.scores.mean() for _, pose in frame.lone)
    return total / max(len(frame.pairs) + len(frame.lone), 1), errors


def _lines(frame: _PosedFrame) -> Iterator[str]:
    if frame.fault:
        yield frame.fault[1]
    for kind, pose in frame.lone:
        yield f"{kind}: an object around {','.join(f'{value:.4g}' for value in pose.places.mean(axis=0))}"
    for pair in frame.pairs:
        yield from pair.lines()
