"""What `demo` did."""

from dataclasses import dataclass
from typing import Any, ClassVar

from xcheck.records.experiment import ExperimentList
from xcheck.records.result import Result


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str
    result: Result


@dataclass(frozen=True)
class Demo(Result):
    view: ClassVar[str] = "demo"

    repo: str
    runs: tuple[str, ...]  # the commands that recorded the experiments
    experiments: ExperimentList
    steps: tuple[Step, ...]
    report: str

    def to_dict(self) -> dict[str, Any]:
        steps = [
            {"purpose": step.purpose, "command": step.command, "result": step.result.to_dict()} for step in self.steps
        ]
        return super().to_dict() | {"experiments": self.experiments.to_dict()["experiments"], "steps": steps}
