"""A calibration: as a result, in the store, and on the screen."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xcheck.judging.yardstick import CALIBRATED_MARGIN, Yardstick
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, counted
from xcheck.records.experiment import Experiment
from xcheck.records.noise import Noise
from xcheck.records.plain import from_plain, to_plain
from xcheck.records.result import Result
from xcheck.reports.document import Commands, Document, Headline, Paragraph, Table
from xcheck.reports.words import MISSING, number
from xcheck.store.repo import Repo
from xcheck.tasks import holds

_KIND = "calibration"


@dataclass(frozen=True)
class Configuration:
    changes: dict[str, Any]  # to the runtime's options; none for a plain repeat
    distances: dict[str, float]  # the mean, per output
    changed_classes: int | None
    skipped: str | None = None


@dataclass(frozen=True)
class Calibration(Result):
    experiment: str
    frames: int
    task: str
    mask: str | None
    configurations: tuple[Configuration, ...]
    noise: dict[str, float]  # per output: the mean distance of the noisiest configuration, or the floor
    at_floor: bool
    envelope: dict[str, Noise] = field(repr=False, compare=False)
    next_steps: tuple[str, ...] = ()

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {"configuration": " ".join(f"{key}={value}" for key, value in run.changes.items()) or "repeat"}
            | {f"distance {name}": value for name, value in run.distances.items()}
            | {"changed_classes": run.changed_classes, "skipped": run.skipped}
            for run in self.configurations
        ]


def store_calibration(store: Repo, experiment: Experiment, calibration: Calibration) -> None:
    store.attach(experiment, _KIND, {**to_plain(calibration), "envelope": to_plain(calibration.envelope)})


def repeat_noise(store: Repo, reference: Experiment, criteria: Criteria) -> dict[str, Noise]:
    """The mean distance of a calibration's plain repeat. Empty without a calibration for this task."""
    stored = store.attachment(reference, _KIND) if reference.provenance.model else None
    if stored is None or stored["task"] != (criteria.task or reference.task):
        return {}
    return {
        name: dataclasses.replace(from_plain(Noise, stored["envelope"][name]), typical=np.array([distance]))
        for name, distance in stored["configurations"][0]["distances"].items()
    }


def stored_yardstick(store: Repo, reference: Experiment, criteria: Criteria) -> Yardstick:
    stored, label = store.attachment(reference, _KIND), reference.label
    if stored is None and reference.provenance.model is None:
        raise InputError(
            f"{label} was imported, so xcheck cannot run it to measure its noise. Run the reference with `xcheck run` "
            "and `xcheck calibrate` that, or judge against an accepted port with --baseline."
        )
    task = criteria.task or reference.task
    command = ["xcheck", "calibrate", label, *criteria.scope(reference.task)]
    if stored is None:
        raise InputError(f"{label} is not calibrated. Run: {shlex.join(command)}")
    if (stored["task"], stored["mask"]) != (task, criteria.mask):
        raise InputError(f"{label} was calibrated for another --task or --mask. Run: {shlex.join(command)}")
    return Yardstick(f"the noise of {label}", CALIBRATED_MARGIN, from_plain(dict[str, Noise], stored["envelope"]))


def document(result: Calibration) -> Document:
    measures = {name: result.envelope[name].scale.measure for name in result.noise}
    headings = [measure if len(measures) == 1 else f"{name}: {measure}" for name, measure in measures.items()]
    has_classes = holds(result.task, "classes")
    rows = [
        (
            row["configuration"],
            *("did not run" if run.skipped else number(run.distances[name]) for name in measures),
            *[MISSING if run.changed_classes is None else f"{run.changed_classes:,}"] * has_classes,
        )
        for run, row in zip(result.configurations, result.to_rows())
    ]
    noise = ", ".join(f"{number(value)} ({heading})" for heading, value in zip(headings, result.noise.values()))
    floor = "The configurations agree to the outputs' precision, so that precision is the noise."
    return [
        Headline(f"The noise of {result.experiment} is {noise}, over {counted(result.frames, 'frame')}"),
        Table(("configuration", *headings, *["changed classes"] * has_classes), rows),
        Paragraph(floor if result.at_floor else ""),
        Commands(result.next_steps),
    ]
