"""The experiment that an export describes. The file may come from anyone, so every field's type is checked."""

import dataclasses
import math
import types
import typing
from pathlib import Path
from typing import Any

from xcheck.importers.outputs import DTYPES
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.plain import from_plain

_MOST_REPEATS = 100_000


def exported_experiment(description: Any, path: Path) -> Experiment:
    try:
        experiment = from_plain(Experiment, description)
        is_sound = _has_type(experiment, Experiment) and _is_consistent(experiment)
    except (TypeError, ValueError, AttributeError, KeyError, RecursionError):
        is_sound = False
    if not is_sound:
        raise InputError(f"The description of the experiment in {path} is damaged. Export it again.")
    return experiment


def _is_consistent(experiment: Experiment) -> bool:
    ranking, specs = experiment.ranking, experiment.outputs
    if not all(spec.dtype in set(DTYPES) - {"bfloat16"} and (spec.scale is None or spec.scale > 0) for spec in specs):
        return False
    if not 1 <= experiment.repeats <= _MOST_REPEATS:
        return False
    if ranking is None:
        return experiment.has_outputs
    return ranking.depth > 0 and ranking.output in (None, *(spec.name for spec in specs))


def _has_type(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = dataclasses.fields(kind)
        return isinstance(value, kind) and all(_has_type(getattr(value, f.name), hints[f.name]) for f in fields)
    if kind in (int, float):
        return type(value) in (int, kind) and math.isfinite(value) and (kind is float or abs(value) < 2**62)
    return kind is Any or isinstance(value, kind)
