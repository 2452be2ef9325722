"""Which gates decide a comparison: the default rule on flagged frames, a yardstick, a policy, or several."""

import dataclasses
import fnmatch
from dataclasses import dataclass, field

import numpy as np

from xcheck.checks import gates
from xcheck.checks.judge import MaskReader
from xcheck.checks.masks import UnusedMaskError
from xcheck.checks.measurement import NONFINITE, Measurement
from xcheck.records.calibration import Noise
from xcheck.records.comparison import Gate
from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, counted, some
from xcheck.records.policy import Policy, Rule
from xcheck.store.repo import Repo
from xcheck.workflows.comparing.pair import Pair, is_constant


@dataclass(frozen=True)
class Yardstick:
    source: str  # as a sentence names it
    margin: float
    noise: dict[str, Noise]
    doubts: tuple[str, ...] = ()
    flaws: tuple[Gate, ...] = ()  # the built-in gates that an accepted port fails itself


@dataclass
class Ruling:
    """`judged` is the measurement that the gates saw: without waived frames."""

    judged: Measurement
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def rule(
    store: Repo, pair: Pair, measured: Measurement, policy: Policy, yardstick: Yardstick | None, mask: MaskReader | None
) -> Ruling:
    ruling = Ruling(measured)
    if any(waiver.frames for waiver in policy.waivers):
        pair = _without_waived_frames(pair, policy, ruling.notes)
        ruling.judged = pair.measure(measured.judge.criteria, noise=yardstick is not None, mask=mask)
    judged = ruling.judged
    # Gates on timing alone say nothing of the results, so they leave the default rule in place.
    on_results = [rule for rule in policy.rules if rule.metric not in gates.TIMING_METRICS]
    if yardstick is None:
        ruling.gates += _ungated_outputs(pair, judged, on_results, mask) if on_results else [gates.flagged_gate(judged)]
    ruling.gates.append(gates.nonfinite_gate(judged))
    flaws = yardstick.flaws if yardstick else ()
    ruling.gates += [gates.shared_with_baseline(gate, flaws) for gate in judged.judge.findings.gates]
    if yardstick is not None:
        _apply_yardstick(ruling, pair, yardstick)
    if policy.rules:
        ruling.gates += _policy_gates(store, pair, judged, policy, mask)
    ruling.gates = gates.apply_waivers(ruling.gates, policy.waivers)
    return ruling


def baseline_yardstick(pair: Pair, criteria: Criteria, mask: MaskReader | None, *, common: bool) -> Yardstick:
    """`pair` is the reference and the accepted port."""
    from xcheck.checks.yardstick import BASELINE_MARGIN

    label = pair.b.experiment.label
    measured = pair.measure(dataclasses.replace(criteria, pair=()), noise=True, mask=mask)
    problems = [*pair.failures(common=common), *measured.judge.findings.failures]
    if count := measured.count(NONFINITE):
        problems.append(f"NaN or infinity is in {counted(count, 'frame')}.")
    if pair.b.experiment.status != "complete":
        problems.append(f"It is {pair.b.experiment.status}.")
    if len(pair.join.in_a) > 1 and is_constant(pair.b, pair.join.in_b) and not is_constant(pair.a, pair.join.in_a):
        problems.append("It gives the same output for all frames.")
    doubts = tuple(f"The baseline {label} is no sound yardstick. {problem}" for problem in problems)
    flaws = tuple(measured.judge.findings.gates)
    return Yardstick(f"the distance of {label}", BASELINE_MARGIN, measured.noise, doubts, flaws)


def _apply_yardstick(ruling: Ruling, pair: Pair, yardstick: Yardstick) -> None:
    from xcheck.checks.yardstick import comparable, judge

    noise = ruling.judged.noise
    ruling.gates += judge(
        noise, yardstick.noise, yardstick.margin, yardstick.source, lambda at: pair.a.names(np.array([at]))[0]
    )
    if len(noise) > 1 and all(noise[name].scale.last_resort for name in comparable(noise, yardstick.noise)):
        ruling.notes.append(f"Only first classes were judged, since {yardstick.source} was measured without scores.")


def _ungated_outputs(pair: Pair, judged: Measurement, rules: list[Rule], mask: MaskReader | None) -> list[Gate]:
    """Gates on some outputs say nothing of the others, which keep the default rule."""
    named = {rule.output for rule in rules}
    others = tuple(name for name in judged.judge.findings.outputs if name not in named)
    if None in named or not others:
        return []
    # A detector's outputs are one form, which is filed under the name of one of them.
    if len(others) < len(judged.judge.findings.outputs):
        criteria = dataclasses.replace(judged.judge.criteria, outputs=others)
        try:
            judged = pair.measure(criteria, mask=mask)
        except UnusedMaskError:
            judged = pair.measure(criteria)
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
    return dataclasses.replace(pair, join=pair.join.only(np.array([name not in waived for name in names])))


def _policy_gates(store: Repo, pair: Pair, judged: Measurement, policy: Policy, mask: MaskReader | None) -> list[Gate]:
    from xcheck.checks.tensors.judge import TensorJudge

    wanted = {rule.metric for rule in policy.rules}
    metrics, outputs = gates.comparison_metrics(judged), dict(judged.judge.findings.outputs)
    if wanted & set(gates.TIMING_METRICS):
        from xcheck.workflows.profile import timing_metrics

        limit = min((rule.limit for rule in policy.rules if rule.key == "max_slowdown"), default=None)
        metrics |= timing_metrics(store, pair.a.experiment, pair.b.experiment, limit)
    if wanted & set(TensorJudge.output_metrics) - set(judged.judge.output_metrics):
        as_tensors = pair.measure(dataclasses.replace(judged.judge.criteria, task="tensor", flag=()), mask=mask)
        for name, figures in as_tensors.judge.findings.outputs.items():
            outputs[name] = figures | outputs.get(name, {})
    return gates.policy_gates(policy.rules, metrics, outputs, judged)
