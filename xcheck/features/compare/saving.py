"""Keeps a verdict with its port, for `list`, `history` and the site."""

import dataclasses

from xcheck.features.compare.result import Comparison
from xcheck.records.tracking import SavedVerdict
from xcheck.store.repo import Repo


def save_verdict(store: Repo, result: Comparison, command: str, key: str | None = None) -> SavedVerdict:
    """The JSON of `verify` has a yardstick and an explanation too."""
    document = dataclasses.replace(result, flagged=()).to_dict()
    saved = SavedVerdict(
        verdict=result.verdict,
        command=command,
        reference_id=result.a.id,
        reference=result.a.label,
        reasons=result.reasons,
        gates=tuple(document["gates"]),
        flagged=result.frames["flagged"],
        distance=document["metrics"]["mean_distance"],
        measure=result.distances.measure,
        yardstick=document["yardstick"]["why"] if "yardstick" in document else getattr(result.noise, "yardstick", None),
        cause=(document.get("explanation") or {}).get("cause"),
        key=key,
    )
    store.save_verdict(result.b, saved)
    return saved
