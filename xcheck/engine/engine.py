"""A model, a runtime and its options: everything needed to open one in a worker."""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xcheck import registry
from xcheck.adapters.base import Runtime
from xcheck.adapters.hosting import open_here
from xcheck.adapters.remote import RemoteRuntime
from xcheck.formats.files import absolute, existing
from xcheck.formats.model_files import XCORE, model_format, split_selector
from xcheck.records.errors import InputError, ToolError, XcheckError, some
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.options import find_option, parse_options
from xcheck.records.tensors import Tensors

DEFAULT_TIMEOUT = 600.0
_BATCHES_PER_CALL = 8
_ALIASES = {"tflite": "litert"}
# Several runtimes read these formats; any other format goes to the runtime that declares it.
_PREFERRED = ("onnxruntime", "litert")


@dataclass(frozen=True)
class Engine:
    name: str
    adapter: type[Runtime]
    model: Path
    options: dict[str, Any]
    python: str | None = None
    timeout: float = DEFAULT_TIMEOUT

    @classmethod
    def choose(
        cls,
        model: PathLike,
        runtime: str | None = None,
        options: Mapping[str, object] | None = None,
        python: PathLike | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> "Engine":
        file, selector = split_selector(model)
        path = existing(file, "The model")
        options = {**(options or {}), **({"model": selector} if selector else {})}
        name = canonical_runtime(runtime) if runtime else "command" if "command" in options else _default_runtime(path)
        adapter: type[Runtime] = registry.load("runtime", name)
        if adapter.formats and path.suffix.lower() not in adapter.formats and (readers := _readers(path)):
            raise InputError(
                f"{name} reads {' and '.join(adapter.formats)} models, not {path.name}. Use --runtime {readers[0]}."
            )
        if python and not adapter.runs_in_worker:
            raise InputError(f"The runtime {name} does not run in a worker. Drop --python.")
        parsed = parse_options(adapter.options, options, f"The runtime {name}")
        parsed |= adapter.complete_options(path, parsed)
        interpreter = find_interpreter(python) if python else adapter.toolchain.find() if adapter.toolchain else None
        return cls(name, adapter, path, parsed, interpreter, timeout)

    def with_options(self, changes: Mapping[str, object]) -> "Engine":
        options = parse_options(self.adapter.options, {**self.options, **changes}, f"The runtime {self.name}")
        return dataclasses.replace(self, options=options)

    def like(self, experiment: Experiment | None) -> "Engine":
        """With the tensors of the `--like` experiment, for a runtime that cannot read them from its model."""
        if experiment is None:
            return self
        tensors = experiment.provenance.inputs, experiment.model_outputs
        return self.with_options(self.adapter.options_like(self.model, self.options, *tensors))

    def with_model(self, model: Path) -> "Engine":
        return dataclasses.replace(self, model=model)

    def open(self, *, alone: bool = False) -> Runtime:
        """The caller closes it. One that is to run at the same time as others must be opened `alone`."""
        options = dict(self.options)
        if "timeout" in options and options["timeout"] is None:
            options["timeout"] = self.timeout  # not recorded, so that a run can resume with a longer one
        if not self.adapter.runs_in_worker:
            return open_here(self.adapter.__module__, self.adapter.__name__, self.name, str(self.model), options)
        return RemoteRuntime(
            self.adapter,
            self.name,
            self.model,
            options,
            self.python,
            self.timeout,
            is_plain=self._is_plain(),
            alone=alone,
        )

    def opened(self, *, alone: bool = False) -> closing[Runtime]:
        return closing(self.open(alone=alone))

    def _is_plain(self) -> bool:
        """A built-in runtime on the CPU, with no library of the user's."""
        if self.python or self.adapter.toolchain or not self.adapter.__module__.startswith("xcheck."):
            return False
        return self.adapter.is_parallel(self.options) and not code_in_options(self.name, self.options)


def canonical_runtime(name: str) -> str:
    return _ALIASES.get(name, name)


def code_in_options(runtime: str, options: Mapping[str, Any]) -> list[str]:
    """The options that name a program or a library."""
    declared = registry.load("runtime", runtime).options
    return [
        f"{key}={value}"
        for key, value in options.items()
        if value and (option := find_option(declared, key)) and option.runs_code and value != option.default
    ]


def find_interpreter(python: PathLike) -> str:
    """An interpreter by path, by name on PATH, or by its virtual environment's folder."""
    path = absolute(python)
    candidates = [os.fspath(python), str(path), str(path / "bin" / "python"), str(path / "Scripts" / "python.exe")]
    for candidate in candidates:
        if found := shutil.which(candidate):
            return str(absolute(found))
    raise InputError(f"--python {python} is not an interpreter. Name one, or the folder of a virtual environment.")


def _readers(model: Path) -> list[str]:
    for name in _PREFERRED:
        if model.suffix.lower() in registry.load("runtime", name).formats:
            return [name]
    return [name for name, adapter in registry.load_all("runtime").items() if model.suffix.lower() in adapter.formats]


def _default_runtime(model: Path) -> str:
    if model_format(model) == XCORE:
        return "xcore"  # a .tflite that LiteRT cannot run
    if readers := _readers(model):
        return readers[0]
    raise InputError(
        f"No runtime claims a model named {model.name}. Choose one with --runtime; `xcheck runtimes` lists them."
    )


def batch_axis(runtime: Runtime) -> int | None:
    """The model's batch size, or None if it is free. 1 where its inputs share no first axis."""
    sizes = {spec.shape[0] if spec.shape else 1 for spec in runtime.inputs}
    return sizes.pop() if len(sizes) == 1 else 1


def infer_frames(runtime: Runtime, frames: Sequence[Tensors], batch_size: int = 1) -> list[Tensors]:
    """Each frame's outputs, without a batch axis."""
    batches = split_batches(runtime, frames, batch_size)
    return [outputs for results, _ in time_batches(runtime, batches) for outputs in results]


def split_batches(runtime: Runtime, frames: Sequence[Tensors], batch_size: int) -> list[list[Tensors]]:
    """Neighbors of equal shape share a batch. A frame that is itself a batch runs alone."""
    size = batch_axis(runtime) or batch_size
    batches: list[list[Tensors]] = []
    for feeds in frames:
        last = batches[-1] if batches else []
        if 0 < len(last) < size and _is_single(feeds) and all(feeds[k].shape == last[0][k].shape for k in feeds):
            last.append(feeds)
        else:
            batches.append([feeds])
    return batches


def infer_batch(runtime: Runtime, frames: Sequence[Tensors]) -> list[Tensors]:
    return time_batch(runtime, frames)[0]


def time_batch(runtime: Runtime, frames: Sequence[Tensors]) -> tuple[list[Tensors], float]:
    return next(time_batches(runtime, [frames]))


def time_batches(runtime: Runtime, batches: Sequence[Sequence[Tensors]]) -> Iterator[tuple[list[Tensors], float]]:
    """For each batch, each frame's outputs and the seconds that it took, without transfers to a worker or a device."""
    for first in range(0, len(batches), _BATCHES_PER_CALL):
        group = batches[first : first + _BATCHES_PER_CALL]
        feeds = [as_batch(runtime, frames) for frames in group]
        for frames, (outputs, seconds) in zip(group, _infer_each(runtime, feeds)):
            yield _by_frame(runtime, outputs, frames), seconds


def _rows(runtime: Runtime, frames: Sequence[Tensors]) -> int:
    return max(len(frames), (batch_axis(runtime) or 1) if _is_single(frames[0]) else 1)


def as_batch(runtime: Runtime, frames: Sequence[Tensors]) -> Tensors:
    rows = _rows(runtime, frames)
    if rows == 1:
        return frames[0]
    padded = [*frames, *[frames[-1]] * (rows - len(frames))]  # a short last batch, for a model of fixed size
    return {name: np.concatenate([feeds[name] for feeds in padded]) for name in frames[0]}


def _by_frame(runtime: Runtime, outputs: Tensors, frames: Sequence[Tensors]) -> list[Tensors]:
    if not outputs:
        raise ToolError("The runtime returned no outputs. Check that the model declares some.")
    rows = _rows(runtime, frames)
    if rows == 1:
        arrays = {name: np.asarray(value) for name, value in outputs.items()}
        return [{name: value[0, ...] if value.shape[:1] == (1,) else value for name, value in arrays.items()}]
    unsplit = [name for name, value in outputs.items() if getattr(value, "ndim", 1) == 0 or len(value) != rows]
    if batch_axis(runtime) is None:  # then a fixed first axis, as of an LSTM's state, is as long only by chance
        unsplit = unsplit or [spec.name for spec in runtime.outputs if None in spec.shape and spec.shape[0] == rows]
    if unsplit:
        raise InputError(
            f"For a batch of {rows}, the output {some(unsplit)} has no row per frame. Use --batch-size 1, "
            "or give whole batches as frames."
        )
    return [{name: np.asarray(value[row]) for name, value in outputs.items()} for row in range(len(frames))]


def _is_single(feeds: Tensors) -> bool:
    return all(value.shape[:1] == (1,) for value in feeds.values())


def _infer_each(runtime: Runtime, feeds: Sequence[Tensors]) -> Iterator[tuple[Tensors, float]]:
    try:
        if isinstance(runtime, RemoteRuntime):
            yield from runtime.timed_infer_each(feeds)
        else:
            yield from map(runtime.timed_infer, feeds)
    except XcheckError:
        raise
    except Exception as error:
        raise ToolError(f"The runtime failed: {str(error).strip() or type(error).__name__}") from error
