"""One profile: shares, groups, partitions and fallbacks."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from xcheck.features.profile.op_pairing import backend_of, grouped, type_of
from xcheck.features.profile.result import Fallback, OpTiming, Partition, Total
from xcheck.numerics.timings import Tree, added, average, scaled, statistics_of
from xcheck.records.timing import OpSamples, Profile, Role


def in_microseconds(profile: Profile, clock_mhz: float | None) -> Profile:
    if clock_mhz is None or all(event.unit == "us" for event in profile.events):
        return profile
    events = tuple(
        dataclasses.replace(scaled(event, 1 / clock_mhz), unit="us") if event.unit == "cycles" else event
        for event in profile.events
    )
    return dataclasses.replace(
        profile, events=events, notes=(*profile.notes, f"Cycles are timed at {clock_mhz:g} MHz.")
    )


def totals(tree: Tree) -> dict[str, Total]:
    found = {}
    for unit in tree.units:
        outermost, innermost = tree.outermost(unit), tree.innermost(unit)
        whole = statistics_of(added(outermost))
        rest = None if outermost == innermost else round(whole.avg - sum(map(average, innermost)), 6)
        found[unit] = Total(unit, whole, rest)
    return found


def load_time(tree: Tree) -> float | None:
    parts = [event for event in tree.events if tree.role(event) == "load" and not event.parent and event.unit == "us"]
    return average(added(parts)) if parts else None


def timing_of(event: OpSamples, role: Role, wholes: Mapping[str, Total]) -> OpTiming:
    known = statistics_of(event)
    whole = wholes[event.unit].statistics.avg if event.unit in wholes and event.phase == "execute" else 0
    return OpTiming(
        id=event.id,
        parent=event.parent,
        phase=event.phase,
        name=event.name,
        op_types=event.op_types,
        unit=event.unit,
        p10=known.p10,
        p50=known.p50,
        p90=known.p90,
        avg=known.avg,
        min=known.min,
        max=known.max,
        delegated=event.delegated,
        backend=event.backend,
        share=known.avg / whole if whole else None,
        role=role,
        count=known.count,
        aliases=event.aliases,
    )


def merged(ops: Sequence[OpSamples], name: str) -> OpSamples:
    """Ops of one unit as one row, with what they have in common."""
    backends, parents = {op.backend for op in ops}, {op.parent for op in ops}
    return dataclasses.replace(
        added(ops),
        id=ops[0].id,
        name=name,
        op_types=tuple(dict.fromkeys(op_type for op in ops for op_type in op.op_types)),
        parent=parents.pop() if len(parents) == 1 else None,
        delegated=all(op.delegated for op in ops),
        backend=backends.pop() if len(backends) == 1 else None,
        aliases=ops[0].aliases if len(ops) == 1 else (),
    )


def groups(tree: Tree, by: str, wholes: Mapping[str, Total]) -> tuple[OpTiming, ...]:
    if by == "op":
        return ()
    rows = []
    for unit, ops in grouped(tree.ops, lambda op: op.unit).items():
        members = grouped(ops, type_of if by == "type" else backend_of)
        together = [dataclasses.replace(merged(group, name), id=f"{name} ({unit})") for name, group in members.items()]
        rows += sorted((timing_of(event, "op", wholes) for event in together), key=lambda row: -row.avg)
    return tuple(rows)


def partitions(tree: Tree) -> tuple[Partition, ...]:
    def place(op: OpSamples) -> tuple[str | None, bool, str, str | None]:
        return op.backend, op.delegated, op.unit, op.parent if op.delegated else None

    runs = ((key, list(ops)) for key, ops in itertools.groupby(filter(_is_placed, tree.ops), place))
    return tuple(Partition(key[0], key[1], len(ops), sum(map(average, ops)), key[2]) for key, ops in runs)


def _is_placed(op: OpSamples) -> bool:
    """False for a runtime's own bookkeeping, which it reports among the ops."""
    return bool(op.backend or op.delegated)


def fallbacks(
    tree: Tree, placement: Sequence[Mapping[str, Any]] | None, accelerator_requested: bool
) -> tuple[Fallback, ...] | None:
    """The ops that an accelerator left to the CPU. None where nothing shows whether one was asked for."""
    if placement is not None:
        return tuple(Fallback(op["name"], op["op_type"]) for op in placement if op["fallback"])
    if not any(map(_is_placed, tree.ops)) or not (accelerator_requested or any(op.delegated for op in tree.ops)):
        return None
    return tuple(Fallback(op.name, type_of(op)) for op in tree.ops if _is_placed(op) and not op.delegated)
