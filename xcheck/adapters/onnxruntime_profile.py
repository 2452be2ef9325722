"""Per-op timings from onnxruntime's own profiler, in a session of their own."""

from __future__ import annotations

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from xcheck.formats.onnxruntime_trace import read_ops
from xcheck.records.tensors import Tensors
from xcheck.records.timing import OpSamples


def profile(runtime: Any, feeds: list[Tensors], warmup: int, runs: int) -> list[OpSamples]:
    with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
        settings = runtime.session_options()
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(folder) / "trace")
        session = runtime.open_session(settings)
        try:
            for run in range(warmup + runs):
                session.run(None, feeds[run % len(feeds)])
        finally:
            trace = Path(session.end_profiling())
        with trace.open(encoding="utf-8", errors="replace") as lines:
            ops = read_ops((_event(line) for line in lines if line.startswith("{")), "onnxruntime's trace")
    return [replace(op, samples=op.samples[warmup:]) if op.phase == "execute" else op for op in ops]


def _event(line: str) -> Any:
    """onnxruntime writes one event per line. It does not escape a node's name, which may hold a quote."""
    before, mark, rest = line.partition('"name" :"')
    name, end, after = rest.partition('","args"')
    try:
        return json.loads(line.rstrip(",\n"), strict=False)
    except ValueError:
        return json.loads(f"{before}{mark}{json.dumps(name)[1:-1]}{end}{after}".rstrip(",\n"), strict=False)
