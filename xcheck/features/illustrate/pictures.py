"""Pictures of a comparison's flagged frames: what went in, and where the outputs differ. No hook is ever run."""

import io
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from xcheck.datasets.thumbnails import thumbnail
from xcheck.engine.replay import RecordedFrames, borrowed_data
from xcheck.features.compare.result import Comparison, FlaggedFrame
from xcheck.records.errors import XcheckError
from xcheck.records.tensors import Array
from xcheck.store.repo import Repo
from xcheck.tasks.maps import class_colors, heat_colors, largest_errors, sample_down
from xcheck.tasks.pairing import OutputPair, pair_outputs
from xcheck.tasks.segmentation.class_maps import holds_pixels, map_form, pixel_shape

_SIDES = {"classification": 160, "embedding": 160}
_LARGE_SIDE, _MAP_SIDE = 288, 160
_SHARP_PIXELS = 64 * 64  # smaller pictures are kept exact, and shown with square pixels
_OUTPUT_BYTES = 512 * 2**20  # read for difference maps
_MOST_CLASSES = 10


@dataclass(frozen=True)
class Picture:
    caption: str
    format: str
    content: bytes
    size: tuple[int, int]
    extent: tuple[int, int] | None = None  # of a thumbnail: its width and height in the model's pixels


def recorded_frames(store: Repo, result: Comparison) -> tuple[RecordedFrames, int] | None:
    """The inputs, and which side's positions they have: the reference's, unless only the port knows its data."""
    for side, experiment in enumerate((result.a, result.b)):
        if result.data or experiment.provenance.data:
            with warnings.catch_warnings(action="ignore"):  # `run` has given them
                return RecordedFrames(store, experiment, result.data or borrowed_data(result.a, result.b)), side
    return None


class Pictures:
    """Whatever keeps a picture from being made is added to `notes`, and costs only that picture."""

    def __init__(self, result: Comparison, notes: list[str], *, inputs: bool) -> None:
        self._result, self._notes, self._held = result, notes, ExitStack()
        self._frames: tuple[RecordedFrames, int] | None = None
        self._pairs: list[OutputPair] = []
        self._room, self._has_failed = _OUTPUT_BYTES, False
        self.changed_classes: list[int] = []  # in the last segmentation that was drawn
        if not inputs:
            notes.append("There are no thumbnails: the inputs were left out.")
        try:
            self._open(inputs)
        except (XcheckError, OSError) as error:
            notes.append(f"There are no thumbnails: the inputs have moved, or cannot be read. {error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def thumbnail(self, frame: FlaggedFrame) -> Picture | None:
        if self._frames is None:
            return None
        (source, side), result = self._frames, self._result
        made = (result.a, result.b)[side].provenance
        try:
            found = thumbnail(source.read(frame.positions[side]), made, _SIDES.get(result.task, _LARGE_SIDE))
        except (XcheckError, OSError) as error:
            if not self._has_failed:
                self._notes.append(f"Inputs that have changed or cannot be read have no thumbnails. {error}")
            self._has_failed = True
            return None
        if found and not found.is_as_fed and result.task == "detection":
            self._note("The preprocessing is unknown, so boxes are drawn as if the model had seen each image whole.")
        return found and _encoded("input", found.image, found.extent)

    def maps(self, frame: FlaggedFrame) -> list[Picture]:
        """Of the first output that the frame's evidence names."""
        self.changed_classes = []
        pair = next((pair for pair in self._pairs if pair[0].name in frame.details), None)
        if pair is None:
            return []
        if self._room < 0:
            self._note("The outputs are large, so only the worst frames have difference maps.")
            return []
        try:
            a, b = (
                np.asarray(reader.output(spec.name, np.array([position]))[0])
                for reader, spec, position in zip(self._readers, pair, frame.positions)
            )
            self._room -= a.nbytes + b.nbytes
            with np.errstate(all="ignore"):
                return self._class_maps(pair, a, b) if self._result.task == "segmentation" else self._heat(pair, a, b)
        except XcheckError as error:
            self._note(f"Difference maps are missing. {error}")
            return []

    def _open(self, inputs: bool) -> None:
        result = self._result
        store = self._held.enter_context(Repo(result.repo))
        self._readers = store.reader(result.a), store.reader(result.b, result.repeat)
        if result.task in ("tensor", "segmentation") and result.a.has_outputs and result.b.has_outputs:
            self._pairs = pair_outputs(result.a, result.b, result.criteria).pairs
        if inputs:
            self._frames = recorded_frames(store, result)
            if self._frames is None:
                self._note("There are no thumbnails: the records do not say where their inputs are. --data names them.")

    def _heat(self, pair: OutputPair, a: Array, b: Array) -> list[Picture]:
        if a.size != b.size or a.size < 2:
            return []
        if self._result.criteria.mask:
            self._note("Difference maps include the positions that --mask leaves out.")
        errors, axes = largest_errors(pair[0].dequantize(a), pair[1].dequantize(b.reshape(a.shape)), _MAP_SIDE)
        colors, peak = heat_colors(errors)
        scale = f"white is {peak:.3g}" + ", cyan is not finite" * (not np.isfinite(errors).all())
        return [_map(f"Difference in {pair[0].name}, {axes}: black is 0, {scale}", colors)]

    def _class_maps(self, pair: OutputPair, a: Array, b: Array) -> list[Picture]:
        result = self._result
        if not all(map(holds_pixels, pair)):
            return []
        count = len(result.a.class_names or result.b.class_names)
        map_a, map_b = (
            np.atleast_2d(map_form(spec, [values], count, pixel_shape(other)).classes(np.nan_to_num(values)))
            for spec, other, values in zip(pair, pair[::-1], (a, b))
        )
        if map_a.shape != map_b.shape:
            return []
        differs = map_a != map_b
        classes, counts = np.unique(np.concatenate([map_a[differs], map_b[differs]]), return_counts=True)
        self.changed_classes = classes[np.argsort(-counts)[:_MOST_CLASSES]].tolist()
        # Of a volume, the slice that differs the most.
        planes = [values.reshape(-1, *values.shape[-2:]) for values in (map_a, map_b, differs)]
        map_a, map_b, differs = (values[planes[2].sum(axis=(1, 2)).argmax()] for values in planes)
        colors, _ = heat_colors(largest_errors(differs * 1.0, np.zeros(differs.shape), _MAP_SIDE)[0])
        return [
            _map("white where they differ", colors),
            _map(result.a.label, class_colors(sample_down(map_a, _MAP_SIDE))),
            _map(result.b.label, class_colors(sample_down(map_b, _MAP_SIDE))),
        ]

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)


def _map(caption: str, colors: Array) -> Picture:
    return _encoded(caption, Image.fromarray(colors).convert("P", palette=Image.Palette.ADAPTIVE), None)


def _encoded(caption: str, image: Image.Image, extent: tuple[int, int] | None) -> Picture:
    format = "jpeg" if extent and image.width * image.height > _SHARP_PIXELS else "png"
    content = io.BytesIO()
    image.save(content, format, quality=72)
    return Picture(caption, format, content.getvalue(), image.size, extent)
