"""Any runtime, run by a worker under another interpreter."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xcheck.adapters.base import Runtime
from xcheck.process.worker import Worker
from xcheck.records.errors import InputError, XcheckError
from xcheck.records.plain import from_plain
from xcheck.records.tensors import Tensors, TensorSpec
from xcheck.records.timing import OpSamples


def installed_version(runtime: type[Runtime], name: str) -> str:
    try:
        return runtime.version()
    except ImportError as error:
        problem = f"The runtime {name} is not installed for {sys.executable} ({error})."
        raise InputError(f"{problem} {runtime.install_hint}".strip()) from None


def open_here(module: str, class_name: str, name: str, model: str, options: Mapping[str, Any]) -> Runtime:
    """Load a model in this process, be it xcheck or a worker."""
    runtime: type[Runtime] = getattr(importlib.import_module(module), class_name)
    installed_version(runtime, name)
    try:
        return runtime(Path(model), options)
    except XcheckError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot load {model}: {str(error).strip().rstrip('.')}. Check that the file is a whole model, "
            "made for this runtime."
        ) from error


class RemoteRuntime(Runtime):
    """Stands in for a runtime that a worker holds."""

    def __init__(
        self, runtime: type[Runtime], name: str, model: Path, options: Mapping[str, Any], python: str, timeout: float
    ) -> None:
        self._worker = Worker(python, what=name, timeout=timeout, borrow=[runtime.__module__])
        try:
            self._worker.hold(f"{__name__}:open_here", runtime.__module__, runtime.__name__, name, model, options)
            self.inputs = from_plain(tuple[TensorSpec, ...], self._worker.method("inputs"))
            self.outputs = from_plain(tuple[TensorSpec, ...], self._worker.method("outputs"))
        except BaseException:
            self._worker.close()
            raise

    def version(self) -> str:  # type: ignore[override]  # only the worker knows it
        return str(self._worker.method("version"))

    def infer(self, feeds: Tensors) -> Tensors:
        return dict(self._worker.method("infer", feeds))

    def timed_infer(self, feeds: Tensors) -> tuple[Tensors, float]:
        outputs, seconds = self._worker.method("timed_infer", feeds)
        return outputs, seconds

    def warm_latency(self, feeds: Tensors) -> float:
        return float(self._worker.method("warm_latency", feeds))

    def details(self) -> dict[str, Any]:
        return dict(self._worker.method("details"))

    def placement(self) -> list[dict[str, Any]] | None:
        placed: list[dict[str, Any]] | None = self._worker.method("placement")
        return placed

    def acceleration(self) -> tuple[str | None, int | None]:
        accelerator, ops = self._worker.method("acceleration")
        return accelerator, ops

    def profile(self, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
        return from_plain(list[OpSamples], self._worker.method("profile", feeds, warmup, runs))

    def close(self) -> None:
        with contextlib.suppress(XcheckError):
            self._worker.method("close")
        self._worker.close()

    def abort(self) -> None:
        """Kill the worker, even in the middle of a call."""
        self._worker.kill()
