"""Rockchip's simulator of its NPUs. It cannot load a .rknn, so the model is built again from what the stage kept."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.base import Runtime, count_on
from xcheck.adapters.signature import ModelSignature, built_beside, read_signature, signature_file
from xcheck.formats.files import file_hash
from xcheck.formats.rknn_dump import layer_files
from xcheck.process.own_log import printed_by
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError, some
from xcheck.records.tensors import Array, Tensors

TOOLCHAIN = Toolchain("rknn", {"rknn-toolkit2": "rknn"}, helpers=("onnxruntime",))
SOURCE, FRAME_LIST = "model.onnx", "frames.txt"  # in the folder that it builds from
_COLORS = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"^E (.*)", re.MULTILINE)
_CUT_NAME = re.compile(r"(.{100,})__\d+")
_SAME = 0.02  # of an output's largest value: another CPU may round a few int8 steps otherwise


class RknnToolkit:
    """A model that Rockchip's toolkit has built from `SOURCE` and `FRAME_LIST`, in `folder`.

    The toolkit leaves files in the current folder, so this is for a worker alone.
    """

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        from rknn.api import RKNN

        os.chdir(folder)
        self._folder, self._api = folder, RKNN(verbose=True)  # or it prints no table of layers
        self.call("config", **config)
        self.call("load_onnx", SOURCE)
        is_quantized = Path(FRAME_LIST).is_file()
        self.build_log = self.call("build", is_quantized, FRAME_LIST if is_quantized else None)
        self.call("init_runtime")

    def call(self, method: str, *arguments: Any, **keywords: Any) -> str:
        """Returns what it printed. Some failures raise ValueError, and others print their reason and return -1."""
        statuses = []
        try:
            printed = printed_by(lambda: statuses.append(getattr(self._api, method)(*arguments, **keywords)))
        except ValueError as error:
            raise _failure(method, _COLORS.sub("", str(error)).strip().splitlines()) from None
        printed = _COLORS.sub("", printed)
        if any(statuses):
            raise _failure(method, _ERROR.findall(printed))
        return printed

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._api.inference(list(inputs), data_format=["nchw"] * len(inputs))  # which means "as they are"
        if not outputs:
            raise ToolError("RKNN's simulator returned no outputs.")
        return [np.array(values) for values in outputs]

    def layers(self, inputs: Sequence[Array]) -> Tensors:
        dump = self._folder / "analysis"
        shutil.rmtree(dump, ignore_errors=True)
        self.call("accuracy_analysis", save_frame(self._folder, "analyzed", inputs), str(dump))
        files = layer_files(dump, "simulator", lambda file: file.read_text(encoding="utf-8"))
        return {name: np.load(file) for name, file in files.items()}


class RknnSimulator(Runtime):
    """Rockchip's .rknn models from the stage rknn, on its simulator."""

    formats = (".rknn",)
    toolchain = TOOLCHAIN

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        signature = _own_signature(model)
        self.inputs, self.outputs, self._built = signature.inputs, signature.outputs, signature.extras
        self._scratch = tempfile.TemporaryDirectory(prefix="xcheck-")
        folder = Path(self._scratch.name)
        try:
            with zipfile.ZipFile(sources_file(model)) as archive:
                archive.extractall(folder)
            self._toolkit = RknnToolkit(folder, self._built["config"])
            self._check_same(model, folder)
            self._tensor_names = _tensor_names(folder / SOURCE)
        except BaseException:
            self._scratch.cleanup()
            raise

    @classmethod
    def version(cls) -> str:
        return importlib.metadata.version("rknn-toolkit2")

    @classmethod
    def side_files(cls, model: Path) -> list[str]:
        """Not its sources, which a device does not need. The signature holds their hash."""
        return [signature_file(model).name]

    def infer(self, feeds: Tensors) -> Tensors:
        found = self._toolkit.infer([feeds[spec.name] for spec in self.inputs])
        return {spec.name: values for spec, values in zip(self.outputs, found)}

    def layers(self, feeds: Tensors) -> Tensors:
        dumped = self._toolkit.layers([feeds[spec.name] for spec in self.inputs])
        found = {self._whole_name(name): values for name, values in dumped.items()}
        return {name: values for name, values in found.items() if name not in feeds} | self.infer(feeds)

    def details(self) -> dict[str, Any]:
        return {"precision": self._built["precision"], "simulated": True, "latency_covers": "the host's simulation"}

    def placement(self) -> list[dict[str, Any]]:
        return list(self._built["placement"])

    def acceleration(self, feeds: Tensors) -> tuple[str | None, int | None]:
        return f"{self._built['config']['target_platform']} (simulated)", count_on("NPU", self.placement())

    def close(self) -> None:
        self._scratch.cleanup()

    def _whole_name(self, name: str) -> str:
        cut = _CUT_NAME.fullmatch(name)
        whole = [known for known in self._tensor_names if known.startswith(cut[1])] if cut else []
        return whole[0] if len(whole) == 1 else name

    def _check_same(self, model: Path, folder: Path) -> None:
        """Or the verdict would be on another model than the one that goes to the device."""
        feeds = [np.load(folder / f"probe-{index}.npy") for index in range(len(self.inputs))]
        for index, found in enumerate(self._toolkit.infer(feeds)):
            expected = np.load(folder / f"answer-{index}.npy").astype(np.float64)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if not np.allclose(found, expected, rtol=0, atol=_SAME * largest, equal_nan=True):
                raise InputError(f"Built again here, {model.name} gives other outputs than it did. Use --rebuild.")


def sources_file(model: Path) -> Path:
    return Path(f"{model}.zip")


def save_frame(folder: Path, stem: str, arrays: Iterable[Array]) -> list[str]:
    """Returns the names of its files."""
    files = {f"{stem}-{index}.npy": values for index, values in enumerate(arrays)}
    for name, values in files.items():
        np.save(folder / name, values)
    return list(files)


def _failure(method: str, reasons: Sequence[str]) -> ToolError:
    reason = f": {reasons[-1].removeprefix(f'{method}: ').rstrip('.!')}" if reasons else ""
    return ToolError(f"RKNN's {method} failed{reason}.")


def _own_signature(model: Path) -> ModelSignature:
    if not signature_file(model).is_file():
        raise InputError(
            f"Rockchip's simulator runs only what `xcheck build MODEL.onnx rknn` made, and {model.name} has no "
            f"{signature_file(model).name} beside it. Copy that too, or run it on a board with -o command=..."
        )
    signature = read_signature(model)
    files = (model, built_beside(model, sources_file(model)))
    if changed := [file.name for file, built in zip(files, signature.extras["hashes"]) if file_hash(file) != built]:
        raise InputError(f"{some(changed)} changed since `xcheck build` wrote it. Copy it again, or build again.")
    if signature.extras["version"] != RknnSimulator.version():
        raise InputError(
            f"{model.name} was built with rknn-toolkit2 {signature.extras['version']}, and the simulator would build "
            f"it with {RknnSimulator.version()}. Build it again, or give --python an environment with that version."
        )
    return signature


def _tensor_names(source: Path) -> list[str]:
    import onnx

    return [name for node in onnx.load(source, load_external_data=False).graph.node for name in node.output]
