"""What `discover` returns: the models that scripts call, or what a model file holds."""

from dataclasses import dataclass
from typing import Any, ClassVar

from xcheck.records.result import Result
from xcheck.records.tensors import TensorSpec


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
    view: ClassVar[str] = "discovery"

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
