"""A task that xcheck has never heard of needs its own code and a registration, and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xcheck
from xcheck.records.evidence import FrameEvidence
from xcheck.reports import FORMATS
from xcheck.tasks import TASKS
from xcheck.tasks.judge import Block, Judge
from xcheck.tasks.task import Criterion, Metric, Task


class HeadingJudge(Judge):
    kinds = ("turn",)
    measure = "degrees"

    def prepare(self):
        self.threshold = self.tolerance("degrees", 1.0)
        self.findings.tolerances = {"degrees": self.threshold}
        self._largest = 0.0

    def _turns(self, in_a, in_b):
        difference = self.b.output("heading", in_b) - self.a.output("heading", in_a)
        return np.abs((difference + 180) % 360 - 180)

    def judge(self, in_a, in_b):
        turns = self._turns(in_a, in_b)
        self._largest = max(self._largest, float(turns.max()))
        return Block({"turn": turns > self.threshold}, turns, {})

    def conclude(self):
        self.findings.outputs["heading"] = {"largest_turn": self._largest}

    def evidence(self, in_a, in_b):
        return [FrameEvidence(lines=(f"turned by {turn:g} degrees",)) for turn in self._turns(in_a, in_b)]


class Heading(Task):
    name = "heading"
    content = "values"
    criteria = (Criterion("degrees", "how far a heading may turn", highest=180, decides=("turn",)),)
    metrics = (Metric("largest_turn"),)

    def judge(self):
        return HeadingJudge


@pytest.fixture(autouse=True)
def _headings(monkeypatch):
    monkeypatch.setitem(TASKS, "heading", Heading())
    for name, headings in {"a": [359.75, 90, 180], "b": [0.25, 93, 180]}.items():
        with xcheck.record(name, task="heading") as recorder:
            for frame, heading in enumerate(headings):
                recorder.log(frame, {"heading": np.float32(heading)})


def test_its_criterion_is_a_keyword():
    result = xcheck.compare("a", "b")
    assert (result.task, result.verdict, result.frames["turn"]) == ("heading", "fail", 1)
    assert xcheck.compare("a", "b", degrees=3).verdict == "pass"
    assert xcheck.compare("a", "b", degrees=0.25).frames["turn"] == 2
    with pytest.raises(xcheck.InputError, match="--degrees must be between 0 and 180"):
        xcheck.compare("a", "b", degrees=200)


def test_its_name_and_its_criterion_reach_the_command_line():
    """In a process of its own, since flags are made as the commands load."""
    program = (
        "from tests.tasks.test_new_task import TASKS, Heading; TASKS['heading'] = Heading();"
        "from xcheck.cli.main import main; main()"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", program, "compare", "a", "b", "--task", "heading", "--degrees", "3"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stderr


@pytest.mark.parametrize(("limit", "status"), [(2.5, "fail"), (3.5, "pass")])
def test_a_policy_sets_its_criterion_and_gates_its_metric(limit, status):
    result = xcheck.compare("a", "b", policy={"degrees": 5, "gates": {"max_largest_turn": limit}})
    (gate,) = (gate for gate in result.gates if "largest_turn" in gate.name)
    assert (result.verdict, gate.status, gate.value) == (status, status, 3)


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "trace"])
def test_every_report_shows_its_evidence(format):
    report = xcheck.render(xcheck.compare("a", "b"), format)
    assert "turned by 3 degrees" in report
    if format == "json":
        assert json.loads(report)["outputs"]["heading"]["largest_turn"] == 3
