"""Sets aside the outputs that a task cannot read."""

from collections.abc import Callable

from xcheck.checks.judge import Findings
from xcheck.checks.pairing import OutputPair
from xcheck.records.errors import InputError, some
from xcheck.records.tensors import TensorSpec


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
