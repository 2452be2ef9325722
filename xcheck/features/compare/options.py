"""Settles what `compare` is asked: which two experiments, under which criteria and policy."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xcheck.records.criteria import Criteria, Policy
from xcheck.records.errors import InputError, check_choice, did_you_mean, warn
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.records.options import as_list
from xcheck.store.repo import Repo
from xcheck.tasks import judge_for
from xcheck.tasks.judge import MaskReader

PolicySource = PathLike | Mapping[str, Any]
# Chooses the reference and the port among the experiments that carry the tags.
Picker = Callable[[Sequence[Experiment]], tuple[Experiment, Experiment]]

_SHARED_CRITERIA = ("task", "flag", "outputs", "pair")
_MOST_LISTED = 20


def load_policy(policy: PolicySource | None) -> Policy:
    if policy is None:
        return Policy()
    from xcheck.formats.files import existing
    from xcheck.formats.text import read_toml
    from xcheck.judging.policy import parse_policy

    if isinstance(policy, Mapping):
        return parse_policy(policy, "the policy", datetime.date.today())
    table = read_toml(existing(policy, "--policy"))
    if not table:
        warn(f"The policy {policy} is empty, so the default rules apply.")
    return parse_policy(table, str(policy), datetime.date.today())


def criteria_from(given: Mapping[str, Any], policy: Policy) -> Criteria:
    """Explicit options win over the policy's."""
    values = policy.settings | {name: value for name, value in given.items() if value not in (None, (), [], {})}
    fields = {field.name: values[field.name] for field in dataclasses.fields(Criteria) if field.name in values}
    if "flag" in fields and not as_list(fields["flag"]):
        raise InputError("--flag names no kind, so nothing would be checked. Name some, or drop it.")
    fields.update({name: tuple(as_list(fields.get(name))) for name in ("flag", "outputs")})
    fields["pair"] = tuple(dict(fields.get("pair", ())).items())
    return Criteria(**fields)


def unused_criteria(criteria: Criteria, task: str) -> list[str]:
    """The options that were given but mean nothing for this task."""
    judge = judge_for(task)
    for kind in criteria.flag:
        check_choice(f"For the task {task}, each kind in --flag", kind, (*judge.kinds, "nonfinite"))
    names = [field.name for field in dataclasses.fields(criteria) if getattr(criteria, field.name) is not None]
    return [f"--{name.replace('_', '-')}" for name in names if name not in (*judge.criteria_used, *_SHARED_CRITERIA)]


def choose_pair(
    store: Repo, a: ExperimentRef | None, b: ExperimentRef | None, tags: Sequence[str], pick: Picker | None
) -> tuple[Experiment, Experiment]:
    if a is not None and b is not None:
        return store.find(a), store.find(b)
    found = store.experiments(tags)
    # The one tagged as the reference comes first, and otherwise the older.
    found.sort(key=lambda experiment: "reference" not in experiment.tags)
    if pick and len(found) >= 2:
        found = list(pick(found))
    if len(found) != 2:
        listed = "".join(f"\n  {e.label}  ({e.status}, tags {','.join(e.tags)})" for e in found[:_MOST_LISTED])
        raise InputError(
            f"A comparison needs two experiments, and the tags {','.join(tags)} select {len(found):,}. "
            f"Change the tags, or name two: xcheck compare A B{listed}"
        )
    return store.find(found[0]), store.find(found[1])


def mask_reader(
    store: Repo, experiment: Experiment, name: str | None, data: PathLike | None, allow_code: bool
) -> MaskReader | None:
    """Inputs are not stored, so the mask is read from the reference's data again."""
    if name is None:
        return None
    from xcheck.engine.replay import recorded_inputs

    inputs = recorded_inputs(store, experiment, data=data, allow_code=allow_code)
    names = [spec.name for spec in inputs.feeder.specs]
    if name not in names:
        raise InputError(
            f"--mask {name} is no input of {experiment.label}.{did_you_mean(name, names)} It has: {', '.join(names)}."
        )
    return lambda positions: [np.asarray(inputs.feeds(position)[name]) for position in positions.tolist()]
