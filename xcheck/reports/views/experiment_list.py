"""Experiments, one to a row."""

from xcheck.records.experiment import ExperimentList
from xcheck.reports.document import Document, Paragraph, Table
from xcheck.reports.words import MISSING, number, percent
from xcheck.workflows.sharing import secrets


def without_secrets(result: ExperimentList) -> ExperimentList:
    return ExperimentList(tuple(map(secrets.without_secrets, result)))


def document(experiments: ExperimentList) -> Document:
    rows = [
        (
            experiment.name or MISSING,
            experiment.id[:8],
            experiment.status,
            f"{experiment.frames:,}",
            experiment.provenance.runtime,
            percent(experiment.accuracy.top1),
            number(experiment.latency_ms.p50 if experiment.latency_ms else None),
            experiment.created[:16].replace("T", " "),
            ",".join(experiment.tags),
        )
        for experiment in experiments
    ]
    header = ("name", "id", "status", "frames", "runtime", "top-1", "ms", "created (UTC)", "tags")
    return [Table(header, rows, right_aligned=(3, 5, 6)) if rows else Paragraph("No experiments.")]
