"""The list of series, and the history of one."""

import itertools
from collections.abc import Iterator

from xcheck.features.history import view
from xcheck.features.history.history import follow, with_movers
from xcheck.features.history.metrics import LATENCY, SIZE, TRENDS
from xcheck.features.history.result import LevelChange, SeriesHistory, SeriesPoint
from xcheck.features.ui.comparisons import have_profiles
from xcheck.features.ui.visit import Visit
from xcheck.records.errors import InputError
from xcheck.reports.document import Bullets, Commands, Headline, Paragraph, Table
from xcheck.reports.html.blocks import Folded, Links, Page, PageLink, Part, Row
from xcheck.reports.words import MISSING, minute

_SERIES, _NIGHTS, _POINTS = 12, 10, 200


def overview_page(visit: Visit) -> Page:
    names, start = [name for name, size in visit.store.series_sizes().items() if size > 1], visit.page_number * _SERIES
    rows = [
        row
        for name in names[start : start + _SERIES]
        for row in view.trend_rows(follow(visit.store, name), visit.link(name, "history", name=name))
    ]
    table = Table(view.TREND_HEADER, rows, right_aligned=view.TREND_FIGURES) if names else Paragraph(view.NO_SERIES)
    pager = Links(visit.pager("series", len(names), _SERIES))
    return Page("series", "", [Headline(f"{len(names):,} series"), table, pager])


def history_page(visit: Visit) -> Page:
    series = with_movers(visit.store, follow(visit.store, visit.required("name")))
    if not series.points:
        raise InputError(f"There is no series {series.name}. The page Series lists them.")
    nights = [list(changes) for _, changes in itertools.groupby(series.changes, lambda change: change.id)][-_NIGHTS:]

    def address(point: SeriesPoint, change: LevelChange | None) -> str | None:
        is_linked = change and (not visit.is_static or change.created >= nights[0][0].created)
        return _step_link(visit, change).address if change and is_linked else visit.address("experiment", id=point.id)

    state = "lies in a regression that nobody has accepted" if series.regressions else "has no open regression"
    parts: list[Part] = [Headline(f"{series.name} {state}", "fail" if series.regressions else None)]
    parts += [
        Bullets([*(f"Its {each.reason}." for each in series.regressions), *series.notes]),
        Row(view.charts(series, address)),
    ]
    parts += [part for changes in reversed(nights) for part in _night(visit, changes)]
    return Page("series", series.name, [*parts, Folded("The experiments", [_points(visit, series)])])


def _step_link(visit: Visit, change: LevelChange) -> PageLink:
    sides = {"a": change.previous, "b": change.id}
    if change.metric == LATENCY and have_profiles(visit, *sides.values()):
        return visit.link("The ops that moved", "profile", **sides)
    if change.metric in (LATENCY, SIZE):
        return visit.link("Before and after", "compare", **sides)
    return PageLink("The frames that moved", f"{visit.address('compare', **sides)}#frames")


def _night(visit: Visit, changes: list[LevelChange]) -> Iterator[Part]:
    yield Bullets(view.night_facts(changes), f"Step on {minute(changes[0].created)}")
    links = {
        (link.address or "").partition("#")[0]: link
        for link in (_step_link(visit, change) for change in reversed(changes))
    }
    yield Links([*links.values(), visit.link(f"Experiment {changes[0].id[:8]}", "experiment", id=changes[0].id)])
    yield Commands(view.night_commands(changes), "")


def _points(visit: Visit, series: SeriesHistory) -> Table:
    metrics = view.followed(series)
    rows = [
        (
            visit.link(minute(point.created), "experiment", id=point.id),
            *(TRENDS[name].words(point.metrics[name]) if name in point.metrics else MISSING for name in metrics),
            point.verdict or (MISSING if point.status == "complete" else point.status),
            point.accepted_by or "",
        )
        for point in reversed(series.points[-_POINTS:])
    ]
    header = ("created (UTC)", *(TRENDS[name].label for name in metrics), "verdict", "accepted")
    footer = f"The newest {_POINTS}." if len(series.points) > _POINTS else ""
    return Table(header, rows, footer=footer, right_aligned=range(1, 1 + len(metrics)))
