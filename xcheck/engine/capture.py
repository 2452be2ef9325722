"""Runs a model with its inner tensors exposed, and keeps them on disk so that a large model fits in memory."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.engine.engine import Engine
from xcheck.graphs import Graph
from xcheck.records.errors import ToolError, XcheckError
from xcheck.records.tensors import Array, Tensors


class Captured(Mapping[str, Array]):
    """Tensors over several runs, stacked on a first axis. One whose shape varies from run to run is left out."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._kept: dict[str, tuple[Path, np.dtype[np.generic], tuple[int, ...]]] = {}
        self._runs = 0

    def add(self, tensors: Tensors) -> None:
        if not self._runs:
            usable = {name: v for name, v in tensors.items() if v.size and v.dtype.kind in "biuf"}
            self._kept = {name: (self._folder / str(n), v.dtype, v.shape) for n, (name, v) in enumerate(usable.items())}
        for name, (path, _, shape) in list(self._kept.items()):
            if name not in tensors or tensors[name].shape != shape:
                del self._kept[name]
                continue
            with path.open("ab") as file:
                file.write(tensors[name].tobytes())
        self._runs += 1

    def __getitem__(self, name: str) -> Array:
        path, dtype, shape = self._kept[name]
        return np.memmap(path, dtype, "r", shape=(self._runs, *shape))

    def __contains__(self, name: object) -> bool:
        return name in self._kept

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)


class PositionalModel:
    """A runtime that is fed and read by position, since some rename tensors."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        feeds = {spec.name: values for spec, values in zip(self.runtime.inputs, inputs)}
        return list(_infer(self.runtime, feeds).values())

    def close(self) -> None:
        self.runtime.close()


class Capturer:
    """`runs` are batches of inputs, as the engine's runtime names them."""

    def __init__(self, engine: Engine, graph: Graph, runs: Sequence[Tensors], folder: Path) -> None:
        self.engine, self.graph, self._runs = engine, graph, runs
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._numbers = itertools.count()

    def __call__(self, names: Sequence[str]) -> Captured:
        """The model's inputs and outputs, and these tensors. With none, the model runs as it is."""
        extra = [name for name in names if name not in (*self.graph.inputs, *self.graph.outputs)]
        return self._run(extra) if extra else self.plain

    @functools.cached_property
    def plain(self) -> Captured:
        return self._run([])

    def _run(self, extra: list[str]) -> Captured:
        graph = self.graph
        path = self._folder / f"exposed{next(self._numbers)}{graph.path.suffix}"
        wanted = graph.expose(extra, path) if extra else list(graph.outputs)
        captured = Captured(self._folder)
        with (self.engine.with_model(path) if extra else self.engine).opened() as runtime:
            for feeds in self._runs:
                inputs = {spec.name: feeds[spec.name] for spec in runtime.inputs}
                captured.add(_renamed(inputs, graph.inputs) | _renamed(_infer(runtime, inputs), wanted))
        path.unlink(missing_ok=True)
        return captured


def _renamed(tensors: Tensors, names: Sequence[str]) -> Tensors:
    """Under the graph's names: by position, where the runtime uses others."""
    if tensors.keys() >= set(names) or len(tensors) != len(names):
        return {name: tensors[name] for name in names if name in tensors}
    return dict(zip(names, tensors.values()))


def _infer(runtime: Runtime, feeds: Tensors) -> Tensors:
    try:
        return {name: np.asarray(values) for name, values in runtime.infer(feeds).items()}
    except XcheckError:
        raise
    except Exception as error:
        raise ToolError(f"The runtime failed: {str(error).strip() or type(error).__name__}") from error
