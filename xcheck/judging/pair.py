"""Two stored experiments, joined by frame name and ready to be judged."""

import functools
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xcheck.judging.measurement import Join, Measurement, join_keys, measure, same_order
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, counted, some
from xcheck.records.tensors import Array, Stack
from xcheck.store.reader import FrameReader
from xcheck.tasks import judge_for
from xcheck.tasks.judge import MaskReader

_BLOCK_FRAMES = 4096


@dataclass(frozen=True)
class Pair:
    a: FrameReader
    b: FrameReader
    join: Join

    @classmethod
    def of(cls, a: FrameReader, b: FrameReader) -> "Pair":
        is_same = a.names_fingerprint() == b.names_fingerprint()
        join = same_order(len(a)) if is_same else join_keys(a.name_keys(), b.name_keys())
        if not len(join.in_a):
            raise _nothing_in_common(a, b)
        if not is_same and not join.is_ordered:
            b.expect_scattered_reads()
        return cls(a, b, join)

    def measure(self, criteria: Criteria, *, noise: bool = False, mask: MaskReader | None = None) -> Measurement:
        judge = judge_for(criteria.task or self.a.experiment.task)
        return measure(judge(self.a, self.b, criteria, measures_noise=noise, mask=mask), self.join)

    def failures(self, *, common: bool) -> list[str]:
        """Frames that are missing from a finished experiment, or that were not the same input on both sides."""
        found = []
        for has, lacks, joined in ((self.a, self.b, self.join.in_a), (self.b, self.a, self.join.in_b)):
            if not common and len(joined) < len(has) and lacks.experiment.status == "complete":
                missing = np.ones(len(has), bool)
                missing[joined] = False
                found.append(
                    f"{lacks.experiment.label} is missing {counted(len(has) - len(joined), 'frame')} of "
                    f"{has.experiment.label}, such as {some(has.names(np.flatnonzero(missing)[:3]))}. "
                    "--common compares only those that both have."
                )
        if len(changed := self._changed_sources()):
            found.append(
                f"The sources of {counted(len(changed), 'frame')} differ, such as {some(self.a.names(changed[:3]))}: "
                "the two sides did not see the same inputs. Run the port with --like."
            )
        return found

    def doubts(self) -> list[str]:
        found = [
            f"{side.label} is unfinished ({side.status}, {counted(side.frames, 'frame')}). `run --resume` finishes it."
            for side in (self.a.experiment, self.b.experiment)
            if side.status != "complete"
        ]
        if len(self.join.in_a) > 1 and is_constant(self.a, self.join.in_a) and not self._sources_are_equal():
            found.append(
                f"{self.a.experiment.label} gives the same output for all {len(self.join.in_a):,} frames, so agreeing "
                "with it proves nothing. Check its inputs and preprocessing."
            )
        elif len(self.join.in_a) > 1 and is_constant(self.b, self.join.in_b) and not self._sources_are_equal():
            found.append(
                f"{self.b.experiment.label} gives the same output for all {len(self.join.in_a):,} frames, and "
                f"{self.a.experiment.label} does not. Check that its inputs reach it."
            )
        return found

    def _blocks(self) -> list[Join]:
        starts = range(0, len(self.join.in_a), _BLOCK_FRAMES)
        return [Join(*(side[start : start + _BLOCK_FRAMES] for side in self.join)) for start in starts]

    def _changed_sources(self) -> Array:
        changed = []
        for in_a, in_b in self._blocks():
            a, b = self.a.column("digest", in_a).view(np.uint64).T, self.b.column("digest", in_b).view(np.uint64).T
            changed.append(in_a[((a[0] != b[0]) | (a[1] != b[1])) & (a[0] | a[1] != 0) & (b[0] | b[1] != 0)])
        return np.concatenate(changed)

    def _sources_are_equal(self) -> bool:
        first = self.a.column("digest", self.join.in_a[:1])
        return bool(first.any()) and all((self.a.column("digest", in_a) == first).all() for in_a, _ in self._blocks())


def is_constant(side: FrameReader, positions: Array) -> bool:
    """Nearly always settled by the first two frames, and by their stored classes."""
    experiment = side.experiment
    readers: list[Callable[[Array], Stack]] = []
    if experiment.ranking:
        fields = ("classes", "scores") if experiment.ranking.has_scores else ("classes",)
        readers += [functools.partial(side.column, field) for field in fields]
    if experiment.has_outputs:
        readers += [functools.partial(side.output, spec.name) for spec in experiment.outputs]
    for part in (positions[:2], positions):
        for read in readers:
            first, step = read(positions[:1])[0], 2 if len(part) == 2 else side.frames_within(2**22)
            for start in range(0, len(part), step):
                if any(frame.tobytes() != first.tobytes() for frame in read(part[start : start + step])):
                    return False
    return True


def _nothing_in_common(a: FrameReader, b: FrameReader) -> InputError:
    for side in (a, b):
        if not len(side):
            label, why = side.experiment.label, (side.experiment.error or "").partition("\n")[0]
            if side.experiment.status == "complete":
                both = shlex.join([a.experiment.label, b.experiment.label])
                return InputError(f"{label} holds no frames. If it holds timings, compare those: xcheck profile {both}")
            state = f"{label} holds no frames ({side.experiment.status}). {why}".strip()
            return InputError(f"{state} `xcheck show {label}` tells more.")
    first = np.zeros(1, np.int64)
    return InputError(
        f"{a.experiment.label} and {b.experiment.label} have no frame name in common: one starts with "
        f"{a.names(first)[0]} and the other with {b.names(first)[0]}. Run or import the port with "
        f"--like {a.experiment.label}."
    )
