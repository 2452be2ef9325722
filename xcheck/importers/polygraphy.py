"""Polygraphy's --save-outputs: RunResults as JSON, whose arrays are embedded .npy files."""

import base64
import binascii
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xcheck.formats.arrays import NPY_MAGIC, parse_npy, parse_npz
from xcheck.formats.json_stream import JsonReader
from xcheck.formats.text import open_text
from xcheck.importers.base import Importer, head_text
from xcheck.importers.frames import GAPS, ImportedFrame, batched, check_no_gaps
from xcheck.records.errors import InputError, some
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Tensors


class PolygraphyImporter(Importer):
    """The outputs that `polygraphy run --save-outputs` wrote, as a file or a folder."""

    options = (
        Option("runner", "Which of several runners: its number from 0, or the start of its name.", harmless=True),
        GAPS,
    )

    @classmethod
    def detect(cls, path: Path) -> bool:
        head = head_text(path / "0000000000.json" if path.is_dir() else path, 4096)
        return head.startswith("{") and '"lst"' in head

    def batches(self) -> Iterator[FrameBatch]:
        self.has_batch_axis = True
        return batched(self._frames(), self.path)

    def _frames(self) -> Iterator[ImportedFrame]:
        if not self.path.is_dir():
            return self._numbered((self.path, item) for item in self._iterations(self.path))
        files = dict(sorted((int(path.stem), path) for path in self.path.glob("*.json") if path.stem.isdecimal()))
        check_no_gaps(list(files), 0, "{:010d}.json", self.path, self.settings["gaps"])
        return self._numbered((path, item) for path in files.values() for item in self._iterations(path))

    def _numbered(self, iterations: Iterator[tuple[Path, Any]]) -> Iterator[ImportedFrame]:
        """An iteration may hold a batch of frames. In a folder, a file's name is its iteration's number."""
        surplus = 0
        for count, (path, iteration) in enumerate(iterations):
            number = int(path.stem) if self.path.is_dir() else count
            rows = self.outputs.rows(_outputs(iteration, number, path))
            seconds = iteration.get("runtime")
            latency = seconds * 1000.0 / len(rows) if isinstance(seconds, float) else None
            for position, outputs in enumerate(rows, number + surplus):
                yield ImportedFrame(self.context.name(position), outputs, latency_ms=latency)
            surplus += len(rows) - 1

    def _iterations(self, path: Path) -> Iterator[Any]:
        runners: list[str] = []
        with open_text(path) as text:
            reader = JsonReader(text, str(path))
            for key in reader.members():
                if key != "lst":
                    reader.value()
                    continue
                for _ in reader.items():
                    yield from self._runner(reader, runners)
            reader.finish()
        if sum(self._is_chosen(*runner) for runner in enumerate(runners)) != 1 and runners:
            listed = some(f"{number} ({name})" for number, name in enumerate(runners))
            raise InputError(f"{path} holds the runners {listed}. Choose one by its number with -o runner=N.")

    def _runner(self, reader: JsonReader, runners: list[str]) -> Iterator[Any]:
        for position in reader.items():
            if position == 0:
                runners.append(str(reader.value()))
                continue
            chosen = [number for number, name in enumerate(runners) if self._is_chosen(number, name)]
            is_wanted = chosen == [len(runners) - 1]
            if is_wanted:
                self.details["runner"] = runners[-1]
            for _ in reader.items():
                iteration = reader.value()
                if is_wanted:
                    yield iteration

    def _is_chosen(self, number: int, name: str) -> bool:
        wanted = self.settings["runner"] or ""
        return str(number) == wanted if wanted.isdecimal() else name.startswith(wanted)


def _outputs(iteration: Any, number: int, path: Path) -> Tensors:
    outputs = iteration.get("outputs") if isinstance(iteration, dict) else None
    if not isinstance(outputs, dict) or not outputs:
        raise InputError(f"Iteration {number} in {path} holds no outputs. Save it with --save-outputs again.")
    return {name: _array(lazy, f"{name} of iteration {number} in {path}") for name, lazy in outputs.items()}


def _array(lazy: Any, label: str) -> Array:
    encoded = lazy.get("values", lazy) if isinstance(lazy, dict) else None
    if isinstance(encoded, dict) and "tensor" in encoded:
        raise InputError(
            f"{label} is a torch tensor, saved as a pickle, which could run code. Feed Polygraphy numpy arrays, "
            "so that it saves those."
        )
    text = encoded.get("array") if isinstance(encoded, dict) else None
    try:
        if not isinstance(text, str):
            raise ValueError("no array")
        is_plain = text.startswith((NPY_MAGIC.decode("latin-1"), "PK\x03\x04"))  # as old releases wrote it
        content = text.encode("latin-1") if is_plain else base64.b64decode(text, validate=True)
    except (ValueError, binascii.Error) as error:
        raise InputError(f"{label} is not an encoded array ({error}). Save it with --save-outputs again.") from None
    return next(iter(parse_npz(content, label).values())) if content.startswith(b"PK") else parse_npy(content, label)
