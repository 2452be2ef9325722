"""Finds runtimes, importers and stages through entry points, the built-in ones too."""

from functools import cache
from typing import TYPE_CHECKING, Any

from xcheck.records.errors import InputError, ToolError, did_you_mean, warn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@cache
def _entry_points(kind: str) -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {point.name: point for point in sorted(entry_points(group=f"xcheck.{kind}s"), key=lambda point: point.name)}


def names(kind: str) -> list[str]:
    """The names of every `runtime`, `importer` or `stage`."""
    return list(_entry_points(kind))


def load(kind: str, name: str) -> Any:
    points = _entry_points(kind)
    if name not in points:
        raise InputError(f"There is no {kind} {name!r}.{did_you_mean(name, points)} Choose from: {', '.join(points)}.")
    try:
        return points[name].load()
    except Exception as error:
        raise ToolError(
            f"The {kind} {name} ({points[name].value}) does not load: {error}. Reinstall or remove its package."
        ) from error


def load_all(kind: str, *, quietly: bool = False) -> dict[str, Any]:
    """Every plug-in that loads. A broken one costs a warning, not the others."""
    loaded = {}
    for name in names(kind):
        try:
            loaded[name] = load(kind, name)
        except ToolError as error:
            if not quietly:
                warn(str(error))
    return loaded
