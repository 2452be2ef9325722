"""onnxruntime's Chrome trace, folded event by event into one series of samples per node. A worker loads this."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from xcheck.records.errors import InputError
from xcheck.records.timing import OpSamples

EVENT_CAP = 1_000_000  # where onnxruntime stops recording, without a word
_WHOLE_RUN = "model_run"
_KERNEL_SUFFIX = "_kernel_time"
_CPU = "CPUExecutionProvider"
_RUN_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
_MOST_NODES = 100_000
_MOST_SAMPLES = 4 * EVENT_CAP  # counting the zeros of nodes that some inferences did not reach


@dataclass(eq=False)
class _Node:
    op: OpSamples
    samples: array[float] = field(default_factory=lambda: array("d"))

    def add(self, run: int, duration: float) -> None:
        self.pad(run + 1)
        self.samples[run] += duration  # a node in a loop runs more than once

    def pad(self, runs: int) -> None:
        self.samples.extend([0.0] * (runs - len(self.samples)))


class _Trace:
    def __init__(self, source: str) -> None:
        self._source = source
        self._nodes: dict[tuple[str, str], _Node] = {}
        self._ids = {_WHOLE_RUN}
        self._loads: list[OpSamples] = []
        self._runs = array("d")
        self._pending: list[tuple[_Node, float, float, Any]] = []  # node, start, duration, thread
        self._has_kernels = False  # whether the last of them has its device's time by now

    def add(self, event: Any) -> None:
        category, name = event.get("cat"), event.get("name", "")
        if category == "Node" and name.endswith(_KERNEL_SUFFIX):
            self._add_node(name[: -len(_KERNEL_SUFFIX)], event)
        elif category == "Kernel":
            self._add_kernel(event)
        elif category == "Session" and name == _WHOLE_RUN:
            self._end_run(_duration(event), event.get("tid"))
        elif category == "Session" and name.startswith(("model_loading", "session_initialization")):
            self._loads.append(OpSamples(self._new_id(name), name, (_duration(event),), phase="load"))

    def _new_id(self, name: str) -> str:
        if len(self._ids) > _MOST_NODES:
            raise InputError(f"{self._source} holds more than the limit of {_MOST_NODES:,} nodes. Profile one model.")
        identifier = f"{name} #{len(self._ids)}" if name in self._ids else name
        self._ids.add(identifier)
        return identifier

    def _add_node(self, name: str, event: Any) -> None:
        facts = event.get("args", {})
        key = (name, facts.get("node_index", facts.get("graph_index")))
        node = self._nodes.get(key)
        if node is None:
            provider, op_type = str(facts.get("provider") or ""), str(facts.get("op_name") or "")
            op = OpSamples(self._new_id(name), name, (), (op_type,) if op_type else (), parent=_WHOLE_RUN)
            op = replace(op, delegated=provider not in ("", _CPU), backend=provider or None)
            node = self._nodes[key] = _Node(op)
        start, thread = float(event.get("ts", 0)), event.get("tid")
        if node.op.op_types and node.op.op_types[0] in _RUN_SUBGRAPHS:
            self._adopt(node, start, thread)
        self._pending.append((node, start, _duration(event), thread))
        self._has_kernels = False

    def _add_kernel(self, event: Any) -> None:
        """A GPU's kernels follow the node that launched them. Its own event timed only the launch."""
        if not self._pending:
            return
        node, start, duration, thread = self._pending[-1]
        facts = event.get("args", {})
        is_its_own = facts.get("parent_name") in (None, node.op.name + _KERNEL_SUFFIX)
        if is_its_own and facts.get("op_name") in node.op.op_types:
            self._pending[-1] = (node, start, _duration(event) + (duration if self._has_kernels else 0), thread)
            self._has_kernels = True

    def _adopt(self, parent: _Node, start: float, thread: Any) -> None:
        """An event is written when it ends, so the nodes of a subgraph come just before the node that ran it."""
        for child, child_start, _, child_thread in reversed(self._pending):
            if child_thread == thread and child_start <= start:
                break
            if child_thread == thread and child is not parent and child.op.parent == _WHOLE_RUN:
                child.op = replace(child.op, parent=parent.op.id)

    def _end_run(self, duration: float, thread: Any) -> None:
        # One inference may spread its nodes over threads. One node on two threads means two inferences at once.
        own = {node for node, _, _, other in self._pending if other == thread}
        overlaps = any(node in own for node, _, _, other in self._pending if other != thread)
        ended, self._pending = self._pending, []
        for entry in ended:
            if overlaps and entry[3] != thread:
                self._pending.append(entry)
            else:
                entry[0].add(len(self._runs), entry[2])
        self._runs.append(duration)
        if len(self._runs) * len(self._nodes) > _MOST_SAMPLES:
            raise InputError(f"{self._source} holds inferences that share few nodes. Record one model per trace.")

    def finish(self) -> list[OpSamples]:
        if self._pending:
            raise InputError(
                f"{self._source} stops in the middle of an inference: it was cut, or hit onnxruntime's cap on events. "
                "Profile fewer inferences, and call end_profiling()."
            )
        if not self._nodes:
            raise InputError(f"{self._source} holds no node's timing. Run the model before calling end_profiling().")
        for node in self._nodes.values():
            node.pad(len(self._runs))
        ops = [replace(node.op, samples=tuple(node.samples)) for node in self._nodes.values()]
        return [*self._loads, OpSamples(_WHOLE_RUN, _WHOLE_RUN, tuple(self._runs)), *ops]


def _duration(event: Any) -> float:
    duration = float(event["dur"])
    if not 0 <= duration < 1e18:
        raise ValueError(duration)
    return duration


def read_ops(events: Iterable[Any], source: str) -> list[OpSamples]:
    """The loading events, the whole inference and each node, with one sample per inference."""
    trace = _Trace(source)
    for number, event in enumerate(events, 1):
        if number >= EVENT_CAP:
            raise InputError(
                f"{source} hit onnxruntime's cap of {EVENT_CAP:,} events, so later inferences are missing from it. "
                "Profile fewer inferences."
            )
        try:
            trace.add(event)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"{source} is corrupt: event {number:,} has no valid name and duration. Record the trace again."
            ) from None
    return trace.finish()
