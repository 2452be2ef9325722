"""The evidence: a sample of both sides' outputs, and the means to run either side again."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from xcheck.features.explain.distance import WORST, Distance, Form, outliers
from xcheck.features.explain.theory import Input, Scaling, Step, Theory, keys_of
from xcheck.numerics.values import spaced
from xcheck.records.tensors import Array, Tensors

Job = tuple[Sequence[Step], int]  # changes to the inputs, and a row of the sample
Options = Mapping[str, Any]
_CACHE_BYTES = 256 * 2**20
_YARDSTICK_FRAMES = 64
_BIAS_FRAMES = 256


@dataclass(frozen=True)
class Rerun:
    """The reference, ready to run on changed inputs."""

    run: Callable[[Sequence[Job]], list[Tensors | None]]  # None where the model refuses the input
    inputs: tuple[Input, ...]
    budget: int  # inferences
    presets: Mapping[str, Scaling]
    loading: Options | None = None  # how images are fitted to the input; None for tensors and hooks
    port_loading: Options | None = None  # the same for the port, where its record says
    port_scaling: Scaling | None = None
    equivalents: Callable[[Array], list[Tensors]] = lambda rows: []  # the outputs of other valid kernels
    peaks: Callable[[Array], list[tuple[str, float]]] = lambda rows: []  # each row's largest activation


@dataclass(frozen=True)
class WrongOp:
    tensor: str
    op_type: str
    has_same_inputs: bool  # the two models were fed the same


@dataclass(frozen=True)
class Port:
    """What is known of the port, besides its outputs."""

    native: Tensors  # its outputs in their stored dtype
    is_quantized: bool = False
    lacking: tuple[str, ...] = ()  # outputs of the reference
    is_same_model: bool = False
    repeats: Sequence[Tensors] = ()  # the later passes of `run --repeat`
    run: Callable[[Options, Array], Tensors | None] | None = None  # with changed options; None if that fails
    has_failed: Callable[[Options], bool] = lambda options: False  # whether a run with these did
    remedies: Mapping[str, Options] = field(default_factory=dict)
    bad_layer: Callable[[], WrongOp | None] | None = None
    has_layers: Callable[[], bool] = lambda: False  # whether `bad_layer` has compared them
    has_quantized_weights: Callable[[], bool] = lambda: False


class _Memory:
    """Outputs of the reference under changed inputs, shared by every view of a case."""

    def __init__(self) -> None:
        self.outputs: dict[tuple[tuple[str, ...], int], Tensors | None] = {}
        self.spent = 0


@dataclass(frozen=True, eq=False)
class Case:
    """A row is a frame of the sample. Both sides' outputs are real values, under the reference's names."""

    reference: Tensors
    observed: Tensors
    positions: Array  # of each row in the port's run, ascending
    names: Sequence[str]
    form: Form
    port: Port
    rerun: Rerun | None
    rows: Array  # those still to be explained
    _memory: _Memory = field(default_factory=_Memory)

    def narrowed(self, rows: Array, observed: Tensors | None = None) -> "Case":
        return dataclasses.replace(self, rows=rows, observed=observed or self.observed)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.rerun.inputs if self.rerun else ()

    @property
    def spent(self) -> int:
        return self._memory.spent

    @property
    def spare(self) -> int:
        return self.rerun.budget - self.spent if self.rerun else 0

    @property
    def looks_quantized(self) -> bool:
        return self.is_quantized(Theory())

    def is_quantized(self, theory: Theory) -> bool:
        return self.port.is_quantized or self.yardstick(theory).is_quantized

    def sources(self, theory: Theory, rows: Array) -> Array:
        """The row whose input the port answered at each of these rows, or -1 if that is not in the sample."""
        if not any(step.source for step in theory.steps):
            return rows
        wanted = self.positions[rows]
        for step in theory.steps:
            wanted = step.source(wanted) if step.source else wanted
        found = np.searchsorted(self.positions, wanted).clip(0, len(self.positions) - 1)
        return np.where(self.positions[found] == wanted, found, -1)

    def covered(self, theories: Sequence[Theory], rows: Array) -> Array:
        """The rows for which each of the theories has a prediction."""
        for theory in theories:
            rows = rows[self.sources(theory, rows) >= 0]
        return rows

    def pair(self, theory: Theory, rows: Array) -> tuple[Tensors, Tensors]:
        """What the theory predicts, and what the port gave."""
        observed = take(self.observed, rows)
        for step in reversed(theory.on_outputs):
            observed = step.repair(observed, rows) if step.repair else observed
        predicted = self._reference_outputs(theory, self.sources(theory, rows))
        for step in theory.on_outputs:
            predicted = step.predict(predicted, observed) if step.predict else predicted
        return predicted, observed

    def errors(self, theory: Theory, rows: Array) -> Array:
        return self.yardstick(theory).errors(*self.pair(theory, rows))

    def residuals(self, theory: Theory, rows: Array) -> Array:
        return self.yardstick(theory).residuals(*self.pair(theory, rows))

    def bias(self) -> tuple[float, float]:
        """The part of the port's error that is common to all frames, and the share that chance alone would give."""
        rows = spaced(self.rows, _BIAS_FRAMES)
        return float(np.linalg.norm(self.residuals(Theory(), rows).mean(axis=0))), float(1 / np.sqrt(len(rows)))

    def error(self, theory: Theory, rows: Array) -> float:
        key = (theory.key, rows.tobytes())
        if key not in self._means:
            rows = self.covered([theory], rows)
            self._means[key] = float(self.errors(theory, rows).mean()) if len(rows) else WORST
        return self._means[key]

    def yardstick(self, theory: Theory) -> Distance:
        key = keys_of(theory.on_outputs)
        if key not in self._yardsticks:
            pair = self.pair(Theory(theory.on_outputs), spaced(self.rows, _YARDSTICK_FRAMES))
            self._yardsticks[key] = Distance(*pair, self.form)
        return self._yardsticks[key]

    def prepare(self, theories: Sequence[Theory], rows: Array) -> None:
        """Run all that these theories need in one go, so that it can run in parallel."""
        known = self._memory.outputs
        jobs = {
            (keys_of(theory.on_inputs), row): (theory.on_inputs, row)
            for theory in theories
            if theory.on_inputs
            for row in self.sources(theory, rows).tolist()
        }
        if len(known) * sum(values[0].nbytes for values in self.reference.values()) > _CACHE_BYTES:
            for key in known.keys() - jobs.keys():
                del known[key]
        if self.rerun and (missing := [key for key in jobs if key not in known]):
            known.update(zip(missing, self.rerun.run([jobs[key] for key in missing])))
            self._memory.spent += len(missing)

    @cached_property
    def _means(self) -> dict[tuple[tuple[str, ...], bytes], float]:
        return {}

    @cached_property
    def _yardsticks(self) -> dict[tuple[str, ...], Distance]:
        return {}

    def _reference_outputs(self, theory: Theory, sources: Array) -> Tensors:
        if not theory.on_inputs:
            return take(self.reference, sources)
        key = keys_of(theory.on_inputs)
        if any((key, row) not in self._memory.outputs for row in sources.tolist()):
            self.prepare([Theory(theory.on_inputs)], sources)
        frames = [self._memory.outputs[key, row] for row in sources.tolist()]
        return {
            name: np.stack([frame[name] if frame else np.full_like(values[0], np.nan) for frame in frames])
            for name, values in self.reference.items()
        }


def take(outputs: Tensors, rows: Array) -> Tensors:
    return {name: values[rows] for name, values in outputs.items()}


def representative(case: Case, theory: Theory, rows: Array, count: int) -> Array:
    """Rows from the whole range of errors, and the outliers, which are all that a rare fault shows in."""
    rows = worst_first(case, theory, rows)
    if not len(rows):
        return rows
    rare = rows[outliers(case.errors(theory, rows))][: count // 2]
    return np.concatenate([rare, spaced(rows[~np.isin(rows, rare)], count - len(rare))])


def worst_first(case: Case, theory: Theory, rows: Array) -> Array:
    rows = case.covered([theory], rows)
    return rows[np.argsort(-case.errors(theory, rows), kind="stable")] if len(rows) else rows
