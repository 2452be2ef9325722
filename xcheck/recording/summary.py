"""What an experiment's frames say about it: its outputs' shapes, and whatever the tasks learn from them."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from xcheck.recording.filing import Filing
from xcheck.records.errors import InputError, some
from xcheck.records.experiment import Experiment
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Array, Stack, TensorSpec
from xcheck.tasks import PLAIN_TASK, TASKS, task_named
from xcheck.tasks.task import Declared


class Summarizer:
    def __init__(self, filing: Filing, specs: Iterable[TensorSpec], expects_classes: bool) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._task = task_named(filing.chosen_task) if filing.chosen_task else None
        has_class_options = filing.classes is not None or filing.scores != "auto"
        declared = Declared(self._task, filing.keep, filing.top_k, expects_classes, has_class_options, filing.like)
        self._columns = [columns for task in TASKS.values() if (columns := task.columns(declared))]

    def declare(self, experiment: Experiment, specs: Iterable[TensorSpec]) -> Experiment:
        self._specs.update({spec.name: spec for spec in specs})
        return dataclasses.replace(experiment, outputs=tuple(self._as_declared(spec) for spec in experiment.outputs))

    def absorb(self, experiment: Experiment, batch: FrameBatch, is_repeat: bool) -> tuple[Experiment, dict[str, Array]]:
        """The experiment with these frames counted in, and the columns that the tasks store of them."""
        experiment = dataclasses.replace(experiment, outputs=tuple(self._outputs(experiment, batch).values()))
        stored: dict[str, Array] = {}
        for columns in self._columns:
            experiment, found = columns.absorb(experiment, batch, is_repeat)
            stored |= found
        if not is_repeat:
            experiment = self.conclude(dataclasses.replace(experiment, frames=experiment.frames + len(batch)))
        return experiment, stored

    def conclude(self, experiment: Experiment) -> Experiment:
        """The experiment with the task and the scores that its frames so far imply."""
        experiment = dataclasses.replace(experiment, task=(self._task or PLAIN_TASK).name)
        for columns in self._columns:
            experiment = columns.conclude(experiment)
        return experiment

    def hints(self, experiment: Experiment) -> list[str]:
        return [hint for columns in self._columns for hint in columns.hints(experiment)]

    def _as_declared(self, spec: TensorSpec) -> TensorSpec:
        return dataclasses.replace(self._specs.get(spec.name, spec), dtype=spec.dtype, shape=spec.shape)

    def _outputs(self, experiment: Experiment, batch: FrameBatch) -> dict[str, TensorSpec]:
        known = {spec.name: spec for spec in experiment.outputs}
        if experiment.frames and known.keys() != batch.outputs.keys():
            raise InputError(
                f"Frame {batch.names[0]} has the outputs [{some(batch.outputs)}], and earlier frames have "
                f"[{some(known)}]. Every frame must give the same outputs."
            )
        outputs = {}
        for name in known or batch.outputs:
            frames = batch.outputs[name]
            dtypes = {frame.dtype.name for frame in _distinct(frames)} | ({known[name].dtype} if known else set())
            if len(dtypes) > 1 or frames[0].dtype.kind not in "biuf":
                raise InputError(
                    f"Near frame {batch.names[0]}, the output {name} holds {' and '.join(sorted(dtypes))} values. "
                    "It must keep one type of real number in every frame."
                )
            shapes = [frame.shape for frame in _distinct(frames)] + ([known[name].shape] if known else [])
            outputs[name] = self._as_declared(TensorSpec(name, dtypes.pop(), _common_shape(shapes)))
        return outputs


def _distinct(frames: Stack) -> Stack:
    """Enough of the frames to see every shape and dtype."""
    return frames[:1] if isinstance(frames, np.ndarray) else frames


def _common_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    distinct = set(shapes)
    axis_count = max(map(len, distinct))
    axes = zip(*((1,) * (axis_count - len(shape)) + shape for shape in distinct))
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
