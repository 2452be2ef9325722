"""`explain`: why a port differs from its reference."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from xcheck.engine.pairs import stored_pair
from xcheck.engine.replay import borrowed_data, replay
from xcheck.features.explain.case import Case, Port, Rerun, WrongOp, take
from xcheck.features.explain.distance import QUANTIZATION, ROUNDING
from xcheck.features.explain.feeds import PRESET_SCALINGS, loading_of, recorded_preprocess, scaling_of
from xcheck.features.explain.investigation import Diagnosis, investigate
from xcheck.features.explain.outputs import readings_of
from xcheck.features.explain.result import Explanation
from xcheck.features.explain.runs import Runner
from xcheck.features.explain.sample import select_frames
from xcheck.features.explain.theory import Theory
from xcheck.formats.files import existing
from xcheck.judging.pair import Pair
from xcheck.judging.policy import criteria_from
from xcheck.numerics.values import spaced
from xcheck.recording.secrets import Secrets
from xcheck.records.errors import InputError, XcheckError, counted
from xcheck.records.experiment import ExperimentRef, PathLike
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array
from xcheck.store.repo import Repo

_CHECKED_FRAMES = 8
_MOST_REPEATS = 4
# Inferences: what 15 runs of 100 frames leave once the rest of the work is done. Where starting a process is much of
# such a run, that is more: for models under so many ms and input values, since changing a large input takes time too.
_BUDGET = 1200
_LARGER_BUDGETS = ((2.0, 50_000, 3000), (10.0, 200_000, 1600))


def explain(
    a: ExperimentRef,
    b: ExperimentRef,
    *,
    task: str | None = None,
    outputs: str | Sequence[str] | None = None,
    pair: Mapping[str, str] | None = None,
    mask: str | None = None,
    model: PathLike | None = None,
    port_model: PathLike | None = None,
    data: PathLike | None = None,
    rerun: bool = True,
    allow_code: bool = False,
    repo: PathLike | None = None,
    progress: Progress | None = None,
) -> Explanation:
    """Name the cause of the difference between the reference `a` and the port `b`. Nothing is written to the repo.

    The arguments are the options of `xcheck explain`. With `rerun=False`, no model and no hook is loaded.
    """
    for flag, path in {"--model": model, "--port-model": port_model, "--data": data}.items():
        if path is not None:
            existing(path, flag)
    with Repo(repo) as store, ExitStack() as opened, np.errstate(all="ignore"):
        places = _Places(model, port_model, data, allow_code) if rerun else None
        criteria = criteria_from({"task": task, "outputs": outputs, "pair": pair, "mask": mask})
        aligned = stored_pair(store, store.find(a), store.find(b), criteria, data=data, allow_code=allow_code)
        return _Inquiry(store, aligned, places, opened, progress).explanation()


@dataclass(frozen=True)
class _Places:
    model: PathLike | None
    port_model: PathLike | None
    data: PathLike | None
    allow_code: bool


class _Inquiry:
    """Gathers the case, and notes what stood in its way."""

    def __init__(
        self,
        store: Repo,
        pair: Pair,
        places: _Places | None,
        opened: ExitStack,
        progress: Progress | None,
    ) -> None:
        self._store, self._a, self._b, self._places = store, pair.a.experiment, pair.b.experiment, places
        self._opened, self._progress = opened, progress
        self._readers = pair.a, pair.b
        self._frames = select_frames(pair)
        self._pairing = readings_of(pair, self._frames.in_a, self._frames.in_b)
        self._notes = self._coverage()
        self._port_runner = self._open_port()
        self._layers: list[WrongOp | None] = []  # the answer of `layers`, once it has given one
        self._has_asked_layers = False

    def explanation(self) -> Explanation:
        case, places = self._case(), self._places
        if places is None:
            self._notes.append("Only the stored outputs were analyzed. `xcheck explain` can also run the models.")
            return self._result(case, investigate(case))
        try:
            case = dataclasses.replace(case, rerun=self._rerun(case, places))
            diagnosis = investigate(case)
        except XcheckError as error:
            if isinstance(error, InputError) and (places.model or places.data):
                raise  # the user named these files, so a quiet fallback would hide the mistake
            self._notes.append(f"Only the stored outputs were analyzed. {error}")
            case = dataclasses.replace(case, rerun=None)
            diagnosis = investigate(case)
        return self._result(case, diagnosis)

    def _case(self) -> Case:
        (a, b), frames, pairing = self._readers, self._frames, self._pairing
        reference, observed = pairing.reference.stored(a, frames.in_a), pairing.port.stored(b, frames.in_b)
        made, runner = self._b.provenance, self._port_runner
        repeats = range(1, min(self._b.repeats, _MOST_REPEATS)) if self._b.status == "complete" else ()
        port = Port(
            native=pairing.port.native(b, frames.in_b),
            is_quantized=any(
                spec.scale not in (None, 1)
                for e in (self._a, self._b)
                for spec in e.provenance.inputs + e.model_outputs
            ),
            lacking=pairing.lacking,
            is_same_model=made.model_hash is not None and made.model_hash == self._a.provenance.model_hash,
            repeats=[pairing.port.stored(self._store.reader(self._b, repeat), frames.in_b) for repeat in repeats],
            run=runner.run if runner else None,
            has_failed=runner.has_failed if runner else lambda options: False,
            remedies=runner.pipeline.engine.adapter.remedies(runner.pipeline.engine.options) if runner else {},
            bad_layer=self._bad_layer,
            has_quantized_weights=runner.has_quantized_weights if runner else lambda: False,
            has_layers=lambda: bool(self._layers),
        )
        self._note_other_data()
        rows = np.arange(len(frames.in_b))
        return Case(reference, observed, frames.in_b, b.names(frames.in_b), pairing.form, port, None, rows)

    def _note_other_data(self) -> None:
        at = (self._frames.in_a, self._frames.in_b)
        ours, theirs = (side.column("digest", rows).reshape(len(rows), -1) for side, rows in zip(self._readers, at))
        differ = ours.any(axis=1) & theirs.any(axis=1) & (ours != theirs).any(axis=1)
        if differ.any():
            self._notes.append(
                f"The two sides read different data under the same name, for {differ.sum():,} of "
                f"{counted(len(differ), 'frame')}. Run the port with --like {self._a.label} to give it the same."
            )

    def _rerun(self, case: Case, places: _Places) -> Rerun:
        side, positions = self._pairing.reference, self._frames.in_a
        data = places.data or borrowed_data(self._a, self._b)
        pipeline = replay(self._store, self._a, model=places.model, data=data, allow_code=places.allow_code)
        runner, rows = (
            Runner(pipeline, side, positions, self._opened, self._progress),
            spaced(case.rows, _CHECKED_FRAMES),
        )
        self._check_repeatable(case, runner, rows)
        theirs = recorded_preprocess(self._b.provenance.preprocess) if runner.feeds.loading else None
        inputs = runner.feeds.describe(positions[rows].tolist())
        return Rerun(
            run=runner,
            inputs=inputs,
            budget=self._budget(sum(math.prod(tensor.shape) for tensor in inputs)),
            presets=PRESET_SCALINGS,
            loading=runner.feeds.loading,
            port_loading=loading_of(theirs, pipeline.feeder.specs[0]) if theirs else None,
            port_scaling=scaling_of(theirs) if theirs else None,
            equivalents=runner.equivalents,
            peaks=runner.peaks,
        )

    def _budget(self, values: int) -> int:
        latency = self._a.latency_ms.p10 if self._a.latency_ms else math.inf
        return next((budget for ms, most, budget in _LARGER_BUDGETS if latency < ms and values < most), _BUDGET)

    def _check_repeatable(self, case: Case, runner: Runner, rows: Array) -> None:
        frames = [outputs or {} for outputs in runner([((), row) for row in rows.tolist()])]
        fresh = {name: np.stack([frame[name] for frame in frames]) for name in case.reference}
        own = dataclasses.replace(case, observed=case.reference)
        error = own.yardstick(Theory()).errors(fresh, take(case.reference, rows)).mean()
        if error > (QUANTIZATION if own.yardstick(Theory()).is_quantized else 5 * ROUNDING):
            raise XcheckError(
                f"Run again, {self._a.label} does not give the outputs that it stored (error {error:.2g}). "
                "Run it anew on this machine, with --repeat 2 to see whether it is stable."
            )

    def _open_port(self) -> Runner | None:
        places = self._places
        if places is None or (self._b.provenance.model is None and places.port_model is None):
            return None
        data = places.data if self._b.provenance.data == self._a.provenance.data else borrowed_data(self._b, self._a)
        try:
            pipeline = replay(
                self._store,
                self._b,
                model=places.port_model,
                data=data,
                allow_code=places.allow_code,
                model_flag="--port-model",
            )
        except XcheckError as error:
            if places.port_model is not None:
                raise
            self._notes.append(f"The port was not run again. {error}")
            return None
        return Runner(pipeline, self._pairing.port, self._frames.in_b, self._opened)

    def _bad_layer(self) -> WrongOp | None:
        if not self._has_asked_layers:
            self._has_asked_layers = True
            self._compare_layers()
        return self._layers[0] if self._layers else None

    def _compare_layers(self) -> None:
        if self._places is None or (self._port_runner is None and len(self._b.outputs) <= len(self._a.outputs)):
            return  # neither a model nor a dump of its layers
        from xcheck.features.layers.layers import layers

        try:
            report = layers(self._a, self._b, **dataclasses.asdict(self._places), repo=self._store.path)
        except XcheckError as error:
            self._notes.append(f"The layers were not compared. {error}")
            return
        if bad := report.first_bad:
            self._layers.append(WrongOp(bad.b, bad.op_type or "op", not report.input_differences))
        elif report.verdict == "sound":
            self._layers.append(None)

    def _coverage(self) -> list[str]:
        frames, notes = self._frames, []
        if missing := [e.label for e in (self._a, self._b) if e.frames > frames.common]:
            notes.append(f"Only {counted(frames.common, 'frame')} are in both; {' and '.join(missing)} held more.")
        if frames.scanned < frames.common:
            notes.append(f"The outputs are large, so {frames.scanned:,} of {frames.common:,} frames were looked at.")
        return notes

    def _result(self, case: Case, diagnosis: Diagnosis) -> Explanation:
        first, runner = diagnosis.findings[0], self._port_runner
        reasons = dict.fromkeys(runner.failures.values() if runner else ())
        failures = [f"A run of the port failed. {why}" for why in reasons]
        named = [finding for finding in diagnosis.findings if finding.cause != "unknown"] or [first]
        return Explanation(
            a=self._a.label,
            b=self._b.label,
            cause=first.cause,
            confirmed=first.confirmed,
            summary=f"{self._b.label} {'; and it '.join(finding.summary for finding in diagnosis.findings)}.",
            fix=" ".join(finding.fix for finding in named),
            findings=diagnosis.findings,
            ruled_out=diagnosis.ruled_out,
            untested=diagnosis.untested,
            trials=diagnosis.trials if first.cause != "none" else (),
            notes=(*diagnosis.notes, *map(Secrets(self._a, self._b).text, (*self._notes, *failures))),
            frames=self._frames.common,
            sampled=len(case.names),
            inferences=case.spent,
            reran_reference=case.rerun is not None,
            reran_port=runner is not None and not runner.failures,
        )
