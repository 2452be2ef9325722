"""Which output of B stands for which output of A."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xcheck.records.criteria import Criteria
from xcheck.records.errors import InputError, did_you_mean, some
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import TensorSpec, plain_name
from xcheck.tasks.judge import Findings

OutputPair = tuple[TensorSpec, TensorSpec]


@dataclass
class Pairing:
    pairs: list[OutputPair] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def without_leading_ones(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    """Runtimes and dumps differ in whether they keep a batch axis."""
    return next((tuple(shape[axis:]) for axis, size in enumerate(shape) if size != 1), ())


# Tried in turn. A key pairs two outputs only if no other unpaired output, on either side, has it too.
_KEYS: tuple[Callable[[TensorSpec], object], ...] = (
    lambda spec: spec.name,
    lambda spec: plain_name(spec.name),
    lambda spec: without_leading_ones(spec.shape),
    lambda spec: math.prod(size or 0 for size in spec.shape),
    lambda _: "the last one left",
)


def pair_outputs(a: Experiment, b: Experiment, criteria: Criteria, known: Mapping[str, str] | None = None) -> Pairing:
    left_a, left_b = {spec.name: spec for spec in a.outputs}, {spec.name: spec for spec in b.outputs}
    for name in criteria.outputs:
        _require(name, left_a, a, "--outputs")
    partners: dict[str, TensorSpec] = {}
    for name_a, name_b in {**(known or {}), **dict(criteria.pair)}.items():
        _require(name_a, left_a, a, "--pair")
        _require(name_b, left_b, b, "--pair")
        del left_a[name_a]
        partners[name_a] = left_b.pop(name_b)
    declared = set(partners)
    for key in _KEYS:
        keys_a, keys_b = ([key(spec) for spec in left.values()] for left in (left_a, left_b))
        names_b = dict(zip(keys_b, left_b))
        for name, value in zip(list(left_a), keys_a):
            if keys_a.count(value) == keys_b.count(value) == 1:
                del left_a[name]
                partners[name] = left_b.pop(names_b[value])
    wanted = [spec for spec in a.outputs if not criteria.outputs or spec.name in criteria.outputs]
    pairing = Pairing([(spec, partners[spec.name]) for spec in wanted if spec.name in partners])
    pairing.only_in_b = [] if criteria.outputs else list(left_b)
    renamed = [f"{x.name} with {y.name}" for x, y in pairing.pairs if x.name != y.name and x.name not in declared]
    if renamed and len(a.outputs) > 1:
        pairing.notes.append(f"Outputs of other names were paired: {some(renamed)}.")
    if missing := [spec.name for spec in wanted if spec.name not in partners]:
        pairing.only_in_a = missing
        cure = f" If it is one of {some(left_b)}, say which with --pair {missing[0]}=NAME." if left_b else ""
        pairing.failures.append(f"The output {some(missing)} is missing from {b.label}.{cure}")
    return pairing


def pair_full_outputs(a: Experiment, b: Experiment, criteria: Criteria, findings: Findings) -> list[OutputPair]:
    """The pairs whose values can be compared. Whatever stands in the way goes into `findings`."""
    pairing = pair_outputs(a, b, criteria)
    findings.failures += pairing.failures
    findings.notes += pairing.notes
    if pairing.only_in_b and not pairing.failures:
        findings.doubts.append(
            f"The output {some(pairing.only_in_b)} of {b.label} went unchecked, since {a.label} lacks it. "
            f"If it does not matter, add --outputs {','.join(spec.name for spec in a.outputs)}."
        )
    if unkept := [side.label for side in (a, b) if not side.has_outputs]:
        findings.doubts.append(
            f"The outputs went unchecked, since {unkept[0]} holds only its best classes. "
            "Record it again with --keep full, or compare with --task classification."
        )
        return []
    return pairing.pairs


def _require(name: str, outputs: dict[str, TensorSpec], experiment: Experiment, flag: str) -> None:
    if name not in outputs:
        raise InputError(
            f"{flag} names {name}, and {experiment.label} has no such output left to pair."
            f"{did_you_mean(name, outputs)} Its outputs are: {some((spec.name for spec in experiment.outputs), 10)}."
        )


def usable_pairs(
    pairs: list[OutputPair], can_read: Callable[[TensorSpec], bool], what: str, findings: Findings
) -> list[OutputPair]:
    """The pairs whose reference holds `what`. The others go unchecked, which is a doubt."""
    usable = [pair for pair in pairs if can_read(pair[0])]
    others = some(f"{spec.name} ({spec})" for spec, _ in pairs if not can_read(spec))
    if others and not usable:
        raise InputError(f"There are no {what} in {others}. Choose another --task, or record with --postprocess.")
    if others:
        findings.doubts.append(
            f"There are no {what} in {others}, which went unchecked. Check every output with --task tensor, "
            f"or choose with --outputs {','.join(spec.name for spec, _ in usable)}."
        )
    return usable
