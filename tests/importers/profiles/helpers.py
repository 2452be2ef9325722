"""Small profiles, written as their tools write them."""

import json
import struct
from pathlib import Path

import xcheck


def imported(text, name="profile", suffix=".txt", **options):
    """The report of a file with that content."""
    path = Path(name + suffix)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return xcheck.profile(xcheck.import_results(path, name=name, **options))


def named(report, name):
    return next(op for op in report.ops if name in op.name)


def ops_of(report):
    return [op for op in report.ops if op.role == "op"]


def trace_events(nodes, overhead=10):
    """`nodes` maps a name to its type, its duration in each inference and, optionally, its provider."""
    events, clock = [{"cat": "Session", "name": "session_initialization", "ts": 0, "dur": 900}], 1000
    for run in range(len(next(iter(nodes.values()))[1])):
        start = clock
        for name, (op_type, durations, *provider) in nodes.items():
            facts = {"op_name": op_type, "provider": provider[0] if provider else "CPUExecutionProvider"}
            node = {"cat": "Node", "name": f"{name}_kernel_time", "ts": clock + 1, "dur": durations[run]}
            events.append(node | {"args": facts})
            clock += durations[run]
        clock += overhead
        events.append({"cat": "Session", "name": "model_run", "ts": start, "dur": clock - start})
    return events


def trace(nodes):
    return json.dumps(trace_events(nodes))


def etdump(blocks, size_prefixed=True):
    """Blocks of events (name, instruction, start, end, is_delegated), built by the flatbuffers package."""
    import flatbuffers

    builder = flatbuffers.Builder()

    def table(slot, offset):
        builder.StartObject(4)
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def vector(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def event(name, instruction, start, end, is_delegated=False):
        text = builder.CreateString(name)
        builder.StartObject(8)
        builder.PrependUOffsetTRelativeSlot(4 if is_delegated else 0, text, 0)
        builder.PrependInt32Slot(2, instruction, -1)
        builder.PrependUint64Slot(6, start, 0)
        builder.PrependUint64Slot(7, end, 0)
        return table(0, builder.EndObject())

    runs = [table(3, vector([event(*fields) for fields in block])) for block in blocks]
    builder.Finish(table(1, vector(runs)), b"ED00")
    data = bytes(builder.Output())
    return struct.pack("<I", len(data)) + data if size_prefixed else data
