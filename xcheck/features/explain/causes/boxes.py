"""Causes in the way that boxes are chosen and listed. A frame is a table of x1, y1, x2, y2, score and class."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from xcheck.features.explain.case import Case
from xcheck.features.explain.cause import Cause, Sample, predicting, repairing
from xcheck.features.explain.outputs import TABLE
from xcheck.features.explain.theory import Family, Site, Step
from xcheck.numerics.boxes import overlaps, suppressed
from xcheck.records.tensors import Array
from xcheck.tasks import task_decoding

Change = Callable[[Array], Array]
# How a port may list a box, and how that becomes corners again.
_LISTINGS: dict[str, Change] = {
    "y1, x1, y2, x2": lambda box: box[..., [1, 0, 3, 2]],
    "x1, y1, width, height": lambda box: np.concatenate([box[..., :2], box[..., :2] + box[..., 2:]], axis=-1),
    "center x, center y, width, height": lambda box: np.concatenate(
        [box[..., :2] - box[..., 2:] / 2, box[..., :2] + box[..., 2:] / 2], axis=-1
    ),
}
_ALIKE = "Give both sides' decoders the same settings."


class Postprocessing(Cause):
    """Another threshold, cap, suppression or order of corners. What keeps fewer boxes is read off the port's."""

    id = "postprocess"

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        if case.form.content != "boxes":
            return
        for listing, change in _LISTINGS.items():
            yield self.step(
                Site.OUTPUT_MEMORY,
                f"lists a box as {listing}, taking the reference's order as x1, y1, x2, y2",
                "with boxes read that way",
                "Convert the port's boxes to the reference's order. --box-order declares whether x or y comes first.",
                parameters={"listing": listing},
                repair=repairing(TABLE, on_columns(range(4), change)),
            )
        tables = [rows[rows[:, 4] > 0] for rows in case.observed[TABLE][case.rows]]
        if not any(map(len, tables)):
            return
        lowest = float(min(rows[:, 4].min() for rows in tables if len(rows)))
        most = max(map(len, tables))
        yield self._keeping(
            f"keeps only boxes that score about {lowest:.2g} or more", {"conf": lowest}, lowest, most=None
        )
        yield self._keeping(f"keeps at most {most} of a frame's boxes", {"max-det": most}, 0, most)
        for is_across in (False, True):
            iou = max(_worst_overlap(rows, is_across) for rows in tables)
            whose = "of any class" if is_across else "of its class"
            what = f"drops a box that overlaps a better one {whose} by more than about {iou:.2g}"
            change = partial(_each_frame, partial(suppressed, iou=iou, most=most, across_classes=is_across))
            yield self._chosen(what, {"iou": iou, "agnostic": is_across}, change)

    def on_model(self, case: Case) -> Iterator[Step]:
        spec = case.a.experiment.provenance.postprocess
        task = task_decoding(spec) if spec and case.a.runner else None
        for key, values in task.decoder_settings.items() if task else ():
            yield from (self._decoded(f"{spec},{key}={value}", {key: value}) for value in values)

    def recorded(self, case: Case) -> Iterator[Step]:
        own, theirs = (side.experiment.provenance.postprocess for side in (case.a, case.b))
        if own and theirs and own != theirs and task_decoding(own) is task_decoding(theirs) is not None:
            changed = [word.split("=") for word in theirs.split(",") if word not in own.split(",")]
            yield self._decoded(theirs, dict(changed))

    def families(self, case: Case, step: Step) -> Iterator[Family]:
        for key in step.parameters.keys() & {"iou", "conf"} if not step.is_recorded else ():
            near = [round(step.parameters[key] + sign * by / 100, 2) for by in (1, 2, 5) for sign in (1, -1)]
            steps = [
                self._decoded(f"{step.postprocess},{key}={value}", {key: value}) for value in near if 0 < value < 1
            ]
            yield Family.among(steps, is_climbed=True)

    def obstacle(self, case: Case) -> str | None:
        return None if case.form.content == "boxes" else "it does not apply to these inputs"

    def _decoded(self, spec: str, settings: Mapping[str, object]) -> Step:
        words = ",".join(f"{key}={value}" for key, value in settings.items()) or spec
        what = f"decodes its boxes with {words}"
        return self.step(Site.DECODER, what, f"with {words}", _ALIKE, parameters=settings, postprocess=spec)

    def _keeping(self, what: str, settings: dict[str, object], lowest: float, most: int | None) -> Step:
        return self._chosen(what, settings, partial(_each_frame, lambda rows: rows[rows[:, 4] >= lowest][:most]))

    def _chosen(self, what: str, settings: dict[str, object], change: Change) -> Step:
        trial, predict = "with only such boxes kept", predicting(TABLE, change)
        return self.step(Site.OUTPUT_RANGE, what, trial, _ALIKE, parameters=settings, predict=predict)


def _worst_overlap(rows: Array, is_across: bool) -> float:
    rivals = np.triu((rows[:, 5:] == rows[:, 5]) | is_across, 1)
    return float(overlaps(rows[:, :4], rows[:, :4])[rivals].max(initial=0))


def _each_frame(choose: Change, tables: Array) -> Array:
    chosen = np.zeros_like(tables)
    for rows, place in zip(tables, chosen):
        kept = choose(rows[rows[:, 4] != 0])
        place[: len(kept)] = kept
    return chosen


def on_columns(columns: Sequence[int], change: Change) -> Change:
    """A change to some columns of the rows that hold a box."""

    def changed(tables: Array) -> Array:
        result = tables.copy()
        result[..., columns] = np.where(tables[..., 4:5] != 0, change(tables[..., columns]), 0)
        return result

    return changed


def gains(sample: Sample) -> Iterator[tuple[Sequence[int], Array]]:
    """By how much the port's corners, and its scores, exceed the reference's, going by each frame's best box."""
    ours, theirs = sample.predicted[TABLE][:, 0], sample.observed[TABLE][:, 0]
    both = (ours[:, 4] != 0) & (theirs[:, 4] != 0)
    if both.any():
        x, y, score = np.nanmedian(theirs[both, 2:5] / ours[both, 2:5], axis=0)
        for columns, gain in ((range(4), [x, y, x, y]), (range(4), [(x + y) / 2]), ([4], [score])):
            if np.isfinite(gain).all() and all(gain):
                yield columns, np.array(gain)
