"""A card for each flagged frame: its picture, and what each side made of it."""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import Any

from xcheck.features.compare.result import Comparison, FlaggedFrame
from xcheck.features.compare.view import class_label
from xcheck.features.illustrate.pictures import Picture, Pictures
from xcheck.records.evidence import Prediction
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Box, Card, Gallery, Panel
from xcheck.reports.words import MISSING

_MOST_CLASSES, _MOST_LINES, _MOST_BOXES = 10, 6, 50
_HARMLESS = ("matched", "crossed")
_NAME_WIDTH, _NAME_HEIGHT = 0.35, 0.08  # of a status, as shares of a picture
_BLANK_SIZE = (240, 240)
_LARGEST_SHARE = 2.0  # corners beyond this are pixels


def gallery(result: Comparison, frames: Sequence[FlaggedFrame], *, inputs: bool = True) -> Gallery:
    notes: list[str] = []
    return Gallery(_cards(result, frames, inputs, notes), result.frames["flagged"], notes)


def class_title(index: int, name: str | None) -> str:
    """A page has room for a whole name, though not for a synset's list of synonyms."""
    return name if name and ", " not in name else class_label(index, name)


def _cards(result: Comparison, frames: Sequence[FlaggedFrame], inputs: bool, notes: list[str]) -> Iterator[Card]:
    with Pictures(result, notes, inputs=inputs) as pictures:
        for frame in frames:
            thumbnail = pictures.thumbnail(frame)
            if "boxes_a" in frame.details and result.task == "detection":
                panels = _box_panels(result, frame, thumbnail)
            else:
                panels = [_panel(picture) for picture in (thumbnail, *pictures.maps(frame)) if picture]
            label = class_title(frame.label, frame.label_name) if frame.label is not None and frame.a else None
            hidden = len(frame.lines) - _MOST_LINES
            lines = [*frame.lines[:_MOST_LINES], *[f"... {hidden:,} more"] * (hidden > 0)]
            classes = list(dict.fromkeys([*filter(None, [label]), *_classes(result, frame, pictures)]))
            yield Card(frame.frame, frame.kinds, frame.distance, label, classes, panels, _scores(result, frame), lines)


def _classes(result: Comparison, frame: FlaggedFrame, pictures: Pictures) -> list[str]:
    if result.task == "detection":
        boxes = [box for side in ("boxes_a", "boxes_b") for box in frame.details.get(side, ())]
        return [_box_class(box) for box in boxes if box["status"] not in _HARMLESS][:_MOST_BOXES]
    named = [class_title(index, result.a.class_name(index)) for index in pictures.changed_classes]
    return [class_title(side[0].index, side[0].name) for side in (frame.a, frame.b) if side] + named


def _scores(result: Comparison, frame: FlaggedFrame) -> Bars | None:
    """A row for each class in either list, with the two first classes on top."""
    lists = [{entry.index: (rank, entry) for rank, entry in enumerate(side, 1)} for side in (frame.a, frame.b)]
    ranked = sorted((found for side in lists for found in side.values()), key=lambda found: found[0])
    entries = {entry.index: entry for _, entry in ranked}
    rows = [
        BarRow(
            class_title(index, entry.name),
            [_bar(side.get(index), style) for side, style in zip(lists, "ab")],
            is_marked=index == frame.label,
        )
        for index, entry in list(entries.items())[:_MOST_CLASSES]
    ]
    hidden = len(entries) - len(rows)
    header = ("class", result.a.label, result.b.label)
    return Bars(header, rows, caption=f"... {hidden:,} more" if hidden else "") if rows else None


def _bar(found: tuple[int, Prediction] | None, style: str) -> Bar:
    if found is None:
        return Bar(None, MISSING)
    rank, probability = found[0], found[1].probability
    if probability is None:
        return Bar(None, f"rank {rank}")
    return Bar(min(max(probability, 0), 1) if math.isfinite(probability) else None, f"{probability:.3f}", style)


def _panel(picture: Picture) -> Panel:
    return Panel(picture.caption, picture.size, _uri(picture), is_thumbnail=picture.extent is not None)


def _uri(picture: Picture) -> str:
    return f"data:image/{picture.format};base64,{base64.b64encode(picture.content).decode()}"


def _box_panels(result: Comparison, frame: FlaggedFrame, picture: Picture | None) -> list[Panel]:
    sides = [
        [box for box in frame.details[key] if all(map(math.isfinite, box["box"]))] for key in ("boxes_a", "boxes_b")
    ]
    reach = max((corner for boxes in sides for box in boxes for corner in box["box"]), default=0)
    extent = (1, 1) if reach <= _LARGEST_SHARE else (picture and picture.extent) or (1.05 * reach, 1.05 * reach)
    size, source = (picture.size, _uri(picture)) if picture else (_BLANK_SIZE, None)
    return [Panel(side.label, size, source, _boxes(boxes, extent)) for side, boxes in zip((result.a, result.b), sides)]


def _boxes(found: list[dict[str, Any]], extent: tuple[float, float]) -> list[Box]:
    """Those that matter most come last, and so are drawn on top."""
    boxes: list[Box] = []
    for box in sorted(found, key=lambda box: box["status"] in _HARMLESS)[:_MOST_BOXES]:
        x1, y1, x2, y2 = (min(max(corner / size, 0), 1) for corner, size in zip(box["box"], extent * 2))
        x, y, is_flagged = min(x1, x2), min(y1, y2), box["status"] not in _HARMLESS
        is_crowded = any(b.is_named and abs(b.x - x) < _NAME_WIDTH and abs(b.y - y) < _NAME_HEIGHT for b in boxes)
        label, is_named = f"{_box_class(box)} {box['score']:.2f}", is_flagged and not is_crowded
        boxes.append(Box(x, y, abs(x2 - x1), abs(y2 - y1), label, box["status"], is_flagged, is_named))
    return boxes[::-1]


def _box_class(box: dict[str, Any]) -> str:
    return class_title(box["class"], box["name"])
