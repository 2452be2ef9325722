"""The `mnn` stage. It calls MNN's C module, since `MNN.tools` and its console scripts upload usage."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from xcheck.adapters.mnn import MNN
from xcheck.process.own_log import printed_by
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import Option, parse_options
from xcheck.stages import onnx_files
from xcheck.stages.base import CALIBRATION, Facts, Options, Stage, without_calibration

_FLAGS = {"float32": [], "float16": ["--fp16"], "int8-weights": ["--weightQuantBits", "8"], "int8": []}
_REASON = re.compile(r"These Op Not Support.*|\[ERROR\].*")


class MNNStage(Stage):
    """Convert an ONNX model for MNN, in float, with 8-bit weights or in int8."""

    formats = (".onnx",)
    requires = Toolchain("mnn", {"mnn": "MNN", "onnx": "onnx"})
    produces, product = ".mnn", "an MNN model"
    lossless = False
    example = "xcheck build --save-model model.mnn model.onnx mnn --precision int8 --data photos --preprocess unit"
    options = (
        Option("precision", "float16 and int8-weights only store weights so.", str, "float32", tuple(_FLAGS)),
        *CALIBRATION,
        onnx_files.SHAPES,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        onnx_files.given_shapes(options)
        return dict(options) if options["precision"] == "int8" else without_calibration(options)

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        import _tools

        os.chdir(self.scratch)  # it leaves files in the current folder
        fixed, converted, quantized = Path("model.onnx"), Path("converted.mnn"), Path("quantized.mnn")
        _, outputs = onnx_files.save_with_fixed_shapes(source, options, fixed)
        flags = ["-f", "ONNX", "--modelFile", str(fixed), "--MNNModel", str(converted), *_FLAGS[options["precision"]]]
        _expect(converted, "converter", printed_by(lambda: _tools.mnnconvert(["mnnconvert", *flags])))
        if options["precision"] == "int8":
            settings = self._write_calibration([spec.name for spec in outputs])
            arguments = ["mnnquant", str(converted), str(quantized), str(settings)]
            _expect(quantized, "quantizer", printed_by(lambda: _tools.mnnquant(arguments)))
        result = quantized if options["precision"] == "int8" else converted
        result.rename(target)
        if (weights := Path(f"{result}.weight")).is_file():
            weights.rename(f"{target}.weight")
        _try(target)
        return {"precision": options["precision"].removesuffix("-weights")}

    def _write_calibration(self, outputs: list[str]) -> Path:
        """As tensors: its reader of images would have to repeat the preprocessing. Fed so, its EMA method fails."""
        count = 0
        for count, feeds in enumerate(self.frames(), 1):
            folder = Path("frames", str(count))
            for name, values in feeds.items():
                file = folder / f"{name}.txt"
                if ".." in file.parts or not file.is_relative_to(folder):
                    raise InputError(f"MNN's quantizer reads each input from a file of its name. Rename {name}.")
                file.parent.mkdir(parents=True, exist_ok=True)
                values.tofile(file, sep="\n", format="%.9g")
            inputs = [{"name": name, "shape": values.shape} for name, values in feeds.items()]
            (folder / "input.json").write_text(json.dumps({"inputs": inputs, "outputs": outputs}), encoding="utf-8")
        settings = {"input_type": "sequence", "path": "frames/", "used_sample_num": count}
        settings |= {"feature_quantize_method": "KL", "weight_quantize_method": "MAX_ABS"}
        Path("settings.json").write_text(json.dumps(settings), encoding="utf-8")
        return Path("settings.json")


def _expect(file: Path, tool: str, printed: str) -> None:
    """Its functions return True whatever has happened."""
    if not file.is_file():
        reason = next((f": {line.strip(' .|')}" for line in _REASON.findall(printed)), "")
        raise ToolError(f"MNN's {tool} wrote no model{reason}.")


def _try(model: Path) -> None:
    import numpy as np

    try:
        runtime = MNN(model, parse_options(MNN.options, {}, "The runtime mnn"))
        runtime.infer({spec.name: np.zeros([size or 1 for size in spec.shape], spec.dtype) for spec in runtime.inputs})
    except (InputError, ToolError) as error:
        raise ToolError(f"MNN converted the model, but cannot run the result. {error}") from None
