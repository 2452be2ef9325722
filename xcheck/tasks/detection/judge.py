"""Compares detectors box by box."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import FrameEvidence, Gate
from xcheck.records.tensors import Array
from xcheck.tasks.detection import yolo
from xcheck.tasks.detection.evidence import at_stake, box_drawing, box_evidence
from xcheck.tasks.detection.forms import BoxReader, Form, SwapCheck, UnknownFormError, counterpart, recognize
from xcheck.tasks.detection.matching import BOX_KINDS, CROSSED, Boxes, Rules, match
from xcheck.tasks.detection.scorer import BoxScorer
from xcheck.tasks.detection.totals import SHIFTS, BoxTotals, box_distance, box_scale
from xcheck.tasks.drawing import Drawing
from xcheck.tasks.judge import Block, Judge, NoiseBlock
from xcheck.tasks.pairing import pair_full_outputs, pair_outputs
from xcheck.tasks.score import Score
from xcheck.tasks.scorer import paired_scores

_AMPLE_BOXES = 50  # for the lowest score among them to suggest a threshold
_PIXELS = 8  # no normalized coordinate is this large


class DetectionJudge(Judge):
    kinds = ("shape", *BOX_KINDS)
    grave_kinds = ("shape",)
    counted_kinds = (CROSSED,)
    measure = "score at stake in the worst box"

    def prepare(self) -> None:
        self._readers = self._find_readers()
        made_a, made_b = (yolo.recorded_options(side.experiment.provenance.postprocess) for side in (self.a, self.b))
        iou, delta = self.tolerance("iou", Rules.iou), self.tolerance("delta", Rules.delta)
        min_score = self.tolerance("min_score", made_a.get("conf", Rules.min_score))
        self.findings.tolerances = {"iou": iou, "min_score": min_score, "delta": delta}
        # The last term keeps float32's 0.9 and 0.85 within a delta of 0.05.
        slack = sum(r.scores.print_error + r.scores.relative_print_error for r in self._readers) + 1e-7
        suppression_iou = made_a.get("iou") if made_a.get("iou") == made_b.get("iou") else None
        self._rules = Rules(iou, min_score, delta + slack, suppression_iou)
        self._totals = BoxTotals()
        self._swap = SwapCheck()

    def judge(self, in_a: Array, in_b: Array) -> Block:
        marks = {kind: np.zeros(len(in_a), bool) for kind in (*self.kinds, CROSSED, "nonfinite")}
        distance, typical, extreme = np.full((3, len(in_a)), np.nan)
        shifts, counts = np.zeros((len(in_a), len(SHIFTS))), Counter[str]()
        for row, (a, b) in enumerate(self._frames(in_a, in_b)):
            if a is None or b is None:
                marks["shape"][row] = True
                self._totals.boxes["shape"] += 1
            elif not (a.is_finite and b.is_finite):
                marks["nonfinite"][row] = True
            else:
                self._check_reference(a)
                self._swap.add(a, b)
                outcomes = match(a, b, self._rules)
                self._totals.add(a, b, outcomes, self._rules, int(in_a[row]))
                for kind in {kind for outcome in outcomes for kind in outcome.kinds}:
                    marks[kind][row] = True
                distance[row] = max((at_stake(a, b, one) for one in outcomes if CROSSED not in one.kinds), default=0)
                if self.measures_noise:
                    typical[row], extreme[row], shifts[row], lone = box_distance(a, b)
                    counts.update(lone)
        if not self.measures_noise or not self._readers:
            return Block(marks, distance, {})
        moments = np.array([values.sum(axis=0) for values in (shifts, np.abs(shifts), shifts**2)])
        return Block(marks, distance, {self._readers[0].name: NoiseBlock(typical, extreme, moments, counts)})

    def conclude(self) -> None:
        if not self._readers:
            return
        reference, port = self._readers
        self.findings.outputs[reference.name] = self._totals.metrics() | {"crossings": self._crossings()}
        self.findings.scales[reference.name] = box_scale(reference.scores, port.scores)
        if misshapen := self._totals.boxes["shape"]:
            self.findings.failures.append(
                f"In {counted(misshapen, 'frame')}, the boxes, classes, scores and count do not fit one another."
            )
        self.findings.guards += self._guards()
        self.findings.doubts += self._doubts()
        self.findings.notes += self._notes()
        self.findings.notes += self._swap.notes(reference, port)

    def scores(self, in_a: Array, in_b: Array) -> tuple[Score, Score] | None:
        if not self._readers:
            return None
        return paired_scores(BoxScorer(self._readers[0]), BoxScorer(self._readers[1]), in_a, in_b, "boxes")

    def evidence(self, in_a: Array, in_b: Array) -> list[FrameEvidence]:
        return [self._evidence(a, b) for a, b in self._frames(in_a, in_b)]

    def drawing(self, in_a: Array, in_b: Array) -> Drawing:
        return next((box_drawing(shown) for shown in self.evidence(in_a, in_b) if shown.details), Drawing())

    def _evidence(self, a: Boxes | None, b: Boxes | None) -> FrameEvidence:
        if a is not None and b is not None and a.is_finite and b.is_finite:
            return box_evidence(a, b, match(a, b, self._rules), self._class_name)
        lines = [
            f"{side.experiment.label}: {'outputs that do not fit one another' if boxes is None else 'NaN or infinity'}"
            for side, boxes in ((self.a, a), (self.b, b))
            if boxes is None or not boxes.is_finite
        ]
        return FrameEvidence(lines=tuple(lines))

    def _frames(self, in_a: Array, in_b: Array) -> Iterator[tuple[Boxes | None, Boxes | None]]:
        if self._readers:
            yield from zip(self._readers[0].read(in_a), self._readers[1].read(in_b))

    def _class_name(self, index: int) -> str | None:
        return self.a.experiment.class_name(index) or self.b.experiment.class_name(index)

    def _find_readers(self) -> tuple[BoxReader, ...]:
        """The reference's and the port's, or none if there is nothing to compare."""
        a, b = self.a.experiment, self.b.experiment
        if not (a.has_outputs and b.has_outputs):
            pair_full_outputs(a, b, self.criteria, self.findings)
            return ()
        pairing = pair_outputs(a, b, self.criteria)
        wanted = [spec for spec in a.outputs if not self.criteria.outputs or spec.name in self.criteria.outputs]
        form_a = recognize(self.a, wanted)
        try:
            form_b = counterpart(form_a, b.outputs, dict(self.criteria.pair)) or recognize(self.b, b.outputs)
        except UnknownFormError as error:
            self.findings.failures.append(str(error))
            return ()
        names_a, names_b = ({spec.name for spec in form.values()} for form in (form_a, form_b))
        if names_b < names_a and pairing.failures:
            self.findings.failures += pairing.failures
            return ()
        unchecked = [spec.name for spec in wanted if spec.name not in names_a]
        unchecked += [spec.name for spec in b.outputs if spec.name not in names_b and not self.criteria.outputs]
        if unchecked:
            self.findings.doubts.append(
                f"Only the boxes were compared, and {some(dict.fromkeys(unchecked))} went unchecked. Check every "
                f"output with --task tensor, or choose with --outputs {','.join(sorted(names_a))}."
            )
        if _described(form_a) != _described(form_b):
            self.findings.notes.append(
                f"{a.label} was read as {_described(form_a)}; {b.label} as {_described(form_b)}."
            )
        return BoxReader(self.a, form_a), BoxReader(self.b, form_b)

    def _check_reference(self, a: Boxes) -> None:
        highest = 1.001 + (self._readers[0].scores.scale or 0)
        if len(a) and (a.scores[0] > highest or (a.classes[a.scores > 0] % 1).any()):
            raise InputError(
                f"The boxes of {self.a.experiment.label} must have scores from 0 to 1 and whole classes, and one has "
                f"the score {a.scores[0]:.4g} and the class {a.classes[0]:.4g}. Rows are x1, y1, x2, y2, score, class. "
                "Record a raw head with --postprocess yolo, and other forms with --postprocess file.py:function."
            )

    def _crossings(self) -> list[dict[str, Any]]:
        found = self._totals.crossings
        names = self.a.names(np.array([position for position, *_ in found], np.int64)) if found else []
        return [
            {"frame": name, "line": box_evidence(a, b, [outcome], self._class_name).lines[0]}
            for name, (_, a, b, outcome) in zip(names, found)
        ]

    def _guards(self) -> Iterator[Gate]:
        a, b = self.a.experiment.label, self.b.experiment.label
        if blank := self._totals.blank_frames:
            frames = some(self.a.names(np.array(blank[:3])))
            detail = f"{b} gives no box at all in {counted(len(blank), 'frame')} where {a} is sure of some: {frames}."
            yield Gate("blank_frames", "fail", len(blank), 0, "max", detail)
        if lost := tuple(self._class_name(index) or f"class {index}" for index in self._totals.lost_classes()):
            detail = f"{b} never gives {counted(len(lost), 'class')} that {a} shows: {some(lost)}."
            yield Gate("lost_classes", "fail", len(lost), 0, "max", detail, subjects=lost)

    def _doubts(self) -> Iterator[str]:
        boxes, label = self._totals.boxes, self.a.experiment.label
        if not boxes["a"]:
            yield (
                f"{label} has no box with a score of {self._rules.min_score:g} or more in any frame, so agreeing with "
                "it proves nothing. Use frames that hold objects, check the preprocessing, or lower --min-score."
            )
        elif not boxes["paired"] and not boxes["missed"]:
            yield f"Every box of {label} only crossed a threshold, so none was compared. Lower --min-score."
        if boxes["inverted"] > boxes["a"] / 4:
            yield (
                f"{boxes['inverted']:,} of the {boxes['a']:,} boxes of {label} end before they start. If they hold "
                "widths and heights, record them with a --postprocess that gives x1, y1, x2, y2."
            )

    def _notes(self) -> Iterator[str]:
        totals, labels = self._totals, [self.a.experiment.label, self.b.experiment.label]
        is_ample = totals.boxes["paired"] >= _AMPLE_BOXES
        if crossed := totals.boxes[CROSSED]:
            frames = self.a.names(np.unique([position for position, *_ in totals.crossings])[:3])
            yield f"{counted(crossed, 'box')} only crossed a threshold, which flags nothing. See frame {some(frames)}."
        if is_ample and totals.lowest_score > max(self._rules.min_score, totals.weakest_lost - self._rules.delta):
            yield (
                f"Neither side lists a score below {totals.lowest_score:.3g}. If that is the detector's threshold, "
                "give it as --min-score, so that the boxes which cross it flag nothing."
            )
        if 0 < min(totals.reach) < 2 and max(totals.reach) > _PIXELS:
            small, large = labels if totals.reach[0] < 2 else labels[::-1]
            yield f"The boxes of {small} run from 0 to 1 and those of {large} in pixels. Convert with --postprocess."
        if totals.boxes["a"] and totals.boxes["unscored"] and not totals.boxes["b"]:
            yield f"{labels[1]} gives boxes with a score of 0. Scores that share a scale with corners round to that."


def _described(form: Form) -> str:
    return ", ".join(f"{role} in {form[role].name}" for role in sorted(form))
