"""`demo`: two healthy ports and a broken one, from files that come with xcheck."""

import dataclasses
import itertools
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xcheck
from xcheck import samples
from xcheck.recording import secrets
from xcheck.records.errors import InputError, quietly
from xcheck.records.experiment import ExperimentList, PathLike
from xcheck.records.result import Result
from xcheck.reports import document_of
from xcheck.reports.document import Commands, Document, Headline, Paragraph, Table
from xcheck.samples.drawing import write_images

_IMAGES = 300
_MARKER = ".xcheck-demo"
_TAG = "demo"
# Name, model, and preprocessing where it is not the reference's.
_PORTS = (
    ("tflite", "float.tflite", None),
    ("int8", "int8.tflite", None),
    ("int8-onnx", "int8.onnx", None),
    ("bgr", "int8.tflite", "unit,channels=bgr"),
)


@dataclass(frozen=True)
class DemoStep:
    purpose: str
    command: str
    result: Result


@dataclass(frozen=True)
class Demo(Result):
    repo: str
    runs: tuple[str, ...]  # the commands that recorded the experiments
    experiments: ExperimentList
    steps: tuple[DemoStep, ...]
    report: str

    def to_dict(self) -> dict[str, Any]:
        steps = [
            {"purpose": step.purpose, "command": step.command, "result": step.result.to_dict()} for step in self.steps
        ]
        return super().to_dict() | {"experiments": self.experiments.to_dict()["experiments"], "steps": steps}


def demo(folder: PathLike = "xcheck-demo") -> Demo:
    """Fill `folder` with a model, images and a repo of its own, then check healthy ports and a broken one."""
    home = Path(folder)
    repo, report = home / "xcheck.db", home / "report.html"
    _furnish(home)
    with quietly():
        if repo.exists():
            xcheck.rm(*xcheck.list(_TAG, repo=repo), repo=repo)
        runs = [_run(home, "reference", "float.onnx", "unit"), *(_run(home, *port) for port in _PORTS)]

    def command(*words: str) -> str:
        return shlex.join(["xcheck", *words, "--repo", str(repo)])

    with quietly():
        sound, broken = (xcheck.verify("reference", port, show=100, repo=repo) for port in ("int8", "bgr"))
    if broken.retry:
        xcheck.tag(broken.retry.experiment, add=_TAG, repo=repo)
    steps = (
        DemoStep("Is the int8 port as near as a sound one would be?", command("verify", "reference", "int8"), sound),
        DemoStep(
            "The same int8 model, with a mistake in its preprocessing.", command("verify", "reference", "bgr"), broken
        ),
        DemoStep(
            "A threshold of your own: the float TFLite port must match the ONNX reference on every frame.",
            command("compare", "reference", "tflite", "--delta", "0.01"),
            xcheck.compare("reference", "tflite", delta=0.01, repo=repo),
        ),
    )
    report.write_text(xcheck.render(broken, "html"), encoding="utf-8")
    return Demo(str(repo), tuple(runs), xcheck.list(_TAG, repo=repo), steps, str(report.absolute()))


def _furnish(home: Path) -> None:
    if home.exists() and not (home / _MARKER).exists() and (home.is_file() or any(home.iterdir())):
        raise InputError(f"{home} exists and is not the demo's, so it was left alone. Name another with --folder.")
    home.mkdir(parents=True, exist_ok=True)
    (home / _MARKER).touch()
    for name in samples.MODEL_NAMES:
        shutil.copyfile(samples.model_path(name), home / name)
    write_images(home / "images", _IMAGES)


def _run(home: Path, name: str, model: str, preprocess: str | None) -> str:
    """Records one experiment, and returns the command that would do it again."""
    data, like = (str(home / "images"), None) if name == "reference" else (None, "reference")
    repo = home / "xcheck.db"
    xcheck.run(home / model, data, like=like, preprocess=preprocess, name=name, replace=True, tags=_TAG, repo=repo)
    flags = {"--data": data, "--like": like, "--preprocess": preprocess, "--name": name}
    words = [word for flag, value in flags.items() if value for word in (flag, value)]
    return shlex.join(["xcheck", "run", str(home / model), *words, "--replace", "--repo", str(repo)])


def without_secrets(demo: Demo) -> Demo:
    experiments = tuple(map(secrets.without_secrets, demo.experiments))
    return dataclasses.replace(demo, experiments=dataclasses.replace(demo.experiments, experiments=experiments))


def document(result: Demo) -> Document:
    return [
        Headline("A small image classifier and four ports of it, run on 300 drawings"),
        Commands(result.runs, "Recorded with"),
        *document_of(result.experiments),
        *(block for number, step in enumerate(result.steps, 1) for block in _step(number, step)),
        Paragraph(f"The frames that broke, in pictures: {result.report}"),
    ]


def _step(number: int, step: DemoStep) -> Document:
    headline, *rest = document_of(step.result)
    reasons = itertools.takewhile(lambda block: not isinstance(block, Table | Commands), rest)
    return [Paragraph(f"{number}. {step.purpose}"), Commands([step.command], "Run"), headline, *reasons]
