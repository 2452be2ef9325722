"""A team's rules for a comparison, read from a table of plain values. Whatever is not understood is refused."""

import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any

from xcheck.judging.gates import BUILT_IN_GATES, COMPARISON_METRICS
from xcheck.records.criteria import Policy, Rule, Waiver
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.experiment import TASKS
from xcheck.records.options import Option, as_list
from xcheck.tasks import judge_for

_NUMBERS = ("delta", "tie", "atol", "rtol", "steps", "iou", "min_score", "min_agreement", "min_cosine")
_SETTINGS = {
    **dict.fromkeys(_NUMBERS, float),
    **dict.fromkeys(("task", "flag", "mask", "baseline"), str),
    **dict.fromkeys(("common", "calibrated"), bool),
    "top_k": int,
}
_LOWEST = {float: 0, int: 1}
# These take a `min_` gate and the others a `max_` one, since a bound on the good side would pass any port.
_HIGHER_IS_BETTER = (
    *("accuracy", "top5_accuracy", "accuracy_ratio", "mcnemar_p", "sqnr_db", "channel_sqnr_db", "cosine"),
    *("recall", "precision", "mean_iou", "worst_iou", "pixel_agreement", "worst_agreement"),
    *("worst_cosine", "mean_cosine", "neighbor_overlap"),
)
_TWO_SIDED = ("norm_ratio", "gain")
_UNBOUNDED = ("sqnr_db", "channel_sqnr_db")
_SIGNED = (*_UNBOUNDED, "accuracy_drop", "cosine", "worst_cosine", "mean_cosine")
_SHARES = {*_HIGHER_IS_BETTER, "flagged_share", "changed_share", "changed_share_upper", "accuracy_drop"}
_HIGHEST_RATIO = 2  # a port may be asked to beat its reference, but 99 is a percentage


_SHARES -= {*_UNBOUNDED}


def parse_policy(table: Mapping[str, Any], source: str, today: datetime.date) -> Policy:
    """`source` names the policy in messages."""
    keys = [*_SETTINGS, "pair", "gates", "outputs", "waivers"]
    table = _known(table, keys, source, misplaced=_gate_keys(of_outputs=False))
    settings = _settings(table, source)
    rules = _rules(table.get("gates", {}), None, f"[gates] in {source}")
    by_output = {} if "outputs" in settings else table.get("outputs", {})
    for output, gates in _table(by_output, f"[outputs] in {source}").items():
        rules += _rules(gates, output, f"[outputs.{output}] in {source}")
    entries = table.get("waivers", [])
    implied = [key for task in TASKS for key in judge_for(task).gross_limits]
    gates = [*BUILT_IN_GATES, *implied, *(rule.key for rule in rules)]
    waivers = [
        _waiver(entry, gates, f"Waiver {number} in {source}", today)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1)
    ]
    return Policy(settings, tuple(rules), tuple(waivers))


def _settings(table: Mapping[str, Any], source: str) -> dict[str, Any]:
    settings = {
        key: Option(key, "", kind, minimum=_LOWEST.get(kind)).convert(table[key], f"{key} in {source}")
        for key, kind in _SETTINGS.items()
        if key in table
    }
    if "pair" in table:
        settings["pair"] = {a: str(b) for a, b in _table(table["pair"], f"pair in {source}").items()}
    # A list is the option --outputs, and a table holds the gates of each output.
    if isinstance(table.get("outputs"), str | list | tuple):
        settings["outputs"] = as_list(_texts(table["outputs"], f"outputs in {source}"))
    return settings


def _gate_keys(*, of_outputs: bool) -> dict[str, tuple[str, str]]:
    """Each key that a gate can have, with its metric and bound."""
    metrics = [metric for task in TASKS for metric in judge_for(task).output_metrics]
    keys = {}
    for metric in metrics if of_outputs else [*metrics, *COMPARISON_METRICS]:
        for bound in ("min", "max") if metric in _TWO_SIDED else ("min" if metric in _HIGHER_IS_BETTER else "max",):
            keys[f"{bound}_{metric.removeprefix('max_')}"] = (metric, bound)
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
    if metric == "slowdown":
        from xcheck.features.profile.gates import parse_slowdown

        return parse_slowdown(str(value), where)
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    try:
        limit = float(str(value).strip().removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        limit = math.nan
    if not math.isfinite(limit):
        raise InputError(f'{where} must be a number, or a percentage such as "5%", not {value!r}.')
    if limit < 0 and metric not in _SIGNED:
        raise InputError(f"{where} must be 0 or more, not {value}.")
    if metric in _SHARES and abs(limit) > (_HIGHEST_RATIO if metric == "accuracy_ratio" else 1):
        raise InputError(f'{where} is a share of 1, so {value} is out of range. Write {limit / 100:g} or "{limit:g}%".')
    return limit


def _waiver(entry: object, gates: list[str], where: str, today: datetime.date) -> Waiver:
    table = _known(entry, ("frames", "gates", "gate", "frame", "reason", "expires"), where)
    frames = tuple(name for key in ("frames", "frame") for name in _texts(table.get(key, []), where))
    waived = tuple(as_list([name for key in ("gates", "gate") for name in _texts(table.get(key, []), where)]))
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
