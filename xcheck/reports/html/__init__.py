"""Reports as one HTML file that needs no network. A page is a view's document, with charts and pictures added."""

import importlib

from xcheck.records.result import Result
from xcheck.reports import document_of
from xcheck.reports.html import layout
from xcheck.reports.html.blocks import Page

_ILLUSTRATED = ("comparison", "explanation", "layers", "profile", "profile_comparison", "sweep")


def render(result: Result) -> str:
    return layout.whole_file(page_of(result))


def page_of(result: Result) -> Page:
    """From the module in `pages` that has the view's name, or else the view's document as it is."""
    if result.view not in _ILLUSTRATED:
        return Page(result.view.replace("_", " "), "", document_of(result))
    page: Page = importlib.import_module(f"xcheck.reports.html.pages.{result.view}").page(result)
    return page
