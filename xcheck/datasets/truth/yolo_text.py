"""A folder of YOLO text: a file per image, and in it a line per object, in shares of the image's size."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from xcheck.datasets.classes import read_class_names
from xcheck.datasets.truth.annotations import Annotations
from xcheck.formats.text import read_lines
from xcheck.records.errors import InputError, counted, note, some
from xcheck.records.truth import FrameTruth, Size

UNKNOWN_SIZE = (1, 1)
_CLASS_FILES = ("classes.txt", "labels.txt")  # which annotation tools leave among the others
_MOST_OVERHANG = 0.5


class YoloAnnotations(Annotations):
    kind = "boxes"

    def __init__(self, path: Path, files: Sequence[str], class_names: Sequence[str]) -> None:
        self.path, self.images, self.categories = path, files, dict(enumerate(class_names))

    @classmethod
    def among(cls, folder: Path, files: Sequence[str]) -> "YoloAnnotations | None":
        texts = [file for file in files if file.lower().endswith(".txt") and file.lower() not in _CLASS_FILES]
        if not texts:
            return None
        names = [file for file in files if file.lower() == _CLASS_FILES[0]]
        return cls(folder, texts, read_class_names(folder / names[0]) if names else ())

    def read(self, image: int | None, size: Size | None) -> FrameTruth:
        path = None if image is None else self.path / self.images[image]
        lines = [(number, line) for number, line in (read_lines(path) if path else ()) if not line.startswith("#")]
        rows = np.array([_box(line, f"{path} line {number}") for number, line in lines]).reshape(-1, 6)
        size = size or UNKNOWN_SIZE
        return FrameTruth.of_boxes(size, rows * [*size, *size, 1, 1])

    def tell_of_missing(self, frames: Sequence[str], found: Mapping[str, int]) -> None:
        missing = [frame for frame in frames if frame not in found]
        if len(missing) > len(frames) / 2 and len(found) < len(self.images) / 2:
            raise InputError(
                f"--labels {self.path} is for other images: it has no file for {counted(len(missing), 'frame')}, such "
                f"as {some(missing, 2)}, and most of its files are for none. Give the ground truth of these frames."
            )
        if missing:
            note(f"No objects are expected in {counted(len(missing), 'frame')} without a file: {some(missing, 3)}.")


def _box(line: str, where: str) -> list[float]:
    """A class and a box, which keypoints may follow; or a class and a polygon."""
    try:
        index, *values = map(float, re.split(r"\s*,\s+|\s+", line.strip()) if " " in line else re.split("[,\t]", line))
    except ValueError:
        index, values = -1, []
    if len(values) < 4 or len(values) == 5 or not (0 <= index < 2**31 and index.is_integer()):
        raise InputError(
            f"{where} is {line[:80]!r}. YOLO text needs a class's number, then a box's center x, center y, width and "
            "height, and no score."
        )
    if len(values) > 4 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    else:
        box = [values[0] - values[2] / 2, values[1] - values[3] / 2, *values[2:4]]
    if not all(-_MOST_OVERHANG <= value <= 1 + _MOST_OVERHANG for value in box) or min(box[2:]) < 0:
        raise InputError(f"{where} is {line[:80]!r}. Its numbers must be shares of the image's size, from 0 to 1.")
    return [*box, index, 0]
