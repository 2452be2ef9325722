"""Which gates decide a comparison: the default rule on flagged frames, a yardstick, a policy, or several."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from xcheck.judging import gates
from xcheck.judging.measurement import Measurement
from xcheck.judging.pair import Pair
from xcheck.judging.policy import implied_rules
from xcheck.judging.signal import UNRELATED_SHARE, Contrast, Signal
from xcheck.judging.yardstick import Yardstick, comparable, judge
from xcheck.records.criteria import Policy, Rule
from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import SIGNIFICANCE, Gate, GateStatus
from xcheck.tasks import PLAIN_TASK
from xcheck.tasks.judge import UnusedMaskError
from xcheck.tasks.task import Task

# With fewer frames, a few that happen to be alike would make any tolerance look too wide.
_FEWEST_FRAMES_FOR_TOLERANCES, _FEWEST_FRAMES_FOR_GATES = 10, 4
# A frame is garbage if it is nearly as far off as an answer to another frame, and far beyond the port's usual error.
_GARBAGE_SHARE_OF_SIGNAL, _GARBAGE_TIMES_MEDIAN, _MOST_GARBAGE = 0.6, 10, 0.02
_COUNT_WRONG_FRAMES = ("flagged", "changed_share", "accuracy")  # the beginnings of metrics' names


@dataclass(frozen=True)
class Standard:
    """What a port is held to, beyond the tolerances."""

    policy: Policy
    yardstick: Yardstick | None
    explicit: tuple[str, ...] = ()  # the criteria that the caller gave, rather than the policy
    timing: Mapping[str, float | None] = field(default_factory=dict)  # the metrics of that kind, if the policy asks

    @property
    def result_rules(self) -> list[Rule]:
        """Gates on timing alone say nothing of the results, so they leave the default rule in place."""
        return [rule for rule in self.policy.rules if rule.metric not in gates.TIMING_METRICS]

    @property
    def replaces_flags(self) -> bool:
        return self.yardstick is not None or bool(self.result_rules)


@dataclass
class Ruling:
    """`pair` and `judged` are what the gates saw: without waived frames."""

    pair: Pair
    judged: Measurement
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def rule(pair: Pair, measured: Measurement, standard: Standard) -> Ruling:
    ruling, policy, yardstick = Ruling(pair, measured), standard.policy, standard.yardstick
    if any(waiver.frames for waiver in policy.waivers):
        pair = ruling.pair = _without_waived_frames(pair, policy, ruling.notes)
        ruling.judged = pair.measure(noise=standard.replaces_flags)
    judged, findings = ruling.judged, ruling.judged.judge.findings
    signal = Signal(pair)
    ruling.gates += [*_flag_gates(pair, judged, standard), gates.nonfinite_gate(judged)]
    built_in = findings.gates + findings.guards if standard.replaces_flags else findings.gates
    ruling.gates += [gates.shared_with_baseline(gate, yardstick.flaws if yardstick else ()) for gate in built_in]
    if yardstick is not None:
        _apply_yardstick(ruling, pair, yardstick)
    if policy.rules:
        ruling.gates += _policy_gates(pair, judged, standard)
    has_failed = any(gate.status == "fail" for gate in gates.apply_waivers(ruling.gates, policy.waivers))
    if not has_failed and not findings.failures:
        ruling.gates += _gross_gates(pair, judged, standard, signal)
    ruling.gates = gates.apply_waivers(ruling.gates, policy.waivers)
    return ruling


def _flag_gates(pair: Pair, judged: Measurement, standard: Standard) -> list[Gate]:
    """A tolerance that the caller gave decides, whatever else does, unless the policy allows for flagged frames."""
    if not standard.replaces_flags:
        return [gates.flagged_gate(judged)]
    if any(rule.metric.startswith("flagged") for rule in standard.result_rules):
        return []
    decided = {criterion.name: criterion.decides for criterion in pair.task.criteria} | {"flag": judged.flagging}
    kinds = [kind for name in standard.explicit for kind in decided.get(name, ())]
    found = [gates.flagged_gate(judged, kinds)] if kinds else []
    if standard.yardstick is None:
        found += _ungated_outputs(pair, judged, standard.result_rules)
    return found


def _gross_gates(pair: Pair, judged: Measurement, standard: Standard, signal: Signal) -> Iterator[Gate]:
    """Faults that no tolerance, yardstick or policy is meant to allow. Only those that are found are listed."""
    port, frames = pair.b.experiment.label, len(pair)
    if not standard.replaces_flags:
        if frames >= _FEWEST_FRAMES_FOR_TOLERANCES and (contrast := _drowned(pair, signal)):
            detail = f"The tolerance is wider than the signal: {port} meets it with {contrast}. Tighten it."
            yield _unrelated_gate("inconclusive", contrast, detail)
        return
    if frames >= _FEWEST_FRAMES_FOR_GATES and (contrast := signal.drowned_by(judged.noise)):
        is_blamed = standard.yardstick is None or not standard.yardstick.doubts
        detail = f"{port} hardly follows the reference: it has {contrast}."
        yield _unrelated_gate("fail" if is_blamed else "inconclusive", contrast, detail)
    elif standard.yardstick is None:
        yield from _implied_gates(pair.task, judged, standard.result_rules)
        if not any(rule.metric.startswith(_COUNT_WRONG_FRAMES) for rule in standard.result_rules):
            yield from _garbage_gates(pair, judged, signal)


def _drowned(pair: Pair, signal: Signal) -> Contrast | None:
    for frames in (pair.only(signal.sample), pair):
        contrast = signal.drowned_by(frames.measure(noise=True).noise)
        if contrast is None:
            break
    return contrast


def _unrelated_gate(status: GateStatus, contrast: Contrast, detail: str) -> Gate:
    return Gate("unrelated", status, contrast.distance, UNRELATED_SHARE * contrast.signal, "max", detail)


def _implied_gates(task: Task, judged: Measurement, stated: list[Rule]) -> Iterator[Gate]:
    implied = [rule for rule in implied_rules(task) if rule.key not in {other.key for other in stated}]
    for gate in gates.policy_gates(implied, {}, judged.judge.findings.outputs, judged):
        if gate.status == "fail":
            yield dataclasses.replace(gate, detail=f"{gate.detail} A policy has that gate until it sets the key.")


def _garbage_gates(pair: Pair, judged: Measurement, signal: Signal) -> Iterator[Gate]:
    for name, noise in judged.noise.items():
        known = np.flatnonzero(np.isfinite(noise.typical))
        if noise.scale.last_resort or name not in signal.sampled or not len(known):
            continue
        usual = max(float(np.median(noise.typical[known])), noise.scale.floor)
        limit = max(_GARBAGE_SHARE_OF_SIGNAL * signal.sampled[name], _GARBAGE_TIMES_MEDIAN * usual)
        garbage = known[noise.typical[known] > limit]
        if len(garbage) > _MOST_GARBAGE * len(known):
            detail = (
                f"In {counted(len(garbage), 'frame')}, such as {some(pair.a.names(garbage[:3]))}, "
                f"{pair.b.experiment.label} is about as far off as an answer to another frame."
            )
            yield Gate("garbage_frames", "fail", len(garbage), int(_MOST_GARBAGE * len(known)), "max", detail)
            return


def _apply_yardstick(ruling: Ruling, pair: Pair, yardstick: Yardstick) -> None:
    noise, scores = ruling.judged.noise, ruling.judged.scores
    ruling.gates += yardstick.gates
    if not yardstick.noise and (yardstick.doubts or any(gate.value is None for gate in yardstick.gates)):
        return  # they say why nothing was measured, and cannot be waived
    ruling.gates += judge(
        noise, yardstick.noise, yardstick.margin, yardstick.source, lambda at: pair.a.names(np.array([at]))[0]
    )
    if scores and yardstick.score and yardstick.summary and (change := yardstick.score.change_to(scores[1])):
        detail = (
            f"The {change.label} of {pair.b.experiment.label} is {change.port:.1%}, and that of "
            f"{yardstick.summary.name} {change.reference:.1%}: {change.reading}."
        )
        status: GateStatus = "fail" if change.is_loss else "pass"
        p = change.p if change.port < change.reference else 1.0
        ruling.gates.append(Gate("accuracy", status, p, SIGNIFICANCE, "min", detail))
    if len(noise) > 1 and all(noise[name].scale.last_resort for name in comparable(noise, yardstick.noise)):
        ruling.notes.append(f"Only first classes were judged, since {yardstick.source} was measured without scores.")


def _ungated_outputs(pair: Pair, judged: Measurement, rules: list[Rule]) -> list[Gate]:
    """Gates on some outputs say nothing of the others, which keep the default rule."""
    named = {rule.output for rule in rules}
    others = tuple(name for name in judged.judge.findings.outputs if name not in named)
    if None in named or not others:
        return []
    # A detector's outputs are one form, which is filed under the name of one of them.
    if len(others) < len(judged.judge.findings.outputs):
        rest = pair.under(outputs=others)
        try:
            judged = rest.measure()
        except UnusedMaskError:
            judged = dataclasses.replace(rest, mask=None).measure()
    gate = gates.flagged_gate(judged)
    return [dataclasses.replace(gate, detail=f"In {some(others)}, which no gate of the policy covers: {gate.detail}")]


def _without_waived_frames(pair: Pair, policy: Policy, notes: list[str]) -> Pair:
    names = pair.a.names(pair.join.in_a)
    known, waived = set(names), set[str]()
    for waiver in policy.waivers:
        if waiver.frames:
            patterns = [frame for frame in waiver.frames if frame not in known]
            matched = known & set(waiver.frames) | {name for glob in patterns for name in fnmatch.filter(names, glob)}
            until = f" until {waiver.expires}" if waiver.expires else ""
            what = f"Waived {counted(len(matched), 'frame')}{until}"
            unmatched = f"No compared frame matches the waiver for {some(waiver.frames, 3)}"
            notes.append(f"{what if matched else unmatched}: {waiver.reason}")
            waived |= matched
    if waived == known:
        raise InputError("The policy waives every frame, which leaves nothing to judge. Narrow its waivers.")
    return pair.only(np.array([name not in waived for name in names]))


def _policy_gates(pair: Pair, judged: Measurement, standard: Standard) -> list[Gate]:
    """The metrics of plain values can be had of any task's outputs."""
    wanted, outputs = {rule.metric for rule in standard.policy.rules}, dict(judged.judge.findings.outputs)
    if any(metric.name in wanted for metric in set(PLAIN_TASK.metrics) - set(pair.task.metrics)):
        for name, figures in pair.under(task=PLAIN_TASK.name, flag=()).measure().judge.findings.outputs.items():
            outputs[name] = figures | outputs.get(name, {})
    metrics = {**gates.comparison_metrics(judged), **standard.timing}
    return gates.policy_gates(standard.policy.rules, metrics, outputs, judged)
