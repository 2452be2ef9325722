"""Which ops of one profile stand for which ops of another, across fusion and renaming."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from xcheck.numerics.timings import family, is_partition, name_keys
from xcheck.records.timing import OpSamples

UNKNOWN = "unknown"


@dataclass(frozen=True)
class OpPair:
    a: tuple[OpSamples, ...]
    b: tuple[OpSamples, ...]
    paired_by: str | None  # None where a side is empty


def type_of(op: OpSamples) -> str:
    """A fused op counts under its first type."""
    return op.op_types[0] if op.op_types else UNKNOWN


def backend_of(op: OpSamples) -> str:
    return op.backend or UNKNOWN


def grouped(ops: Iterable[OpSamples], key: Callable[[OpSamples], str]) -> dict[str, list[OpSamples]]:
    groups = defaultdict(list)
    for op in ops:
        groups[key(op)].append(op)
    return dict(groups)


def pair_ops(a: Sequence[OpSamples], b: Sequence[OpSamples]) -> list[OpPair]:
    """Every op is in exactly one pair. The surest evidence goes first, and each step works on what is left."""
    pairs: list[OpPair] = []
    for step in (_by_shared_names, _by_repeated_names, _by_type, _by_partition):
        found = step(a, b)
        taken_a, taken_b = {op.id for p in found for op in p.a}, {op.id for p in found for op in p.b}
        a, b = [op for op in a if op.id not in taken_a], [op for op in b if op.id not in taken_b]
        pairs += found
    return [*pairs, *(OpPair((op,), (), None) for op in a), *(OpPair((), (op,), None) for op in b)]


def pair_groups(a: Sequence[OpSamples], b: Sequence[OpSamples], by: str) -> list[OpPair]:
    """All the ops of each type, or of each back end."""
    key = backend_of if by == "backend" else _family_of
    groups_a, groups_b = grouped(a, key), grouped(b, key)
    sides = [(tuple(groups_a.get(name, ())), tuple(groups_b.get(name, ()))) for name in groups_a | groups_b]
    return [OpPair(ours, theirs, by if ours and theirs else None) for ours, theirs in sides]


def _family_of(op: OpSamples) -> str:
    return family(type_of(op))


def _sole_holders(ops: Sequence[OpSamples]) -> dict[str, int]:
    """For each name that only one op mentions, that op's index."""
    holders = defaultdict(list)
    for index, op in enumerate(ops):
        for key in name_keys(op):
            holders[key].append(index)
    return {key: indices[0] for key, indices in holders.items() if len(indices) == 1}


def _by_shared_names(a: Sequence[OpSamples], b: Sequence[OpSamples]) -> list[OpPair]:
    """Ops that are linked through names form one pair, so a fused op gathers all of its parts."""
    ops, leaders = [*a, *b], list(range(len(a) + len(b)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    in_a, in_b = _sole_holders(a), _sole_holders(b)
    links = [(in_a[key], len(a) + in_b[key]) for key in in_a.keys() & in_b.keys()]
    for one, other in (*links, *_partition_links(ops, len(a), links)):
        leaders[leader(other)] = leader(one)
    linked = defaultdict(list)
    for index in range(len(ops)):
        linked[leader(index)].append(index)
    return [
        OpPair(tuple(ops[i] for i in indices if i < len(a)), tuple(ops[i] for i in indices if i >= len(a)), "name")
        for indices in linked.values()
        if len(indices) > 1
    ]


def _partition_links(
    ops: Sequence[OpSamples], first_of_b: int, links: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """A partition is named after its last op, and also stands for the unmatched ops that run just before that one."""
    matched = {index for link in links for index in link}
    for partition, last in (*links, *(link[::-1] for link in links)):
        if is_partition(ops[partition]) and not is_partition(ops[last]):
            for index in range(last - 1, (first_of_b if last >= first_of_b else 0) - 1, -1):
                if index in matched:
                    break
                yield partition, index


def _by_partition(a: Sequence[OpSamples], b: Sequence[OpSamples]) -> list[OpPair]:
    """Partitions that hide their ops stand for whatever the other side has left."""
    ours, theirs = tuple(filter(is_partition, a)), tuple(filter(is_partition, b))
    return [OpPair(ours or tuple(a), theirs or tuple(b), "partition")] if a and b and (ours or theirs) else []


def _by_repeated_names(a: Sequence[OpSamples], b: Sequence[OpSamples]) -> list[OpPair]:
    groups_b = grouped(b, lambda op: op.name)
    return [
        OpPair((ours,), (theirs,), "order")
        for name, group in grouped(a, lambda op: op.name).items()
        if len(group) == len(groups_b.get(name, ()))
        for ours, theirs in zip(group, groups_b[name])
    ]


def _by_type(a: Sequence[OpSamples], b: Sequence[OpSamples]) -> list[OpPair]:
    """In order where both sides have as many of a type; else all of them against all of them."""
    pairs = []
    for pair in pair_groups([op for op in a if op.op_types], [op for op in b if op.op_types], "type"):
        if len(pair.a) == len(pair.b):
            pairs += [OpPair((ours,), (theirs,), "order") for ours, theirs in zip(pair.a, pair.b)]
        elif pair.paired_by:
            pairs.append(pair)
    return pairs
