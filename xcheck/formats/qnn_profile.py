"""The rows of a QNN profile as events. The importer and the runtime each read the CSV."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from xcheck.records.timing import OpSamples

_UNITS = {"US": "us", "CYCLES": "cycles"}
_WHOLE_RUN, _RPC = "NetRun (execute) time", "RPC (execute) time"
# Each of these encloses the next, and the last one that a file has encloses its ops.
_LAYERS = (
    _WHOLE_RUN,
    "QNN (execute) time",
    _RPC,
    "QNN accelerator (execute) time",
    "Accelerator (execute) time",
    "Accelerator (execute) time (cycles)",
    "Accelerator (critical path execute) time (cycles)",
)
_LOAD_MESSAGES = ("INIT", "COMPOSE GRAPHS", "FINALIZE")


def read_events(
    rows: Iterable[tuple[int, Mapping[str, str]]], duration: Callable[[str, str], float]
) -> list[OpSamples]:
    """From numbered rows, with cells by the lower-case letters of their headings. Empty without per-op rows.

    `duration` reads a cell, given where it is. Raises ValueError for rows that do not make whole inferences.
    """
    events: dict[str, OpSamples] = {}
    samples: dict[str, list[float]] = {}
    siblings: Counter[str] = Counter()  # ops of one inference may share a name
    phase = "execute"
    for number, row in rows:
        level = row.get("eventlevel", "").upper()
        if not re.fullmatch(r"ROOT|(SUB-)+EVENT", level):
            raise ValueError(f"line {number} lacks some of its cells")
        if level.startswith("SUB-SUB-"):  # linting's remarks on an op, whose time is the op's own
            continue
        event = _describe(row, phase)
        if level == "ROOT":
            siblings.clear()
            phase = event.phase if event else phase
        if event is not None:
            siblings[event.id] += 1
            identifier = event.id if siblings[event.id] == 1 else f"{event.id} #{siblings[event.id]}"
            events.setdefault(identifier, dataclasses.replace(event, id=identifier))
            samples.setdefault(identifier, []).append(duration(row.get("time", ""), f"line {number}"))
    if not any(event.delegated for event in events.values()):
        return []
    return _nested([dataclasses.replace(e, samples=tuple(samples[e.id])) for e in events.values()])


def _nested(events: list[OpSamples]) -> list[OpSamples]:
    if len({len(e.samples) for e in events if e.delegated or e.id in _LAYERS}) > 1:
        raise ValueError("its ops did not all run equally often, as when it stops early or mixes several graphs")
    ids = {event.id for event in events}
    layers = [layer for layer in _LAYERS if layer in ids]
    if layers[:1] == [_RPC]:
        raise ValueError("it stops before the end of its first inference")
    runs = [dataclasses.replace(e, parent=_parent(e, layers)) for e in events if e.phase == "execute"]
    return [*_nested_loads([event for event in events if event.phase == "load"]), *runs]


def _parent(event: OpSamples, layers: list[str]) -> str | None:
    if event.id in layers:
        around = layers[: layers.index(event.id)]
    elif event.detail and "acquire" in event.name:  # power and memory are acquired before the accelerator's own time
        around = [layer for layer in layers if not layer.startswith("Accelerator")]
    else:
        around = [layer for layer in layers if event.unit == "cycles" or not layer.endswith("(cycles)")]
    return around[-1] if around else None


def _describe(row: Mapping[str, str], phase_above: str) -> OpSamples | None:
    """None for what is not a duration, and for unloading."""
    message, name = row.get("message", "").upper(), row.get("eventidentifier", "")
    unit, is_root = _UNITS.get(row.get("unitofmeasurement", "").upper()), row["eventlevel"].upper() == "ROOT"
    if unit is None or message == "DE-INIT" or "(deinit)" in name.lower():
        return None
    is_own = row.get("timingsource", "").upper() == "NETRUN" and is_root
    is_load = message in _LOAD_MESSAGES or re.search(r"\((finalize|load binary|init)\)", name)
    if is_load or (not is_root and message != "NODE" and phase_above == "load"):
        name = f"NetRun ({message.lower()}) time" if is_own else name
        is_whole = is_root and message in _LOAD_MESSAGES and name.startswith(("NetRun", "QNN ("))
        return OpSamples(f"{message}: {name}", name, (), unit=unit, phase="load", detail=not is_whole)
    if is_root:
        name = _WHOLE_RUN if is_own and message == "EXECUTE" else name
        return OpSamples(name, name, (), unit=unit, detail=name not in _LAYERS)
    if message not in ("NODE", "EXECUTE"):
        return OpSamples(name, name, (), unit=unit, detail=True)
    sources = tuple(source for source in re.split(r"[;,|]\s*", row.get("onnxsourceops", "")) if source)
    return OpSamples(name, name, (), unit=unit, delegated=True, backend="QNN", aliases=sources)


def _nested_loads(events: list[OpSamples]) -> list[OpSamples]:
    """Where qnn-net-run timed the loading itself, the back end's figures repeat that time."""
    wholes = [e for e in events if e.name.startswith("NetRun")] or [e for e in events if not e.detail]
    if not wholes:
        return events
    by_message = {event.id.partition(":")[0]: event.id for event in wholes}
    longest = max(wholes, key=lambda event: sum(event.samples)).id
    return [
        event
        if event in wholes
        else dataclasses.replace(event, detail=True, parent=by_message.get(event.id.partition(":")[0], longest))
        for event in events
    ]
