"""The Chrome trace that onnxruntime writes when profiling is enabled."""

import re
from pathlib import Path

from xcheck.formats.json_stream import array_items
from xcheck.formats.onnxruntime_trace import read_ops
from xcheck.importers.profiles.base import SKIP, ProfileImporter, head
from xcheck.records.limits import MAX_LINE_LENGTH
from xcheck.records.timing import OpSamples


class OnnxRuntimeTraceImporter(ProfileImporter):
    """Per-op timings in onnxruntime's profiling trace."""

    options = (SKIP,)
    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        return bool(re.search(r'"cat"\s*:\s*"(session|node)"', head(path)))

    def events(self) -> list[OpSamples]:
        return read_ops(array_items(self.path, key="traceEvents", max_item=MAX_LINE_LENGTH), str(self.path))
