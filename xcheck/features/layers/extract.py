"""A bad layer as a model of its own, in a folder from which someone without xcheck can reproduce it."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck import registry
from xcheck.adapters.base import Runtime
from xcheck.features.layers.judge import Context
from xcheck.features.layers.pairs import TensorPair
from xcheck.features.layers.result import BadLayer
from xcheck.features.layers.trial import LayerTrial
from xcheck.formats.arrays import save_npz
from xcheck.formats.files import absolute, replacing
from xcheck.graphs import Graph
from xcheck.numerics.errors import difference, rms
from xcheck.recording.secrets import without_secrets
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, PathLike, Provenance
from xcheck.records.tensors import Array, Tensors, format_shape

_TITLE = "# One layer that gives wrong results"
_FILES = {"README.md", "model.onnx", "model.tflite", "inputs.npz", "expected.npz", "actual.npz"}
_CHECKED = """import numpy as np

inputs = dict(np.load("inputs.npz"))

{run}

(expected,) = np.load("expected.npz").values()
print("largest difference:", np.abs(outputs.astype(float) - expected).max())"""
_THROUGH_XCHECK = """import xcheck

run = xcheck.run({model!r}, "inputs.npz", runtime={runtime!r}, options={options!r}, task="tensor")
print(xcheck.compare(xcheck.import_results("expected.npz", like=run), run))"""
_ON_DEVICE = """# Convert {model} for the device, run it there on the inputs, and load the result in place of this.
(outputs,) = np.load("actual.npz").values()"""


@dataclass(frozen=True)
class Specimen:
    """Arrays have the names, shapes and dtypes that `graph` gives them. It is B's, if B has one."""

    graph: Graph
    inputs: Tensors
    expected: Tensors
    actual: Tensors


def specimen(context: Context, pair: TensorPair) -> Specimen:
    """Of the run on which the layer is furthest off. Raises CannotRunError if A's ops cannot be run alone."""
    trial, port = LayerTrial(context, pair), context.pairs.b
    if port.graph:
        graph, tap, expected = port.graph, pair.b.tap, pair.layout.to_b(trial.plain, pair.b.shape)
        inputs, actual = {point.name: port.values(point) for point in trial.port_span.sources}, port.values(pair.b)
    else:
        graph, tap, inputs, expected, actual = (
            context.executor.graph,
            pair.a.tap,
            trial.inputs,
            trial.plain,
            trial.actual,
        )
    run = int(np.argmax([rms(gap) for gap in difference(actual, expected)]))
    return Specimen(
        graph,
        {name: _encoded(graph, name, values[run]) for name, values in inputs.items()},
        {tap: _encoded(graph, tap, expected[run])},
        {tap: _encoded(graph, tap, actual[run])},
    )


def _encoded(graph: Graph, name: str, real: Array) -> Array:
    tensor = graph.tensors[name]
    return tensor.quantization.quantize(real) if tensor.quantization else np.asarray(real, tensor.dtype or "float32")


def check_folder(folder: PathLike) -> Path:
    """It must be new, empty, or an earlier extract: a model.onnx in any other folder is the user's own."""
    path = absolute(folder)
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to --extract {folder}: {nearest} is not a writable folder. Choose another.")
    taken = sorted(name for name in _FILES if (path / name).exists())
    readme = path / "README.md"
    if taken and not (readme.is_file() and readme.read_bytes().startswith(_TITLE.encode())):
        raise InputError(f"--extract {folder} would overwrite {', '.join(taken)} there. Name a new or empty folder.")
    return path


def write_specimen(folder: Path, specimen: Specimen, bad: BadLayer, faulty: Experiment, *, is_own: bool) -> None:
    """`is_own` says that the op was cut from the model of the faulty side, not from the other's."""
    model = f"model.{specimen.graph.format}"
    with replacing(folder / "README.md") as scratch:
        scratch.write_text(_readme(specimen, bad, faulty, model, is_own), encoding="utf-8")
    with replacing(folder / model) as scratch:
        specimen.graph.cut(specimen.inputs, specimen.expected, scratch)
    for name, tensors in (("inputs", specimen.inputs), ("expected", specimen.expected), ("actual", specimen.actual)):
        with replacing(folder / f"{name}.npz") as scratch:
            save_npz(scratch, tensors)
    for stale in {"model.onnx", "model.tflite"} - {model}:
        (folder / stale).unlink(missing_ok=True)


def _script(made: Provenance, model: str, is_own: bool) -> str:
    """Runs the model on the runtime that failed, with its options."""
    if not is_own or made.model is None or made.runtime not in registry.names("runtime"):
        return _CHECKED.format(run=_ON_DEVICE.format(model=model))
    options = {key: value for key, value in made.options.items() if value is not None}
    runtime: type[Runtime] = registry.load("runtime", made.runtime)
    defaults = {option.name: option.default for option in runtime.options if "*" not in option.name}
    own = runtime.script(model, defaults | options)
    return (
        _CHECKED.format(run=own) if own else _THROUGH_XCHECK.format(model=model, runtime=made.runtime, options=options)
    )


def _readme(specimen: Specimen, bad: BadLayer, faulty: Experiment, model: str, is_own: bool) -> str:
    made = without_secrets(faulty).provenance
    facts = {
        "op": f"{bad.op_type} {bad.op_name}",
        "finding": bad.reason,
        "runtime": " ".join(filter(None, (made.runtime, made.runtime_version))),
        "options": " ".join(f"{key}={value}" for key, value in made.options.items() if value is not None),
        "cpu": made.cpu,
        "platform": made.platform,
    }
    for role, tensors in (("input", specimen.inputs), ("output", specimen.expected)):
        facts[role] = "; ".join(f"{name} {v.dtype} {format_shape(v.shape)}" for name, v in tensors.items())
    table = "\n".join(f"    {key:9} {' '.join(value.split())}" for key, value in facts.items() if value)
    return f"""{_TITLE}

{table}

| File | Holds |
|---|---|
| `{model}` | the layer, cut from the {"model that went wrong" if is_own else "reference's model"} |
| `inputs.npz` | what it was fed on one frame, by tensor name |
| `expected.npz` | what the layer should make of those inputs |
| `actual.npz` | what it made of them |

```python
{_script(made, model, is_own)}
```
"""
