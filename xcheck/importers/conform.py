"""Gives imported outputs their quantization, from options or from `--like`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import TensorSpec

# Every importer takes these.
COMMON_OPTIONS = (
    Option("scale", "The scale of integer outputs.", float, minimum=1e-30),
    Option("zero-point", "Their zero point.", int),
)


def output_specs(
    first: FrameBatch, declared: Mapping[str, TensorSpec], options: Mapping[str, Any], like: Experiment | None
) -> dict[str, TensorSpec]:
    specs = {}
    known = {spec.name: spec for spec in like.model_outputs} if like else {}
    for name, frames in first.outputs.items():
        spec = declared.get(name) or TensorSpec(name, frames[0].dtype.name, frames[0].shape)
        twin = next(iter(known.values())) if len(known) == len(first.outputs) == 1 else known.get(name)
        is_integer = frames[0].dtype.kind in "iu"
        if options["scale"] is not None or options["zero-point"] is not None:
            spec = dataclasses.replace(spec, scale=options["scale"] or 1.0, zero_point=options["zero-point"] or 0)
        elif twin and is_integer and spec.scale is None and twin.dtype == spec.dtype:
            spec = dataclasses.replace(spec, scale=twin.scale, zero_point=twin.zero_point)
        elif twin and like and is_integer and spec.scale is None and frames[0].size > 1:
            if twin.scale is not None or twin.dtype.startswith("float"):
                raise InputError(
                    f"The output {name} holds {spec.dtype} values and that of {like.label} holds {twin.dtype}, so "
                    "their meaning is unknown. Add -o scale=S -o zero-point=Z (scale=1 for plain integers)."
                )
        specs[name] = spec
    return specs
