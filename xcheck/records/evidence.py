"""What a verdict rests on: gates, and what a task shows of its frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xcheck.records.experiment import Accuracy
from xcheck.records.result import Verdict

GateStatus = Literal["pass", "fail", "inconclusive", "waived"]
Bound = Literal["min", "max"]
SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Prediction:
    index: int  # the class, after any offset
    name: str | None
    probability: float | None


@dataclass(frozen=True)
class FrameEvidence:
    """What a judge shows of one frame: top-k lists, or lines of text with the figures behind them."""

    a: tuple[Prediction, ...] = ()
    b: tuple[Prediction, ...] = ()
    lines: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Gate:
    """One rule of the verdict. `bound` says whether `limit` is the value's `max` or its `min`."""

    name: str
    status: GateStatus
    value: float | None
    limit: float
    bound: Bound
    detail: str  # a sentence, which is a reason of the verdict unless the gate passes
    frames_needed: int | None = None
    subjects: tuple[str, ...] = field(default=(), repr=False)  # what `value` counts, where it matters which

    def waived(self, reason: str) -> "Gate":
        """A waiver excuses a known result, so it does nothing for a gate that has none."""
        if self.status == "pass" or self.value is None:
            return self
        return replace(self, status="waived", detail=f"{self.detail} Waived: {reason}")


def verdict_of(statuses: Iterable[GateStatus]) -> Verdict:
    found = set(statuses)
    if "fail" in found:
        return "fail"
    return "inconclusive" if "inconclusive" in found else "pass"


@dataclass(frozen=True)
class ClassChange:
    """Of the frames labeled with this class (without labels: those that A puts in it), how many each side gives it."""

    index: int
    name: str | None
    frames: int
    a: int
    b: int


@dataclass(frozen=True)
class PairedStatistics:
    """Intervals and bounds are at 95%. Those on accuracy are None without labels."""

    changed: int  # frames whose first class differs
    changed_rate: float
    changed_rate_upper: float
    accuracy_change: float | None
    accuracy_change_interval: tuple[float, float] | None
    only_a_correct: int | None
    only_b_correct: int | None
    mcnemar_p: float | None
    hardest_hit: tuple[ClassChange, ...]


@dataclass(frozen=True)
class ScoreChange:
    """Two sides' scores against ground truth, as fractions, over the frames that have some."""

    metric: str
    label: str  # the metric as people write it
    reference: float
    port: float
    low: float  # the 95% paired interval of the port's score minus the reference's
    high: float
    frames: int
    p: float  # how often chance alone gives such a change, either way
    test: str  # what gave `p`

    @property
    def is_beyond_chance(self) -> bool:
        return self.p < SIGNIFICANCE

    @property
    def is_loss(self) -> bool:
        return self.port < self.reference and self.is_beyond_chance

    @property
    def reading(self) -> str:
        return f"{'beyond' if self.is_beyond_chance else 'within'} chance ({self.test} p = {self.p:.2g})"


@dataclass(frozen=True)
class BaselineScore:
    """How good the accepted port is itself."""

    name: str
    accuracy: Accuracy
    measure: str
    distance: float  # its mean from the reference
    unrelated: float | None  # the mean between different frames of the reference
    metrics: dict[str, float] = field(default_factory=dict)  # its scores against ground truth
