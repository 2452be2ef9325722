"""The demo as a short story: each command, and the heart of its answer."""

import dataclasses

from xcheck.records.demo import Demo, Step
from xcheck.reports import document_of
from xcheck.reports.document import Bullets, Commands, Document, Headline, Paragraph
from xcheck.workflows.sharing import secrets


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


def _step(number: int, step: Step) -> Document:
    headline, *rest = document_of(step.result)
    reasons = [block for block in rest[:2] if isinstance(block, Bullets | Paragraph)]
    return [Paragraph(f"{number}. {step.purpose}"), Commands([step.command], "Run"), headline, *reasons]
