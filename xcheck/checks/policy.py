"""Reads a policy from a table of plain values, refusing whatever it does not understand."""

import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any

from xcheck.checks.gates import BUILT_IN_GATES, COMPARISON_METRICS
from xcheck.checks.tasks import judge_for
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.experiment import TASKS
from xcheck.records.options import Option, as_list
from xcheck.records.policy import Policy, Rule, Waiver

_NUMBERS = ("delta", "tie", "atol", "rtol", "steps", "iou", "min_score", "min_agreement", "min_cosine")
_SETTINGS = {
    **dict.fromkeys(_NUMBERS, float),
    **dict.fromkeys(("task", "flag", "mask", "baseline"), str),
    **dict.fromkeys(("common", "calibrated"), bool),
    "top_k": int,
}
_SHARES = ("flagged_share", "changed_share", "accuracy", "top5_accuracy", "accuracy_drop")


def parse_policy(table: Mapping[str, Any], source: str, today: datetime.date) -> Policy:
    """`source` names the policy in messages."""
    table = _known(table, [*_SETTINGS, "gates", "outputs", "waivers"], source, misplaced=_gate_keys(of_outputs=False))
    settings = {
        key: Option(key, "", kind).convert(table[key], f"{key} in {source}")
        for key, kind in _SETTINGS.items()
        if key in table
    }
    rules = _rules(table.get("gates", {}), None, f"[gates] in {source}")
    for output, gates in _table(table.get("outputs", {}), f"[outputs] in {source}").items():
        rules += _rules(gates, output, f"[outputs.{output}] in {source}")
    entries = table.get("waivers", [])
    gates = [*BUILT_IN_GATES, *(rule.key for rule in rules)]
    waivers = [
        _waiver(entry, gates, f"Waiver {number} in {source}", today)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1)
    ]
    return Policy(settings, tuple(rules), tuple(waivers))


def _gate_keys(*, of_outputs: bool) -> dict[str, tuple[str, str]]:
    """Each key that a gate can have, with its metric and bound."""
    metrics = [metric for task in TASKS for metric in judge_for(task).output_metrics]
    keys = {}
    for metric in metrics if of_outputs else [*metrics, *COMPARISON_METRICS]:
        for bound in ("min", "max"):
            if metric.startswith(f"{bound}_"):
                keys[metric] = (metric, bound)
            elif not metric.startswith(("min_", "max_")):
                keys.setdefault(f"{bound}_{metric}", (metric, bound))
    return keys if of_outputs else keys | {"no_fallback": ("fallback_ops", "max")}


def _rules(table: object, output: str | None, where: str) -> list[Rule]:
    keys, rules = _gate_keys(of_outputs=output is not None), []
    for key, value in _known(table, keys, where).items():
        metric, bound = keys[key]
        if key != "no_fallback":
            rules.append(Rule(key, metric, bound, _limit(value, metric, f"{key} of {where}"), output))
        elif Option(key, "", bool).convert(value, f"{key} of {where}"):
            rules.append(Rule(key, metric, bound, 0))
    return rules


def _limit(value: object, metric: str, where: str) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    try:
        limit = float(str(value).strip().removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        limit = math.nan
    if not math.isfinite(limit):
        raise InputError(f'{where} must be a number, or a percentage such as "5%", not {value!r}.')
    if metric in _SHARES and not -1 <= limit <= 1:
        raise InputError(f'{where} is a share of 1, so {value} is out of range. Write {limit / 100:g} or "{limit:g}%".')
    return limit


def _waiver(entry: object, gates: list[str], where: str, today: datetime.date) -> Waiver:
    table = _known(entry, ("frames", "gates", "gate", "frame", "reason", "expires"), where)
    frames = tuple(name for key in ("frames", "frame") for name in _texts(table.get(key, [])))
    waived = tuple(as_list([name for key in ("gates", "gate") for name in _texts(table.get(key, []))]))
    if not str(table.get("reason", "")).strip():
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


def _texts(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _table(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a table of `key = value` lines, not {value!r}.")
    return value


def _known(value: object, keys: Iterable[str], where: str, misplaced: Iterable[str] = ()) -> dict[str, Any]:
    known, table = list(keys), {}
    for key, item in _table(value, where).items():
        spelling = key.lower().replace("-", "_")
        if spelling not in known:
            hint = " It belongs under [gates]." if spelling in misplaced else did_you_mean(spelling, known)
            raise InputError(f"{where} has an unknown key {key!r}.{hint or ' Its keys are: ' + ', '.join(known) + '.'}")
        if spelling in table:
            raise InputError(f"{where} gives {key} twice. Keep one.")
        table[spelling] = item
    return table
