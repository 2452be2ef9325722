from collections.abc import Callable, Iterator

import numpy as np

from xcheck.diagnosis.case import Case
from xcheck.diagnosis.cause import InputCause
from xcheck.diagnosis.inputs import Input
from xcheck.diagnosis.theory import Stage, Step
from xcheck.records.tensors import Array

_WRAPS: dict[str, Callable[[Array], Array]] = {
    "uint8 and int8 bytes for one another, which moves every value by 128": lambda x: np.where(x > 127.5, -128, 128),
    "uint8 bytes as int8, so that the upper half of the range wraps around": lambda x: np.where(x > 127.5, -256, 0),
    "int8 bytes as uint8, so that the lower half of the range wraps around": lambda x: np.where(x > 127.5, 0, 256),
}


class InputDtype(InputCause):
    """Bytes read with the wrong sign."""

    id = "input-dtype"

    def on_input(self, case: Case, tensor: Input) -> Iterator[Step]:
        if not tensor.is_numeric:
            return
        for how, wrap in _WRAPS.items():
            yield self._wrapped(tensor, how, wrap, is_clipped=False)
        if case.looks_quantized:
            how, wrap = list(_WRAPS.items())[1]
            yield self._wrapped(tensor, how, wrap, is_clipped=True)

    def _wrapped(self, tensor: Input, how: str, wrap: Callable[[Array], Array], is_clipped: bool) -> Step:
        def change(values: Array) -> Array:
            levels = tensor.to_bytes(values)
            wrapped = tensor.from_bytes(levels + wrap(levels).astype(np.float32))
            return tensor.as_quantized(wrapped) if is_clipped else wrapped

        return self.step(
            Stage.BYTES,
            f"takes {how}",
            "with that wrap-around",
            "Convert the port's input rather than casting it: q = round(value / scale) + zero_point, in the input's "
            "own type. From uint8 pixels to int8 that is pixel - 128. In C and Java, read pixels as unsigned (& 0xFF).",
            parameters={"wrap": how.split(",")[0], "requantized": is_clipped},
            target=tensor.name,
            feed=tensor.edit(change),
        )
