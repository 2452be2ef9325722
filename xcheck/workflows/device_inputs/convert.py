"""Converts the tensors that a reference was fed to a device's layout, dtype and quantization."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xcheck.datasets.shapes import image_shape
from xcheck.importers.outputs import DTYPES
from xcheck.importers.shaping import transposition
from xcheck.records.errors import InputError, did_you_mean, some
from xcheck.records.options import Option
from xcheck.records.tensors import Array, TensorSpec

# One value for every input, or values by input; the key "" stands for the others.
PerInput = str | float | Mapping[str, str | float] | None

_OPTIONS = (
    Option("layout", ""),
    Option("dtype", "", choices=tuple(dtype for dtype in DTYPES if dtype != "bfloat16")),
    Option("scale", "", float, minimum=1e-30),
    Option("zero-point", "", int),
)


@dataclass
class Conversion:
    """Of one input. It counts the values that the device's type could not hold."""

    fed: TensorSpec
    target: TensorSpec
    axes: tuple[int, ...]
    clipped: int = 0
    total: int = 0

    def __call__(self, values: Array, frame: str) -> Array:
        values = values.transpose(self.axes)
        self.total += values.size
        if _encoding(self.fed) == _encoding(self.target):
            return values
        real, limits = self.fed.dequantize(values), self.target.real_range()
        with np.errstate(all="ignore"):
            converted = self.target.quantize(real)
        if limits is None and converted.dtype.kind == "f":
            self.clipped += int(np.count_nonzero(np.isinf(converted) & np.isfinite(real)))
        elif limits and self.target.scale and np.isfinite(real).all():
            margin = self.target.scale / 2
            self.clipped += int(np.count_nonzero((real < limits[0] - margin) | (real > limits[1] + margin)))
        elif not np.array_equal(converted, real):
            raise InputError(
                f"Frame {frame} holds values of {self.fed.name} that {self.target.dtype} cannot. "
                "Give the device's quantization with --scale and --zero-point, or choose another --dtype."
            )
        return converted


def conversions(specs: Sequence[TensorSpec], *requests: PerInput) -> dict[str, Conversion]:
    """`requests` are the layout, dtype, scale and zero point."""
    names = [spec.name for spec in specs]
    given = {option.name: _by_input(option, request, names) for option, request in zip(_OPTIONS, requests)}
    layouts = given["layout"]
    if layouts.get("", "").lower() in ("nhwc", "nchw") and not any(map(image_shape, specs)):
        raise InputError(
            f"No input is an image ({some(specs)}), so --layout {layouts['']} says nothing. "
            "Give the order of its axes instead, such as 0,2,1."
        )
    found = {}
    for spec in specs:
        layout, dtype, scale, zero_point = (values.get(spec.name, values.get("")) for values in given.values())
        axes = _axes(spec, layout)
        target = dataclasses.replace(_encoded(spec, dtype, scale, zero_point), shape=tuple(spec.shape[a] for a in axes))
        found[spec.name] = Conversion(spec, target, axes)
    return found


def _by_input(option: Option, request: PerInput, names: Sequence[str]) -> dict[str, Any]:
    values = request if isinstance(request, Mapping) else {} if request is None else {"": request}
    for name in values:
        if name and name not in names:
            raise InputError(
                f"--{option.name} names {name}, and the inputs are {some(names)}.{did_you_mean(name, names)}"
            )
    return {name: option.convert(value, f"--{option.name}") for name, value in values.items()}


def _axes(spec: TensorSpec, layout: str | None) -> tuple[int, ...]:
    unchanged, image = tuple(range(len(spec.shape))), image_shape(spec)
    if layout is None:
        return unchanged
    if layout.lower() not in ("nhwc", "nchw"):
        return transposition(layout, len(spec.shape))
    differs = image and image.channel_axis and image.layout != layout.lower()
    return transposition(image.layout, len(spec.shape)) if image and differs else unchanged


def _encoded(spec: TensorSpec, dtype: str | None, scale: float | None, zero_point: int | None) -> TensorSpec:
    dtype = dtype or spec.dtype
    if np.dtype(dtype).kind not in "iu":
        if scale is not None or zero_point is not None:
            raise InputError(
                f"--scale and --zero-point need an integer type for {spec.name}. Add --dtype int8 or uint8."
            )
        return TensorSpec(spec.name, dtype, spec.shape)
    if scale is not None:
        return TensorSpec(spec.name, dtype, spec.shape, scale, zero_point or 0)
    if spec.scale is None:
        return TensorSpec(spec.name, dtype, spec.shape, None if zero_point is None else 1.0, zero_point or 0)
    # int8 and uint8 hold the same steps, 128 apart.
    shift = {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((spec.dtype, dtype), 0)
    return TensorSpec(
        spec.name, dtype, spec.shape, spec.scale, spec.zero_point + shift if zero_point is None else zero_point
    )


def _encoding(spec: TensorSpec) -> object:
    return spec.dtype, spec.scale, spec.zero_point
