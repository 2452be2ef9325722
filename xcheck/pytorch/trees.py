"""The tensors inside nested arguments and results, each under a name."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def named_inputs(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Named after the parameters of `forward`, in the order of the call."""
    names = _positional_names(module)
    names += ["input" if len(args) == 1 else f"input_{index}" for index in range(len(names), len(args))]
    return _unique(pair for name, value in (*zip(names, args), *kwargs.items()) for pair in _tensors(value, name))


def named_outputs(result: Any) -> dict[str, Any]:
    """Named after their keys or fields, else `output`, or `output_0`, `output_1` and so on."""
    return _unique((name or "output", tensor) for name, tensor in _tensors(result, ""))


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """The same nesting, with the next of `tensors` in the place of each of its own."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if not any(True for _ in _tensors(value, "")):
        return value
    parts = {key: with_tensors(part, tensors) for key, part in _parts(value).items()}
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, (list, tuple)):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)(parts.values())
    return dataclasses.replace(value, **parts)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return {}


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, part in _parts(value).items():
        prefix = name or ("output" if isinstance(key, int) else "")
        yield from _tensors(part, f"{prefix}_{key}" if prefix else str(key))


def _unique(pairs: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, tensor in pairs:
        named[f"{name}_{len(named)}" if name in named else name] = tensor
    return named


def _positional_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError, AttributeError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
