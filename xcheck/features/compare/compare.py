"""`compare`: a verdict on a port, with its evidence."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xcheck.engine.pairs import stored_pair
from xcheck.features.compare.baseline import baseline_yardstick
from xcheck.features.compare.calibration import stored_yardstick
from xcheck.features.compare.conclusion import conclude
from xcheck.features.compare.result import Comparison
from xcheck.features.compare.saving import save_verdict
from xcheck.judging.gates import TIMING_METRICS
from xcheck.judging.measurement import NONFINITE
from xcheck.judging.pair import Pair
from xcheck.judging.policy import PolicySource, criteria_from, load_policy
from xcheck.judging.verdict import Standard
from xcheck.records.criteria import Criteria, Policy
from xcheck.records.errors import InputError, check_choice
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike, Tags
from xcheck.records.options import as_list, parse_show
from xcheck.store.repo import Repo
from xcheck.tasks import task_named

# Chooses the reference and the port among the experiments that carry the tags.
Picker = Callable[[Sequence[Experiment]], tuple[Experiment, Experiment]]

_MOST_LISTED = 20


def compare(
    a: ExperimentRef | None = None,
    b: ExperimentRef | None = None,
    *,
    tags: Tags = None,
    delta: float | None = None,
    top_k: int | None = None,
    tie: float | None = None,
    flag: str | Sequence[str] | None = None,
    common: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    steps: float | None = None,
    iou: float | None = None,
    min_score: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    task: str | None = None,
    outputs: str | Sequence[str] | None = None,
    pair: Mapping[str, str] | None = None,
    mask: str | None = None,
    calibrated: bool = False,
    baseline: ExperimentRef | None = None,
    policy: PolicySource | None = None,
    save: bool = False,
    show: int | str = 20,
    data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    pick: Picker | None = None,
    **tolerances: float | None,
) -> Comparison:
    """Judge the port `b` against the reference `a`. The arguments are the options of `xcheck compare`.

    `policy` is a file or a dictionary. `pick` chooses two of the experiments that carry `tags`. Other keywords are
    options that a task declares.
    """
    given: dict[str, Any] = {"delta": delta, "top_k": top_k, "tie": tie, "atol": atol, "rtol": rtol, "steps": steps}
    given |= {"iou": iou, "min_score": min_score, "min_agreement": min_agreement, "min_cosine": min_cosine}
    given |= {"task": task, "flag": flag, "outputs": outputs, "pair": pair, "mask": mask, **tolerances}
    rules = load_policy(policy)
    if rules.settings.get("verify") or "max_loss" in rules.settings:
        raise InputError(
            "The policy has verify or max_loss, which compare cannot judge. Give it to xcheck verify, or in a sweep "
            "set verify = true."
        )
    criteria, shown = criteria_from(given, rules), parse_show(show, "frames")
    common = common or rules.settings.get("common", False)
    if not calibrated and baseline is None:
        calibrated, baseline = rules.settings.get("calibrated", False), rules.settings.get("baseline")
    if calibrated and baseline is not None:
        raise InputError("--calibrated and --baseline are two yardsticks. Choose one.")
    if [a is None, b is None] != [bool(as_list(tags))] * 2:
        raise InputError("Name two experiments (xcheck compare A B), or select them with --tags, but not both.")
    with Repo(repo, write=save) as store:
        reference, port = _choose_pair(store, a, b, as_list(tags), pick)
        _check_kinds(criteria, reference)
        aligned = stored_pair(store, reference, port, criteria, data=data, allow_code=allow_code)
        yardstick = stored_yardstick(store, reference, criteria) if calibrated else None
        if baseline is not None:
            accepted = aligned.with_port(store.reader(store.find(baseline)))
            yardstick = baseline_yardstick(store, accepted, port, common=common)
        explicit = tuple(name for name, value in given.items() if value not in (None, ()))
        standard = Standard(rules, yardstick, explicit, timing_of(store, reference, port, rules))
        result = judge_pair(store, aligned, standard, common=common, shown=shown)
        if save:
            save_verdict(store, result, "compare")
    return dataclasses.replace(result, data=None if data is None else os.fspath(data))


def judge_pair(store: Repo, pair: Pair, standard: Standard, *, common: bool, shown: int | None) -> Comparison:
    """A port that differs from itself is judged by its worst repeat."""
    port, pairs = pair.b.experiment, [pair]
    for repeat in range(1, port.repeats if port.unstable_frames else 1):
        pairs.append(Pair.align(pair.a, store.reader(port, repeat), pair.criteria, pair.mask))
    results = (conclude(store, each, standard, common, shown) for each in pairs)
    return max(results, key=lambda result: (result.verdict == "fail", not result.passed, result.frames["flagged"]))


def _check_kinds(criteria: Criteria, reference: Experiment) -> None:
    task = task_named(criteria.task or reference.task)
    for kind in criteria.flag:
        check_choice(f"For the task {task.name}, each kind in --flag", kind, (*task.judge().kinds, NONFINITE))


def timing_of(store: Repo, reference: Experiment, port: Experiment, policy: Policy) -> dict[str, float | None]:
    if not any(rule.metric in TIMING_METRICS for rule in policy.rules):
        return {}
    from xcheck.features.profile.profile import timing_metrics

    limit = min((rule.limit for rule in policy.rules if rule.metric == "slowdown"), default=None)
    return timing_metrics(store, reference, port, limit)


def _choose_pair(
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
