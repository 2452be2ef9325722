"""Which kind of YOLO head a tensor is. One that holds more than boxes and class scores is refused, by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xcheck.records.errors import InputError, counted
from xcheck.records.tensors import Array, format_shape

END_TO_END = "end-to-end"
# By Ultralytics' task: the head's name, and what it holds after the class scores.
OTHER_HEADS = {
    "pose": ("a pose head", "keypoints"),
    "segment": ("a mask head", "mask coefficients"),
    "obb": ("an oriented head", "an angle"),
}
OTHER_CURE = "Compare it undecoded, with --postprocess none --task tensor, or use --postprocess file.py:function."

# Strides of 8, 16 and 32 give 16 + 4 + 1 cells per 32 x 32 pixels, and v5 has three anchors in each.
_CELLS, _ANCHORS = 21, 3
_COCO_VERSIONS = {85: "5", 84: "8"}
_MOST_FINAL_BOXES = 1000
_MASK_COEFFICIENTS = 32
_AMPLE_CANDIDATES = 100
_BACKGROUND_SCORE = 0.15  # most candidates lie on the background, so no class has a median above this
_STRAY_SHARE = 0.05


def is_end_to_end(head: Array, options: Mapping[str, Any]) -> bool:
    """Whether it holds final rows of x1, y1, x2, y2, score and class."""
    shape = format_shape(head.shape)
    if options["head"] == END_TO_END:
        if head.shape[1] != 6:
            raise InputError(f"An end-to-end YOLO head has rows of 6 values, and this one is {shape}. Drop head=.")
        return True
    if options["head"] or options["version"] or options["layout"] == "columns" or head.shape[1] < 6:
        return False
    has_classes = bool((np.abs(head[:, 5] - np.rint(head[:, 5])) < 1e-3).all())
    # In a raw head these are a center and a size, and few boxes are wider than they are far from the edge.
    has_corners = np.count_nonzero((head[:, 2:4] >= head[:, :2]).all(axis=1)) >= 0.75 * len(head)
    if head.shape[1] == 6 and has_classes and has_corners:
        return True
    is_short_list = head.shape[1] <= len(head) <= _MOST_FINAL_BOXES and len(head) % _CELLS != 0
    if not is_short_list or options["layout"]:
        return False
    if head.shape[1] == 6:
        raise InputError(
            f"A YOLO head of {shape} is as short as a list of final boxes, but its rows are not x1, y1, x2, y2, score "
            "and a whole class. Say what it is: head=end-to-end, or head=raw for centers, sizes and scores."
        )
    if has_classes:
        raise InputError(
            f"A YOLO head of {shape} looks like an end-to-end head with {_extras(head.shape[1] - 6)} beside each box, "
            f"which --postprocess yolo does not read. {OTHER_CURE} If it holds only raw scores, add head=raw."
        )
    return False


def version_of(candidates: Array, options: Mapping[str, Any], *, in_rows: bool) -> str:
    """Of a raw head, with a row per candidate. Values can refuse a head, but only its shape says how it is read."""
    count, width = candidates.shape
    shape = format_shape((count, width) if in_rows else (width, count))
    version: str = options["version"] or _likely_version(count, width, in_rows=in_rows)
    first = 5 if version == "5" else 4
    if width <= first:
        raise InputError(f"A YOLO head of {shape} has no room for a class. Check version= and layout=.")
    classes = options["classes"]
    if classes is None:
        _check_scores(candidates[:, 4:], version, shape)
    elif width - 4 == classes + 1 and not options["version"] and not (in_rows and version == "5"):
        raise InputError(
            f"A YOLO head of {shape} holds one value more than a box and {counted(classes, 'class')}: the angle of an "
            f"oriented head, which --postprocess yolo does not read. {OTHER_CURE} If it is objectness, add version=5."
        )
    elif width - first != classes:
        more = width - first - classes
        rest = f"The rest may be {_extras(more)}, which --postprocess yolo does not read. {OTHER_CURE} " * (more > 0)
        raise InputError(
            f"A YOLOv{version} head of {shape} has room for {counted(width - first, 'class')}, and the model has "
            f"{classes:,}. {rest}If that number or the version is wrong, add classes=N or version=5 or version=8."
        )
    return version


def _likely_version(count: int, width: int, *, in_rows: bool) -> str:
    if width == 5 or (count % _CELLS == 0 and count % (_CELLS * _ANCHORS) != 0):
        return "8"
    return _COCO_VERSIONS.get(width, "5" if in_rows else "8")


def _check_scores(values: Array, version: str, shape: str) -> None:
    """Every kind of head begins with a score. Where even that is amiss, the head is broken, and not another kind."""
    is_other = np.count_nonzero(np.abs(values - 0.5) > 0.52, axis=0) > _STRAY_SHARE * len(values)
    if version == "8" and len(values) >= _AMPLE_CANDIDATES:  # v5's class scores mean nothing on the background
        is_other |= np.count_nonzero(values > _BACKGROUND_SCORE, axis=0) > len(values) / 2
    if is_other[0] or not is_other.any():
        return
    more = len(is_other) - int(is_other.argmax())
    raise InputError(
        f"A YOLO head of {shape} holds more than class scores: {counted(more, 'value')} at the end of each candidate "
        f"may be {_extras(more)}, which --postprocess yolo does not read. {OTHER_CURE} "
        f"If it holds only scores, add classes={len(is_other) - (version == '5')}."
    )


def _extras(count: int) -> str:
    tasks = {1: ["obb"], _MASK_COEFFICIENTS: ["segment"]}.get(
        count, ["pose"] if count % 17 == 0 else ["pose", "segment"]
    )
    return " or ".join(f"{OTHER_HEADS[task][1]} of {OTHER_HEADS[task][0]}" for task in tasks)
