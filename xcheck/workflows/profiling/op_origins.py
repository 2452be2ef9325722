"""Traces a runtime's fused and renamed ops back to the nodes of an ONNX model."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xcheck.checks.timing.op_names import family
from xcheck.records.timing import OpSamples

_RENAMED = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$|_token_\d+$|/WithoutBiases$|_quant$|/MatMulAddFusion$|^fused ")
# What runtimes fold into the op that comes before.
_FOLDED = frozenset(
    ("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Add", "Mul", "BatchNormalization")
)


def with_origins(events: list[OpSamples], model: Path) -> list[OpSamples]:
    """The events, with the nodes that each stands for as its aliases. Other formats' events stay as they are."""
    if model.suffix.lower() != ".onnx" or not events:
        return events
    import onnx

    try:
        nodes = [node for node in onnx.load(model, load_external_data=False).graph.node if node.output]
    except Exception:  # a runtime may read what the onnx package cannot; its own names then stand
        return events
    owned: dict[int, list[Any]] = {}
    owners = _owners(events, nodes)
    for node in nodes:
        if node.output[0] in owners:
            owned.setdefault(owners[node.output[0]], []).append(node)
    return [_described(event, owned[index]) if index in owned else event for index, event in enumerate(events)]


def _owners(events: Sequence[OpSamples], nodes: Sequence[Any]) -> dict[str, int]:
    """For each node, by its first output, the index of the event in which it ran."""
    producers = {node.output[0]: node for node in nodes}
    named = producers | {node.name: node for node in nodes if node.name}
    owners: dict[str, int] = {}
    for index, event in enumerate(events):
        if not event.op_types:
            continue
        original = _RENAMED.sub("", event.name)
        node = named.get(event.name) or (producers if "_nchwc" in event.name else named).get(original)
        for found in (*_chain(node, event, producers), *(named[name] for name in event.aliases if name in named)):
            owners.setdefault(found.output[0], index)
    for node in nodes:
        sources = [owners[name] for name in node.input if name in owners]
        if sources and node.op_type in _FOLDED and _can_fold(events[max(sources)]):
            owners.setdefault(node.output[0], max(sources))
    return owners


def _can_fold(event: OpSamples) -> bool:
    return family(event.op_types[0]) in ("convolution", "matmul")


def _chain(node: Any, event: OpSamples, producers: dict[str, Any]) -> list[Any]:
    """A fused op may be named after its last node: that node, and those back to one of the op's own type."""
    chain = [] if node is None else [node]
    while chain and _can_fold(event) and chain[-1].op_type in _FOLDED and len(chain) <= len(_FOLDED):
        source = producers.get(chain[-1].input[0])
        if source is None:
            break
        chain.append(source)
    return chain if chain and family(chain[-1].op_type) == family(event.op_types[0]) else chain[:1]


def _described(event: OpSamples, nodes: Sequence[Any]) -> OpSamples:
    names = [name for node in nodes for name in (node.name, node.output[0]) if name]
    folded = [node.op_type for node in nodes[1:] if family(node.op_type) != family(event.op_types[0])]
    name = event.name if nodes[0].name in event.name else nodes[0].name
    return dataclasses.replace(
        event,
        name=name,
        op_types=tuple(dict.fromkeys((*event.op_types, *folded))),
        aliases=tuple(alias for alias in dict.fromkeys((event.name, *event.aliases, *names)) if alias != name),
    )
