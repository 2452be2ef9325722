"""The causes, by where they act."""

import importlib
import pkgutil
from functools import cache

from xcheck.features.explain.cause import Cause
from xcheck.features.explain.theory import Step


@cache
def all_causes() -> tuple[Cause, ...]:
    found = []
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        kinds = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, Cause)]
        found += [kind() for kind in kinds if kind.__module__ == module.__name__]
    return tuple(sorted(found, key=lambda cause: (cause.order, cause.id)))


def cause_of(step: Step) -> Cause:
    return next(cause for cause in all_causes() if cause.id == step.cause)
