"""A model's hash: its structure, its weights, and the shapes and settings that it is called with."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from xcheck.pytorch.script import Call
from xcheck.pytorch.trees import named_inputs

HASH_LENGTH = 12
_SETTINGS = (bool, int, float)


def call_hash(call: Call, module_digest: str) -> str:
    inputs = named_inputs(call.module, call.args, call.kwargs)
    shapes = [(name, str(tensor.dtype), tuple(tensor.shape)) for name, tensor in inputs.items()]
    arguments = (*enumerate(call.args), *sorted(call.kwargs.items()))
    settings = [(key, value) for key, value in arguments if isinstance(value, (*_SETTINGS, str))]
    return hashlib.sha256(repr((module_digest, shapes, settings)).encode()).hexdigest()[:HASH_LENGTH]


def module_digest(module: Any) -> str:
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", repr(module)).encode())  # without addresses
    for name, value in _state(module):
        if isinstance(value, torch.Tensor):
            digest.update(repr((name, str(value.dtype), tuple(value.shape))).encode())
            digest.update(_content(value))
        else:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


def revision(module: Any) -> list[Any]:
    """Changes when the weights do, at a fraction of the cost of hashing them."""
    return [
        (id(value), 0 if value.is_inference() else value._version) if isinstance(value, torch.Tensor) else value
        for _, value in _state(module)
    ]


def _state(module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters and buffers, and also the tensors and numbers that modules keep as plain attributes."""
    for path, part in module.named_modules():
        own = {name: value for name, value in vars(part).items() if name != "training" and not name.startswith("_")}
        for name, value in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False), *own.items()):
            if isinstance(value, (torch.Tensor, *_SETTINGS)) and not torch.nn.parameter.is_lazy(value):
                yield f"{path}.{name}", value
        if hasattr(part, "_weight_bias"):  # quantized modules hide their weights in a packed object
            yield from ((f"{path}.packed", value) for value in part._weight_bias() if value is not None)


def _content(tensor: Any) -> Any:
    if tensor.is_meta:
        return b""
    values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
