"""Qualcomm's NPU, the HTP, through its provider for onnxruntime. On x86-64 that provider emulates it."""

from __future__ import annotations

import csv
import dataclasses
import platform
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xcheck.adapters.onnxruntime import OnnxRuntime
from xcheck.formats.qnn_profile import read_events
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError
from xcheck.records.tensors import Tensors
from xcheck.records.timing import OpSamples

_OFFERED = ("optimization", "threads", "provider.*", "session.*", "config.*")
_FIXED = {"providers": "QNN", "provider-library": None, "provider-device": None, "custom-ops": None}
# It would leave the first and last conversions to the CPU, where they count as fallbacks.
_DEFAULTS = {"provider.offload_graph_io_quantization": "0"}
_SERIAL = re.compile(r":OpId_\d+ \(cycles\)$")  # which goes on counting from one session to the next


class QNN(OnnxRuntime):
    """ONNX models on Qualcomm's HTP, which is emulated on x86-64."""

    formats = (".onnx",)
    install_hint = ""
    toolchain = Toolchain("qnn", {"onnxruntime-qnn": "onnxruntime_qnn", "onnxruntime": "onnxruntime"})
    options = tuple(option for option in OnnxRuntime.options if option.name in _OFFERED)

    def __init__(self, model: Path, options: Mapping[str, Any]) -> None:
        backend = {} if "provider.backend_path" in options else {"provider.backend_type": "htp"}
        super().__init__(model, {**_FIXED, **_DEFAULTS, **backend, **options})

    @classmethod
    def version(cls) -> str:
        import onnxruntime_qnn

        return f"{onnxruntime_qnn.__version__} on onnxruntime {super().version()}"

    def details(self) -> dict[str, Any]:
        is_emulated = platform.machine().lower() in ("x86_64", "amd64")
        return super().details() | (
            {"simulated": True, "latency_covers": "the host's emulation"} if is_emulated else {}
        )

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        """The HTP's own cycles. onnxruntime's profiler sees its whole graph as one op."""
        with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
            file = Path(folder) / "profile.csv"
            logging = {"provider.profiling_level": "detailed", "provider.profiling_file_path": str(file)}
            profiled = QNN(self.model, {**self.settings, **logging})
            for run in range(warmup + runs):
                profiled.infer(feeds[run % len(feeds)])
            del profiled  # which closes the file
            events = _read(file) if file.is_file() else []
        types = {op["name"]: (op["op_type"],) for op in self.placement() or ()}
        return [
            dataclasses.replace(event, samples=event.samples[warmup:], op_types=types.get(event.name, ()))
            if event.phase == "execute"
            else event
            for event in events
        ]

    @classmethod
    def is_parallel(cls, options: Mapping[str, Any]) -> bool:
        return False

    @classmethod
    def equivalents(cls, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{"optimization": level} for level in ("basic", "all")]

    @classmethod
    def remedies(cls, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {"fusion": {"optimization": "none"}}

    @classmethod
    def script(cls, model: str, options: Mapping[str, Any]) -> str | None:
        return None


def _read(file: Path) -> list[OpSamples]:
    with file.open(encoding="utf-8", errors="replace", newline="") as lines:
        header, *rows = csv.reader(lines)
    keys = [re.sub("[^a-z]", "", heading.lower()) for heading in header]
    cells = ({key: _SERIAL.sub("", cell) for key, cell in zip(keys, row)} for row in rows)
    try:
        return read_events(enumerate(cells, 2), lambda cell, _: float(cell))
    except ValueError as error:
        raise InputError(f"QNN's profile cannot be read: {error}.") from None
