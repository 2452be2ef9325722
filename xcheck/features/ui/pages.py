"""Every kind of page, as HTML."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from xcheck.features.ui import comparisons, experiments, series, sweeps
from xcheck.features.ui.visit import Addresses, Visit
from xcheck.records.errors import InputError, XcheckError
from xcheck.reports import html
from xcheck.reports.document import Headline, Paragraph
from xcheck.reports.html.blocks import Page, PageLink
from xcheck.store.repo import Repo

HOME = "experiments"
PAGES: dict[str, Callable[[Visit], Page]] = {
    HOME: experiments.table_page,
    "experiment": experiments.experiment_page,
    "compare": comparisons.compare_page,
    "profile": comparisons.profile_page,
    "series": series.overview_page,
    "history": series.history_page,
    "sweeps": sweeps.overview_page,
    "sweep": sweeps.sweep_page,
}
_NAVIGATION = (HOME, "series", "sweeps")


class Response(NamedTuple):
    html: str
    status: int


def respond(repo: Path, kind: str, parameters: Mapping[str, str], addresses: Addresses, *, is_static: bool) -> Response:
    """A page that cannot be made says why."""
    try:
        if kind not in PAGES:
            raise InputError("There is no page at this address.")
        with Repo(repo) if repo.exists() else Repo.scratch() as store:
            page, status = PAGES[kind](Visit(store, parameters, addresses, is_static)), 200
    except XcheckError as error:
        page = Page("error", "", [Headline("This page cannot be shown"), Paragraph(str(error))])
        status = 404 if kind not in PAGES else 400 if isinstance(error, InputError) else 500
    navigation = [PageLink(name.capitalize(), addresses(name, {})) for name in _NAVIGATION]
    return Response(html.whole_file(dataclasses.replace(page, navigation=navigation)), status)
