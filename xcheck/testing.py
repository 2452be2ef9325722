"""Assertions for pytest and unittest: on comparisons, and on runtimes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xcheck
from xcheck.features.compare.result import Comparison
from xcheck.records.experiment import Experiment, PathLike
from xcheck.records.tensors import Tensors

__all__ = ["assert_conforms", "assert_matches"]


def assert_matches(
    a: Experiment | PathLike, b: Experiment | PathLike, *, verify: bool = False, **options: Any
) -> Comparison:
    """Raise AssertionError, with the report, unless the verdict is a pass.

    `options` are those of `xcheck.compare`, or with `verify` those of `xcheck.verify`, which takes models too.
    """
    __tracebackhide__ = True
    judge: Callable[..., Comparison] = xcheck.verify if verify else xcheck.compare
    result = judge(a, b, **{"show": 5, **options})
    if not result.passed:
        raise AssertionError(str(result))
    return result


def assert_conforms(
    model: PathLike,
    runtime: str | None = None,
    *,
    options: Mapping[str, object] | None = None,
    python: PathLike | None = None,
    feeds: Sequence[Tensors] = (),
) -> None:
    """Raise AssertionError, with each breach, unless the runtime keeps to its protocol on this model.

    `feeds` are two batches that give different outputs; without them it is fed noise.
    """
    from xcheck.adapters.conformance import breaches
    from xcheck.engine.engine import Engine
    from xcheck.process.worker import Worker

    __tracebackhide__ = True
    if len(feeds) == 1:
        raise xcheck.InputError("feeds needs two batches, to tell whether one affects the other. Give another.")
    engine = Engine.choose(model, runtime, options, python)
    module = engine.adapter.__module__
    with Worker(engine.python, what=engine.name, timeout=engine.timeout, borrow=[module]) as worker:
        adapter = (module, engine.adapter.__name__, engine.name)
        found = worker.call(f"{breaches.__module__}:breaches", adapter, engine.model, engine.options, feeds)
    if found:
        raise AssertionError("\n  ".join([f"The runtime {engine.name} does not keep to the protocol:", *found]))
