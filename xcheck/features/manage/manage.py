"""`list`, `show`, `tag` and `rm`."""

from xcheck.recording import secrets
from xcheck.records.errors import InputError, check_text, warn
from xcheck.records.experiment import (
    SCORE_LABELS,
    Experiment,
    ExperimentList,
    ExperimentRef,
    PathLike,
    Tags,
    main_metrics,
)
from xcheck.records.options import as_list
from xcheck.reports.document import Document, Paragraph, Table
from xcheck.reports.words import MISSING, number, percent
from xcheck.store.connection import locate
from xcheck.store.repo import Repo


def list(tags: Tags = None, *, repo: PathLike | None = None) -> ExperimentList:
    """The experiments that carry all of `tags`, oldest first."""
    if not locate(repo).exists():
        warn(f"There is no repo at {locate(repo)} yet.")
        return ExperimentList(())
    with Repo(repo) as store:
        return ExperimentList(tuple(store.experiments(as_list(tags))))


def show(experiment: ExperimentRef, *, repo: PathLike | None = None) -> Experiment:
    """One experiment, by name, by 8 or more characters of its id, or by `tags:a,b`."""
    with Repo(repo) as store:
        return store.find(experiment)


def tag(
    experiment: ExperimentRef, *, add: Tags = None, remove: Tags = None, repo: PathLike | None = None
) -> Experiment:
    """Add and remove tags. Returns the experiment as it now stands."""
    added, removed = as_list(add), as_list(remove)
    for text in (*added, *removed):
        check_text("The tag", text)
    with Repo(repo, write=bool(added or removed)) as store:
        found = store.find(experiment)
        if absent := [text for text in removed if text not in found.tags]:
            warn(f"{found.label} has no tag {', '.join(absent)}.")
        if added or removed:
            store.retag(found, added, removed)
        return store.find(found)


def rm(*experiments: ExperimentRef, repo: PathLike | None = None) -> ExperimentList:
    """Remove all of these experiments or, if one cannot be, none. Returns what was removed."""
    with Repo(repo, write=True) as store:
        found = {experiment.id: experiment for experiment in map(store.find, experiments)}
        for experiment in found.values():
            if experiment.status == "running":
                raise InputError(f"{experiment.label} is still being written. Stop that process, then remove it.")
        store.remove(found.values())
        return ExperimentList(tuple(found.values()))


def without_secrets(result: ExperimentList) -> ExperimentList:
    return ExperimentList(tuple(map(secrets.without_secrets, result)))


def document(experiments: ExperimentList) -> Document:
    metrics = main_metrics(experiment.metrics for experiment in experiments)
    rows = [
        (
            experiment.name or MISSING,
            experiment.id[:8],
            experiment.status,
            f"{experiment.frames:,}",
            experiment.provenance.runtime,
            *(percent(experiment.metrics.get(metric)) for metric in metrics),
            number(experiment.latency_ms.p50 if experiment.latency_ms else None),
            experiment.created[:16].replace("T", " "),
            ",".join(experiment.tags),
        )
        for experiment in experiments
    ]
    header = (
        "name",
        "id",
        "status",
        "frames",
        "runtime",
        *map(SCORE_LABELS.__getitem__, metrics),
        "ms",
        "created (UTC)",
        "tags",
    )
    return [
        Table(header, rows, right_aligned=(3, *range(5, 6 + len(metrics)))) if rows else Paragraph("No experiments.")
    ]
