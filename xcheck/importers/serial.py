"""A serial or logcat capture, with one vector per matching line."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from xcheck.formats.files import open_binary
from xcheck.formats.text import stream_lines, without_terminal_codes
from xcheck.importers.base import Importer
from xcheck.importers.frame_files import first_number
from xcheck.importers.frames import FIRST, GAPS, ImportedFrame, batched, check_no_gaps
from xcheck.importers.printed import split_numbers, to_number, with_decimal_points
from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array

_MARK = "m-results-"
_DEFAULT_PATTERN = _MARK + r"\[(?P<values>[^\[\]]*)\]"
_VALUES_GROUPS = ("values", "vector", "scores", "data", "output")
_FRAME_GROUPS = ("frame", "index", "number", "n", "id")
_SEARCHED_BYTES = 2**24


class SerialImporter(Importer):
    """A serial or logcat capture with a vector on each matching line, by default m-results-[0.1,0.9]."""

    aliases = ("logcat",)
    options = (
        Option(
            "pattern", "A regular expression with the group (?P<values>...), and perhaps (?P<frame>...).", harmless=True
        ),
        FIRST,
        GAPS,
    )
    priority = -20
    implied_by = "pattern"

    @classmethod
    def detect(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        with open_binary(path) as file:  # a capture may hold any bytes, and without its NULs UTF-16 reads as ASCII
            return _MARK.encode() in file.read(_SEARCHED_BYTES).replace(b"\0", b"")

    def batches(self) -> Iterator[FrameBatch]:
        self.outputs.bind(["output"])
        self.printed["output"].is_rounded = True
        return batched(self._frames(_compile(self.settings["pattern"] or _DEFAULT_PATTERN)), self.path)

    def _frames(self, pattern: re.Pattern[str]) -> Iterator[ImportedFrame]:
        frame_group, values_group = _groups(pattern)
        first = self._check_numbers(pattern, frame_group, values_group) if frame_group else 0
        seen: set[str] = set()
        expected: tuple[int, int] | None = None
        for line, match in self._matches(pattern):
            frame = (match[frame_group] or "").strip() if frame_group else str(len(seen))
            name = self.context.name(int(frame) - first) if _is_number(frame) else self.context.named(frame)
            if name not in seen:
                seen.add(name)
                values = self.printed["output"].parse(_words(match, values_group), f"{self.path} line {line}")
                expected = expected or (line, len(values))
                self._check_length(values, line, expected)
                yield ImportedFrame(name, {"output": values})
        if not seen:
            raise InputError(
                f"No line of {self.path} matches {pattern.pattern}. Describe the lines with -o pattern=..."
            )
        if not frame_group and self.context.names and len(seen) < len(self.context.names):
            warn("If a line was lost, the frames after it have the wrong names. A pattern can capture their numbers.")

    def _matches(self, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
        for number, raw_line in stream_lines(self.path):
            line = without_terminal_codes(raw_line)
            matches = list(pattern.finditer(line))
            if not self.settings["pattern"] and line.count(_MARK) > len(matches):
                raise InputError(f"{self.path} line {number} has a result that is cut short. Capture it again.")
            yield from ((number, match) for match in matches)

    def _check_numbers(self, pattern: re.Pattern[str], frame_group: int, values_group: int) -> int:
        """Reports lost and repeated lines, and returns the number of the first frame."""
        lines: dict[int | str, tuple[int, int]] = {}
        repeated = []
        for line, match in self._matches(pattern):
            text = (match[frame_group] or "").strip()
            frame = int(text) if _is_number(text) else text
            numbers = np.array([to_number(word) for word in _words(match, values_group)], np.float64)
            digest = xxhash.xxh3_64_intdigest(numbers.tobytes())
            if frame in lines:
                if lines[frame][1] != digest:
                    raise InputError(
                        f"{self.path} repeats frame {frame} on lines {lines[frame][0]} and {line}, and they disagree. "
                        "If the device restarted, keep one run of the capture."
                    )
                repeated.append(frame)
            lines.setdefault(frame, (line, digest))
        if repeated:
            warn(f"{self.path} has repeated lines for frame {some(repeated)}, with the same values. Each counts once.")
        counters = sorted(frame for frame in lines if isinstance(frame, int))
        first = first_number(counters, self) if counters else 0
        check_no_gaps(counters, first, "the line of frame {}", self.path, self.settings["gaps"])
        return first

    def _check_length(self, values: Array, line: int, expected: tuple[int, int]) -> None:
        if self.outputs.varies("output") or 0 < len(values) == expected[1]:
            return
        other = f", and line {expected[0]} holds {expected[1]:,}" if line != expected[0] else ""
        raise InputError(
            f"{self.path} line {line} holds {counted(len(values), 'value')}{other}. Characters were lost, or the "
            "logger cuts long lines: capture it again."
        )


def _words(match: re.Match[str], group: int) -> list[str]:
    return split_numbers(with_decimal_points(match[group] or ""))


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))  # as other languages name a group
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"-o pattern={pattern} is not a regular expression ({error}). Correct it.") from None


def _groups(pattern: re.Pattern[str]) -> tuple[int | None, int]:
    """Of the frame and of the values. Without names, the values are last."""
    named = pattern.groupindex
    frame = next((named[name] for name in _FRAME_GROUPS if name in named), None)
    others = [group for group in range(1, pattern.groups + 1) if group != frame]
    values = next((named[name] for name in _VALUES_GROUPS if name in named), None)
    if values is None and not 1 <= len(others) <= pattern.groups <= 2:
        raise InputError(f"-o pattern={pattern.pattern} needs a group around the numbers: (?P<values>...).")
    if values is None and len(others) == 2:
        return others[0], others[1]
    return frame, values or others[0]
