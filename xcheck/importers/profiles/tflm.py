"""What TFLite Micro's MicroProfiler prints on a board: Log(), LogCsv() or LogTicksPerTagCsv()."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xcheck.formats.text import stream_lines, without_terminal_codes
from xcheck.importers.profiles.base import MICROSECONDS, SKIP, ProfileImporter, head
from xcheck.numerics.timings import is_partition
from xcheck.records.errors import InputError, counted, some
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples

_GAP = r'"? *[,;\t|] *"?'
_TAG = r"(?<![\w:-])(?P<tag>[A-Za-z][\w:-]*)"
_TICKS = r"(?P<ticks>-?\d{1,12})"
# Each form's heading and row, the most detailed first. A console may put anything before them.
_FORMS = {
    "text": ("", rf"{_TAG} took {_TICKS} ticks \((?P<ms>-?\d{{1,12}}) ms\)"),
    "events": (f"event{_GAP}tag{_GAP}ticks", rf'(?<![\w.])\d+{_GAP}{_TAG}{_GAP}{_TICKS}"?(?: *[,;\t|]|$)'),
    "tags": (f"unique tag{_GAP}total ticks", rf'(?<!number of ){_TAG}{_GAP}{_TICKS}[",;\t]*$'),
}
_NO_OP = re.compile(r"::|invoke|inference|initialize|allocate", re.IGNORECASE)  # an application's own events
_CALLS_SUBGRAPHS = ("WHILE", "IF", "CALL_ONCE")  # the ops inside are events too
_UNFINISHED = (-1, 2**32 - 1)


class _Tick(NamedTuple):
    line: int
    tag: str
    ticks: int
    milliseconds: int | None


class TflmProfileImporter(ProfileImporter):
    """Per-op ticks that TFLite Micro's profiler printed, as text or CSV."""

    options = (
        Option("tick", "The unit of the board's timer.", default="cycles", choices=(*MICROSECONDS, "cycles")),
        Option("ops", "Events in one inference, where the log does not show it.", int, minimum=1),
        SKIP,
    )
    shows_cpu_ops = True
    priority = -22  # a capture that also holds results is read for those

    @classmethod
    def detect(cls, path: Path) -> bool:
        return bool(
            re.search("|".join(heading or r" took -?\d+ ticks \(" for heading, _ in _FORMS.values()), head(path))
        )

    def events(self) -> list[OpSamples]:
        form, blocks = next(((form, found) for form in _FORMS if (found := list(self._blocks(form)))), ("", []))
        if not blocks:
            raise InputError(f"{self.path} holds no op that MicroProfiler timed. Call its Log() after Invoke().")
        runs = self._inferences(_without_repeats(blocks))
        events = [event for run in runs for event in run]
        if bad := next((event for event in events if event.ticks < 0 or event.ticks in _UNFINISHED), None):
            raise self.broken(f"line {bad.line} has {bad.ticks} ticks, from an event that never ended or overflowed")
        if not any(event.ticks for event in events):
            raise InputError(f"Every op in {self.path} took 0 ticks. Implement GetCurrentTimeTicks() for the board.")
        if form == "tags":
            self.notes.append("Each row is the sum of all ops of one type, since the profiler's last ClearEvents().")
        if self.settings["tick"] == "cycles":
            self.notes.append(f"Cycles are ticks of the board's timer. {_clock(events)}")
        return [self._op(number, column) for number, column in enumerate(zip(*runs))]

    def _blocks(self, form: str) -> Iterator[list[_Tick]]:
        """The ops of each run of rows that no other line interrupts."""
        heading, row = (re.compile(pattern, re.IGNORECASE) for pattern in _FORMS[form])
        is_open, block = not heading.pattern, list[_Tick]()
        for number, raw in stream_lines(self.path):
            line = without_terminal_codes(raw).strip()
            found = row.search(line) if is_open else None
            if found and not _NO_OP.search(found["tag"]):
                milliseconds = int(found["ms"]) if form == "text" else None
                block.append(_Tick(number, found["tag"], int(found["ticks"]), milliseconds))
            elif line.strip(",;"):
                if form == "text" and not found and re.search(r"\b[A-Z][A-Z_\d]+ took\b[ \d]*(t\w*)?[ (\d]*$", line):
                    raise self.broken(f"line {number} is cut short")
                yield from [block] if block else []
                block = []
                is_open = bool(heading.search(line)) or (is_open and "total number of ticks" not in line.lower())
        yield from [block] if block else []

    def _inferences(self, blocks: list[list[_Tick]]) -> list[list[_Tick]]:
        events, size = [event for block in blocks for event in block], self.settings["ops"]
        if size is None and len(blocks) == 1:
            size = _period(_tags(events))
            if size < len(events):
                self.notes.append(f"The ops repeat, so each {size} are taken as an inference. -o ops=N says otherwise.")
        runs = [events[start : start + size] for start in range(0, len(events), size)] if size else blocks
        usual = max(Counter(map(_tags, runs)).items(), key=lambda item: (item[1], len(item[0])))[0]
        # A capture may start and stop within an inference.
        is_late = len(runs[0]) < len(usual) and _tags(runs[0]) == usual[-len(runs[0]) :]
        is_early = len(runs[-1]) < len(usual) and _tags(runs[-1]) == usual[: len(runs[-1])]
        whole = runs[is_late : len(runs) - is_early]
        # Beside a single whole one, a part may as well be that inference's own, with another line in between.
        if any(_tags(run) != usual for run in whole) or (len(whole) == 1 < len(runs) and size is None):
            raise InputError(
                f"The inferences in {self.path} have different ops: {some(dict.fromkeys(str(len(r)) for r in runs))} "
                "of them. Keep those of one model, or give the events in an inference with -o ops=N."
            )
        if len(whole) < len(runs):
            self.notes.append(f"Left out {counted(len(runs) - len(whole), 'inference')} that the capture has part of.")
        return whole

    def _op(self, number: int, column: Sequence[_Tick]) -> OpSamples:
        tag, scale = column[0].tag, MICROSECONDS.get(self.settings["tick"])
        samples = tuple(event.ticks * (scale or 1.0) for event in column)
        op = OpSamples(str(number), f"{tag}:{number}", samples, (tag,), "us" if scale else "cycles", backend="CPU")
        if is_partition(op):
            return dataclasses.replace(op, delegated=True, backend=tag)
        return dataclasses.replace(op, detail=tag in _CALLS_SUBGRAPHS)


def _tags(events: Sequence[_Tick]) -> tuple[str, ...]:
    return tuple(event.tag for event in events)


def _without_repeats(blocks: list[list[_Tick]]) -> list[list[_Tick]]:
    """Without ClearEvents(), the profiler prints all earlier events again before the new ones."""

    def is_repeated(block: list[_Tick], later: list[_Tick]) -> bool:
        return len(block) < len(later) and all(old[1:] == new[1:] for old, new in zip(block, later))

    if len(blocks) > 1 and all(map(is_repeated, blocks, blocks[1:])):
        size = len(blocks[0])
        return [blocks[-1][start : start + size] for start in range(0, len(blocks[-1]), size)]
    return blocks


def _period(tags: Sequence[str]) -> int:
    """The length of what repeats throughout. A run of one type is no repeat: that is any stack of dense layers."""
    sizes = (size for size in range(2, len(tags) // 2 + 1) if tags[size] == tags[0] and len(tags) % size == 0)
    return next((size for size in sizes if len(set(tags[:size])) > 1 and tags[size:] == tags[:-size]), len(tags))


def _clock(events: Sequence[_Tick]) -> str:
    """The printed milliseconds are rounded down, so they only bound the timer's rate."""
    timed = [(event.ticks / 1000, event.milliseconds) for event in events if event.milliseconds is not None]
    low = max((kiloticks / (abs(milliseconds) + 1) for kiloticks, milliseconds in timed), default=0)
    high = min((kiloticks / milliseconds for kiloticks, milliseconds in timed if milliseconds), default=0)
    if not 0 < low <= high:
        return "Give its rate with --clock-mhz."
    return f"By the printed milliseconds, its rate (for --clock-mhz) is from {low:.4g} to {high:.4g} MHz."
