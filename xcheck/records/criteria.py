"""The tolerances of a comparison."""

from dataclasses import dataclass, replace

from xcheck.records.errors import InputError, check_at_least, check_choice
from xcheck.records.experiment import TASKS


@dataclass(frozen=True)
class Criteria:
    """None leaves a value to the task's default. An explicit one that cannot be checked makes a pass inconclusive."""

    task: str | None = None
    delta: float | None = None
    top_k: int | None = None
    tie: float | None = None
    flag: tuple[str, ...] = ()  # the kinds that flag a frame; empty for all
    atol: float | None = None
    rtol: float | None = None
    steps: float | None = None
    iou: float | None = None
    min_score: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    mask: str | None = None
    outputs: tuple[str, ...] = ()  # A's outputs to compare; empty for all
    pair: tuple[tuple[str, str], ...] = ()  # an output of A, and B's name for it

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("--task", self.task, TASKS)
        check_at_least("--top-k", self.top_k, 1)
        for name in ("delta", "tie", "atol", "rtol", "steps", "iou", "min_score", "min_agreement", "min_cosine"):
            flag, value = f"--{name.replace('_', '-')}", getattr(self, name)
            check_at_least(flag, value, 0)
            if name.startswith(("iou", "min_")) and value is not None and value > 1:
                raise InputError(f"{flag} must be between 0 and 1, not {value}.")

    def for_other_port(self) -> "Criteria":
        """Without what is particular to B: its outputs' names and quantization."""
        return replace(self, pair=(), steps=None)

    def scope(self, recorded_task: str) -> list[str]:
        """The options that a calibration and the comparisons against it must share, as words of a command."""
        task = ["--task", self.task] if self.task and self.task != recorded_task else []
        return task + (["--mask", self.mask] if self.mask else [])
