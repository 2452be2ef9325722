"""`--postprocess yolo`: decodes a YOLO head and suppresses overlapping boxes."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from xcheck.checks.detection.boxes import overlaps
from xcheck.checks.detection.heads import END_TO_END, is_end_to_end, version_of
from xcheck.records.errors import InputError, note, some, warn
from xcheck.records.options import Option, parse_options
from xcheck.records.tensors import Array, Tensors, format_shape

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
)
_ALIASES = {"confidence": "conf"}
_MOST_CANDIDATES = 30_000


def is_yolo(spec: str | None) -> bool:
    return (spec or "").partition(",")[0].strip().lower() == NAME


def recorded_options(spec: str | None) -> Mapping[str, Any]:
    """The settings in a record's postprocessing; none if that is not this one."""
    return _parse(spec) if spec and is_yolo(spec) else {}


class Decoder:
    """Gives rows of x1, y1, x2, y2, score and class, in the head's own units."""

    def __init__(self, spec: str, classes: int | None = None) -> None:
        """`classes` is their number, where that is known from elsewhere."""
        self.options = dict(_parse(spec))
        self.options["classes"] = self.options["classes"] or classes
        self._said: set[str] = set()
        self._lock = threading.Lock()

    @property
    def spec(self) -> str:
        """The same text for the same settings."""
        return ",".join([NAME, *(f"{key}={value}" for key, value in self.options.items() if value is not None)])

    def __call__(self, outputs: Tensors) -> Tensors:
        head = self._head(outputs)
        if not np.isfinite(head).all():  # a threshold would drop NaN, and hide it
            return {OUTPUT: np.full((1, 6), np.nan, np.float32)}
        rows = self._best(head) if is_end_to_end(head, self.options) else self._decode(head)
        return {OUTPUT: rows.astype(np.float32)}

    def _best(self, rows: Array) -> Array:
        return np.asarray(rows[self._ranked(rows[:, 4])[: self.options["max-det"]]])

    def _ranked(self, scores: Array) -> Array:
        """The places of the scores that are kept, best first."""
        kept = np.flatnonzero((scores >= self.options["conf"]) & (scores > 0))
        return kept[np.argsort(-scores[kept], kind="stable")]

    def _decode(self, head: Array) -> Array:
        candidates, version = self._candidates(head)
        if np.abs(candidates[:, 4:] - 0.5).max(initial=0) > 0.6 and self._is_new("range"):
            warn("The YOLO head has scores outside 0 to 1. Check its layout, its scale and its final sigmoid.")
        per_class = candidates[:, 5:] * candidates[:, 4:5] if version == "5" else candidates[:, 4:]
        scores = per_class.max(axis=1)
        kept = self._ranked(scores)[:_MOST_CANDIDATES]
        centers, halves = candidates[kept, :2], candidates[kept, 2:4] / 2
        rows = np.column_stack([centers - halves, centers + halves, scores[kept], per_class[kept].argmax(axis=1)])
        return self._suppress(rows)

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

    def _candidates(self, head: Array) -> tuple[Array, str]:
        """One row each, and the version."""
        shape = format_shape(head.shape)
        if head.shape[0] == head.shape[1] and not self.options["layout"]:
            raise InputError(f"A YOLO head of {shape} could be read either way. Add layout=rows or layout=columns.")
        in_rows = self.options["layout"] == "rows" if self.options["layout"] else head.shape[0] > head.shape[1]
        candidates = head if in_rows else head.T
        version = version_of(candidates, self.options, in_rows=in_rows)
        classes = candidates.shape[1] - (5 if version == "5" else 4)
        if not self.options["version"] and self._is_new(shape):
            note(
                f"The head of {shape} was read as YOLOv{version}'s: {classes:,} classes, "
                f"{'with' if version == '5' else 'without'} objectness. If it is not, add version=5 or version=8."
            )
        return candidates, version

    def _suppress(self, rows: Array) -> Array:
        kept: list[Array] = []
        while len(rows) and len(kept) < self.options["max-det"]:
            best, rows = rows[0], rows[1:]
            kept.append(best)
            rivals = np.flatnonzero((rows[:, 5] == best[5]) | bool(self.options["agnostic"]))
            rows = np.delete(rows, rivals[overlaps(best[None, :4], rows[rivals, :4])[0] > self.options["iou"]], axis=0)
        return np.array(kept).reshape(-1, 6)

    def _is_new(self, topic: str) -> bool:
        with self._lock:
            is_new = topic not in self._said
            self._said.add(topic)
        return is_new


def _parse(spec: str) -> Mapping[str, Any]:
    given = {}
    for setting in filter(str.strip, spec.split(",")[1:]):
        key, separator, value = (part.strip() for part in setting.partition("="))
        if not separator:
            raise InputError(f"--postprocess yolo takes KEY=VALUE, not {setting!r}. For example: yolo,conf=0.4.")
        given[_ALIASES.get(key.lower(), key)] = value.lower().removeprefix("v") if key.lower() == "version" else value
    options = parse_options(OPTIONS, given, "--postprocess yolo")
    for key in ("conf", "iou"):
        if options[key] > 1:
            raise InputError(f"Option {key} of --postprocess yolo must be between 0 and 1, not {options[key]:g}.")
    return options
