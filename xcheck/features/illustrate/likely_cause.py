"""What `explain` can say of a failed comparison in a moment, and without running any code that a record names."""

from pathlib import Path
from typing import Any

from xcheck.features.compare.result import Comparison
from xcheck.features.explain.result import Explanation
from xcheck.formats.model_files import DEFAULT_RUNTIMES
from xcheck.records.errors import XcheckError, quietly
from xcheck.records.experiment import Experiment

# Counted in inferences at the recorded latency, so that a busy machine finds the same cause. A large report must stay
# within 10x of `compare`.
_BUDGET_MS, _LARGE_BUDGET_MS, _LARGE_FRAMES = 6000, 1500, 10_000
_FEEDING_MS = 0.5
_SLOWEST_MS = 20.0
_LARGEST_MODEL = 20 * 2**20
# These load in a fraction of a second, and reach no device.
_QUICK_RUNTIMES = DEFAULT_RUNTIMES.values()


class _TooSlowError(Exception):
    pass


def likely_cause(result: Comparison, *, rerun: bool = True) -> Explanation | None:
    """None unless a cause is confirmed. The models run only if they are quick; else stored outputs must tell."""
    if result.verdict != "fail" or not result.frames["flagged"]:
        return None
    may_run = rerun and all(_is_quick_and_safe(side) for side in (result.a, result.b))
    found = (_attempt(result, rerun=True) if may_run else None) or _attempt(result, rerun=False)
    return found if found and found.confirmed and found.cause != "none" else None


def _attempt(result: Comparison, *, rerun: bool) -> Explanation | None:
    from xcheck.features.explain.explain import explain

    budget = _LARGE_BUDGET_MS if result.frames["compared"] > _LARGE_FRAMES else _BUDGET_MS
    cost = _FEEDING_MS + (result.a.latency_ms.p10 if result.a.latency_ms else 0)

    def keep_time(done: int, _total: int | None) -> None:
        if done * cost > budget:
            raise _TooSlowError

    try:
        with quietly():
            meeting = {"task": result.criteria.task, "outputs": result.criteria.outputs, "mask": result.criteria.mask}
            options: dict[str, Any] = {"pair": dict(result.criteria.pair), "data": result.data, **meeting}
            return explain(result.a, result.b, rerun=rerun, repo=result.repo, progress=keep_time, **options)
    except (XcheckError, _TooSlowError):  # the report matters more than its cause, and `xcheck explain` shows the error
        return None


def _is_quick_and_safe(experiment: Experiment) -> bool:
    made = experiment.provenance
    if made.model is None:
        return True  # there is nothing to run
    if made.runtime not in _QUICK_RUNTIMES or not experiment.latency_ms or experiment.latency_ms.p10 > _SLOWEST_MS:
        return False
    from xcheck.engine.replay import code_in_engine, hooks_in

    try:
        is_small = Path(made.model).stat().st_size <= _LARGEST_MODEL
    except (OSError, ValueError):
        is_small = True  # explain does without a model that has moved
    return is_small and not hooks_in(made.preprocess, made.postprocess) and not code_in_engine(made)
