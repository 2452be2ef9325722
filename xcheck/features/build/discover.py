"""`discover`: the PyTorch models that a script calls, or what a model file holds."""

import dataclasses
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xcheck.adapters.torch import TORCH
from xcheck.engine.engine import DEFAULT_TIMEOUT
from xcheck.features.build.chain import find_tool, script_arguments
from xcheck.formats.files import existing, open_binary
from xcheck.formats.model_files import SCRIPT, model_hash, split_selector
from xcheck.graphs import has_graph, read_graph
from xcheck.graphs.graph import Graph, Tensor
from xcheck.process.child import kept_on_failure
from xcheck.process.worker import Worker
from xcheck.records.errors import InputError, check_at_least, counted, some, warn
from xcheck.records.experiment import PathLike
from xcheck.records.plain import from_plain
from xcheck.records.result import Result
from xcheck.records.tensors import TensorSpec
from xcheck.reports.document import Commands, Document, Headline, Paragraph, Table

_LABELS = re.compile(r"^[ \t]*#[ \t]*labels[ \t]*:(.*)", re.IGNORECASE | re.MULTILINE)
_HEAD_BYTES = 2**20


@dataclass(frozen=True)
class QuantizationSummary:
    """Counts of quantized tensors by type."""

    weights: dict[str, int]
    activations: dict[str, int]
    per_channel: int


@dataclass(frozen=True)
class FoundModel:
    name: str
    hash: str
    selector: str  # the INPUT of `build`, and the MODEL of `run`
    source: str
    format: str  # pytorch, onnx or tflite
    parameters: int
    inputs: tuple[TensorSpec, ...]
    # Of a model in a script.
    class_name: str | None = None
    depth: int = 0
    parent: str | None = None
    calls: int | None = None
    labels: tuple[str, ...] = ()
    # Of a model file.
    outputs: tuple[TensorSpec, ...] | None = None
    ops: dict[str, int] | None = None
    quantization: QuantizationSummary | None = None


@dataclass(frozen=True)
class Discovery(Result):
    models: tuple[FoundModel, ...]
    script_args: tuple[str, ...] = ()
    python: str | None = None  # as the user gave it
    skipped: tuple[str, ...] = ()  # scripts that lack the labels asked for

    def to_rows(self) -> list[dict[str, Any]]:
        columns = ("source", "name", "class_name", "hash", "depth", "parameters", "calls")
        return [
            {column: getattr(model, column) for column in columns}
            | {"inputs": "; ".join(f"{spec.name}: {spec}" for spec in model.inputs)}
            for model in self.models
        ]


def discover(
    script: PathLike | Sequence[PathLike],
    script_args: str | Sequence[str] = (),
    *,
    max_depth: int = 0,
    script_labels: str | Sequence[str] = (),
    python: PathLike | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Discovery:
    """Execute each script and list the PyTorch models that it calls; or describe an .onnx or .tflite file."""
    check_at_least("--max-depth", max_depth, 0)
    check_at_least("--timeout", timeout, 0)
    arguments = script_arguments(script_args)
    wanted = _parse_labels(script_labels if isinstance(script_labels, str) else " ".join(script_labels))
    sources = list(_sources([script] if isinstance(script, str | os.PathLike) else script))
    labels = {name: _labels_of(path) for name, path in sources}
    chosen = [(name, path) for name, path in sources if set(wanted) <= set(labels[name])]
    if not chosen:
        known = sorted({label for found in labels.values() for label in found})
        raise InputError(
            f"No script has the labels {' '.join(wanted)}. "
            + (f"They have: {some(known, 20)}." if known else "Give a script a line such as `# labels: task::vision`.")
        )
    models: list[FoundModel] = []
    for name, path in chosen:
        if has_graph(path):
            models.append(_describe_file(name, path))
            continue
        interpreter = find_tool("discover", TORCH, python).python
        with kept_on_failure("discover") as log:
            with Worker(interpreter, what=name, timeout=timeout, log_path=log) as worker:
                found = worker.call("xcheck.pytorch.census:list_models", path, arguments, max_depth)
            problem = f"{name} calls no PyTorch model. Make it call one on an example input: model(x)."
            if not found and not models and (name, path) == chosen[-1]:
                raise InputError(problem)
        if not found:
            warn(problem)
        origin = {"source": name, "format": "pytorch", "labels": labels[name]}
        models += [from_plain(FoundModel, each | origin | {"selector": f"{name}::{each['hash']}"}) for each in found]
    skipped = tuple(name for name, path in sources if (name, path) not in chosen)
    return Discovery(tuple(models), tuple(arguments), os.fspath(python) if python else None, skipped)


def _sources(given: Sequence[PathLike]) -> Iterator[tuple[str, Path]]:
    """Each as the user would name it, and its path. A folder stands for the scripts directly in it."""
    if not given:
        raise InputError("Name a script, an .onnx or a .tflite file.")
    for name in dict.fromkeys(split_selector(each)[0] for each in given):
        path = existing(name, "The script or model")
        if path.is_dir():
            scripts = sorted(file for file in path.glob(f"[!._]*{SCRIPT}") if file.is_file())
            if not scripts:
                raise InputError(f"The folder {name} holds no {SCRIPT} script. Name a script or a model file.")
            yield from ((str(Path(name, file.name)), file) for file in scripts)
        elif path.suffix.lower() == SCRIPT or has_graph(path):
            yield name, path
        else:
            raise InputError(
                f"discover reads .py scripts and .onnx and .tflite models, not {name}. For a PyTorch checkpoint, "
                "write a script that loads the model and calls it. Put a script's arguments after --."
            )


def _labels_of(path: Path) -> list[str]:
    if path.suffix.lower() != SCRIPT:
        return []
    with open_binary(path) as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
    return _parse_labels(" ".join(_LABELS.findall(head.replace("\r", "\n"))))


def _parse_labels(text: str) -> list[str]:
    """Words apart by spaces or commas. `task::vision,audio` gives both values their key."""
    labels = []
    for group in text.lower().split():
        prefix = ""
        for word in filter(None, group.split(",")):
            key, separator, value = word.rpartition("::")
            prefix = key + separator or prefix
            labels.append(prefix + value)
    return labels


def _describe_file(name: str, path: Path) -> FoundModel:
    graph = read_graph(path)
    return FoundModel(
        name=path.name,
        hash=model_hash(path),
        selector=name,
        source=name,
        format=path.suffix.lower().removeprefix("."),
        parameters=graph.parameter_count(),
        inputs=tuple(_spec(graph.tensors[tensor]) for tensor in graph.inputs),
        outputs=tuple(_spec(graph.tensors[tensor]) for tensor in graph.outputs),
        ops=dict(Counter(op.type for op in graph.ops).most_common()),
        quantization=_quantization(graph),
    )


def _spec(tensor: Tensor) -> TensorSpec:
    dtype, shape, affine = tensor.dtype or "unknown", tensor.shape or (), tensor.quantization
    if affine and affine.scale.size == 1 and "int" in dtype:
        return TensorSpec(tensor.name, dtype, shape, float(affine.scale[0]), int(affine.zero_point[0]))
    return TensorSpec(tensor.name, dtype, shape)


def _quantization(graph: Graph) -> QuantizationSummary | None:
    # A QDQ model's float tensors carry the parameters of their integer twins, and would count twice.
    integers = [each for each in graph.tensors.values() if each.quantization and each.dtype == each.quantization.dtype]
    if not integers:
        return None
    return QuantizationSummary(
        dict(Counter(str(each.dtype) for each in integers if graph.is_constant(each.name))),
        dict(Counter(str(each.dtype) for each in integers if not graph.is_constant(each.name))),
        sum(each.quantization.scale.size > 1 for each in integers if each.quantization),
    )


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
