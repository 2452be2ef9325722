"""What Jupyter shows for a result: the HTML report as a fragment, with fewer frames and no search for a cause."""

from xcheck.records.comparison import Comparison
from xcheck.records.result import Result
from xcheck.reports.html import layout, page_of
from xcheck.reports.html.pages import comparison

_FRAMES = 12


def render(result: Result) -> str:
    if isinstance(result, Comparison):
        return layout.fragment(comparison.page(result, frames=_FRAMES, cause=False))
    return layout.fragment(page_of(result))
