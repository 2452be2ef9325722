"""What a YOLO head may hold after its class scores: keypoints, or the coefficients of a mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xcheck.records.tensors import Array, Tensors
from xcheck.tasks.detection.parts import KEYPOINTS, MASKS

MASK_COEFFICIENTS = 32
COCO_POSE = (17, 3)
_PROTOTYPE_STRIDE = 4


@dataclass(frozen=True)
class Extras:
    joints: tuple[int, int] | None = None  # how many, and the values of each
    prototypes: Array | None = None  # coefficients x height x width

    @classmethod
    def declared(cls, options: Mapping[str, Any], prototypes: Array | None) -> "Extras":
        count = options["keypoints"]
        return cls((count, int(options["keypoint-values"] or 3))) if count else cls(None, prototypes)

    @property
    def width(self) -> int:
        return self.joints[0] * self.joints[1] if self.joints else 0 if self.prototypes is None else MASK_COEFFICIENTS

    def outputs(self, rows: Array, *, are_shares: bool) -> Tensors:
        """`rows` are the kept boxes, each followed by these values."""
        if self.joints:
            return {KEYPOINTS: rows[:, 6:].reshape(len(rows), *self.joints).astype(np.float32)}
        if self.prototypes is None:
            return {}
        height, width = self.prototypes.shape[1:]
        corners = rows[:, :4] * ([width, height] * 2 if are_shares else 1 / _PROTOTYPE_STRIDE)
        left, top, right, bottom = corners.T[..., None, None]
        y, x = np.ogrid[:height, :width]
        is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
        return {
            MASKS: ((np.tensordot(rows[:, 6:].astype(np.float32), self.prototypes, 1) > 0) & is_inside).view(np.uint8)
        }


def prototypes_among(outputs: Tensors) -> tuple[str, Array] | None:
    """The second output of a mask head, with its channels first. A TFLite export has them last."""
    pictures = [(name, np.squeeze(values)) for name, values in outputs.items() if np.squeeze(values).ndim == 3]
    if len(outputs) != 2 or len(pictures) != 1:
        return None
    name, values = pictures[0]
    if values.shape[0] == MASK_COEFFICIENTS:
        return name, values.astype(np.float32)
    return (name, np.moveaxis(values, -1, 0).astype(np.float32)) if values.shape[-1] == MASK_COEFFICIENTS else None
