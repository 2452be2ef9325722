"""`profile`: where one experiment's time goes, or what changed between two."""

import dataclasses
import math
from dataclasses import dataclass

from xcheck import registry
from xcheck.features.profile import summary
from xcheck.features.profile.changes import NOISE_FLOOR, Changes, batches_differ
from xcheck.features.profile.gates import TimingLimits, slowdown_gate
from xcheck.features.profile.result import GROUPINGS, Fallback, ProfileComparison, ProfileReport, Slowdown
from xcheck.judging.gates import TIMING_METRICS
from xcheck.judging.policy import PolicySource, load_policy, parse_slowdown
from xcheck.numerics.timings import Tree, statistics_of
from xcheck.records.errors import InputError, check_choice, note
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.records.options import parse_show
from xcheck.records.plain import from_plain
from xcheck.records.timing import DOCUMENT_KIND, Profile
from xcheck.store.repo import Repo


@dataclass(frozen=True)
class _Profiled:
    experiment: Experiment
    profile: Profile


def profile(
    a: ExperimentRef,
    b: ExperimentRef | None = None,
    *,
    by: str = "op",
    clock_mhz: float | None = None,
    max_slowdown: float | str | None = None,
    no_fallback: bool = False,
    policy: PolicySource | None = None,
    show: int | str = 20,
    repo: PathLike | None = None,
) -> ProfileReport | ProfileComparison:
    """Report A's per-op timings, or compare B's with them. The arguments are the options of `xcheck profile`."""
    check_choice("--by", by, GROUPINGS)
    if clock_mhz is not None and not 1e-6 <= clock_mhz < math.inf:
        raise InputError(f"--clock-mhz must be a positive number, not {clock_mhz}.")
    if max_slowdown is not None and b is None:
        raise InputError("--max-slowdown compares two experiments. Name the reference and then the port.")
    limits, rows = _limits(max_slowdown, no_fallback, policy), parse_show(show, "rows")
    with Repo(repo) as store:
        sides = [_required(store, store.find(side), clock_mhz) for side in (a, b) if side is not None]
    if b is not None:
        return _comparison(sides[0], sides[1], by, limits, rows)
    report = _report(sides[0], by, rows)
    if limits.slowdown is not None:
        note("The policy's max_slowdown needs two experiments: xcheck profile A B.")
    return dataclasses.replace(report, gates=limits.gates(None, report.fallbacks, _why_blind(sides[0])))


def timing_metrics(
    store: Repo, a: Experiment, b: Experiment, max_slowdown: float | None = None
) -> dict[str, float | None]:
    """`slowdown`, the part of B's slowdown that noise cannot explain, and `fallback_ops`, B's. None is unknown.

    Given the limit that it will be held to, `slowdown` is also None where `--max-slowdown` would be inconclusive.
    """
    ours, theirs = _stored(store, a), _stored(store, b)
    slowdown = _changes(ours, theirs).slowdown() if ours and theirs else None
    if max_slowdown is not None and slowdown_gate(slowdown, max_slowdown).status == "inconclusive":
        slowdown = None
    fallbacks = _fallbacks(theirs or _Profiled(b, Profile("", ())), ours)
    return {
        "slowdown": slowdown.beyond_noise if slowdown else None,
        "fallback_ops": None if fallbacks is None else len(fallbacks),
    }


def _limits(max_slowdown: float | str | None, no_fallback: bool, source: PolicySource | None) -> TimingLimits:
    """Explicit options win over the policy's gates."""
    policy = load_policy(source)
    rules = {rule.metric: rule for rule in policy.rules if rule.metric in TIMING_METRICS}
    if source is not None and not rules:
        raise InputError("The policy has no gate on timing. Add max_slowdown or no_fallback under [gates].")
    if len(rules) < len(policy.rules):
        note("Only the policy's gates on timing apply here. `xcheck compare` checks all of them.")
    limits = {metric: rule.limit for metric, rule in rules.items()}
    reasons = {name: waiver.reason for waiver in policy.waivers for name in waiver.gates}
    return TimingLimits(
        slowdown=limits.get("slowdown") if max_slowdown is None else parse_slowdown(max_slowdown),
        fallback_ops=0 if no_fallback else limits.get("fallback_ops"),
        waived={metric: reasons[rule.key] for metric, rule in rules.items() if rule.key in reasons},
    )


def _stored(store: Repo, experiment: Experiment) -> _Profiled | None:
    body = store.attachment(experiment, DOCUMENT_KIND)
    return None if body is None else _Profiled(experiment, from_plain(Profile, body))


def _required(store: Repo, experiment: Experiment, clock_mhz: float | None) -> _Profiled:
    found = _stored(store, experiment)
    if found is None:
        raise InputError(
            f"{experiment.label} has no profile. Record one with `xcheck run --profile`, "
            "or add a tool's with `xcheck import FILE --attach EXP`."
        )
    return _Profiled(experiment, summary.in_microseconds(found.profile, clock_mhz))


def _fallbacks(side: _Profiled, reference: _Profiled | None = None) -> tuple[Fallback, ...] | None:
    """None is unknown. A reference that ran on an accelerator shows that one was meant, where the profile cannot."""
    made = side.experiment.provenance
    was_accelerated = reference is not None and any(event.delegated for event in reference.profile.events)
    requested = side.profile.accelerator_requested or was_accelerated or made.accelerator is not None
    tree, placement = Tree(side.profile.events), made.details.get("placement")
    found = summary.fallbacks(tree, placement, requested)
    if not found and side.profile.imported_from is not None:  # which may be of another run than the record's
        found = summary.fallbacks(tree, None, requested)
    return None if not found and _why_blind(side) else found


def _why_blind(side: _Profiled) -> str | None:
    """Why it proves nothing that the profile shows no fallback."""
    stored, made = side.profile, side.experiment.provenance
    if made.accelerator is not None and made.accelerated_ops == 0:
        return f"the record of {side.experiment.label} says that no op ran on {made.accelerator}"
    if stored.imported_from is None:
        return None
    if stored.omits_cpu_ops:
        return f"{stored.imported_from} leaves out the ops on the CPU"
    is_known = stored.source in registry.names("importer")
    if not is_known or not getattr(registry.load("importer", stored.source), "shows_cpu_ops", False):
        return f"a profile of the format {stored.source} leaves out the ops that ran outside its own runtime"
    return None


def _report(side: _Profiled, by: str, show: int | None) -> ProfileReport:
    stored, tree = side.profile, Tree(side.profile.events)
    totals = summary.totals(tree)
    return ProfileReport(
        gates=(),
        experiment=side.experiment.label,
        source=stored.source,
        estimated=stored.estimated,
        frames_per_inference=stored.frames_per_inference,
        load_us=summary.load_time(tree),
        latency_us=statistics_of(stored.latency) if stored.latency else None,
        totals=tuple(totals.values()),
        partitions=summary.partitions(tree),
        fallbacks=_fallbacks(side),
        notes=stored.notes,
        by=by,
        groups=summary.groups(tree, by, totals),
        ops=tuple(summary.timing_of(event, tree.role(event), totals) for event in tree.events),
        show=show,
    )


def _changes(a: _Profiled, b: _Profiled) -> Changes:
    machines = {(side.experiment.provenance.cpu, side.experiment.provenance.platform) for side in (a, b)}
    return Changes(a.profile, b.profile, same_machine=len(machines) == 1)


def _comparison(a: _Profiled, b: _Profiled, by: str, limits: TimingLimits, show: int | None) -> ProfileComparison:
    changes, fallbacks = _changes(a, b), _fallbacks(b, a)
    slowdown, ops = changes.slowdown(), changes.ops(by)
    return ProfileComparison(
        gates=limits.gates(slowdown, fallbacks, _why_blind(b)),
        a=a.experiment.label,
        b=b.experiment.label,
        slowdown=slowdown,
        basis="share" if changes.by_share else "time",
        by=by,
        only_in_a=tuple(op.name for op in ops if not op.b_ops),
        only_in_b=tuple(op.name for op in ops if not op.a_ops),
        fallbacks=fallbacks,
        notes=_notes(a, b, changes, slowdown),
        ops=ops,
        sides=(_report(a, "op", show), _report(b, "op", show)),
        show=show,
    )


def _notes(a: _Profiled, b: _Profiled, changes: Changes, slowdown: Slowdown | None) -> tuple[str, ...]:
    notes = [f"{side.experiment.label}: {text}" for side in (a, b) for text in side.profile.notes]
    if a.profile.estimated != b.profile.estimated:
        notes.append(
            "One side is a compiler's estimate and the other a measurement, so the totals may differ for that alone."
        )
    if changes.by_share:
        notes.append("One side counts cycles and the other time, so ops are compared by share. --clock-mhz converts.")
    if batches_differ(a.profile, b.profile):
        notes.append("The batch sizes differ, so times are per frame.")
    if slowdown and slowdown.noise is None:
        notes.append(
            "A side holds one figure and no spread, so there is no interval. "
            f"--max-slowdown allows {changes.allowance:.0%} for noise."
        )
    if abs(changes.drift - 1) > NOISE_FLOOR:
        notes.append(
            f"The machine itself was {'slower' if changes.drift > 1 else 'faster'} for {b.experiment.label} "
            f"({changes.drift - 1:+.0%} on a fixed computation), so the intervals are wider by as much."
        )
    return tuple(dict.fromkeys(notes))
