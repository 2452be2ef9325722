"""A detector against true boxes: its own go back into the image, and its classes meet the truth's."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from xcheck.numerics.boxes import overlaps
from xcheck.numerics.statistics import binomial_cdf
from xcheck.records.errors import InputError, counted, some
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import Array
from xcheck.records.truth import FrameTruth, Truth
from xcheck.tasks.detection import yolo
from xcheck.tasks.detection.average_precision import AveragePrecision, match_frame
from xcheck.tasks.detection.forms import BoxReader, has_a_form
from xcheck.tasks.detection.matching import Boxes, Rules
from xcheck.tasks.detection.numbering import Numbering, numberings
from xcheck.tasks.scorer import Scorer, TruthBlock

_SAMPLE_FRAMES = 1000
_LARGEST_SHARE = 2.0  # corners beyond this are pixels
_SAME_OBJECT_IOU = 0.5
# A working detector puts far more of its sure boxes on objects, and names most kinds of object rightly.
_LEAST_ON_OBJECTS, _LEAST_RIGHT_CLASSES, _SURE = 0.2, 0.5, 0.01


def check_truth(experiment: Experiment, truth: Truth) -> None:
    if not has_a_form(experiment.outputs):
        raise InputError(
            f"--labels gives boxes, and the outputs hold none: {some(f'{s.name} ({s})' for s in experiment.outputs)}. "
            "Decode a raw head with --postprocess yolo or file.py:function. A classifier needs a class per frame."
        )
    _numberings(experiment, truth)


def _numberings(experiment: Experiment, truth: Truth) -> list[Numbering]:
    count = yolo.class_count(experiment)
    return numberings(truth, experiment.class_names, count - experiment.class_offset if count else None)


class BoxScorer(Scorer):
    def __init__(self, reader: BoxReader) -> None:
        self.side, self._reader = reader.side, reader

    def fit(self, truth: Truth) -> Truth:
        met, possible = Counter[tuple[int, int]](), 0  # a true class with that of the box on it
        for _, true, found in self._frames(self.sample(_SAMPLE_FRAMES)):
            true, found = true[true[:, 5] == 0], found[found[:, 5] >= Rules.min_score]
            possible += min(len(true), len(found))
            if len(true) and len(found):
                is_on = overlaps(_corners(true), _corners(found)) >= _SAME_OBJECT_IOU
                surest = found[is_on.argmax(axis=1), 4]
                met.update(zip(*(side[is_on.any(axis=1)].astype(int).tolist() for side in (true[:, 4], surest))))
        words, classes = max(
            _numberings(self.side.experiment, truth),
            key=lambda numbering: sum(met[pair] for pair in zip(truth.ids, numbering[1])),
        )
        doubt = _doubt(met, possible, dict(zip(truth.ids, classes)))
        return dataclasses.replace(truth, classes=classes, numbering=words, doubt=doubt)

    def score(self, truth: Truth, blocks: Iterable[TruthBlock]) -> AveragePrecision | None:
        positions, found, wanted, class_of = [], [], [], truth.class_of
        for frame, (position, true, boxes) in enumerate(self._frames(blocks)):
            true = true.copy()
            true[:, 4] = [class_of.get(int(index), index) for index in true[:, 4]]
            outcome = match_frame(frame, true, boxes)
            positions.append(position)
            found.append(outcome[0].tobytes())
            wanted.append(outcome[1].tobytes())
        if not any(wanted):
            return None
        joined = (np.frombuffer(b"".join(parts), like.dtype) for parts, like in zip((found, wanted), outcome))
        return AveragePrecision(np.array(positions), next(joined), next(joined), truth.doubt)

    def _frames(self, blocks: Iterable[TruthBlock]) -> Iterator[tuple[int, Array, Array]]:
        for in_a, positions, truths in blocks:
            for position, truth, boxes in zip(in_a.tolist(), truths, self._reader.read(positions)):
                yield position, truth.boxes, _in_image(boxes, truth)


def _in_image(boxes: Boxes | None, truth: FrameTruth) -> Array:
    """Rows of x, y, width, height, class and score. A frame that cannot be read has found nothing."""
    if boxes is None or not len(boxes) or not boxes.is_finite:
        return np.zeros((0, 6))
    left, top, right, bottom = truth.window
    are_shares = np.median(boxes.corners.max(axis=1)) <= _LARGEST_SHARE
    if not are_shares and truth.input_size == (1, 1):
        raise InputError("The boxes are in pixels, and YOLO text does not give the images' sizes. Give COCO JSON.")
    zoom = np.array([right - left, bottom - top]) / (1 if are_shares else np.array(truth.input_size))
    corners = boxes.corners.reshape(-1, 2, 2) * zoom + [left, top]
    rows = np.column_stack([corners[:, 0], (corners[:, 1] - corners[:, 0]).clip(0), boxes.classes, boxes.scores])
    return np.asarray(rows[(boxes.classes % 1 == 0) & (np.abs(boxes.classes) < 2**31)])


def _corners(rows: Array) -> Array:
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])


def _doubt(met: Counter[tuple[int, int]], possible: int, class_of: Mapping[int, int]) -> str | None:
    if possible and binomial_cdf(met.total(), possible, _LEAST_ON_OBJECTS) < _SURE:
        return (
            f"Only {met.total():,} of {counted(possible, 'box')} lie on a true one. Give the ground truth of these "
            "images, and check --preprocess and --box-order. Import results without file names with --like."
        )
    seen = {true for true, _ in met}
    right = {true for true in seen if met[true, class_of[true]]}
    hits = sum(met[true, class_of[true]] for true in right)
    shares = ((len(right), len(seen)), (hits, met.total()))
    if seen and any(binomial_cdf(count, total, _LEAST_RIGHT_CLASSES) < _SURE for count, total in shares):
        true, given = next(pair for pair, _ in met.most_common() if class_of[pair[0]] != pair[1])
        return (
            f"Its boxes lie on true ones of other classes, such as its class {given} on the true class {true}. "
            "Give the ground truth of this model's classes, or name them with --classes as the ground truth does."
        )
    return None
