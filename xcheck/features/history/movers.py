"""What moved most across a step, and the command that looks into it."""

import dataclasses
import shlex

import numpy as np

from xcheck.features.history.metrics import LATENCY, SIZE
from xcheck.features.history.result import LevelChange, Mover
from xcheck.features.profile.profile import profile
from xcheck.features.profile.result import ProfileComparison
from xcheck.judging.measurement import NONFINITE
from xcheck.judging.pair import Pair
from xcheck.records.errors import InputError, quietly
from xcheck.reports.words import duration, number, percent, signed
from xcheck.store.repo import Repo

_MOST_NAMED = 3


class Movers:
    def __init__(self, store: Repo) -> None:
        self._store, self._frames = store, dict[tuple[str, str], tuple[Mover, ...]]()

    def of(self, change: LevelChange) -> LevelChange:
        """Two experiments that cannot be compared, or that lack profiles, have none."""
        sides = change.previous, change.id
        try:
            if change.metric == LATENCY:
                return dataclasses.replace(change, ops=self._ops(*sides), command=_command("profile", sides))
            if change.metric != SIZE:
                self._frames[sides] = self._frames.get(sides) or self._furthest(*sides)
                return dataclasses.replace(change, frames=self._frames[sides], command=_command("explain", sides))
        except InputError:
            pass
        return dataclasses.replace(change, command=_command("compare", sides))

    def _furthest(self, a: str, b: str) -> tuple[Mover, ...]:
        pair = Pair.align(self._store.reader(self._store.find(a)), self._store.reader(self._store.find(b)))
        measured = pair.measure()
        distances = np.where(measured.having(NONFINITE), np.inf, np.nan_to_num(measured.distance))
        furthest = np.argsort(-distances, kind="stable")[:_MOST_NAMED]
        found = zip(pair.a.names(pair.join.in_a[furthest]), distances[furthest].tolist())
        return tuple(Mover(name, number(distance)) for name, distance in found if distance > 0)

    def _ops(self, a: str, b: str) -> tuple[Mover, ...]:
        with quietly():
            compared = profile(a, b, repo=self._store.path)
        assert isinstance(compared, ProfileComparison)
        return tuple(
            Mover(op.name, signed(percent(op.change) if compared.basis == "share" else duration(op.change, op.unit)))
            for op in [op for op in compared.ops if op.change and not op.noise][:_MOST_NAMED]
        )


def _command(name: str, sides: tuple[str, str]) -> str:
    return shlex.join(["xcheck", name, *(side[:8] for side in sides)])
