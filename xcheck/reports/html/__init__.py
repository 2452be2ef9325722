"""Reports as one HTML file that needs no network. A page is a view's document, with charts and pictures added."""

from xcheck.records.result import Result
from xcheck.reports import document_of
from xcheck.reports.html import layout


def render(result: Result) -> str:
    return layout.page(result.view, document_of(result))
