"""Compares each port with its reference, and sums every run up as a cell."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xcheck
from xcheck.features.build.cache import digest_of
from xcheck.features.compare.baseline import OWN_BASELINE
from xcheck.features.compare.saving import save_verdict
from xcheck.features.sweep.jobs import Recorded
from xcheck.features.sweep.plan import Run
from xcheck.features.sweep.result import Cell, CellStatus, marked
from xcheck.features.sweep.schedule import Records, is_sound
from xcheck.features.sweep.settings import Table, shown
from xcheck.features.verify.verify import verdict_function
from xcheck.judging.gates import TIMING_METRICS
from xcheck.recording.secrets import Secrets
from xcheck.records.errors import XcheckError
from xcheck.records.experiment import Experiment
from xcheck.records.tracking import SavedVerdict
from xcheck.store.repo import Repo

_FIGURES = ("verdict", "flagged", "distance", "measure", "reasons")


def describe(run: Run, records: Records) -> Cell:
    """All but the verdict, and no secret."""
    cell, settings, secrets = _as_recorded(run, records), run.entry.settings, Secrets()
    given = {"options": cell.options, "build": [dict([stage]) for stage in settings.stages]}
    options = shown(given | {"script_args": settings.script_args}, settings, secrets)["options"]
    matrix = shown(cell.matrix, settings, secrets)
    return without_secrets(dataclasses.replace(cell, options=options, matrix=matrix), secrets)


def without_secrets(cell: Cell, secrets: Secrets) -> Cell:
    """In what was said of it."""
    return dataclasses.replace(
        cell,
        reasons=tuple(map(secrets.text, cell.reasons)),
        warnings=tuple(map(secrets.text, cell.warnings)),
        log=secrets.text(cell.log),
    )


def _as_recorded(run: Run, records: Records) -> Cell:
    """A run without a record is `planned`, unless its reference is broken."""
    settings, reference = run.entry.settings, run.reference
    cell = Cell(
        name=run.name,
        status="planned",
        reference=reference.name if reference else None,
        model=run.arguments["model"],
        runtime=run.runtime,
        stages=tuple(name for name, _ in settings.stages),
        options=_plain(settings.options),
        matrix=_plain(run.entry.matrix),
    )
    if run.unavailable:
        return dataclasses.replace(cell, status="unavailable", reasons=(run.unavailable,))
    if reference and reference in records and not is_sound(reference, records):
        return _blocked(cell, f"Its reference {reference.name}", records[reference].receipt.status)
    if run not in records:
        return cell
    return with_record(cell, records[run])


def with_record(cell: Cell, recorded: Recorded) -> Cell:
    experiment, receipt = recorded.experiment, recorded.receipt
    cell = dataclasses.replace(
        cell,
        **{key: getattr(receipt, key) for key in ("status", "seconds", "warnings", "log")},
        id=experiment.id,
        reused=recorded.reused,
        frames=experiment.frames,
    )
    if cell.is_broken:
        return dataclasses.replace(cell, reasons=(receipt.reason,))
    return dataclasses.replace(
        cell,
        accuracy=experiment.accuracy,
        metrics=experiment.metrics,
        latency_ms=experiment.latency_ms.p50 if experiment.latency_ms else None,
        timed_alone=receipt.timed_alone,
        size_bytes=receipt.size_bytes,
        arena_bytes=_arena(experiment),
    )


@dataclass(frozen=True)
class CellJudge:
    """Judges the ports of one reference. A verdict is stored, and stands until something that it rests on changes."""

    store: Repo
    records: Records
    reference: Run
    folder: Path  # of the experiment file

    def cells(self) -> Sequence[Cell]:
        calibration = None
        if self.reference.calibrate and is_sound(self.reference, self.records):
            calibration = digest_of(self.store.attachment(self.records[self.reference].experiment, "calibration"))
        return marked([self._judged(port, calibration) for port in self.reference.ports])

    def _judged(self, port: Run, calibration: str | None) -> Cell:
        cell, baseline = describe(port, self.records), port.baseline
        if cell.status != "complete":
            return cell
        if isinstance(baseline, Run):
            if not is_sound(baseline, self.records):
                return _blocked(cell, f"Its baseline {baseline.name}", describe(baseline, self.records).status)
            baseline = self.records[baseline].experiment
        try:
            found = self._verdict(port, baseline, calibration)
        except XcheckError as error:
            return dataclasses.replace(cell, status="failed", reasons=(f"It ran, but cannot be compared. {error}",))
        if baseline and baseline.id == cell.id:
            own = "It is its own baseline, so its distance is accepted rather than judged."
            cell = dataclasses.replace(cell, warnings=(*cell.warnings, own))
        return with_verdict(cell, found)

    def _verdict(self, port: Run, baseline: Experiment | None, calibration: str | None) -> SavedVerdict:
        a, b = self.records[self.reference].experiment, self.records[port].experiment
        policy = port.entry.settings.policy
        accepted = baseline and [baseline.id, baseline.status, baseline.frames]
        key = digest_of([xcheck.__version__, a.id, _plain(policy), accepted, calibration])
        # A profile can be replaced at any time, so a gate on one is always judged anew.
        is_lasting = not any(rule.metric in TIMING_METRICS for rule in port.policy.rules)
        stored = last_of_sweep(b)
        if stored and stored.key == key and is_lasting:
            return stored
        data = self.folder / self.reference.arguments["data"] if port.policy.settings.get("mask") else None
        if baseline and baseline.id == b.id:
            policy = _accepting_itself(policy)
        judge = verdict_function(port.policy.settings.get("verify", False))
        compared = judge(a, b, policy=policy, baseline=baseline, show=0, data=data, repo=self.store.path)
        return save_verdict(self.store, compared, "sweep", key)


def with_verdict(cell: Cell, saved: SavedVerdict) -> Cell:
    return dataclasses.replace(cell, **{key: getattr(saved, key) for key in _FIGURES})


def last_of_sweep(port: Experiment) -> SavedVerdict | None:
    return next((saved for saved in reversed(port.verdicts) if saved.command == "sweep"), None)


def _accepting_itself(policy: Table) -> Table:
    """The port that a sweep names as its baseline is accepted, as long as it is fit to be one."""
    waivers = policy.get("waivers", [])
    own = {"gates": [OWN_BASELINE], "reason": "It is the accepted port."}
    return {**policy, "waivers": [*(waivers if isinstance(waivers, list) else [waivers]), own]}


def _blocked(cell: Cell, what: str, status: CellStatus) -> Cell:
    return dataclasses.replace(cell, status="blocked", reasons=(f"{what} did not finish ({status}).",))


def _arena(experiment: Experiment) -> int | None:
    """What the last build stage, or else the runtime, says that the model's tensors need."""
    made = experiment.provenance
    claims = (*(stage.get("facts") for stage in made.lineage[-1:]), made.details)
    sizes = (claim.get("arena_bytes") for claim in claims if isinstance(claim, dict))
    return next((size for size in sizes if isinstance(size, int)), None)


def _plain(table: Table) -> Table:
    """TOML has dates, which JSON lacks."""
    return dict(json.loads(json.dumps(table, default=str)))
