"""Each point's distance from one reference. It is measured once, and kept with the point."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from xcheck.features.history.metrics import DISTANCE, NONFINITE_FRAMES
from xcheck.judging.measurement import NONFINITE
from xcheck.judging.pair import Pair
from xcheck.records.errors import InputError, XcheckError
from xcheck.records.experiment import Experiment
from xcheck.records.tracking import StoredPoint
from xcheck.store.repo import Repo


class DistancesFrom:
    def __init__(self, store: Repo, reference: Experiment) -> None:
        if reference.status != "complete":
            raise InputError(f"--against {reference.label} is unfinished ({reference.status}). Name a complete run.")
        self._store, self._reference, self._reader = store, reference, store.reader(reference)
        self._kind, self._new = f"distance from {reference.id}", dict[str, dict[str, Any]]()

    def of(self, points: Sequence[StoredPoint]) -> dict[str, dict[str, Any]]:
        """By id: its figures, or the `error` that says why it has none."""
        wanted = [point.id for point in points if point.status == "complete"]
        known = self._store.attachments(self._kind, wanted)
        found = {identifier: self._measured(identifier) for identifier in wanted if identifier not in known}
        self._new |= {identifier: figures for identifier, figures in found.items() if "error" not in figures}
        return known | found

    def keep(self) -> None:
        """A repo that cannot be written only costs time."""
        if self._new:
            with suppress(XcheckError), Repo(self._store.path, write=True) as store:
                store.attach_each(self._kind, self._new)

    def _measured(self, identifier: str) -> dict[str, Any]:
        try:
            pair = Pair.align(self._reader, self._store.reader(self._store.find(identifier)))
            if failures := pair.failures(common=True):
                return {"error": failures[0]}
            measured = pair.measure()
        except InputError as error:
            return {"error": str(error)}
        return {DISTANCE: measured.mean_distance, NONFINITE_FRAMES: measured.count(NONFINITE)}
