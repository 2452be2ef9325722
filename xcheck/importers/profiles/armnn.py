"""Arm NN's JSON profile, as ExecuteNetwork -e prints it among its log lines."""

import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xcheck.formats.text import read_text
from xcheck.importers.profiles.base import MICROSECONDS, SKIP, ProfileImporter, head
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_NESTING
from xcheck.records.timing import OpSamples

_START = re.compile(r'\{\s*"ArmNN"\s*:')
_WORKLOAD = re.compile(r"(Ref|Neon|Cl|GpuFsa|TosaRef|EthosN|Npu)(\w+?)(?:Workload)?_Execute")
_BACKENDS = {"Ref": "CpuRef", "Neon": "CpuAcc", "Cl": "GpuAcc", "EthosN": "EthosNAcc"}
_CPU_BACKENDS = ("CpuAcc", "CpuRef")


class _Members(list[tuple[str, Any]]):
    """An object that keeps its repeated keys: the old form names each layer by its type alone."""

    def get(self, key: str) -> Any:
        return next((value for name, value in self if _bare(name) == key), None)

    def objects(self) -> Iterator[tuple[str, "_Members"]]:
        return ((_bare(name), value) for name, value in self if isinstance(value, _Members))


def _bare(key: str) -> str:
    return re.sub(r"_#\d+$", "", key)


class ArmNNImporter(ProfileImporter):
    """Per-op timings in Arm NN's JSON profile, old or new."""

    options = (SKIP,)

    @classmethod
    def detect(cls, path: Path) -> bool:
        return bool(re.search(r'\{\s*"armnn"\s*:\s*\{', head(path)))

    def events(self) -> list[OpSamples]:
        root = self._root()
        self._layer_names = dict(_layer_names(root))
        self._events: list[OpSamples] = []
        for name, members in root.objects():
            if name.endswith("_measurements"):
                phase = "execute" if name == "inference_measurements" else "load"
                self._add(OpSamples("", name, (), phase=phase), members, depth=0)
        backends = {event.backend for event in self._events if event.backend}
        wanted = backends - set(_CPU_BACKENDS) or backends & {"CpuAcc"}
        return [dataclasses.replace(event, delegated=event.backend in wanted) for event in self._events]

    def _root(self) -> _Members:
        text = read_text(self.path)
        start = _START.search(text)
        if start is None:
            raise InputError(f"{self.path} holds no Arm NN profile. Run ExecuteNetwork with -e, and save its output.")
        try:
            document = json.JSONDecoder(object_pairs_hook=_Members, strict=False).raw_decode(text, start.start())[0]
        except (ValueError, RecursionError) as error:
            raise self.broken(f"its JSON is not whole ({error})") from None
        if not isinstance(root := document.get("ArmNN"), _Members):
            raise self.broken("ArmNN holds no measurements")
        if _START.search(text, start.end()):
            self.notes.append("The file holds several profiles, and this is its first.")
        return root

    def _add(self, event: OpSamples, members: _Members, depth: int) -> None:
        """The new form has an event's time in its `Wall clock time`, and the old one in the event itself."""
        clock = members.get("Wall clock time") or members
        if not isinstance(clock, _Members) or depth > MAX_NESTING // 2:
            raise self.broken(f"{event.name} is not an event")
        if clock.get("raw") is not None:
            event = dataclasses.replace(event, id=str(len(self._events)), samples=self._samples(event.name, clock))
            if workload := _WORKLOAD.match(event.name):
                event = dataclasses.replace(
                    event,
                    name=self._layer_names.get(str(members.get("GUID"))) or event.name,
                    op_types=(workload[2],),
                    backend=_BACKENDS.get(workload[1], workload[1]),
                )
            self._events.append(event)
        within_op = event.detail or bool(event.op_types) or event.name.endswith("_Execute")
        for name, child in members.objects():
            if not name.startswith("Wall clock time"):
                inner = OpSamples("", name, (), phase=event.phase, parent=event.id or event.parent)
                self._add(dataclasses.replace(inner, detail=within_op or "KernelTimer" in name), child, depth + 1)

    def _samples(self, name: str, measurement: _Members) -> tuple[float, ...]:
        raw, unit = measurement.get("raw"), str(measurement.get("unit"))
        if not isinstance(raw, list) or not raw or unit not in MICROSECONDS:
            raise self.broken(f"{name} has no times in a known unit")
        return tuple(self.duration(value, name) * MICROSECONDS[unit] for value in raw)


def _layer_names(root: _Members) -> Iterator[tuple[str, str]]:
    """With --output-network-details, the name that each workload's GUID stands for."""
    for block, members in root.objects():
        if not block.startswith("layer_details"):
            continue
        for _, layer in members.objects():
            if layer.get("GUID") is not None and isinstance(layer.get("Name"), str):
                yield str(layer.get("GUID")), layer.get("Name")
