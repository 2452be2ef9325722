"""Which gates decide a comparison: the default rule on flagged frames, a yardstick, a policy, or several."""

import dataclasses
import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xcheck.features.compare.soundness import doubts
from xcheck.judging import gates
from xcheck.judging.measurement import Measurement
from xcheck.judging.pair import Pair
from xcheck.judging.signal import UNRELATED_SHARE, Contrast, Signal
from xcheck.judging.yardstick import Yardstick, comparable, judge
from xcheck.numerics.statistics import SIGNIFICANCE
from xcheck.records.criteria import Policy, Rule
from xcheck.records.errors import InputError, counted, some
from xcheck.records.evidence import Gate
from xcheck.store.repo import Repo
from xcheck.tasks.judge import MaskReader, UnusedMaskError
from xcheck.tasks.score import lost_to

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
    explicit: tuple[str, ...]  # the criteria that the caller gave, rather than the policy

    @property
    def result_rules(self) -> list[Rule]:
        """Gates on timing alone say nothing of the results, so they leave the default rule in place."""
        return [rule for rule in self.policy.rules if rule.metric not in gates.TIMING_METRICS]

    @property
    def replaces_flags(self) -> bool:
        return self.yardstick is not None or bool(self.result_rules)


@dataclass
class Ruling:
    """`judged` is the measurement that the gates saw: without waived frames."""

    judged: Measurement
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def rule(store: Repo, pair: Pair, measured: Measurement, standard: Standard, mask: MaskReader | None) -> Ruling:
    ruling, policy, yardstick = Ruling(measured), standard.policy, standard.yardstick
    if any(waiver.frames for waiver in policy.waivers):
        pair = _without_waived_frames(pair, policy, ruling.notes)
        ruling.judged = pair.measure(measured.judge.criteria, noise=standard.replaces_flags, mask=mask)
    judged, findings = ruling.judged, ruling.judged.judge.findings
    signal = Signal(pair, judged.judge.criteria, mask)
    ruling.gates += [*_flag_gates(pair, judged, standard, mask), gates.nonfinite_gate(judged)]
    built_in = findings.gates + findings.guards if standard.replaces_flags else findings.gates
    ruling.gates += [gates.shared_with_baseline(gate, yardstick.flaws if yardstick else ()) for gate in built_in]
    if yardstick is not None:
        _apply_yardstick(ruling, pair, yardstick)
    if policy.rules:
        ruling.gates += _policy_gates(store, pair, judged, policy, mask)
    has_failed = any(gate.status == "fail" for gate in gates.apply_waivers(ruling.gates, policy.waivers))
    if not has_failed and not findings.failures:
        ruling.gates += _gross_gates(pair, judged, standard, signal, mask)
    ruling.gates = gates.apply_waivers(ruling.gates, policy.waivers)
    ruling.doubts += doubts(store, pair, judged, signal, mask)
    return ruling


def _flag_gates(pair: Pair, judged: Measurement, standard: Standard, mask: MaskReader | None) -> list[Gate]:
    """A tolerance that the caller gave decides, whatever else does, unless the policy allows for flagged frames."""
    if not standard.replaces_flags:
        return [gates.flagged_gate(judged)]
    if any(rule.metric.startswith("flagged") for rule in standard.result_rules):
        return []
    decided = judged.judge.tolerance_kinds | {"flag": judged.flagging}
    kinds = [kind for name in standard.explicit for kind in decided.get(name, ())]
    found = [gates.flagged_gate(judged, kinds)] if kinds else []
    if standard.yardstick is None:
        found += _ungated_outputs(pair, judged, standard.result_rules, mask)
    return found


def _gross_gates(
    pair: Pair, judged: Measurement, standard: Standard, signal: Signal, mask: MaskReader | None
) -> Iterator[Gate]:
    """Faults that no tolerance, yardstick or policy is meant to allow. Only those that are found are listed."""
    port, frames = pair.b.experiment.label, len(pair.join.in_a)
    if not standard.replaces_flags:
        if frames >= _FEWEST_FRAMES_FOR_TOLERANCES and (contrast := _drowned(pair, judged, signal, mask)):
            detail = f"The tolerance is wider than the signal: {port} meets it with {contrast}. Tighten it."
            yield _unrelated_gate("inconclusive", contrast, detail)
        return
    if frames >= _FEWEST_FRAMES_FOR_GATES and (contrast := signal.drowned_by(judged.noise)):
        is_blamed = standard.yardstick is None or not standard.yardstick.doubts
        detail = f"{port} hardly follows the reference: it has {contrast}."
        yield _unrelated_gate("fail" if is_blamed else "inconclusive", contrast, detail)
    elif standard.yardstick is None:
        yield from _implied_gates(judged, standard.result_rules)
        if not any(rule.metric.startswith(_COUNT_WRONG_FRAMES) for rule in standard.result_rules):
            yield from _garbage_gates(pair, judged, signal)


def _drowned(pair: Pair, judged: Measurement, signal: Signal, mask: MaskReader | None) -> Contrast | None:
    sample = dataclasses.replace(pair, join=pair.join.only(signal.sample))
    for frames in (sample, pair):
        contrast = signal.drowned_by(frames.measure(judged.judge.criteria, noise=True, mask=mask).noise)
        if contrast is None:
            break
    return contrast


def _unrelated_gate(status: str, contrast: Contrast, detail: str) -> Gate:
    return Gate("unrelated", status, contrast.distance, UNRELATED_SHARE * contrast.signal, "max", detail)


def _implied_gates(judged: Measurement, stated: list[Rule]) -> Iterator[Gate]:
    for key, limit in judged.judge.gross_limits.items():
        bound, _, metric = key.partition("_")
        if any(rule.key == key for rule in stated):
            continue
        for gate in gates.policy_gates([Rule(key, metric, bound, limit)], {}, judged.judge.findings.outputs, judged):
            if gate.status == "fail":
                yield dataclasses.replace(gate, detail=f"{gate.detail} Every policy has that gate until it sets {key}.")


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
    noise, scores = ruling.judged.noise, ruling.judged.judge.findings.scores
    ruling.gates += yardstick.gates
    ruling.gates += judge(
        noise, yardstick.noise, yardstick.margin, yardstick.source, lambda at: pair.a.names(np.array([at]))[0]
    )
    if scores and yardstick.score and yardstick.summary:
        loss = lost_to(yardstick.score, scores[1])
        reading = "beyond chance" if loss.p < SIGNIFICANCE else "within chance"
        detail = (
            f"The top-1 of {pair.b.experiment.label} is {loss.after:.1%}, and that of {yardstick.summary.name} "
            f"{loss.before:.1%}: {reading} (McNemar p = {loss.p:.2g})."
        )
        status = "fail" if loss.is_beyond_chance else "pass"
        p = loss.p if loss.after < loss.before else 1.0
        ruling.gates.append(Gate("accuracy", status, p, SIGNIFICANCE, "min", detail))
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
    from xcheck.tasks.tensor.judge import TensorJudge

    wanted = {rule.metric for rule in policy.rules}
    metrics, outputs = gates.comparison_metrics(judged), dict(judged.judge.findings.outputs)
    if wanted & set(gates.TIMING_METRICS):
        from xcheck.features.profile.profile import timing_metrics

        limit = min((rule.limit for rule in policy.rules if rule.key == "max_slowdown"), default=None)
        metrics |= timing_metrics(store, pair.a.experiment, pair.b.experiment, limit)
    if wanted & set(TensorJudge.output_metrics) - set(judged.judge.output_metrics):
        as_tensors = pair.measure(dataclasses.replace(judged.judge.criteria, task="tensor", flag=()), mask=mask)
        for name, figures in as_tensors.judge.findings.outputs.items():
            outputs[name] = figures | outputs.get(name, {})
    return gates.policy_gates(policy.rules, metrics, outputs, judged)
