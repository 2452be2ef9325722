"""COCO's JSON of instances, read an annotation at a time."""

import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.datasets.truth.annotations import Annotations
from xcheck.formats.json_stream import JsonReader
from xcheck.formats.text import open_text
from xcheck.records.errors import InputError, some
from xcheck.records.truth import FrameTruth, Size

_LISTS = ("images", "annotations", "categories")
_OTHER_KEYS = ("info", "licenses")
_FEW_KEYS = 16
_LARGEST = 2**31 - 1
_NEEDS = {
    "images": "an id, a file_name, and a whole width and height",
    "annotations": "an image_id, a whole category_id, and a bbox of x, y, width and height",
    "categories": "a whole id",
}


def is_coco(path: Path) -> bool:
    """By its first keys: a file of `{"file": label}` has no such lists."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with open_text(path) as text:
        reader = JsonReader(text, str(path))
        if reader.peek() != "{":
            return False
        for _, key in zip(range(_FEW_KEYS), reader.members()):
            if key in (*_LISTS, *_OTHER_KEYS) and reader.peek() in ("[", "{"):
                return True
            reader.value()
    return False


class CocoAnnotations(Annotations):
    kind = "boxes"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names: list[str] = []
        self._images: list[tuple[str, Size | None]] = []
        self._boxes = defaultdict[str, "array[float]"](lambda: array("d"))
        self._categories: dict[int, str] = {}
        self.images, self.categories = self._names, self._categories
        self._parse()
        if not self._images or not self._boxes:
            raise InputError(
                f"--labels {path} holds no {'annotations' if self._images else 'images'}. Give COCO's instances, "
                "with lists of images, annotations and categories."
            )
        known = {key for key, _ in self._images}
        if len(known) < len(self._images):
            raise InputError(f"--labels {path} gives two images the same id. Give each its own.")
        if unknown := self._boxes.keys() - known:
            raise InputError(
                f"--labels {path} has annotations of images that it does not list: the ids {some(sorted(unknown), 3)}. "
                "Add those to its images, or remove the annotations."
            )

    def read(self, image: int | None, size: Size | None) -> FrameTruth | None:
        if image is None:
            return None
        key, annotated = self._images[image]
        if not (size := annotated or size):
            raise InputError(f"{self.path} gives no width and height for {self.images[image]}. Add them.")
        return FrameTruth.of_boxes(size, np.array(self._boxes.get(key, ())))

    def _parse(self) -> None:
        add = dict(zip(_LISTS, (self._add_image, self._add_annotation, self._add_category)))
        with open_text(self.path) as text:
            reader = JsonReader(text, str(self.path))
            for key in reader.members():
                if key not in add or reader.peek() != "[":
                    reader.value()
                    continue
                for index in reader.items():
                    item = reader.value()
                    try:
                        add[key](item)
                    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                        raise InputError(
                            f"In {self.path}, item {index + 1:,} of {key} is {str(item)[:120]}. It needs {_NEEDS[key]}."
                        ) from None
            reader.finish()

    def _add_image(self, item: dict[str, Any]) -> None:
        size = _whole(item.get("width") or 0), _whole(item.get("height") or 0)
        self._names.append((item.get("file_name") or item["coco_url"]).strip())
        self._images.append((_key(item["id"]), size if all(size) else None))

    def _add_annotation(self, item: dict[str, Any]) -> None:
        x, y, width, height = map(float, item["bbox"])
        if not math.isfinite(x + y + width + height) or min(width, height) < 0:
            raise ValueError
        is_crowd = bool(int(item.get("iscrowd") or 0))
        self._boxes[_key(item["image_id"])].extend((x, y, width, height, _whole(item["category_id"]), is_crowd))

    def _add_category(self, item: dict[str, Any]) -> None:
        self._categories[_whole(item["id"])] = str(item.get("name", ""))


def _whole(value: Any) -> int:
    if not float(value).is_integer() or not 0 <= float(value) <= _LARGEST:
        raise ValueError
    return int(float(value))


def _key(identifier: object) -> str:
    return str(identifier).removesuffix(".0")
