"""`history`: each series' figures over time, its steps, and whether it lies in a regression."""

import dataclasses
import fnmatch
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from xcheck.features.history.changes import Track
from xcheck.features.history.distances import DistancesFrom
from xcheck.features.history.metrics import DISTANCE, LATENCY, NONFINITE_FRAMES, SIZE, TRENDS
from xcheck.features.history.movers import Movers
from xcheck.features.history.result import History, Regression, SeriesHistory, SeriesPoint
from xcheck.recording.secrets import without_credentials
from xcheck.records.errors import InputError, counted, did_you_mean
from xcheck.records.experiment import ExperimentRef, PathLike, main_metric
from xcheck.records.tracking import StoredPoint
from xcheck.store.repo import Repo

_MOST_DETAILED = 20  # of a series' newest steps


def history(
    *names: str, against: ExperimentRef | None = None, gate: bool = False, repo: PathLike | None = None
) -> History:
    """The series of these names or patterns, or all. The arguments are the options of `xcheck history`."""
    with Repo(repo) as store:
        reference = None if against is None else store.find(against)
        distances = DistancesFrom(store, reference) if reference else None
        found = [with_movers(store, follow(store, name, distances)) for name in _chosen(store, names)]
        if distances:
            distances.keep()
    return History(tuple(found), reference.label if reference else None, gate)


def follow(store: Repo, name: str, distances: DistancesFrom | None = None) -> SeriesHistory:
    """Without `distances`, they are those of the saved verdicts."""
    stored = store.points(name)
    figures = distances.of(stored) if distances else _saved_distances(stored)
    has_nonfinite = any(found.get(NONFINITE_FRAMES) for found in figures.values())
    points = [_point(each, figures.get(each.id, {}), has_nonfinite) for each in stored]
    tracks = list(_tracks(store, stored, points))
    changes = sorted((change for track in tracks for change in track.changes), key=lambda change: change.created)
    # Another machine's times are out of date, unless the newest experiment has none to put in their place.
    newest = {track.metric: track for track in sorted(tracks, key=lambda track: track.points[-1].created)}
    regressions = [*filter(None, (track.regression() for track in newest.values())), *_unfinished(points)]
    return SeriesHistory(name, tuple(points), tuple(changes), tuple(regressions), tuple(_notes(tracks, figures)))


def with_movers(store: Repo, series: SeriesHistory) -> SeriesHistory:
    older, newer = series.changes[:-_MOST_DETAILED], series.changes[-_MOST_DETAILED:]
    return dataclasses.replace(series, changes=(*older, *map(Movers(store).of, newer)))


def _chosen(store: Repo, names: Sequence[str]) -> list[str]:
    known = list(store.series_sizes())
    chosen = [] if names else known
    for name in names:
        found = [name] if name in known else [each for each in known if fnmatch.fnmatchcase(each, name)]
        try:
            chosen += found or [store.find(name).series or name]
        except InputError:
            raise InputError(
                f"There is no series {name} in {store.path}.{did_you_mean(name, known)} "
                "Experiments form one when they are recorded with the same --name and --replace."
            ) from None
    return list(dict.fromkeys(chosen))


def _saved_distances(stored: Sequence[StoredPoint]) -> dict[str, dict[str, Any]]:
    measure = next((point.measure for point in reversed(stored) if point.measure), None)
    return {point.id: {DISTANCE: point.distance} for point in stored if point.measure == measure}


def _point(stored: StoredPoint, figures: dict[str, Any], has_nonfinite: bool) -> SeriesPoint:
    found = stored.scores | {DISTANCE: figures.get(DISTANCE), LATENCY: stored.latency_ms, SIZE: stored.size_bytes}
    found |= {NONFINITE_FRAMES: figures.get(NONFINITE_FRAMES)} if has_nonfinite else {}
    metrics = {name: value for name, value in found.items() if value is not None and math.isfinite(value)}
    machine, accepted_by = (text and without_credentials(text) for text in (stored.machine, stored.accepted_by))
    is_complete = stored.status == "complete"
    figured = metrics if is_complete else {}
    return SeriesPoint(stored.id, stored.created, figured, stored.status, stored.verdict, machine, accepted_by)


def _tracks(store: Repo, stored: Sequence[StoredPoint], points: Sequence[SeriesPoint]) -> Iterator[Track]:
    """Of the scores, only each task's main one. Latencies make a track for each machine."""
    groups: dict[tuple[str, str | None], list[SeriesPoint]] = defaultdict(list)
    for point in points:
        score = main_metric(point.metrics)
        for metric in point.metrics:
            if metric == score or (metric in TRENDS and not TRENDS[metric].is_score):
                groups[metric, point.machine if metric == LATENCY else None].append(point)
    frames = min((point.frames for point in stored if point.scores and point.status == "complete"), default=1)
    return (Track(store, metric, members, frames) for (metric, _), members in groups.items())


def _unfinished(points: Sequence[SeriesPoint]) -> Iterator[Regression]:
    for newest in [point for point in points if point.status != "running"][-1:]:
        if newest.status != "complete" and not newest.accepted_by:
            yield Regression(newest.id, None, f"newest experiment, {newest.id[:8]}, is {newest.status}")


def _notes(tracks: Sequence[Track], figures: dict[str, dict[str, Any]]) -> Iterator[str]:
    if (machines := sum(track.metric == LATENCY for track in tracks)) > 1:
        yield f"It ran on {machines} kinds of machine. Latencies are compared within each."
    if errors := [found["error"] for found in figures.values() if "error" in found]:
        yield f"There is no distance for {counted(len(errors), 'point')}. {errors[-1]}"
