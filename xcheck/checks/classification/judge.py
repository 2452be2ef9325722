"""Compares classifiers by their best classes."""

import numpy as np

from xcheck.checks.classification import class_noise
from xcheck.checks.classification.class_lists import ClassLists, has_probabilities, has_vectors
from xcheck.checks.classification.paired import PairedCounts
from xcheck.checks.classification.top_k import compare_lists
from xcheck.checks.judge import Block, Judge, or_default
from xcheck.checks.pairing import pair_outputs
from xcheck.records.comparison import FrameEvidence, Prediction
from xcheck.records.errors import InputError, counted, some
from xcheck.records.experiment import Experiment, Ranking
from xcheck.records.frames import NO_CLASS
from xcheck.records.tensors import Array

DEFAULT_DELTA, DEFAULT_TOP_K, DEFAULT_TIE = 0.01, 5, 1e-6
_BLOCK_CELLS = 2**21  # of the frames x classes x classes tables that a block needs


class ClassificationJudge(Judge):
    kinds = ("top1", "order", "delta")
    grave_kinds = ("top1",)
    counted_kinds = ("tied", "undecided")
    criteria_used = ("delta", "top_k", "tie")
    measure = "largest difference in probability"

    def prepare(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        _check_widths(a, b)
        self._tie = or_default(self.criteria.tie, DEFAULT_TIE)
        self._k = self._settle_top_k()
        self.threshold = self._settle_delta()
        self._note_scores()
        self._check_other_outputs()
        self.findings.tolerances = {"delta": self.threshold, "top_k": self._k, "tie": self._tie}
        self._counts = PairedCounts()
        self._disputed_labels = 0

    def block_frames(self) -> int:
        return max(16, min(4096, _BLOCK_CELLS // (2 * self._k * max(self._k, 16))))

    def judge(self, in_a: Array, in_b: Array) -> Block:
        a, b = ClassLists(self.a, in_a, self._k), ClassLists(self.b, in_b, self._k)
        with np.errstate(all="ignore"):
            result = compare_lists(a, b, self._k, self.threshold, self._tie)
            noise = class_noise.measure(a, b) if self.measures_noise else {}
        finite = a.is_finite & b.is_finite
        flagging = [result.kinds[kind] for kind in self.criteria.flag or self.kinds if kind in result.kinds]
        sure, possible = (np.any([outcome[end] for outcome in flagging] or [~finite], axis=0) for end in (0, 1))
        marks = {kind: outcome.sure for kind, outcome in result.kinds.items()}
        marks["nonfinite"] = ~finite
        marks["tied"] = (a.classes[:, 0] != b.classes[:, 0]) & finite & ~result.kinds["top1"].possible
        marks["undecided"] = possible & ~sure
        self._counts.add(a, b, self._labels(in_a, in_b))
        return Block(marks, result.distance, noise)

    def conclude(self) -> None:
        a, b = self.a.experiment, self.b.experiment
        if _ranking(a).width != 1:
            self.findings.accuracy = self._counts.accuracies(_ranking(a).holds_top(5), _ranking(b).holds_top(5))
            self.findings.statistics = self._counts.statistics(self._class_name)
        if self.measures_noise:
            self.findings.scales = class_noise.scales(a, b)
        if self._disputed_labels:
            self.findings.notes.append(
                f"The labels of {counted(self._disputed_labels, 'frame')} differ; accuracy uses those of {a.label}."
            )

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
        wanted = k = self.criteria.top_k or DEFAULT_TOP_K
        for experiment in (self.a.experiment, self.b.experiment):
            ranking = _ranking(experiment)
            if not ranking.holds_top(wanted) and not has_vectors(experiment):
                k = min(k, ranking.depth)
                limit = f"{experiment.label} holds {counted(ranking.depth, 'class')} per frame"
                if k == 1 and set(self.criteria.flag) - {"nonfinite"} == {"order"}:
                    self.findings.doubts.append(f"--flag order could not be checked: {limit}. Record full outputs.")
                elif self.criteria.top_k is None:
                    self.findings.notes.append(f"{limit}, so top-{k} was compared.")
                else:
                    self.findings.doubts.append(f"--top-k {wanted} could not be checked: {limit}. Record full outputs.")
            k = min(k, ranking.width or k)
        return k

    def _settle_delta(self) -> float | None:
        bare = [side.label for side in (self.a.experiment, self.b.experiment) if not has_probabilities(side)]
        if not bare:
            return or_default(self.criteria.delta, DEFAULT_DELTA)
        sentence = f"The delta was not checked, since there are no probabilities in {' or '.join(dict.fromkeys(bare))}"
        is_asked = self.criteria.delta is not None or set(self.criteria.flag) - {"nonfinite"} == {"delta"}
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
        pairing = pair_outputs(a, b, self.criteria, known=[(scores[0], scores[1])] if scores[0] and scores[1] else [])
        self.findings.failures += pairing.failures
        unchecked = [spec.name for spec, _ in pairing.pairs if spec.name != scores[0]]
        if unchecked := unchecked + [name for name in pairing.only_in_b if name != scores[1]]:
            self.findings.doubts.append(
                f"Only the class scores were compared, and {some(unchecked)} went unchecked. "
                f"Check every output with --task tensor, or choose with --outputs {scores[0] or 'NAME'}."
            )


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
