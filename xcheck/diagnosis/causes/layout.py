from collections.abc import Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause, Sample
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.outputs import called, differing, predicting
from xcheck.diagnosis.theory import Stage, Step
from xcheck.records.tensors import Array


class Layout(InputCause):
    """The right values in the wrong order in memory, on the way in or on the way out."""

    id = "layout"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        own, other = ("NCHW", "NHWC") if tensor.channel_axis == -3 else ("NHWC", "NCHW")
        for order, is_inverse in _reorderings(tensor.shape[1:]):
            is_usual = tensor.channels > 1 and order == ((1, 2, 0) if own == "NCHW" else (2, 0, 1)) and not is_inverse
            if tensor.is_image and len(order) == 2 and len({tensor.shape[axis] for axis in tensor.plane}) == 1:
                continue  # a square gray image transposed, which is `orientation`
            found = f"{other} data as if it were {own}" if is_usual else _described(order, is_inverse)
            yield self.step(
                Stage.MEMORY,
                f"reads {found}",
                "with the input's bytes in that order",
                f"Transpose the port's input to the layout that its model declares ({own} in the reference), and make "
                "it contiguous. A reshape is not enough: np.ascontiguousarray(x.transpose(...)).",
                parameters={"axes": order, "inverse": is_inverse},
                target=tensor.name,
                feed=tensor.edit(lambda x, how=(order, is_inverse): _reordered(x, *how)),  # type: ignore[misc]
            )

    def on_outputs(self, case: Case, sample: Sample) -> Iterator[Step]:
        for name, ours, _ in differing(sample):
            for order, is_inverse in _reorderings(ours.shape[1:]):
                yield self.step(
                    Stage.OUTPUT_MEMORY,
                    f"gives {called(name, sample)} as {_described(order, is_inverse)}",
                    "with the output transposed",
                    f"Transpose the port's output {name} back to the reference's order of axes (NCHW against NHWC, "
                    "most often) before using it.",
                    parameters={"axes": order, "inverse": is_inverse},
                    target=name,
                    predict=predicting(name, lambda x, how=(order, is_inverse): _reordered(x, *how)),  # type: ignore[misc]
                )


def _reorderings(shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], bool]]:
    """Orders of the axes that are longer than 1: the first moved last, the last moved first, and all reversed."""
    axes = tuple(range(sum(size > 1 for size in shape)))
    if len(axes) < 2:
        return []
    orders = dict.fromkeys((axes[1:] + axes[:1], axes[-1:] + axes[:-1], axes[::-1]))
    return [(order, is_inverse) for is_inverse in (False, True) for order in orders]


def _reordered(values: Array, order: tuple[int, ...], is_inverse: bool) -> Array:
    """Written in that order and read in the usual one; or the inverse, read as if written in that order."""
    sizes = [size for size in values.shape[1:] if size > 1]
    if len(sizes) != len(order):
        return values
    stored, axes = ([sizes[axis] for axis in order], np.argsort(order)) if is_inverse else (sizes, np.array(order))
    return values.reshape(len(values), *stored).transpose(0, *(axes + 1)).reshape(values.shape)


def _described(order: tuple[int, ...], is_inverse: bool) -> str:
    return f"data whose axes are {'taken to be' if is_inverse else 'stored'} in the order {order}"
