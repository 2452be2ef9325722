"""`--max-slowdown` and `--no-fallback`. A gate that cannot be computed never passes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xcheck.features.profile.result import Fallback, Slowdown
from xcheck.records.errors import counted, some
from xcheck.records.evidence import Gate, GateStatus

_MOST_EXCUSED = 0.25  # a measurement in which a larger excess is still noise is too poor to pass


@dataclass(frozen=True)
class TimingLimits:
    slowdown: float | None
    fallback_ops: float | None
    waived: Mapping[str, str]  # the reason, by the name of one of the fields above

    def gates(
        self, slowdown: Slowdown | None, fallbacks: Sequence[Fallback] | None, why_unknown: str | None
    ) -> tuple[Gate, ...]:
        gates = {}
        if self.slowdown is not None:
            gates["slowdown"] = slowdown_gate(slowdown, self.slowdown)
        if self.fallback_ops is not None:
            gates["fallback_ops"] = fallback_gate(fallbacks, self.fallback_ops, why_unknown)
        return tuple(
            gate.waived(self.waived[metric]) if gate.status == "fail" and metric in self.waived else gate
            for metric, gate in gates.items()
        )


def slowdown_gate(slowdown: Slowdown | None, limit: float) -> Gate:
    def gate(status: GateStatus, detail: str) -> Gate:
        return Gate("max-slowdown", status, slowdown.beyond_noise if slowdown else None, limit, "max", detail)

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


def fallback_gate(fallbacks: Sequence[Fallback] | None, allowed: float = 0, why_unknown: str | None = None) -> Gate:
    if fallbacks is None and why_unknown:
        return Gate("no-fallback", "inconclusive", None, allowed, "max", f"Fallbacks are unknown: {why_unknown}.")
    if fallbacks is None:
        return Gate("no-fallback", "inconclusive", None, allowed, "max", describe_fallbacks(None))
    status: GateStatus = "fail" if len(fallbacks) > allowed else "pass"
    return Gate("no-fallback", status, len(fallbacks), allowed, "max", describe_fallbacks(fallbacks))


def describe_fallbacks(fallbacks: Sequence[Fallback] | None) -> str:
    if fallbacks is None:
        return "Fallbacks are unknown: nothing shows that an accelerator was meant, or the profile omits CPU ops."
    if not fallbacks:
        return "No op fell back to the CPU."
    kinds = some(f"{count} {kind}" for kind, count in Counter(op.op_type for op in fallbacks).most_common())
    return f"{counted(len(fallbacks), 'op')} fell back to the CPU: {kinds}."
