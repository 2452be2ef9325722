"""What a model can change from one call to the next, saved so that every frame starts from the same place."""

from __future__ import annotations

import collections
import io
import logging
import types
from collections.abc import Iterator
from typing import Any

import torch

from xcheck.pytorch.patching import is_library

_OPAQUE = (types.ModuleType, io.IOBase, logging.Logger)
_SCRIPTED_STATE = (torch.Tensor, int, float, list, dict, tuple, type(None))


class Snapshot:
    """Of all that `roots` reach: attributes, containers, tensors, and the variables of the user's own functions.

    Parameters are large, and so are copied only `with_parameters`.
    """

    def __init__(self, *roots: Any, with_parameters: bool = False) -> None:
        self._with_parameters = with_parameters
        self._tensors: list[tuple[Any, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._cells: list[tuple[Any, Any]] = []
        self._class_variables: list[tuple[type, str, Any]] = []
        self._scripted: list[tuple[Any, str, Any]] = []
        seen, pending = {}, list(roots)
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, _OPAQUE):
                seen[id(value)] = value  # held, so that no other can take its id
                pending.extend(self._save(value))

    def restore(self) -> None:
        for container, saved in self._containers:
            if container or saved:
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(saved)
        for variables, name, saved in self._globals:
            variables[name] = saved
        for cell, saved in self._cells:
            cell.cell_contents = saved
        for owner, name, saved in self._class_variables:
            if vars(owner).get(name) is not saved:
                setattr(owner, name, saved)
        for module, name, saved in self._scripted:
            module.setattr(name, saved)
        for tensor, saved in self._tensors:
            if not _has_same_form(tensor, saved):
                tensor.data = saved.clone()
            elif not torch.equal(tensor, saved):
                with torch.inference_mode():  # which may write to a tensor of any kind
                    tensor.copy_(saved)

    def forget_unchanged_parameters(self) -> None:
        """After a call. Comparing all weights before each frame would cost as much as running it."""
        self._tensors = [
            (tensor, saved)
            for tensor, saved in self._tensors
            if not (isinstance(tensor, torch.nn.Parameter) and _has_same_form(tensor, saved) and tensor.equal(saved))
        ]

    def _save(self, value: Any) -> Iterator[Any]:
        """Save the value's own state, and yield what it refers to."""
        if isinstance(value, torch.Tensor):
            self._save_tensor(value)
        elif isinstance(value, torch.jit.ScriptModule):
            for name, attribute in torch._C._jit_debug_module_iterators(value._c)["named_attributes"]:
                if isinstance(attribute, _SCRIPTED_STATE):
                    self._scripted.append((value._c, name, attribute))
                    yield attribute
            yield from value.children()
        elif isinstance(value, types.FunctionType):
            yield from self._save_function(value)
        elif isinstance(value, type):
            yield from self._save_class(value)
        elif isinstance(value, (dict, list, set, collections.deque)):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._containers.append((vars(value), dict(vars(value))))
            # A module's hooks are no state of its own, and the profiler adds some.
            is_module = isinstance(value, torch.nn.Module)
            yield from (each for name, each in vars(value).items() if not (is_module and "_hooks" in name))
            yield type(value)

    def _save_tensor(self, tensor: Any) -> None:
        is_wanted = self._with_parameters or not isinstance(tensor, torch.nn.Parameter)
        if (
            is_wanted
            and not torch.nn.parameter.is_lazy(tensor)
            and tensor.layout == torch.strided
            and not tensor.is_meta
        ):
            self._tensors.append((tensor, tensor.detach().clone()))

    def _save_function(self, function: types.FunctionType) -> Iterator[Any]:
        if is_library(function.__code__.co_filename):
            yield getattr(function, "__wrapped__", None)  # as under @torch.no_grad()
            return
        variables = function.__globals__
        for name in variables.keys() & function.__code__.co_names:
            self._globals.append((variables, name, variables[name]))
            yield variables[name]
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                self._cells.append((cell, cell.cell_contents))
            except ValueError:  # it has no value yet
                continue
            yield cell.cell_contents

    def _save_class(self, kind: type) -> Iterator[Any]:
        for owner in kind.__mro__:
            methods = [each for each in vars(owner).values() if isinstance(each, types.FunctionType)]
            if any(not is_library(method.__code__.co_filename) for method in methods):
                for name, value in vars(owner).items():
                    if not name.startswith("__"):
                        self._class_variables.append((owner, name, value))
                        yield value


def _has_same_form(a: Any, b: Any) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
