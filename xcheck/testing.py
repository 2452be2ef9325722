"""Comparisons as assertions, for pytest and unittest."""

from typing import Any

import xcheck
from xcheck.features.compare.result import Comparison
from xcheck.records.experiment import ExperimentRef

__all__ = ["assert_matches"]


def assert_matches(a: ExperimentRef, b: ExperimentRef, **options: Any) -> Comparison:
    """Raise AssertionError, with the report, unless the verdict is a pass. `options` are those of `xcheck.compare`."""
    __tracebackhide__ = True
    result = xcheck.compare(a, b, **{"show": 5, **options})
    if not result.passed:
        raise AssertionError(str(result))
    return result
