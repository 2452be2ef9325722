"""A team's rules for a comparison, read from a table of plain values. Whatever is not understood is refused."""

import dataclasses
import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any

from xcheck.judging.gates import BUILT_IN_GATES, COMPARISON_METRICS
from xcheck.records.criteria import Criteria, Policy, Rule, Waiver
from xcheck.records.errors import InputError, did_you_mean, warn
from xcheck.records.evidence import Bound
from xcheck.records.experiment import PathLike
from xcheck.records.options import Option, as_list, parse_share
from xcheck.tasks import TASKS, all_criteria, task_named
from xcheck.tasks.task import Metric, Task

PolicySource = PathLike | Mapping[str, Any]

_SHARED_SETTINGS = {
    **dict.fromkeys(("task", "flag", "mask", "baseline"), str),
    **dict.fromkeys(("common", "calibrated", "verify"), bool),
}


def load_policy(policy: PolicySource | None) -> Policy:
    if policy is None:
        return Policy()
    if isinstance(policy, Mapping):
        return parse_policy(policy, "the policy", datetime.date.today())
    from xcheck.formats.files import existing
    from xcheck.formats.text import read_toml

    table = read_toml(existing(policy, "--policy"))
    if not table:
        warn(f"The policy {policy} is empty, so the default rules apply.")
    return parse_policy(table, str(policy), datetime.date.today())


def criteria_from(given: Mapping[str, Any], policy: Policy | None = None) -> Criteria:
    """From the options of a command, by their names in Python. They win over the policy's."""
    explicit = {name: value for name, value in given.items() if value not in (None, (), [], {})}
    values, declared = (policy.settings if policy else {}) | explicit, all_criteria()
    for name in explicit.keys() - declared.keys() - {field.name for field in dataclasses.fields(Criteria)}:
        raise InputError(f"There is no option {name}.{did_you_mean(name, declared)}")
    if "task" in values:
        task_named(values["task"])
    if "flag" in values and not as_list(values["flag"]):
        raise InputError("--flag names no kind, so nothing would be checked. Name some, or drop it.")
    tolerances = {name: values[name] for name in declared if name in values}
    for name, value in tolerances.items():
        for criterion in declared[name].values():
            criterion.check(value)
    return Criteria(
        task=values.get("task"),
        tolerances=tolerances,
        flag=tuple(as_list(values.get("flag"))),
        mask=values.get("mask"),
        outputs=tuple(as_list(values.get("outputs"))),
        pair=tuple(dict(values.get("pair", ())).items()),
    )


def _setting_options() -> list[Option]:
    criteria = {criterion.name: criterion for task in TASKS.values() for criterion in task.criteria}
    of_tasks = [Option(name, "", criterion.type, minimum=criterion.lowest) for name, criterion in criteria.items()]
    return of_tasks + [Option(name, "", kind) for name, kind in _SHARED_SETTINGS.items()]


def parse_policy(table: Mapping[str, Any], source: str, today: datetime.date) -> Policy:
    """`source` names the policy in messages."""
    keys = [*(option.name for option in _setting_options()), "max_loss", "pair", "gates", "outputs", "waivers"]
    table = _known(table, keys, source, misplaced=_gate_keys(of_outputs=False))
    settings = _settings(table, source)
    rules = _rules(table.get("gates", {}), None, f"[gates] in {source}")
    by_output = {} if "outputs" in settings else table.get("outputs", {})
    for output, gates in _table(by_output, f"[outputs] in {source}").items():
        rules += _rules(gates, output, f"[outputs.{output}] in {source}")
    entries = table.get("waivers", [])
    implied = [rule.key for task in TASKS.values() for rule in implied_rules(task)]
    gates = [*BUILT_IN_GATES, *implied, *(rule.key for rule in rules)]
    waivers = [
        _waiver(entry, gates, f"Waiver {number} in {source}", today)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1)
    ]
    return Policy(settings, tuple(rules), tuple(waivers))


def _settings(table: Mapping[str, Any], source: str) -> dict[str, Any]:
    settings = {
        option.name: option.convert(table[option.name], f"{option.name} in {source}")
        for option in _setting_options()
        if option.name in table
    }
    if "max_loss" in table:
        settings["max_loss"] = parse_max_loss(table["max_loss"], f"max_loss in {source}")
    if "pair" in table:
        settings["pair"] = {a: str(b) for a, b in _table(table["pair"], f"pair in {source}").items()}
    # A list is the option --outputs, and a table holds the gates of each output.
    if isinstance(table.get("outputs"), str | list | tuple):
        settings["outputs"] = as_list(_texts(table["outputs"], f"outputs in {source}"))
    return settings


def implied_rules(task: Task) -> list[Rule]:
    """The gates for gross faults, which a policy has until it sets that key itself."""
    return [
        Rule(metric.key(bound), metric.name, bound, limit)
        for metric in task.metrics
        for bound, limit in zip(metric.bounds, metric.gross)
    ]


def _gate_keys(*, of_outputs: bool) -> dict[str, tuple[Metric, Bound]]:
    """Each key that a gate can have, with its metric and bound."""
    metrics = [metric for task in TASKS.values() for metric in task.metrics]
    if not of_outputs:
        metrics += COMPARISON_METRICS.values()
    keys = {metric.key(bound): (metric, bound) for metric in metrics for bound in metric.bounds}
    return keys if of_outputs else keys | {"no_fallback": keys["max_fallback_ops"]}


def _rules(table: object, output: str | None, where: str) -> list[Rule]:
    keys, rules = _gate_keys(of_outputs=output is not None), []
    for key, value in _known(table, keys, where).items():
        metric, bound = keys[key]
        if key != "no_fallback":
            rules.append(Rule(key, metric.name, bound, _limit(value, metric, f"{key} of {where}"), output))
        elif Option(key, "", bool).convert(value, f"{key} of {where}"):
            rules.append(Rule(key, metric.name, bound, 0))
    return rules


def parse_slowdown(limit: object, where: str = "--max-slowdown") -> float:
    """`10%` or `0.1`, as a fraction. A bare number of 1 or more could be either, so it is refused."""
    text, value = str(limit).strip(), parse_share(limit)
    if not 0 <= value < (math.inf if text.endswith("%") else 1):
        raise InputError(f"{where} must be a percentage such as 10%, or a fraction below 1, not {text!r}.")
    return value


def parse_max_loss(limit: object, where: str = "--max-loss") -> float:
    share = parse_share(limit)
    if not 0 <= share < 1:
        raise InputError(f"{where} must be a share of the reference's score, such as 5% or 0.05, not {limit}.")
    return share


def _limit(value: object, metric: Metric, where: str) -> float:
    if metric.name == "slowdown":
        return parse_slowdown(value, where)
    limit = parse_share(value)
    if not math.isfinite(limit):
        raise InputError(f'{where} must be a number, or a percentage such as "5%", not {value!r}.')
    if limit < 0 and not metric.is_signed:
        raise InputError(f"{where} must be 0 or more, not {value}.")
    if metric.highest_share and abs(limit) > metric.highest_share:
        raise InputError(f'{where} is a share of 1, so {value} is out of range. Write {limit / 100:g} or "{limit:g}%".')
    return limit


def _waiver(entry: object, gates: list[str], where: str, today: datetime.date) -> Waiver:
    table = _known(entry, ("frames", "gates", "reason", "expires"), where)
    frames = tuple(_texts(table.get("frames", []), where))
    waived = tuple(as_list(_texts(table.get("gates", []), where)))
    if not isinstance(table.get("reason"), str) or not table["reason"].strip():
        raise InputError(f'{where} gives no reason. Add reason = "...", for whoever signs the result.')
    if bool(frames) == bool(waived):
        raise InputError(f"{where} must name either frames or gates. Write two waivers to excuse both.")
    for name in waived:
        if name.partition(":")[0] not in gates:
            raise InputError(
                f"{where} names the gate {name!r}.{did_you_mean(name, gates)} There are: {', '.join(gates)}."
            )
    expires = _date(table["expires"], where) if "expires" in table else None
    if expires and expires < today:
        raise InputError(f"{where} ({table['reason']}) expired on {expires}. Fix the cause and remove it, or renew it.")
    return Waiver(str(table["reason"]), frames, waived, expires)


def _date(value: object, where: str) -> datetime.date:
    try:
        return datetime.datetime.fromisoformat(str(value)).date()
    except ValueError:
        raise InputError(f"{where} expires on {value!r}. Write the date as YYYY-MM-DD.") from None


def _texts(value: object, where: str) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int) for item in items):
        raise InputError(f'{where} must list names, such as ["a", "b"], not {value!r}.')
    return [str(item) for item in items]


def _table(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a table of `key = value` lines, not {value!r}.")
    return value


def _known(value: object, keys: Iterable[str], where: str, misplaced: Iterable[str] = ()) -> dict[str, Any]:
    known, table = list(keys), {}
    for key, item in _table(value, where).items():
        spelling = str(key).lower().replace("-", "_")
        if spelling not in known:
            hint = " It belongs under [gates]." if spelling in misplaced else did_you_mean(spelling, known)
            raise InputError(f"{where} has an unknown key {key!r}.{hint or ' Its keys are: ' + ', '.join(known) + '.'}")
        if spelling in table:
            raise InputError(f"{where} gives {key} twice. Keep one.")
        table[spelling] = item
    return table
