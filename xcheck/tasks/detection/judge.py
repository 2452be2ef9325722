"""Compares detectors box by box."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import FrameEvidence, Gate
from xcheck.records.tensors import Array, TensorSpec
from xcheck.tasks.detection import yolo
from xcheck.tasks.detection.evidence import at_stake, box_drawing, box_evidence, place_of
from xcheck.tasks.detection.forms import BoxReader, Form, SwapCheck, UnknownFormError, counterpart, recognize
from xcheck.tasks.detection.matching import BOX_KINDS, CROSSED, Boxes, BoxMatch, Rules, match
from xcheck.tasks.detection.parts import KEYPOINTS, PART_KINDS, JointPart, MaskPart, Part, parts_among, same_objects
from xcheck.tasks.detection.scorer import BoxScorer
from xcheck.tasks.detection.totals import SHIFTS, BoxTotals, box_distance, box_scale
from xcheck.tasks.drawing import Drawing
from xcheck.tasks.joints import DEFAULT_SHIFT, JointRules
from xcheck.tasks.judge import Block, Judge, NoiseBlock
from xcheck.tasks.pairing import OutputPair, pair_full_outputs, pair_outputs
from xcheck.tasks.score import Score
from xcheck.tasks.scorer import paired_scores

_AMPLE_BOXES = 50  # for the lowest score among them to suggest a threshold
_PIXELS = 8  # no normalized coordinate is this large


class _Found(NamedTuple):
    """One side's frame."""

    boxes: Boxes
    entries: list[Array]  # of each part, in the order of the boxes

    @property
    def is_finite(self) -> bool:
        return self.boxes.is_finite and all(np.isfinite(values).all() for values in self.entries)


class DetectionJudge(Judge):
    kinds = ("shape", *BOX_KINDS, *PART_KINDS)
    grave_kinds = ("shape",)
    counted_kinds = (CROSSED,)
    measure = "score at stake in the worst box"

    def prepare(self) -> None:
        self._part_outputs: list[OutputPair] = []
        self._readers = self._find_readers()
        made_a, made_b = (yolo.recorded_options(side.experiment.provenance.postprocess) for side in (self.a, self.b))
        iou, delta = self.tolerance("iou", Rules.iou), self.tolerance("delta", Rules.delta)
        min_score = self.tolerance("min_score", made_a.get("conf", Rules.min_score))
        self.findings.tolerances = {"iou": iou, "min_score": min_score, "delta": delta}
        # The last term keeps float32's 0.9 and 0.85 within a delta of 0.05.
        slack = sum(r.scores.print_error + r.scores.relative_print_error for r in self._readers) + 1e-7
        suppression_iou = made_a.get("iou") if made_a.get("iou") == made_b.get("iou") else None
        self._rules = Rules(iou, min_score, delta + slack, suppression_iou)
        self._parts = [self._part(a, b) for a, b in self._part_outputs]
        self._totals = BoxTotals()
        self._swap = SwapCheck()

    def judge(self, in_a: Array, in_b: Array) -> Block:
        marks = {kind: np.zeros(len(in_a), bool) for kind in (*self.kinds, CROSSED, "nonfinite")}
        distance, typical, extreme = np.full((3, len(in_a)), np.nan)
        shifts, counts = np.zeros((len(in_a), len(SHIFTS))), Counter[str]()
        part_noise = [
            (np.full(len(in_a), np.nan), np.zeros((len(in_a), part.scale().slice_count))) for part in self._parts
        ]
        for row, (found_a, found_b) in enumerate(self._frames(in_a, in_b)):
            if found_a is None or found_b is None:
                marks["shape"][row] = True
                self._totals.boxes["shape"] += 1
                continue
            if not (found_a.is_finite and found_b.is_finite):
                marks["nonfinite"][row] = True
                continue
            a, b = found_a.boxes, found_b.boxes
            self._check_reference(a)
            self._swap.add(a, b)
            outcomes = match(a, b, self._rules)
            self._totals.add(a, b, outcomes, self._rules, int(in_a[row]))
            kinds = {kind for outcome in outcomes for kind in outcome.kinds}
            stakes = [at_stake(a, b, outcome) for outcome in outcomes if CROSSED not in outcome.kinds]
            for (part, ours, theirs), (far, errors) in zip(self._paired_parts(found_a, found_b, outcomes), part_noise):
                for entries in zip(ours, theirs):
                    compared = part.compare(*entries, is_counted=True)
                    kinds.update(compared.kinds)
                    stakes.append(compared.stake)
                if self.measures_noise and len(ours):
                    far[row], errors[row] = part.distance(ours, theirs)
            for kind in kinds:
                marks[kind][row] = True
            distance[row] = max(stakes, default=0)
            if self.measures_noise:
                typical[row], extreme[row], shifts[row], lone = box_distance(a, b)
                counts.update(lone)
        if not self.measures_noise or not self._readers:
            return Block(marks, distance, {})
        noise = {self._readers[0].name: NoiseBlock.of(typical, shifts, extreme, counts)}
        noise |= {part.a.name: NoiseBlock.of(*found) for part, found in zip(self._parts, part_noise)}
        return Block(marks, distance, noise)

    def conclude(self) -> None:
        if not self._readers:
            return
        reference, port = self._readers
        self.findings.outputs[reference.name] = self._totals.metrics() | {"crossings": self._crossings()}
        self.findings.scales[reference.name] = box_scale(reference.scores, port.scores)
        for part in self._parts:
            self.findings.outputs[reference.name] |= part.metrics()
            self.findings.scales[part.a.name] = part.scale()
            self.findings.gates += part.gates(self.a.experiment.label, self.b.experiment.label)
        if misshapen := self._totals.boxes["shape"]:
            rest = some(f"{part.a.name} ({part.a} in the reference)" for part in self._parts) or "count"
            self.findings.failures.append(
                f"In {counted(misshapen, 'frame')}, the boxes, classes, scores and {rest} do not fit one another."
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

    def _evidence(self, a: _Found | None, b: _Found | None) -> FrameEvidence:
        if a is not None and b is not None and a.is_finite and b.is_finite:
            outcomes = match(a.boxes, b.boxes, self._rules)
            shown = box_evidence(a.boxes, b.boxes, outcomes, self._class_name)
            lines = [
                f"{line}, in the box at {place_of(a.boxes.corners[index])}"
                for part, ours, theirs in self._paired_parts(a, b, outcomes)
                for (index, _), *entries in zip(same_objects(outcomes), ours, theirs)
                for line in part.compare(*entries, is_counted=False).lines
            ]
            return dataclasses.replace(shown, lines=(*lines, *shown.lines))
        lines = [
            f"{side.experiment.label}: {'outputs that do not fit one another' if found is None else 'NaN or infinity'}"
            for side, found in ((self.a, a), (self.b, b))
            if found is None or not found.is_finite
        ]
        return FrameEvidence(lines=tuple(lines))

    def _frames(self, in_a: Array, in_b: Array) -> Iterator[tuple[_Found | None, _Found | None]]:
        if self._readers:
            yield from zip(self._read(0, in_a), self._read(1, in_b))

    def _read(self, side: int, positions: Array) -> Iterator[_Found | None]:
        reader, specs = self._readers[side], [pair[side] for pair in self._part_outputs]
        stacks = [reader.side.output(spec.name, positions) for spec in specs]
        for boxes, *frames in zip(reader.read(positions), *stacks):
            if boxes is None:
                yield None
                continue
            read = (part.entries(spec, frame, boxes.rows) for part, spec, frame in zip(self._parts, specs, frames))
            entries = [values for values in read if values is not None]
            yield _Found(boxes, entries) if len(entries) == len(specs) else None

    def _paired_parts(self, a: _Found, b: _Found, outcomes: list[BoxMatch]) -> Iterator[tuple[Part, Array, Array]]:
        for part, ours, theirs in zip(self._parts, a.entries, b.entries):
            in_a, in_b = np.array(same_objects(outcomes), int).reshape(-1, 2).T
            yield part, ours[in_a], theirs[in_b]

    def _part(self, a: TensorSpec, b: TensorSpec) -> Part:
        if a.name != KEYPOINTS:
            return MaskPart(a, b, self._rules.iou)
        shift = self.findings.tolerances["max_shift"] = self.tolerance("max_shift", DEFAULT_SHIFT)
        return JointPart(a, b, JointRules(shift, self._rules.min_score, self._rules.delta))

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
        parts = parts_among(wanted)
        if lacking := [spec.name for spec in parts if spec.name in pairing.only_in_a]:
            self.findings.failures.append(
                f"{b.label} gives no {some(lacking)}. For the boxes alone, add --outputs {','.join(sorted(names_a))}."
            )
        self._part_outputs = [(x, y) for x, y in pairing.pairs if x in parts and y.name not in names_b]
        read_a = names_a.union(lacking, (spec.name for spec, _ in self._part_outputs))
        read_b = names_b.union(spec.name for _, spec in self._part_outputs)
        unchecked = [spec.name for spec in wanted if spec.name not in read_a]
        unchecked += [spec.name for spec in b.outputs if spec.name not in read_b and not self.criteria.outputs]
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
