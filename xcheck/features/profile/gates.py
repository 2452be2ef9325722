"""`--max-slowdown` and `--no-fallback`. A gate that cannot be computed never passes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xcheck.features.profile.result import Fallback, ProfileGate, Slowdown
from xcheck.records.errors import InputError, counted, some

_MOST_EXCUSED = 0.25  # a measurement in which a larger excess is still noise is too poor to pass


@dataclass(frozen=True)
class TimingLimits:
    slowdown: float | None
    fallback_ops: float | None
    waived: Mapping[str, str]  # the reason, by the name of one of the fields above

    def gates(
        self, slowdown: Slowdown | None, fallbacks: Sequence[Fallback] | None, why_unknown: str | None
    ) -> tuple[ProfileGate, ...]:
        gates = {}
        if self.slowdown is not None:
            gates["slowdown"] = slowdown_gate(slowdown, self.slowdown)
        if self.fallback_ops is not None:
            gates["fallback_ops"] = fallback_gate(fallbacks, self.fallback_ops, why_unknown)
        return tuple(
            ProfileGate(gate.name, "pass", f"{gate.reason} Waived: {self.waived[metric]}")
            if gate.verdict == "fail" and metric in self.waived
            else gate
            for metric, gate in gates.items()
        )


def parse_slowdown(limit: float | str, where: str = "--max-slowdown") -> float:
    """`10%` or `0.1`, as a fraction. A bare number of 1 or more could be either, so it is refused."""
    text = str(limit).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < (math.inf if text.endswith("%") else 1):
        raise InputError(f"{where} must be a percentage such as 10%, or a fraction below 1, not {text!r}.")
    return value / 100 if text.endswith("%") else value


def slowdown_gate(slowdown: Slowdown | None, limit: float) -> ProfileGate:
    def gate(verdict: str, reason: str) -> ProfileGate:
        return ProfileGate("max-slowdown", verdict, reason)

    allowed = f"the limit of {limit * 100:g}%"
    if slowdown is None:
        return gate("inconclusive", "The slowdown is unknown: it takes two sides with a total time in the same unit.")
    if slowdown.beyond_noise > limit:
        return gate("fail", f"Even allowing for noise, the slowdown is {slowdown.beyond_noise:.1%}: over {allowed}.")
    if slowdown.estimate <= limit:
        return gate("pass", f"The change of {slowdown.estimate:+.1%} is within {allowed}.")
    if slowdown.noise and slowdown.estimate <= limit + _MOST_EXCUSED:
        return gate("pass", f"The change of {slowdown.estimate:+.1%} is noise, so it does not count against {allowed}.")
    return gate(
        "inconclusive",
        f"The slowdown of {slowdown.estimate:.1%} is over {allowed}, but noise may account for the excess. "
        "Measure again, with more samples or on a quieter machine.",
    )


def fallback_gate(
    fallbacks: Sequence[Fallback] | None, allowed: float = 0, why_unknown: str | None = None
) -> ProfileGate:
    if fallbacks is None and why_unknown:
        return ProfileGate("no-fallback", "inconclusive", f"Fallbacks are unknown: {why_unknown}.")
    verdict = "inconclusive" if fallbacks is None else "fail" if len(fallbacks) > allowed else "pass"
    return ProfileGate("no-fallback", verdict, describe_fallbacks(fallbacks))


def describe_fallbacks(fallbacks: Sequence[Fallback] | None) -> str:
    if fallbacks is None:
        return "Fallbacks are unknown: nothing shows that an accelerator was meant, or the profile omits CPU ops."
    if not fallbacks:
        return "No op fell back to the CPU."
    kinds = some(f"{count} {kind}" for kind, count in Counter(op.op_type for op in fallbacks).most_common())
    return f"{counted(len(fallbacks), 'op')} fell back to the CPU: {kinds}."
