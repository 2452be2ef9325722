"""How many planted causes `xcheck explain` names: python -m scripts.faults.causes [--seed N] [--verbose]."""

import argparse
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

from scripts.faults.model_trials import model_trials
from scripts.faults.subjects import SUBJECTS
from scripts.faults.trials import Bench, dumped_trials, healthy_trials
from xcheck.records.errors import XcheckWarning, quietly

LEAST_NAMED = 0.9


def run_trials(folder, seed=0, models=(), rows=()):
    for subject in SUBJECTS:
        if subject.name in (models or [subject.name]):
            (folder / subject.name).mkdir()
            bench = Bench(subject, folder / subject.name, seed)
            kinds = (healthy_trials, dumped_trials, model_trials)
            yield from itertools.chain.from_iterable(kind(bench, lambda row: row in (rows or [row])) for kind in kinds)


def table(trials):
    lines = ["| Planted | Ports | Named | Confirmed | Confirmed wrongly |", "|---|---|---|---|---|"]
    groups = {row: [trial for trial in trials if trial.row == row] for row in sorted({trial.row for trial in trials})}
    healthy, unknown = groups.pop("healthy", []), groups.pop("unknown", [])
    groups |= {"**all faults**": _faulty(trials), "no known cause": unknown, "healthy": healthy}
    for row, group in groups.items():
        named = [trial for trial in group if trial.is_named]
        confirmed = sum(trial.result.confirmed and trial.planted <= trial.confirmed for trial in named)
        lines.append(f"| {row} | {len(group)} | {len(named)} | {confirmed} | {sum(t.is_wrong for t in group)} |")
    return "\n".join(lines)


def meets_targets(trials):
    faulty = _faulty(trials)
    return sum(t.is_named for t in faulty) >= LEAST_NAMED * len(faulty) and not any(t.is_wrong for t in trials)


def _faulty(trials):
    return [trial for trial in trials if trial.row not in ("healthy", "unknown")]


def _describe(trial):
    mark = "WRONG" if trial.is_wrong else "named" if trial.is_named else "missed"
    found = ", ".join(
        f"{f.cause}{'' if f.confirmed else '?'} {f.error_without or 0:.2g}>{f.error or 0:.2g}"
        for f in trial.result.findings
    )
    planted = "+".join(sorted(trial.planted)) or "healthy"
    row = f" ({trial.row})" * trial.row.endswith("only")
    return f"{mark:6} {trial.model} {trial.port}, {planted}{row}: {found} [{trial.result.inferences} inferences]"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=(), choices=[subject.name for subject in SUBJECTS])
    parser.add_argument("--rows", nargs="+", default=(), help="only these rows of the table")
    parser.add_argument("--verbose", action="store_true", help="print every trial, not only those that fail")
    options, trials = parser.parse_args(arguments), []
    with tempfile.TemporaryDirectory() as folder, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore", XcheckWarning)
        for trial in run_trials(Path(folder), options.seed, options.models, options.rows):
            trials.append(trial)
            if options.verbose or trial.is_wrong or not trial.is_named:
                print(_describe(trial), file=sys.stderr, flush=True)
            if trial.is_wrong or not trial.is_named:
                print("      ", trial.result.summary, *trial.result.notes, file=sys.stderr)
    print(table(trials))
    return 0 if meets_targets(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
