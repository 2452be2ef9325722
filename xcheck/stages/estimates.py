"""What a compiler for an NPU says of its result: the cycles that it expects, and the ops that it leaves to the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from xcheck.records.errors import InputError, counted, some
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples
from xcheck.stages.base import Facts, Options

FALLBACK = Option("fallback", "Accept a result that leaves ops to the CPU.", bool, True)


def placement_of(table: Sequence[OpSamples]) -> list[dict[str, Any]]:
    """As `Runtime.placement` gives it."""
    return [
        {"name": op.name, "op_type": op.op_types[0], "backend": op.backend, "fallback": not op.delegated}
        for op in table
        if op.backend
    ]


def estimate_facts(table: Sequence[OpSamples], options: Options, reasons: Mapping[str, str] | None = None) -> Facts:
    """For a stage that declares `FALLBACK`. `reasons` are the compiler's, by the op's name."""
    ops = placement_of(table)
    left = [
        {"op_type": op["op_type"], "name": op["name"], "reason": (reasons or {}).get(op["name"])}
        for op in ops
        if op["fallback"]
    ]
    if left and not options["fallback"]:
        kinds = some(f"{count} {kind}" for kind, count in Counter(op["op_type"] for op in left).most_common())
        why = next((f" Of {op['op_type']} it says: {op['reason']}." for op in left if op["reason"]), "")
        raise InputError(
            f"The compiler left {len(left):,} of {counted(len(ops), 'op')} to the CPU: {kinds}.{why} "
            "Replace those ops in the model, or drop --no-fallback."
        )
    cycles = sum(op.statistics.avg if op.statistics else op.samples[0] for op in table)
    return {"estimated_npu_cycles": round(cycles), "npu_ops": len(ops) - len(left), "cpu_ops": left}
