"""`--postprocess yolo`: tells which kind of head a tensor is, decodes it and suppresses overlaps."""

import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.numerics.boxes import suppressed
from xcheck.records.errors import InputError, counted, note, some, warn
from xcheck.records.experiment import Experiment
from xcheck.records.options import Option, parse_options, parse_pairs
from xcheck.records.tensors import Array, Tensors, format_shape
from xcheck.tasks.detection.yolo_extras import COCO_POSE, MASK_COEFFICIENTS, Extras, prototypes_among

END_TO_END = "end-to-end"
_UNREAD_CURE = "Compare it undecoded, with --postprocess none --task tensor, or use --postprocess file.py:function."
_ORIENTED = f"the angle of an oriented head, which --postprocess yolo does not read. {_UNREAD_CURE}"
# Strides of 8, 16 and 32 give 16 + 4 + 1 cells per 32 x 32 pixels, and v5 has three anchors in each.
_CELLS, _ANCHORS = 21, 3
_COCO_VERSIONS = {85: "5", 84: "8"}
_MOST_FINAL_BOXES = 1000
_LARGEST_SHARE = 2.0  # corners beyond this are pixels
_AMPLE_CANDIDATES = 100
_BACKGROUND_SCORE = 0.15  # most candidates lie on the background, so no class has a median above this
_STRAY_SHARE = 0.05
NAME, OUTPUT = "yolo", "detections"
OPTIONS = (
    Option("conf", "The lowest score that is kept.", float, 0.25, minimum=0),
    Option(
        "iou", "A box that overlaps a better one of its class by more than this is dropped.", float, 0.45, minimum=0
    ),
    Option("max-det", "The most boxes per frame.", int, 300, minimum=1),
    Option("agnostic", "Suppress across classes too.", bool),
    Option("version", "5 for a head with objectness (v5 to v7), 8 for one without (v8, v9, 11).", choices=("5", "8")),
    Option("layout", "Whether each candidate is a row or a column.", choices=("rows", "columns")),
    Option("output", "The output that holds the head, if there are several."),
    Option("head", "Candidates to decode, or final rows of corners, score and class.", choices=("raw", END_TO_END)),
    Option("classes", "How many classes the model has.", int, minimum=1),
    Option("keypoints", "How many keypoints a pose head has.", int, minimum=1),
    Option("keypoint-values", "3 for x, y and a score, which is the default; 2 for x and y.", choices=("2", "3")),
)
_MOST_CANDIDATES = 30_000


def is_end_to_end(head: Array, options: Mapping[str, Any], extras: int) -> bool:
    """Whether it holds final rows of x1, y1, x2, y2, score and class, and then so many other values."""
    shape, width = format_shape(head.shape), 6 + extras
    if options["head"] == END_TO_END:
        if head.shape[1] != width:
            raise InputError(
                f"An end-to-end YOLO head has rows of {width} values, and this one is {shape}. Drop head=."
            )
        return True
    if options["head"] or options["version"] or options["layout"] == "columns" or head.shape[1] < width:
        return False
    has_classes = _has_whole_classes(head)
    # In a raw head these are a center and a size, and few boxes are wider than they are far from the edge.
    has_corners = np.count_nonzero((head[:, 2:4] >= head[:, :2]).all(axis=1)) >= 0.75 * len(head)
    if head.shape[1] == width and has_classes and has_corners:
        return True
    is_short_list = head.shape[1] <= len(head) <= _MOST_FINAL_BOXES and len(head) % _CELLS != 0
    if not is_short_list or options["layout"]:
        return False
    if head.shape[1] == width:
        raise InputError(
            f"A YOLO head of {shape} is as short as a list of final boxes, but its rows are not x1, y1, x2, y2, score "
            "and a whole class. Say what it is: head=end-to-end, or head=raw for centers, sizes and scores."
        )
    if has_classes:
        raise InputError(
            f"A YOLO head of {shape} looks like an end-to-end head, with more beside each box: "
            f"{_extras(head.shape[1] - 6)} If it holds only raw scores, add head=raw."
        )
    return False


def version_of(candidates: Array, options: Mapping[str, Any], extras: int, *, in_rows: bool) -> str:
    """Of a raw head, with a row per candidate. Values can refuse a head, but only its shape says how it is read."""
    count, width = candidates.shape
    shape = format_shape((count, width) if in_rows else (width, count))
    width -= extras
    version: str = options["version"] or _likely_version(count, width, in_rows=in_rows)
    first = 5 if version == "5" else 4
    if width <= first:
        raise InputError(f"A YOLO head of {shape} has no room for a class. Check version=, layout= and keypoints=.")
    classes = options["classes"]
    if classes is None:
        if more := _count_extras(candidates[:, 4:width], version):
            raise InputError(
                f"A YOLO head of {shape} holds more than class scores: {counted(more + extras, 'value')} at the end of "
                f"each candidate may be {_extras(more + extras)} If it holds only scores, add classes={width - first}."
            )
    elif width - 4 == classes + 1 and not options["version"] and not (in_rows and version == "5"):
        raise InputError(
            f"A YOLO head of {shape} holds one value more than a box and {counted(classes, 'class')}: "
            f"{_ORIENTED} If it is objectness, add version=5."
        )
    elif width - first != classes:
        more = width - first - classes
        rest = f"The rest may be {_extras(more + extras)} " if more > 0 else ""
        raise InputError(
            f"A YOLOv{version} head of {shape} has room for {counted(width - first, 'class')}, and the model has "
            f"{classes:,}. {rest}If that number or the version is wrong, add classes=N or version=5 or version=8."
        )
    return version


def _likely_version(count: int, width: int, *, in_rows: bool) -> str:
    if width == 5 or (count % _CELLS == 0 and count % (_CELLS * _ANCHORS) != 0):
        return "8"
    return _COCO_VERSIONS.get(width, "5" if in_rows else "8")


def _count_extras(values: Array, version: str) -> int:
    """How many of the values after a box cannot be scores. If even the first cannot, the head is only broken."""
    is_other = np.count_nonzero(np.abs(values - 0.5) > 0.52, axis=0) > _STRAY_SHARE * len(values)
    if version == "8" and len(values) >= _AMPLE_CANDIDATES:  # v5's class scores mean nothing on the background
        is_other |= np.count_nonzero(values > _BACKGROUND_SCORE, axis=0) > len(values) / 2
    return 0 if is_other[0] or not is_other.any() else len(is_other) - int(is_other.argmax())


def _extras(count: int) -> str:
    """What so many values may be, and the cure."""
    if count == 1:
        return _ORIENTED
    if count == MASK_COEFFICIENTS:
        return "the coefficients of a mask head. Give the output with its prototypes too."
    keys = f"={count // 3}" if count % 3 == 0 else f"={count // 2},keypoint-values=2" if count % 2 == 0 else "=N"
    return f"the keypoints of a pose head. If so, add keypoints{keys}."


def _has_cocos_joints(head: Array, options: Mapping[str, Any]) -> bool:
    """Whether a head that nothing else describes has just their number of values after its scores."""
    more, in_rows = math.prod(COCO_POSE), _is_in_rows(head.shape, options)
    candidates = head if in_rows else head.T
    count, width = candidates.shape
    if width <= 4 + more:
        return False
    if in_rows and width == 6 + more and count <= _MOST_FINAL_BOXES and _has_whole_classes(head):
        return True
    version = options["version"] or _likely_version(count, width, in_rows=in_rows)
    if options["classes"]:
        return bool(width == (5 if version == "5" else 4) + options["classes"] + more)
    return _count_extras(candidates[:, 4:], version) == more


def _is_in_rows(shape: Sequence[int], options: Mapping[str, Any]) -> bool:
    return bool(options["layout"] == "rows" if options["layout"] else shape[0] > shape[1])


def _has_whole_classes(head: Array) -> bool:
    return bool((np.abs(head[:, 5] - np.rint(head[:, 5])) < 1e-3).all())


def decoder_for(spec: str, model: Path | None, classes: int | None) -> "YoloDecoder":
    """What the model's metadata, or else the number of class names, tells of the head goes into its spec."""
    from xcheck.graphs.metadata import Metadata, read_metadata

    metadata = read_metadata(model) if model else Metadata()
    if metadata.yolo_task == "obb":
        raise InputError(f"The model's metadata says that each box has {_ORIENTED}")
    return YoloDecoder(spec, metadata.classes or classes, metadata.joints)


def recorded_options(spec: str | None) -> Mapping[str, Any]:
    """The settings in a record's postprocessing; none if that is not this one."""
    return _parse(spec) if spec and spec.partition(",")[0] == NAME else {}


def class_count(experiment: Experiment) -> int | None:
    """What the settings or the shape of a raw head say, where this decoder made the boxes."""
    options, raw = recorded_options(experiment.provenance.postprocess), experiment.provenance.raw_outputs
    if not options or options["classes"]:
        return options.get("classes")
    sizes = [size for size in raw[0].shape if size != 1] if len(raw) == len(experiment.outputs) == 1 else []
    if len(sizes) != 2 or None in sizes or sizes[1] == 6 or options["head"] == END_TO_END:
        return None
    rows, columns = (size or 0 for size in sizes)
    in_rows = _is_in_rows((rows, columns), options)
    count, width = (rows, columns) if in_rows else (columns, rows)
    return width - (5 if (options["version"] or _likely_version(count, width, in_rows=in_rows)) == "5" else 4)


class YoloDecoder:
    """Gives rows of x1, y1, x2, y2, score and class, in the head's own units, and each one's keypoints or mask."""

    def __init__(self, spec: str, classes: int | None = None, joints: tuple[int, int] | None = None) -> None:
        """`classes` and `joints` are their numbers, where those are known from elsewhere."""
        self.options = dict(_parse(spec))
        self.options["classes"] = self.options["classes"] or classes
        if joints and not self.options["keypoints"]:
            self.options |= {"keypoints": joints[0], "keypoint-values": str(joints[1])}
        self._has_cocos_joints: bool | None = None
        self._said: set[str] = set()
        self._lock = threading.Lock()

    @property
    def spec(self) -> str:
        """The same text for the same settings."""
        return ",".join([NAME, *(f"{key}={value}" for key, value in self.options.items() if value is not None)])

    def __call__(self, outputs: Tensors) -> Tensors:
        name, prototypes = prototypes_among(outputs) or (None, None)
        head = self._head({key: values for key, values in outputs.items() if key != name})
        extras = self._extras(head, prototypes)
        if not (np.isfinite(head).all() and (prototypes is None or np.isfinite(prototypes).all())):
            rows = np.full((1, 6 + extras.width), np.nan)  # a threshold would drop NaN, and hide it
        elif is_end_to_end(head, self.options, extras.width):
            rows = self._best(head)
        else:
            rows = self._decode(head, extras.width)
        are_shares = prototypes is not None and rows[:, :4].max(initial=0) <= _LARGEST_SHARE
        return {OUTPUT: rows[:, :6].astype(np.float32), **extras.outputs(rows, are_shares=bool(are_shares))}

    def _extras(self, head: Array, prototypes: Array | None) -> Extras:
        """The first frame settles a doubt, since all frames must give the same outputs."""
        declared = Extras.declared(self.options, prototypes)
        if declared.width:
            return declared
        with self._lock:
            if self._has_cocos_joints is None:
                self._has_cocos_joints = _has_cocos_joints(head, self.options)
        if self._has_cocos_joints and self._is_new("joints"):
            note("The head was read as a pose head of 17 keypoints. If it is not, add keypoints=N or classes=N.")
        return Extras(COCO_POSE) if self._has_cocos_joints else declared

    def _best(self, rows: Array) -> Array:
        return np.asarray(rows[self._ranked(rows[:, 4])[: self.options["max-det"]]])

    def _ranked(self, scores: Array) -> Array:
        """The places of the scores that are kept, best first."""
        kept = np.flatnonzero((scores >= self.options["conf"]) & (scores > 0))
        return kept[np.argsort(-scores[kept], kind="stable")]

    def _decode(self, head: Array, extras: int) -> Array:
        whole, version = self._candidates(head, extras)
        candidates, others = np.split(whole, [whole.shape[1] - extras], axis=1)
        if np.abs(candidates[:, 4:] - 0.5).max(initial=0) > 0.6 and self._is_new("range"):
            warn("The YOLO head has scores outside 0 to 1. Check its layout, its scale and its final sigmoid.")
        per_class = candidates[:, 5:] * candidates[:, 4:5] if version == "5" else candidates[:, 4:]
        scores = per_class.max(axis=1)
        kept = self._ranked(scores)[:_MOST_CANDIDATES]
        centers, halves = candidates[kept, :2], candidates[kept, 2:4] / 2
        classes = per_class[kept].argmax(axis=1)
        rows = np.column_stack([centers - halves, centers + halves, scores[kept], classes, others[kept]])
        return suppressed(
            rows, self.options["iou"], self.options["max-det"], across_classes=bool(self.options["agnostic"])
        )

    def _head(self, outputs: Tensors) -> Array:
        name = self.options["output"] or (next(iter(outputs)) if len(outputs) == 1 else None)
        if name not in outputs:
            raise InputError(f"--postprocess yolo needs one head, of {some(outputs)}. Name it: yolo,output=NAME.")
        head = np.asarray(outputs[name], np.float32)
        if head.ndim < 2 or head.size != head.shape[-2] * head.shape[-1]:
            raise InputError(
                f"--postprocess yolo needs a head of N x (5 + classes) or (4 + classes) x N, and {name} is "
                f"{format_shape(head.shape)}. Export it with its decoding, or use --postprocess file.py:function."
            )
        return head.reshape(head.shape[-2:])

    def _candidates(self, head: Array, extras: int) -> tuple[Array, str]:
        """One row each, and the version."""
        shape = format_shape(head.shape)
        if head.shape[0] == head.shape[1] and not self.options["layout"]:
            raise InputError(f"A YOLO head of {shape} could be read either way. Add layout=rows or layout=columns.")
        in_rows = _is_in_rows(head.shape, self.options)
        candidates = head if in_rows else head.T
        version = version_of(candidates, self.options, extras, in_rows=in_rows)
        classes = candidates.shape[1] - extras - (5 if version == "5" else 4)
        if not self.options["version"] and self._is_new(shape):
            note(
                f"The head of {shape} was read as YOLOv{version}'s: {classes:,} classes, "
                f"{'with' if version == '5' else 'without'} objectness. If it is not, add version=5 or version=8."
            )
        return candidates, version

    def _is_new(self, topic: str) -> bool:
        with self._lock:
            is_new = topic not in self._said
            self._said.add(topic)
        return is_new


def _parse(spec: str) -> Mapping[str, Any]:
    settings = [setting for setting in spec.split(",")[1:] if setting.strip()]
    given = {key: value.strip() for key, value in parse_pairs(settings, "--postprocess yolo").items()}
    options = parse_options(OPTIONS, given, "--postprocess yolo")
    for key in ("conf", "iou"):
        if options[key] > 1:
            raise InputError(f"Option {key} of --postprocess yolo must be between 0 and 1, not {options[key]:g}.")
    return options
