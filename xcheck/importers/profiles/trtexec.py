"""The file that TensorRT's trtexec writes for --exportProfile."""

import json
import re
from pathlib import Path
from typing import Any

from xcheck.formats.text import read_text
from xcheck.importers.profiles.base import ProfileImporter, head
from xcheck.numerics.timings import types_in_name
from xcheck.records.timing import OpSamples, Statistics

_NAME = re.compile(r'^(.{0,8}\{ "name" : ")(.*)(", "timeMs" : .*)$', re.MULTILINE)


class TrtexecProfileImporter(ProfileImporter):
    """Per-layer timings from trtexec --exportProfile."""

    @classmethod
    def detect(cls, path: Path) -> bool:
        text = head(path)
        return text.lstrip().startswith("[") and '"averagems"' in text

    def events(self) -> list[OpSamples]:
        items = self._items()
        count = next((item["count"] for item in items if "count" in item), None)
        count = None if count is None else int(self.duration(count, "the count")) or None
        return [self._layer(number, item, count) for number, item in enumerate(items) if "count" not in item]

    def _items(self) -> list[dict[str, Any]]:
        text = read_text(self.path)
        # trtexec does not escape names, so a quote or a backslash in one makes its JSON invalid.
        for attempt in (text, _NAME.sub(lambda line: line[1] + json.dumps(line[2])[1:-1] + line[3], text)):
            try:
                items = json.loads(attempt, strict=False)
            except (ValueError, RecursionError):
                continue
            if isinstance(items, list) and all(isinstance(item, dict) for item in items):
                return items
        raise self.broken("it is not a whole JSON list of layers")

    def _layer(self, number: int, item: dict[str, Any], count: int | None) -> OpSamples:
        name = item.get("name")
        if not isinstance(name, str):
            raise self.broken(f"item {number} has no name")
        median = self.duration(item["medianMs"], name) * 1000 if "medianMs" in item else None
        known = Statistics(self.duration(item.get("averageMs"), name) * 1000, p50=median, count=count)
        op_types = ("Reformat",) if name.startswith("Reformatting ") else types_in_name(name)
        return OpSamples(str(number), name, (), op_types, delegated=True, backend="TensorRT", statistics=known)
