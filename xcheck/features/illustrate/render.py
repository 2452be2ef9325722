"""`render`: what a command prints."""

from xcheck import reports
from xcheck.records.result import Result

_NOTEBOOK_FRAMES = 12


def render(result: Result, format: str = "table", *, color: bool = False, repo: str | None = None) -> str:
    """What the command prints for `--format`. `color` applies to tables; `repo` goes into the suggested next steps.

    A comparison's HTML has pictures and a likely cause. They are gathered here, so that printing stays pure.
    """
    if format in ("html", "notebook"):
        from xcheck.features.compare.result import Comparison
        from xcheck.features.illustrate.page import illustrate

        if isinstance(result, Comparison):
            is_brief = format == "notebook"
            result = illustrate(result, frames=_NOTEBOOK_FRAMES if is_brief else None, cause=not is_brief)
    return reports.render(result, format, color=color, repo=repo)
