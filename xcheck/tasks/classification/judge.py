"""Compares classifiers by their best classes."""

import math

import numpy as np

from xcheck.numerics.values import sigmoid
from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import FrameEvidence, Gate, Prediction
from xcheck.records.experiment import Experiment, Ranking
from xcheck.records.frames import NO_CLASS
from xcheck.records.tensors import Array
from xcheck.tasks.classification import class_lists as totals
from xcheck.tasks.classification import noise as class_noise
from xcheck.tasks.classification.class_lists import ClassLists, has_probabilities, has_vectors, score_spec
from xcheck.tasks.classification.paired import PairedCounts
from xcheck.tasks.classification.top_k import MOST_TIED, TopK, check_every_score, compare_lists
from xcheck.tasks.judge import Block, Frames, Judge, NoiseBlock, sample_of
from xcheck.tasks.pairing import pair_outputs
from xcheck.tasks.ranking import decides_a_class
from xcheck.tasks.score import Score

DEFAULT_DELTA, DEFAULT_TOP_K, DEFAULT_TIE = 0.01, 5, 1e-6
_BLOCK_CELLS = 2**21  # of the frames x classes x classes tables that a block needs
_CLEAR_LEAD = 0.1  # of the first class over the last one listed, which no rounding flattens
# A logit that moves this far, in its sigmoid and against the other logits' noise, would switch a label on or off.
_SWITCH, _SWITCH_IN_DEVIATIONS, _SWITCHED_SHARE = 0.5, 10, 0.05


class ClassificationJudge(Judge):
    kinds = ("top1", "order", "delta")
    grave_kinds = ("top1",)
    counted_kinds = ("tied", "undecided")
    measure = "largest difference in probability"

    def prepare(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        _check_widths(a, b)
        self._tie = self.tolerance("tie", DEFAULT_TIE)
        self._k = self._settle_top_k()
        self.threshold = self._settle_delta()
        self._note_scores()
        self._check_other_outputs()
        self.findings.tolerances = {"delta": self.threshold, "top_k": self._k, "tie": self._tie}
        self._counts = PairedCounts()
        self._judged: list[tuple[Array, Array]] = []
        self._disputed_labels = self._flat_frames = self._unsummed_frames = 0
        self._measures_every_score = self.measures_noise and self._settle_every_score()

    def block_frames(self) -> int:
        return max(16, min(4096, _BLOCK_CELLS // (2 * self._k * max(self._k, 16))))

    def judge(self, in_a: Array, in_b: Array) -> Block:
        a, b = ClassLists(self.a, in_a, self._k), ClassLists(self.b, in_b, self._k)
        with np.errstate(all="ignore"):
            result = compare_lists(a, b, self._k, self.threshold, self._tie)
            self._check_beyond_lists(result, a, b, in_a, in_b)
            noise = self._noise(a, b, in_a, in_b) if self.measures_noise else {}
        finite = a.is_finite & b.is_finite
        flagging = [result.kinds[kind] for kind in self.criteria.flag or self.kinds if kind in result.kinds]
        sure, possible = (np.any([outcome[end] for outcome in flagging] or [~finite], axis=0) for end in (0, 1))
        marks = {kind: outcome.sure for kind, outcome in result.kinds.items()}
        marks["nonfinite"] = ~finite
        marks["tied"] = (a.classes[:, 0] != b.classes[:, 0]) & finite & ~result.kinds["top1"].possible
        marks["undecided"] = possible & ~sure
        self._judged.append((in_a, in_b))
        self._counts.add(a, b, self._labels(in_a, in_b), in_a)
        return Block(marks, result.distance, noise)

    def _check_beyond_lists(self, result: TopK, a: ClassLists, b: ClassLists, in_a: Array, in_b: Array) -> None:
        """The best classes suffice only for a distribution."""
        if self.threshold is None or a.width == 1:
            return
        last = min(self._k, a.scores.shape[1], b.scores.shape[1]) - 1
        has_room = np.fmax(a.scores[:, last], b.scores[:, last]) > self.threshold  # else no other class can differ
        rows = np.flatnonzero(has_room & a.is_finite & b.is_finite)
        if len(rows):
            rows = rows[~(totals.sums_to_one(self.a, in_a[rows]) & totals.sums_to_one(self.b, in_b[rows]))]
        if len(rows):
            check_every_score(result, a, b, rows, self.threshold)

    def _noise(self, a: ClassLists, b: ClassLists, in_a: Array, in_b: Array) -> dict[str, NoiseBlock]:
        if self.threshold is not None and a.width != 1:
            rows, finite = np.arange(len(in_a)), a.is_finite & b.is_finite
            is_flat = (b.scores[:, 0] == b.last_score(rows)) & (np.isfinite(b.scores).sum(axis=1) > MOST_TIED)
            self._flat_frames += int(np.sum(is_flat & (a.scores[:, 0] - a.last_score(rows) > _CLEAR_LEAD) & finite))
            is_unsummed = totals.sums_to_one(self.a, in_a) & ~totals.sums_to_one(self.b, in_b, totals.GROSS)
            self._unsummed_frames += int(np.sum(is_unsummed & finite))
        return (class_noise.measure_every_score if self._measures_every_score else class_noise.measure)(a, b)

    def _settle_every_score(self) -> bool:
        a, b = self.a.experiment, self.b.experiment
        if self.threshold is None or totals.is_distribution(self.a):
            return False
        if not (has_vectors(a) and has_vectors(b)):
            self.findings.doubts.append(
                f"The scores of {a.label} do not sum to 1, so its best classes do not tell all. "
                "Record both sides with --keep full."
            )
        return has_vectors(a) and has_vectors(b)

    def _guard(self) -> None:
        a, b = self.a.experiment.label, self.b.experiment.label
        if count := self._flat_frames:
            detail = f"{b} gives all classes one score in {counted(count, 'frame')}, where {a} has a clear first."
            self.findings.guards.append(Gate("blank_frames", "fail", count, 0, "max", detail))
        if (count := self._unsummed_frames) and not self._measures_every_score:
            detail = f"The scores of {b} are far from summing to 1 in {counted(count, 'frame')}, where those of {a} do."
            self.findings.guards.append(Gate("distribution", "fail", count, 0, "max", detail))

    def _check_what_softmax_hides(self) -> None:
        """Nothing tells a classifier's logits from independent labels' but a label per frame, or the user."""
        sides = self.a, self.b
        if self.criteria.task or self.findings.accuracy[0].top1 is not None:
            return
        if any(side.experiment.scores != "logits" or (_ranking(side.experiment).width or 1) == 1 for side in sides):
            return
        keep = sample_of(self.a, sum(len(in_a) for in_a, _ in self._judged))
        positions = [np.concatenate(parts)[keep] for parts in zip(*self._judged)]
        if any(np.abs(side.column("log_total", at)).max() < totals.ROUNDING for side, at in zip(sides, positions)):
            return  # logarithms of probabilities, which are a distribution
        whole = all(has_vectors(side.experiment) for side in sides)
        if _switched_share(*(_logits(side, at, whole) for side, at in zip(sides, positions))) > _SWITCHED_SHARE:
            self.findings.doubts.append(
                f"The logits of {self.b.experiment.label} differ in a way that softmax hides and a sigmoid would not. "
                "For independent labels, compare with --task tensor; for one class per frame, --task classification."
            )

    def conclude(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        self._guard()
        if decides_a_class(a):
            has_top5 = (_ranking(side).holds_top(5) and _ranking(side).width != 1 for side in (a, b))
            self.findings.accuracy = self._counts.accuracies(*has_top5)
            self.findings.statistics = self._counts.statistics(self._class_name)
        self._check_what_softmax_hides()
        if self.measures_noise:
            self.findings.scales = class_noise.scales(a, b)
        if self._disputed_labels:
            self.findings.notes.append(
                f"The labels of {counted(self._disputed_labels, 'frame')} differ; accuracy uses those of {a.label}."
            )

    def scores(self, in_a: Array, in_b: Array) -> tuple[Score, Score] | None:
        a, width = self.a.experiment, _ranking(self.a.experiment).width
        return self._counts.scores(width and max(width - a.class_offset, 2)) if decides_a_class(a) else None

    def evidence(self, in_a: Array, in_b: Array) -> list[FrameEvidence]:
        a, b = (self._predictions(ClassLists(side, where, self._k)) for side, where in ((self.a, in_a), (self.b, in_b)))
        return [FrameEvidence(*lists) for lists in zip(a, b)]

    def _predictions(self, lists: ClassLists) -> list[tuple[Prediction, ...]]:
        return [
            tuple(
                Prediction(index, self._class_name(index), score if lists.has_probabilities else None)
                for index, score in zip(classes, scores)
                if index != NO_CLASS
            )
            for classes, scores in zip(lists.classes[:, : self._k].tolist(), lists.scores[:, : self._k].tolist())
        ]

    def _class_name(self, index: int) -> str | None:
        return self.a.experiment.class_name(index) or self.b.experiment.class_name(index)

    def _labels(self, in_a: Array, in_b: Array) -> Array:
        a, b = self.a.column("label", in_a), self.b.column("label", in_b)
        self._disputed_labels += int(np.count_nonzero((a != b) & (a != NO_CLASS) & (b != NO_CLASS)))
        return np.where(a == NO_CLASS, b, a)

    def _settle_top_k(self) -> int:
        wanted = k = int(self.tolerance("top_k", DEFAULT_TOP_K))
        for experiment in (self.a.experiment, self.b.experiment):
            ranking = _ranking(experiment)
            if not ranking.holds_top(wanted) and not has_vectors(experiment):
                k = min(k, ranking.depth)
                limit = f"{experiment.label} holds {counted(ranking.depth, 'class')} per frame"
                if k == 1 and set(self.criteria.flag) - {"nonfinite"} == {"order"}:
                    self.findings.doubts.append(f"--flag order could not be checked: {limit}. Record full outputs.")
                elif "top_k" not in self.criteria.tolerances:
                    self.findings.notes.append(f"{limit}, so top-{k} was compared.")
                else:
                    self.findings.doubts.append(f"--top-k {wanted} could not be checked: {limit}. Record full outputs.")
            k = min(k, ranking.width or k)
        return k

    def _settle_delta(self) -> float | None:
        bare = [side.label for side in (self.a.experiment, self.b.experiment) if not has_probabilities(side)]
        if not bare:
            return self.tolerance("delta", _default_delta(self.a.experiment))
        sentence = f"The delta was not checked, since there are no probabilities in {' or '.join(dict.fromkeys(bare))}"
        is_asked = "delta" in self.criteria.tolerances or set(self.criteria.flag) - {"nonfinite"} == {"delta"}
        if is_asked:
            self.findings.doubts.append(f"{sentence}. Record the scores, or compare classes alone, without --delta.")
        else:
            self.findings.notes.append(f"{sentence}; classes were compared.")
        return None

    def _note_scores(self) -> None:
        scored = [side for side in (self.a.experiment, self.b.experiment) if has_probabilities(side)]
        logits = [side for side in scored if side.scores == "logits"]
        if not logits or len(scored) < 2:
            return
        function = "a sigmoid" if _ranking(logits[0]).width == 1 else "softmax"
        if len(logits) == 2:
            self.findings.notes.append(f"Both sides hold logits, which went through {function}.")
        elif logits[0].scores_declared:
            self.findings.notes.append(f"{logits[0].label} holds logits, which went through {function}.")
        else:
            self.findings.failures.append(
                f"{logits[0].label} holds logits (values outside 0 to 1) and the other side probabilities. If that is "
                f"meant, record it with --scores logits; if it is quantized, give its scale. "
                f"The counts are after {function}."
            )

    def _check_other_outputs(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        if len(a.outputs) <= 1 and len(b.outputs) <= 1:
            return
        scores = _ranking(a).output, _ranking(b).output
        pairing = pair_outputs(a, b, self.criteria, {scores[0]: scores[1]} if scores[0] and scores[1] else {})
        self.findings.failures += pairing.failures
        unchecked = [spec.name for spec, _ in pairing.pairs if spec.name != scores[0]]
        if unchecked := unchecked + [name for name in pairing.only_in_b if name != scores[1]]:
            self.findings.doubts.append(
                f"Only the class scores were compared, and {some(unchecked)} went unchecked. "
                f"Check every output with --task tensor, or choose with --outputs {scores[0] or 'NAME'}."
            )


def _default_delta(reference: Experiment) -> float:
    """A hundredth of the highest score's order of magnitude, since scores that are all tiny are all within 0.01."""
    highest = reference.tally.highest_score
    if highest is None or (reference.scores == "logits" and _ranking(reference).width != 1):
        return DEFAULT_DELTA
    if reference.scores == "logits":
        highest = float(sigmoid(np.array(highest)))
    if not 0 < highest < 1:
        return DEFAULT_DELTA
    return float(f"{DEFAULT_DELTA}e{math.ceil(math.log10(highest))}")


def _logits(side: Frames, positions: Array, whole: bool) -> Array:
    spec = score_spec(side.experiment)
    if not whole:
        return spec.dequantize(side.column("scores", positions)[:, :DEFAULT_TOP_K])
    vectors = np.array([frame.ravel() for frame in side.output(spec.name, positions)])
    return spec.dequantize(vectors[:, side.experiment.class_offset :])


@np.errstate(all="ignore")
def _switched_share(a: Array, b: Array) -> float:
    if a.shape != b.shape:
        return 0.0
    change = np.nan_to_num(b - a)
    common = np.median(change, axis=1, keepdims=True)
    # Active logits are noisier than the idle majority, so the first class's noise counts too.
    first = np.take_along_axis(change, a.argmax(axis=1, keepdims=True), axis=1)
    active = np.median(np.minimum(np.abs(first), np.abs(first - common)))
    deviation = np.median(np.abs(change - common), axis=1, keepdims=True).clip(active)
    switched = (np.abs(sigmoid(b) - sigmoid(a)) > _SWITCH) & (np.abs(change) > _SWITCH_IN_DEVIATIONS * deviation)
    return float(switched.any(axis=1).mean())


def _ranking(experiment: Experiment) -> Ranking:
    if experiment.ranking is None:
        outputs = some(f"{spec.name} ({spec})" for spec in experiment.outputs)
        raise InputError(
            f"{experiment.label} holds no class scores; its outputs are {outputs}. Record it with --task "
            "classification or a --postprocess that gives one vector, or compare with --task tensor."
        )
    return experiment.ranking


def _check_widths(a: Experiment, b: Experiment) -> None:
    width_a, width_b = _ranking(a).width, _ranking(b).width
    if width_a and width_b and (extra := (width_b - b.class_offset) - (width_a - a.class_offset)):
        wider = b if extra > 0 else a
        cure = "Check that both are the same model, and each side's --class-offset."
        if abs(extra) <= 2:
            offset = wider.class_offset + abs(extra)
            cure = f"If {wider.label} starts with a background class, record it with --class-offset {offset}."
        raise InputError(
            f"{a.label} has {width_a:,} scores per frame (class offset {a.class_offset}) and {b.label} has {width_b:,} "
            f"(class offset {b.class_offset}). {cure}"
        )
