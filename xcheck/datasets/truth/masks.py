"""A folder of mask images, in which each pixel is the number of its class."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xcheck.datasets.images import decode
from xcheck.datasets.truth.annotations import Annotations, without_suffix
from xcheck.formats.files import open_binary
from xcheck.formats.kinds import IMAGE_SUFFIXES
from xcheck.records.errors import InputError
from xcheck.records.truth import FrameTruth, Size

_ENDING = re.compile(r"[_.-](mask|label|gt|seg|segmentation)$", re.IGNORECASE)
_CURE = "Save each mask as a gray or palette PNG whose values are the classes' numbers."


class MaskAnnotations(Annotations):
    kind = "pixels"

    def __init__(self, path: Path, files: Sequence[str]) -> None:
        self.path, self.images, self.categories = path, files, {}

    @classmethod
    def among(cls, folder: Path, files: Sequence[str]) -> "MaskAnnotations | None":
        images = [file for file in files if Path(file).suffix.lower() in IMAGE_SUFFIXES]
        return cls(folder, images) if images else None

    def by_frame(self, frames: Sequence[str]) -> dict[str, int]:
        """A mask has its frame's name, perhaps with an ending such as `_mask`."""
        shortened = MaskAnnotations(self.path, [_ENDING.sub("", without_suffix(name)) + ".png" for name in self.images])
        return super().by_frame(frames) or Annotations.by_frame(shortened, frames)

    def read(self, image: int | None, size: Size | None) -> FrameTruth | None:
        if image is None:
            return None
        path = self.path / self.images[image]
        with open_binary(path) as file:
            mask = decode(file.read(), str(path))
        if mask.format == "JPEG":
            raise InputError(f"The mask {path} is a JPEG, which does not keep its values. {_CURE}")
        ids = np.asarray(mask)
        if ids.ndim == 3:
            colors = ids[..., : 3 if ids.shape[2] >= 3 else 1]  # without any alpha
            if (colors != colors[..., :1]).any():
                raise InputError(f"The mask {path} holds colors, which do not say what their classes are. {_CURE}")
            ids = colors[..., 0]
        if (ids != ids.astype(np.uint16)).any():
            raise InputError(f"The mask {path} holds values that are not whole, or not from 0 to 65,535. {_CURE}")
        return FrameTruth.of_mask(ids)
