"""Writes a bad layer to a folder that someone without xcheck, the model or the data can reproduce it from."""

import os
import zipfile
from pathlib import Path

import numpy as np

from xcheck.diagnosis.layers.specimen import Specimen
from xcheck.formats.files import absolute, replacing
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.layers import BadLayer
from xcheck.records.tensors import Tensors, format_shape
from xcheck.workflows.sharing.secrets import without_secrets

_TITLE = "# One layer that gives wrong results"
_FILES = {"README.md", "model.onnx", "model.tflite", "inputs.npz", "expected.npz", "actual.npz"}
_RUN = {
    "onnx": """import onnxruntime

outputs = onnxruntime.InferenceSession("model.onnx").run(None, dict(np.load("inputs.npz")))[0]""",
    "tflite": """from ai_edge_litert.interpreter import Interpreter

model = Interpreter("model.tflite")
model.allocate_tensors()
for tensor in model.get_input_details():
    model.set_tensor(tensor["index"], np.load("inputs.npz")[tensor["name"]])
model.invoke()
outputs = model.get_tensor(model.get_output_details()[0]["index"])""",
}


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


def write_specimen(folder: Path, specimen: Specimen, bad: BadLayer, port: Experiment, *, is_ports: bool) -> None:
    """`is_ports` says that the op was cut from the port's model, not from the reference's."""
    model = f"model.{specimen.graph.format}"
    with replacing(folder / "README.md") as scratch:
        scratch.write_text(_readme(specimen, bad, port, model, is_ports), encoding="utf-8")
    with replacing(folder / model) as scratch:
        specimen.graph.cut(specimen.inputs, specimen.expected, scratch)
    for name, tensors in (("inputs", specimen.inputs), ("expected", specimen.expected), ("actual", specimen.actual)):
        with replacing(folder / f"{name}.npz") as scratch:
            _save(scratch, tensors)
    for stale in {"model.onnx", "model.tflite"} - {model}:
        (folder / stale).unlink(missing_ok=True)


def _save(path: Path, tensors: Tensors) -> None:
    """np.savez cannot take every name, such as `file`."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, values in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)


def _readme(specimen: Specimen, bad: BadLayer, port: Experiment, model: str, is_ports: bool) -> str:
    made = without_secrets(port).provenance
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
| `{model}` | the layer, cut from the {"port" if is_ports else "reference"}'s model |
| `inputs.npz` | what the port fed it on one frame, by tensor name |
| `expected.npz` | what the reference's layer makes of those inputs |
| `actual.npz` | what the port made of them |

```python
import numpy as np
{_RUN[specimen.graph.format]}
(expected,) = np.load("expected.npz").values()
print("largest difference:", np.abs(outputs.astype(float) - expected).max())
```
"""
