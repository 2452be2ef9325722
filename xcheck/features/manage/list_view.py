"""Experiments as a table: with the usual columns, or with the settings in which they differ."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from xcheck.recording import secrets
from xcheck.recording.settings import context_of, settings_of
from xcheck.records.experiment import SCORE_LABELS, Experiment, ExperimentList, main_metrics
from xcheck.reports.document import Document, Paragraph, Table
from xcheck.reports.words import MISSING, minute, number, percent, shorten

_SETTING_WIDTH = 40


class ListColumn(NamedTuple):
    title: str
    cells: Sequence[str]
    field: str | None = None  # by which `--sort` gives its order
    is_figure: bool = False


def without_secrets(result: ExperimentList) -> ExperimentList:
    return dataclasses.replace(result, experiments=tuple(map(secrets.without_secrets, result)))


def document(result: ExperimentList) -> Document:
    return [table(columns(result)) if len(result) else Paragraph("No experiments.")]


def table(shown: Sequence[ListColumn]) -> Table:
    rows = list(zip(*(column.cells for column in shown)))
    figures = [place for place, column in enumerate(shown) if column.is_figure]
    return Table([column.title for column in shown], rows, right_aligned=figures)


def columns(result: ExperimentList) -> list[ListColumn]:
    rows = result.to_rows()

    def plain(field: str) -> ListColumn:
        return ListColumn(field, [row[field] or MISSING for row in rows], field)

    frames = ListColumn("frames", [f"{each.frames:,}" for each in result], "frames", is_figure=True)
    usual = [plain("status"), frames, plain("model"), plain("runtime"), plain("precision")]
    setup = [*_if_varied(usual[:2]), *_settings(result)] if result.differing else usual
    scores = [
        ListColumn(SCORE_LABELS[metric], [percent(row.get(metric)) for row in rows], metric, is_figure=True)
        for metric in main_metrics(each.metrics for each in result)
    ]
    tags = ListColumn("tags", [row["tags"] for row in rows], "tag")
    return [
        ListColumn("name", [title_of(each) for each in result], "series"),
        ListColumn("id", [each.id[:8] for each in result]),
        *setup,
        *scores,
        ListColumn("ms", [number(row["p50_ms"]) for row in rows], "p50_ms", is_figure=True),
        plain("verdict"),
        ListColumn("created (UTC)", [minute(each.created) for each in result], "created"),
        *(_if_varied([tags]) if result.differing else [tags]),
    ]


def title_of(experiment: Experiment) -> str:
    """One whose name has moved on goes by that of its series, in parentheses."""
    return experiment.name or (f"({experiment.series})" if experiment.series else MISSING)


def _settings(result: ExperimentList) -> list[ListColumn]:
    sides = [settings_of(each, shows_defaults=True) | context_of(each) for each in result]
    return [
        ListColumn(name, [shorten(side.get(name) or MISSING, _SETTING_WIDTH) for side in sides])
        for name in dict.fromkeys(name for side in sides for name in side)
        if len({side.get(name) for side in sides}) > 1
    ]


def _if_varied(shown: Sequence[ListColumn]) -> list[ListColumn]:
    return [column for column in shown if len(set(column.cells)) > 1]
