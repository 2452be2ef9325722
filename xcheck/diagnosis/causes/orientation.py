from collections.abc import Callable, Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.theory import Stage, Step
from xcheck.records.tensors import Array

Turn = Callable[[Array, tuple[int, int]], Array]
# How the port's images look, the turn that does that, and what undoes it.
_KEEPING_SHAPE: dict[str, tuple[Turn, str]] = {
    "mirrored left to right": (lambda x, plane: np.flip(x, plane[1]), "Mirror them back, as front cameras need"),
    "flipped top to bottom": (
        lambda x, plane: np.flip(x, plane[0]),
        "Reverse the rows: BMP files and OpenGL textures start at the bottom",
    ),
    "rotated by 180 degrees": (lambda x, plane: np.flip(x, plane), "Rotate them by 180 degrees"),
}
_SWAPPING_SIDES: dict[str, tuple[Turn, str]] = {
    "rotated 90 degrees counterclockwise": (lambda x, plane: np.rot90(x, 1, plane), "Rotate them clockwise"),
    "rotated 90 degrees clockwise": (lambda x, plane: np.rot90(x, -1, plane), "Rotate them counterclockwise"),
    "transposed": (lambda x, plane: np.swapaxes(x, *plane), "Swap the loops over height and width"),
    "transposed about the other diagonal": (
        lambda x, plane: np.flip(np.swapaxes(x, *plane), plane),
        "Transpose them and rotate them by 180 degrees",
    ),
}


class Orientation(InputCause):
    """The seven ways to turn or mirror a picture, and the EXIF tag that asks for one."""

    id = "orientation"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_image:
            return
        height, width = (tensor.shape[axis] for axis in tensor.plane)
        for how, (turn, cure) in {**_KEEPING_SHAPE, **(_SWAPPING_SIDES if height == width else {})}.items():
            yield self._turned(tensor, how, turn, cure)
        if case.rerun and case.rerun.loading:
            own = case.rerun.loading["exif"]
            theirs, does = ("apply", "applies") if own == "ignore" else ("ignore", "ignores")
            yield self.step(
                Stage.LOADING,
                f"{does} the EXIF orientation of images, and the reference does not",
                f"with exif={theirs}",
                f"Treat the EXIF tag alike on both sides. The reference has exif={own}; cv2.imread applies the tag "
                "unless given IMREAD_IGNORE_ORIENTATION, and Pillow needs ImageOps.exif_transpose.",
                parameters={"exif": theirs},
                reload={"exif": theirs},
            )

    def _turned(self, tensor: Input, how: str, turn: Turn, cure: str) -> Step:
        return self.step(
            Stage.PIXELS,
            f"is fed images that are {how}",
            f"with images {how}",
            f"The port's images are {how}. {cure}.",
            parameters={"turn": how},
            target=tensor.name,
            feed=tensor.edit(lambda values: turn(values, tensor.plane)),
        )
