"""ExecuTorch's ETDump, a FlatBuffer, read without torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xcheck.formats.flatbuffer import FlatTable
from xcheck.records.errors import InputError
from xcheck.records.timing import OpSamples

IDENTIFIER = b"ED00"
WHOLE_RUN, DELEGATE_CALL, OPERATOR_CALL = "Method::execute", "DELEGATE_CALL", "OPERATOR_CALL"
_LOAD_EVENTS = ("Method::init", "Program::load", "Program::load_method")
_KERNEL_PREFIX = "native_call_"
_LONGEST_NAME = 4096


@dataclass(frozen=True)
class Event:
    name: str
    chain: int
    instruction: int
    delegated: bool
    start: int
    end: int


def is_etdump(head: bytes) -> bool:
    return IDENTIFIER in (head[4:8], head[8:12])


def read_blocks(data: bytes, source: str = "The data") -> Iterator[list[Event]]:
    """The profiling events of each block, in the order in which they ended."""
    if not is_etdump(data):
        raise InputError(f"{source} is not an ETDump: it lacks the mark ED00. Name the .etdp that the runtime wrote.")
    has_size = data[4:8] != IDENTIFIER
    try:
        if has_size and (size := int.from_bytes(data[:4], "little") + 4) > len(data):
            raise ValueError(f"it holds {len(data):,} of its {size:,} bytes")
        for block in FlatTable(data, 4 if has_size else 0).elements(1):
            tables = (event.table(0) for event in block.elements(3))
            yield [_event(table) for table in tables if table]
    except ValueError as error:
        raise InputError(f"{source} is a cut or corrupt ETDump: {error}. Copy it from the device again.") from None


def _event(table: FlatTable) -> Event:
    debug_number, debug_name = table.scalar(3, "i", -1), table.text(4)
    event = Event(
        name=table.text(0) or debug_name or f"delegate op {debug_number}",
        chain=table.scalar(1, "i"),
        instruction=table.scalar(2, "i", -1),
        delegated=bool(debug_name) or debug_number != -1,
        start=table.scalar(6, "Q"),
        end=table.scalar(7, "Q"),
    )
    if len(event.name) > _LONGEST_NAME or len(debug_name) > _LONGEST_NAME:
        raise ValueError(f"a name is longer than {_LONGEST_NAME:,} characters")
    if event.end < event.start:
        raise ValueError(f"the event {event.name!r} ends before it starts")
    return event


def read_ops(data: bytes, source: str = "The data", tick_us: float | None = 1e-3) -> list[OpSamples]:
    """Every event, with one sample per inference. A tick lasts `tick_us` microseconds, or is a cycle if None."""
    ops: dict[str, OpSamples] = {}
    samples: dict[str, dict[int, float]] = {}
    runs = 0
    for number, block in enumerate(read_blocks(data, source)):
        whole_runs = sum(event.name == WHOLE_RUN for event in block)
        if not whole_runs and any(event.name in (DELEGATE_CALL, OPERATOR_CALL) for event in block):
            raise InputError(f"{source} holds an inference that did not finish. Record it again.")
        run = runs
        for op in _block_ops(block, tick_us, is_load=not whole_runs):
            ops.setdefault(op.id, op)
            by_run, key = samples.setdefault(op.id, {}), run if op.phase == "execute" else number
            by_run[key] = by_run.get(key, 0.0) + op.samples[0]  # an op in a loop runs more than once
            run += op.name == WHOLE_RUN
        runs += whole_runs
    if not runs:
        raise InputError(f"{source} holds no timed inference. Build the runtime with its event tracer, and run once.")
    if runs * len(ops) > max(len(data), 10**6):
        raise InputError(f"{source} holds inferences that share few events. Record one method per ETDump.")
    return with_bare_calls_placed(
        [
            replace(op, samples=tuple(samples[op.id].get(run, 0.0) for run in range(runs)))
            if op.phase == "execute"
            else replace(op, samples=tuple(samples[op.id].values()))
            for op in ops.values()
        ]
    )


def with_bare_calls_placed(ops: Sequence[OpSamples]) -> list[OpSamples]:
    """A call whose insides were not timed is itself the op, on a delegate or on the CPU."""
    parents = {op.parent for op in ops if not op.detail}
    places = {DELEGATE_CALL: True, OPERATOR_CALL: False}
    return [
        replace(op, delegated=places[op.name], backend=op.backend or (None if places[op.name] else "CPU"))
        if op.name in places and op.id not in parents
        else op
        for op in ops
    ]


def _block_ops(block: Sequence[Event], tick_us: float | None, is_load: bool) -> Iterator[OpSamples]:
    calls = {(e.chain, e.instruction): _identify(e) for e in block if e.name in (DELEGATE_CALL, OPERATOR_CALL)}
    loader = next((_identify(event) for event in block if event.name == "Program::load_method"), None)
    for event in block:
        op = describe(_identify(event), event.name, event.delegated)
        if op is None:
            continue
        if is_load or op.phase == "load":
            op = replace(op, phase="load", parent=loader if event.name == "Method::init" else None)
        elif event.name != WHOLE_RUN:
            call = calls.get((event.chain, event.instruction), WHOLE_RUN)
            op = replace(op, parent=WHOLE_RUN if call == op.id else call)
        ticks = float(event.end - event.start)
        if op.unit == "cycles" or event.name.endswith("(us)"):  # Qualcomm's back end logs values, not times
            yield replace(op, samples=(ticks,))
        else:
            yield replace(op, samples=(ticks * (tick_us or 1),), unit="us" if tick_us else "cycles")


def _identify(event: Event) -> str:
    if event.name == WHOLE_RUN or event.name in _LOAD_EVENTS:
        return event.name
    return f"{event.chain}.{event.instruction}:{event.name}"


def describe(identifier: str, name: str, delegated: bool) -> OpSamples | None:
    """What an event's name alone tells, without samples. None for a counter that is not a duration."""
    if name.endswith(("(count)", "(bytes)", "(backend)")):
        return None
    is_kernel = name.startswith(_KERNEL_PREFIX)
    if is_kernel:
        op_type = name[len(_KERNEL_PREFIX) :].partition(".")[0]
    else:
        found = re.match(r"([A-Za-z ]+) \([A-Z]", name) or re.match(r"aten_(\w+?)_(?:default|tensor|dim|int)", name)
        op_type = found[1] if found and delegated else ""
    return OpSamples(
        identifier,
        name,
        (),
        op_types=(op_type,) if op_type else (),
        unit="cycles" if name.endswith("(cycles)") else "us",
        phase="load" if name in _LOAD_EVENTS else "execute",
        delegated=delegated,
        backend="CPU" if is_kernel else None,
        detail=delegated and "OpId" not in name and name.endswith(("(us)", "time (cycles)")),
    )
