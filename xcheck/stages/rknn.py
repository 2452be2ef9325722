"""The `rknn` stage."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.adapters.rknn import FRAME_LIST, SOURCE, TOOLCHAIN, RknnSimulator, RknnToolkit, save_frame, sources_file
from xcheck.adapters.signature import read_signature, write_signature
from xcheck.formats.files import file_hash
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import Option
from xcheck.records.tensors import Array, TensorSpec
from xcheck.stages import onnx_files
from xcheck.stages.base import CALIBRATION, Facts, Options, Stage, without_calibration
from xcheck.stages.estimates import FALLBACK, estimate_facts, placement_of

_CHIPS = (
    "rk2118",
    "rk3562",
    "rk3566",
    "rk3568",
    "rk3576",
    "rk3588",
    "rv1103",
    "rv1103b",
    "rv1106",
    "rv1106b",
    "rv1126b",
)
_ALGORITHMS = {"minmax": "normal", "mmse": "mmse", "entropy": "kl_divergence"}
_TABLE = re.compile(r"^[^\n]*\bID +OpType .*?\n[^\n]* OutputOperator [^\n]*\n(?![^\n]* OutputOperator )", re.M | re.S)
_MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: ([\d.]+)KB")


class RknnStage(Stage):
    """Compile an ONNX model for Rockchip's NPUs, in int8 or float16."""

    formats = (".onnx",)
    requires = TOOLCHAIN
    produces, product = ".rknn", "an RKNN model"
    lossless = False
    estimates = ".layers.txt"
    example = "xcheck build --save-model model.rknn model.onnx rknn --target rk3566 --data photos --preprocess unit"
    options = (
        Option("target", "The chip.", str, "rk3588", _CHIPS),
        Option("precision", "What the NPU computes in.", str, "int8", ("int8", "float16")),
        Option("per-channel", "One scale for each output channel of a weight.", bool, True),
        Option("calibration", "How ranges are chosen.", str, "minmax", tuple(_ALGORITHMS)),
        *CALIBRATION,
        onnx_files.SHAPES,
        FALLBACK,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        onnx_files.given_shapes(options)
        if options["precision"] == "int8":
            return dict(options)
        if not options["per-channel"] or options["calibration"] != "minmax":
            raise InputError("rknn --precision float16 quantizes nothing. Drop --no-per-channel and --calibration.")
        return without_calibration(options)

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        folder = self.scratch / "sources"
        folder.mkdir()
        inputs, outputs = onnx_files.save_with_fixed_shapes(source, options, folder / SOURCE)
        probe = self._write_calibration(folder, inputs) if options["precision"] == "int8" else _noise(inputs)
        save_frame(folder, "probe", probe)
        kept = sorted(folder.iterdir())  # before the toolkit adds its own
        config = {
            "target_platform": options["target"],
            "quantized_method": "channel" if options["per-channel"] else "layer",
            "quantized_algorithm": _ALGORITHMS[options["calibration"]],
        }
        toolkit = RknnToolkit(folder, config)
        toolkit.call("export_rknn", str(target))
        table = _TABLE.search(toolkit.build_log)
        if table is None or not target.is_file():
            raise ToolError("RKNN reported success, but wrote no model or no table of its layers.")
        Path(f"{target}{self.estimates}").write_text(table[0], encoding="utf-8")
        answers = toolkit.infer(probe)
        kept += [folder / name for name in save_frame(folder, "answer", answers)]
        _pack(kept, sources_file(target))
        write_signature(
            target,
            inputs,
            [TensorSpec(spec.name, values.dtype.name, values.shape) for spec, values in zip(outputs, answers)],
            config=config,
            precision=options["precision"],
            version=RknnSimulator.version(),
            hashes=[file_hash(target), file_hash(sources_file(target))],
        )
        memory = {kind.lower(): round(float(kib) * 1024) for kind, kib in _MEMORY.findall(toolkit.build_log)}
        return {"precision": options["precision"], "estimated_memory_bytes": memory}

    def verify(self, target: Path, options: Options) -> Facts:
        from xcheck.importers.profiles.rknn import RknnTableImporter

        table, signature = RknnTableImporter(Path(f"{target}{self.estimates}"), {}).events(), read_signature(target)
        write_signature(target, signature.inputs, signature.outputs, **signature.extras, placement=placement_of(table))
        return estimate_facts(table, options)

    def _write_calibration(self, folder: Path, inputs: Sequence[TensorSpec]) -> list[Array]:
        """Returns the first frame."""
        files = [
            save_frame(folder, f"frame{number}", (feeds[spec.name] for spec in inputs))
            for number, feeds in enumerate(self.frames())
        ]
        (folder / FRAME_LIST).write_text("".join(f"{' '.join(names)}\n" for names in files), encoding="utf-8")
        return [np.load(folder / name) for name in files[0]]


def _noise(inputs: Sequence[TensorSpec]) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.random([size or 1 for size in spec.shape]).astype(spec.dtype) for spec in inputs]


def _pack(files: Sequence[Path], path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in files:
            archive.write(file, file.name)
