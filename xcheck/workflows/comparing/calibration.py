"""A calibration's envelope, into the store and out of it."""

import dataclasses
import shlex

import numpy as np

from xcheck.checks.yardstick import CALIBRATED_MARGIN, Yardstick
from xcheck.records.calibration import Calibration, Noise
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.plain import from_plain, to_plain
from xcheck.store.repo import Repo

_KIND = "calibration"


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
