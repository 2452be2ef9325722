"""Where an experiment's inner tensors come from: its model, run again, or the dump that it holds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.engine.capture import Captured, Capturer
from xcheck.engine.pipeline import Pipeline
from xcheck.engine.replay import replay
from xcheck.features.layers.pairs import plain_name
from xcheck.features.layers.sides import Side, taps
from xcheck.formats.files import existing
from xcheck.graphs import Graph, has_graph, read_graph
from xcheck.numerics.errors import relative_error
from xcheck.records.errors import InputError, XcheckError
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.tensors import Tensors
from xcheck.store.repo import Repo

_DUMP_ADVICE = "Dump its layers with its own tools, and `xcheck import` the dump"


@dataclass(frozen=True)
class LiveSource:
    experiment: Experiment
    repo: Repo
    pipeline: Pipeline
    graph: Graph

    @property
    def batch(self) -> int:
        """How many frames make one run of a model whose batch size is fixed."""
        sizes = {spec.shape[0] if spec.shape else 1 for spec in self.experiment.provenance.inputs}
        is_single = all(values.shape[:1] == (1,) for values in self.pipeline.feeds(0).values())
        return (sizes.pop() or 1) if len(sizes) == 1 and is_single else 1

    def frame_bytes(self) -> int:
        shapes = (self.graph.tensors[name].shape or () for name in taps(self.graph))
        return sum(4 * math.prod(size or 1 for size in shape) for shape in shapes) // self.batch

    def frame_shapes(self, position: int) -> object:
        return [values.shape for values in self.pipeline.feeds(position).values()]

    def capturer(self, positions: Sequence[int], folder: Path) -> Capturer:
        frames, size = [self.pipeline.feeds(position) for position in positions], self.batch
        batches = [frames[start : start + size] for start in range(0, len(frames), size)]
        runs = [_joined(batch) if size > 1 else batch[0] for batch in batches]
        return Capturer(self.pipeline.engine, self.graph, runs, folder)

    def side(self, capture: Capturer) -> Side:
        wanted, runtime = taps(self.graph), capture.engine.name
        problem = f"{runtime} does not expose the inner tensors of {self.experiment.label}"
        try:
            captured = capture(wanted)
        except XcheckError as error:
            raise type(error)(f"{problem}: {str(error).rstrip('.')}. {_DUMP_ADVICE}.") from error
        inner = set(wanted) - set(self.graph.outputs)
        if inner and not inner & captured.keys():
            raise InputError(f"{problem}: it returned only the model's outputs. {_DUMP_ADVICE}.")
        return Side(captured, self.graph)

    def departure(self, capture: Capturer, positions: Sequence[int]) -> float:
        """How far the outputs of a plain run are from those on record; zero where those were not kept as they came."""
        experiment = self.experiment
        if not experiment.has_outputs or experiment.provenance.postprocess:
            return 0.0
        reader, errors = self.repo.reader(experiment), [0.0]
        for spec in (spec for spec in experiment.outputs if spec.name in capture.plain):
            recorded, again = reader.output(spec.name, np.array(positions)), capture.plain[spec.name]
            if isinstance(recorded, np.ndarray) and recorded.size == again.size:
                errors.append(relative_error(spec.dequantize(again).ravel(), spec.dequantize(recorded).ravel()))
        return max(errors)


@dataclass(frozen=True)
class DumpSource:
    """`graph` is that of a model that the user names for the dump."""

    experiment: Experiment
    repo: Repo
    graph: Graph | None = None
    batch: int = 1

    def frame_bytes(self) -> int:
        return sum(4 * math.prod(size or 1 for size in spec.shape) for spec in self.experiment.outputs)

    def frame_shapes(self, position: int) -> object:
        return [values.shape for values in self._read(position).values()]

    def side(self, positions: Sequence[int], folder: Path) -> Side:
        captured = Captured(folder)
        for position in positions:
            tensors = self._read(position)
            captured.add(self._as_in_graph(self.graph, tensors) if self.graph else tensors)
        return Side(captured, self.graph, () if self.graph else self.experiment.outputs)

    def _read(self, position: int) -> Tensors:
        reader, names = self.repo.reader(self.experiment), [spec.name for spec in self.experiment.outputs]
        if names == sorted(names):  # a folder's order, in which layer10 comes before layer2
            names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
        return {name: np.asarray(reader.output(name, np.array([position]))[0]) for name in names}

    def _as_in_graph(self, graph: Graph, tensors: Tensors) -> Tensors:
        by_name = {plain_name(name): graph.tensors[name] for name in (*graph.inputs, *graph.activations())}
        found = {}
        for name, values in tensors.items():
            tensor = graph.tensors.get(name) or by_name.get(plain_name(name))
            shape = [size or 1 for size in tensor.shape or values.shape] if tensor else []
            if tensor and math.prod(shape) == values.size:
                found[tensor.name] = values.reshape(shape)
        if len(found) < 2:
            raise InputError(
                f"The tensors of {self.experiment.label} do not have the names and sizes of those in {graph.path}. "
                "Name the model that was dumped, or drop --model."
            )
        return found


Source = LiveSource | DumpSource


@dataclass(frozen=True)
class Moved:
    """Where the user says that one side's files are now, and the options that say so."""

    model: PathLike | None
    data: PathLike | None
    model_flag: str
    data_flag: str


def open_source(repo: Repo, experiment: Experiment, moved: Moved, allow_code: bool) -> Source:
    made = experiment.provenance
    if not experiment.frames:
        raise InputError(f"{experiment.label} holds no frames ({experiment.status}). Run or import it again.")
    if made.model and has_graph(Path(made.model)):
        try:
            pipeline = replay(repo, experiment, model=moved.model, data=moved.data, allow_code=allow_code)
        except InputError as error:
            message = str(error).replace("with --model", f"with {moved.model_flag}")
            raise InputError(message.replace("with --data", f"with {moved.data_flag}")) from None
        return LiveSource(experiment, repo, pipeline, read_graph(pipeline.engine.model))
    if experiment.has_outputs and len(experiment.outputs) > 1:
        return DumpSource(
            experiment, repo, read_graph(existing(moved.model, moved.model_flag)) if moved.model else None
        )
    if made.model:
        raise InputError(
            f"{experiment.label} ran {Path(made.model).name} on {made.runtime}, and xcheck can expose inner tensors "
            f"only in .onnx and .tflite models. {_DUMP_ADVICE}; or use `xcheck explain`, which needs only outputs."
        )
    raise InputError(
        f"{experiment.label} holds no inner tensors, and no model to get them from. {_DUMP_ADVICE} as one experiment "
        "with an output for each layer; or use `xcheck explain`, which needs only the final outputs."
    )


def _joined(frames: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([feeds[name] for feeds in frames]) for name in frames[0]}
