"""How many planted causes `xcheck explain` names: python -m scripts.faults.causes."""

import argparse
import dataclasses
import json
import shutil
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import xcheck
from scripts.faults.model_trials import model_trials
from scripts.faults.subjects import SUBJECTS
from scripts.faults.trials import Bench, Trial, dumped_trials, faint_trials, healthy_trials
from xcheck.records.errors import XcheckWarning, quietly

LEAST_NAMED, MOST_WRONG = 0.85, 1 / 200
HEALTHY = frozenset(("none", "rounding", "quantization"))
# These sit in a layer. To confirm `layer` for them is true, but does not name them.
_IN_A_LAYER = frozenset(("rounding-mode", "coarse-quantization"))
_APART = ("faint", "unknown", "healthy")


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    result: object
    seconds: float

    @property
    def confirmed(self):
        return {finding.cause for finding in self.result.findings if finding.confirmed}

    @property
    def is_named(self):
        found = {finding.cause for finding in self.result.findings}
        return found >= set(self.trial.planted) and self.result.cause in (self.trial.planted or HEALTHY)

    @property
    def is_wrong(self):
        """A cause that was not planted is confirmed. For a broken port, that includes a clean bill of health."""
        true = set(self.trial.planted or HEALTHY)
        if self.trial.row == "faint":  # planted to lie within the noise, so to call it noise is only a miss
            true |= HEALTHY
        return bool(self.confirmed - true - ({"layer"} if true & _IN_A_LAYER else set()))

    @property
    def is_accused(self):
        """A sound port is given a fault, confirmed or not."""
        return not self.trial.planted and (self.is_wrong or self.result.cause not in {*HEALTHY, "unknown"})


def plant(subject, folder, seed, rows=()):
    """The list of trials is written last, so a folder without one is unfinished."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    bench, trials = Bench(subject, folder, seed), []
    for kind in (healthy_trials, dumped_trials, model_trials, faint_trials):
        trials += kind(bench, lambda row: row in (rows or [row]))
    (folder / "trials.json").write_text(json.dumps([dataclasses.asdict(trial) for trial in trials], indent=1))
    return trials


def explain_all(subject, folder, rows=(), ports=""):
    mask = "attention_mask" if subject.is_text else None
    for fields in json.loads((folder / "trials.json").read_text()):
        trial, began = Trial(**fields), time.perf_counter()
        if trial.row in (rows or [trial.row]) and trial.kind.startswith(ports):
            result = xcheck.explain(trial.reference, trial.port, mask=mask, repo=folder / "xcheck.db")
            yield Outcome(trial, result, time.perf_counter() - began)


def table(outcomes):
    lines = ["| Planted | Ports | Named | Confirmed | Confirmed wrongly |", "|---|---|---|---|---|"]
    rows = sorted({outcome.trial.row for outcome in outcomes})
    groups = {row: [outcome for outcome in outcomes if outcome.trial.row == row] for row in rows}
    faint, unknown, healthy = (groups.pop(row, []) for row in _APART)
    groups |= {"**all faults**": _faulty(outcomes), "faint": faint, "no known cause": unknown, "healthy": healthy}
    for row, group in groups.items():
        named = [outcome for outcome in group if outcome.is_named]
        confirmed = sum(o.result.confirmed and o.confirmed >= set(o.trial.planted) for o in named)
        lines.append(f"| {row} | {len(group)} | {len(named)} | {confirmed} | {sum(o.is_wrong for o in group)} |")
    return "\n".join([*lines, "", f"Sound ports accused: {sum(o.is_accused for o in healthy)} of {len(healthy)}."])


def meets_targets(outcomes):
    faulty = _faulty(outcomes)
    return (
        sum(outcome.is_named for outcome in faulty) >= LEAST_NAMED * len(faulty)
        and sum(outcome.is_wrong for outcome in outcomes) < MOST_WRONG * len(outcomes)
        and not any(outcome.is_accused for outcome in outcomes)
    )


def _faulty(outcomes):
    return [outcome for outcome in outcomes if outcome.trial.row not in _APART]


def _describe(outcome):
    trial, result = outcome.trial, outcome.result
    mark = "WRONG" if outcome.is_wrong or outcome.is_accused else "named" if outcome.is_named else "missed"
    found = ", ".join(finding.cause + "?" * (not finding.confirmed) for finding in result.findings)
    planted = "+".join(trial.planted) or "healthy"
    detail = " ".join(filter(None, ("faint" * (trial.row == "faint"), trial.detail, trial.reference, trial.port)))
    cost = f"{result.inferences} inferences, {outcome.seconds:.1f} s"
    return f"{mark:6} {trial.model} {trial.kind}, {planted} ({detail}): {found} [{cost}]"


def _parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="plant here once; later runs explain what is there")
    parser.add_argument("--plant-only", action="store_true", help="plant the models that FOLDER lacks, and stop")
    parser.add_argument("--held-out", action="store_true", help="use the models that no decision may rest on")
    parser.add_argument("--models", nargs="+", default=(), choices=[subject.name for subject in SUBJECTS])
    parser.add_argument("--rows", nargs="+", default=(), help="only these rows of the table")
    parser.add_argument("--ports", default="", choices=("float", "int8"))
    parser.add_argument("--verbose", action="store_true", help="print every trial, not only those that fail")
    options = parser.parse_args(arguments)
    names = [subject.name for subject in SUBJECTS if subject.is_held_out == options.held_out]
    if not set(options.models) <= set(names):
        parser.error(f"With{'out' * (not options.held_out)} --held-out, the models are {', '.join(names)}.")
    if options.plant_only and not options.keep:
        parser.error("--plant-only needs --keep.")
    return options, [subject for subject in SUBJECTS if subject.name in (options.models or names)]


def _outcomes(options, subjects, home):
    may_plant = options.plant_only or not any(home.glob(f"*-{options.seed}/trials.json"))
    for subject in subjects:
        folder = home / f"{subject.name}-{options.seed}"
        if not (folder / "trials.json").exists():
            if not may_plant:
                print(f"{subject.name} is left out: add it to {home} with --plant-only.", file=sys.stderr)
                continue
            trials = plant(subject, folder, options.seed, () if options.keep else options.rows)
            print(f"Planted {len(trials)} ports of {subject.name}.", file=sys.stderr, flush=True)
        if not options.plant_only:
            yield from explain_all(subject, folder, options.rows, options.ports)


def main(arguments=None):
    (options, subjects), outcomes = _parse(arguments), []
    with tempfile.TemporaryDirectory() as scratch, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore", XcheckWarning)
        for outcome in _outcomes(options, subjects, (options.keep or Path(scratch)).resolve()):
            outcomes.append(outcome)
            if options.verbose or outcome.is_wrong or not outcome.is_named:
                print(_describe(outcome), file=sys.stderr, flush=True)
    if options.plant_only:
        return 0
    print(table(outcomes))
    return 0 if meets_targets(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
