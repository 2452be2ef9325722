"""How far apart two runs are, as a yardstick for other runs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from xcheck.records.result import Result
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Scale:
    """What a distance means. The floors are the noise that the outputs' precision allows by itself."""

    measure: str
    floor: float
    extreme_floor: float = 0.0
    bias_floor: float = 0.0
    ceiling: float | None = None  # the largest value that `extreme` can take
    last_resort: bool = False  # judged only where no other distance exists
    slices: tuple[tuple[str, int, int], ...] = ()  # runs of the per-slice figures: a noun, a first number, a count
    extreme_measure: str = "a distance"  # what `extreme` is, as in "the frame has ... of 0.3"
    unlike_slices: bool = False  # they may differ in size by far, so each one's distance is judged too


@dataclass(frozen=True)
class Noise:
    """One output's distance from the reference. Per-frame arrays follow the reference's frames; NaN is unknown."""

    scale: Scale
    typical: Array  # per frame: the distance that is averaged
    extreme: Array  # per frame: a distance on which a garbage frame stands out; empty if there is none
    bias: Array  # per class or slice: the mean signed difference
    bias_error: Array  # its standard error
    spread: Array  # the mean absolute difference
    counts: dict[str, int] = field(default_factory=dict)  # of rare events, over all frames


@dataclass(frozen=True)
class Configuration:
    changes: dict[str, Any]  # to the runtime's options; none for a plain repeat
    distances: dict[str, float]  # the mean, per output
    changed_classes: int | None
    skipped: str | None = None


@dataclass(frozen=True)
class Calibration(Result):
    view: ClassVar[str] = "calibration"

    experiment: str
    frames: int
    task: str
    mask: str | None
    configurations: tuple[Configuration, ...]
    noise: dict[str, float]  # per output: the mean distance of the noisiest configuration, or the floor
    at_floor: bool
    envelope: dict[str, Noise] = field(repr=False, compare=False)
    next_steps: tuple[str, ...] = ()

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {"configuration": " ".join(f"{key}={value}" for key, value in run.changes.items()) or "repeat"}
            | {f"distance {name}": value for name, value in run.distances.items()}
            | {"changed_classes": run.changed_classes, "skipped": run.skipped}
            for run in self.configurations
        ]
