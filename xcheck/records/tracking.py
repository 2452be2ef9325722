"""What follows a port over time: notes, saved verdicts, and the points of a series."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from xcheck.records.result import Verdict


@dataclass(frozen=True)
class Note:
    text: str
    created: str
    accepts: bool = False  # any regression that its experiment lies in


@dataclass(frozen=True)
class SavedVerdict:
    """A verdict on a port, kept with the port."""

    verdict: Verdict
    command: str  # that gave it: verify, sweep or compare
    created: str = ""
    reference_id: str | None = None  # unknown for a sweep's verdict of format 1, which has no gates either
    reference: str | None = None  # what it was called then
    reasons: tuple[str, ...] = ()
    gates: tuple[dict[str, Any], ...] = ()  # as in the JSON of `compare`
    flagged: int | None = None
    distance: float | None = None  # the mean over frames of `measure`
    measure: str | None = None
    yardstick: str | None = None
    cause: str | None = None
    key: str | None = None  # a sweep's hash of all that the verdict rests on


class StoredPoint(NamedTuple):
    """The little that a history needs of each of its many experiments."""

    id: str
    name: str | None
    series: str
    created: str
    status: Literal["running", "complete", "interrupted", "failed"]
    frames: int
    scores: dict[str, float]
    latency_ms: float | None
    size_bytes: int | None
    machine: str | None
    verdict: Verdict | None  # the last one saved, as are the next two
    distance: float | None
    measure: str | None
    accepted_by: str | None  # the text of a note
