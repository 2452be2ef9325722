"""The models that scripts call, and what model files hold."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence

from xcheck.records.discovery import Discovery, FoundModel
from xcheck.records.errors import counted, some
from xcheck.records.tensors import TensorSpec
from xcheck.reports.document import Commands, Document, Headline, Paragraph, Table


def without_secrets(discovery: Discovery) -> Discovery:
    return dataclasses.replace(discovery, script_args=("SCRIPT_ARGS",) if discovery.script_args else ())


def document(discovery: Discovery) -> Document:
    blocks: Document = []
    for source in dict.fromkeys(model.source for model in discovery.models):
        models = [model for model in discovery.models if model.source == source]
        blocks += _script(source, models) if models[0].format == "pytorch" else _file(models[0])
    skipped = discovery.skipped and f"Left out by --script-labels: {some(discovery.skipped)}"
    return [*blocks, Paragraph(skipped or ""), Commands([_next_step(discovery)])]


def _script(source: str, models: Sequence[FoundModel]) -> Document:
    rows = [
        (
            model.name,
            model.class_name or "",
            f"{model.parameters:,}",
            _specs(model.inputs),
            str(model.calls),
            model.hash,
        )
        for model in models
    ]
    outer = sum(not model.depth for model in models)
    inner = f" and {counted(len(models) - outer, 'submodule')}" if len(models) > outer else ""
    return [
        Headline(f"{source} calls {counted(outer, 'model')}{inner}"),
        Table(("name", "class", "parameters", "inputs", "calls", "hash"), rows, right_aligned=(2, 4)),
    ]


def _file(model: FoundModel) -> Document:
    ops, quantization = model.ops or {}, model.quantization
    scheme: tuple[str, ...] = ("none",)
    if quantization:
        scheme = (
            f"weights and biases: {_counts(quantization.weights)}; {quantization.per_channel:,} of them per channel",
            f"activations: {_counts(quantization.activations)}",
        )
    facts: list[tuple[str, str | tuple[str, ...]]] = [
        ("inputs", _specs(model.inputs)),
        ("outputs", _specs(model.outputs or ())),
        ("quantization", scheme),
        ("sha256", model.hash),
    ]
    return [
        Headline(f"{model.source}: {counted(sum(ops.values()), 'op')}, {counted(model.parameters, 'parameter')}"),
        Table(("", ""), facts),
        Table(("op", "count"), [(op, f"{count:,}") for op, count in ops.items()], right_aligned=(1,)),
    ]


def _specs(specs: Sequence[TensorSpec]) -> tuple[str, ...]:
    return tuple(f"{spec.name}: {spec}" for spec in specs) or ("none",)


def _counts(by_type: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {dtype}" for dtype, count in by_type.items()) or "none"


def _next_step(discovery: Discovery) -> str:
    model = max(discovery.models, key=lambda model: model.parameters)
    if model.format != "pytorch":
        return shlex.join(["xcheck", "run", model.selector, "--data", "DATA"])
    python = ["--python", discovery.python] if discovery.python else []
    arguments = ["--", *discovery.script_args] if discovery.script_args else []
    return shlex.join(["xcheck", "build", *python, model.selector, "export", "--validate", *arguments])
