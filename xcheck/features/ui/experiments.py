"""The table of experiments, and the page of one."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from xcheck.features.manage import list_view
from xcheck.features.profile.profile import profile
from xcheck.features.ui.visit import Visit
from xcheck.formats.expression import parse_sort, parse_where
from xcheck.recording.secrets import without_secrets
from xcheck.records.errors import InputError, counted, quietly
from xcheck.records.experiment import SCORE_LABELS, Experiment, ExperimentList
from xcheck.records.query import Condition, Expression, Junction, Query, QueryField
from xcheck.reports import page_of
from xcheck.reports.document import Commands, Headline, Log, Paragraph, Table
from xcheck.reports.html.blocks import FormField, Links, Listing, Page, PageForm, PageLink, Part
from xcheck.reports.words import MISSING

_ROWS, STATIC_ROWS, _MOST_WORDS = 50, 500, 8
_SEARCHED = ("series", "name", "id", "tag", "model", "runtime", "precision", "note")
_LEADING = ("series", "verdict", *SCORE_LABELS)
_NEWEST_FIRST = "-created"
_FIRST_STEPS = ("xcheck demo", "xcheck verify float.onnx int8.tflite --data images --name port")


def table_page(visit: Visit) -> Page:
    if not visit.store.count(Query()):
        empty = Paragraph("Record an experiment, and load this page again.")
        return Page("experiments", "", [Headline("No experiments yet"), empty, Commands(_FIRST_STEPS, "To begin")])
    try:
        query = _query(visit)
    except InputError as error:
        return Page("experiments", "", [Headline("Experiments"), *_search_form(visit), Log(str(error))])
    found, count = visit.store.search(query), visit.store.count(query)
    span = f"{query.offset + 1:,} to {query.offset + len(found):,} of " * (0 < len(found) < count)
    parts: list[Part] = [Headline(span + counted(count, "experiment")), *_search_form(visit)]
    parts.append(_listing(visit, found, query) if found else Paragraph("None fits this search."))
    pager = [] if visit.is_static else visit.pager("experiments", count, _ROWS)
    return Page("experiments", "", [*parts, Links(pager)])


def experiment_page(visit: Visit) -> Page:
    experiment = visit.store.find(visit.required("id"))
    headline, *facts = page_of(experiment).parts
    parts = [headline, Links(list(_related(visit, experiment))), *facts, _lineage(without_secrets(experiment))]
    with suppress(InputError), quietly():  # it may have no profile
        parts += page_of(profile(experiment, repo=visit.store.path)).parts
    return Page("experiment", experiment.label, parts)


def _query(visit: Visit) -> Query:
    conditions: list[Expression] = [
        Junction("or", tuple(Condition(QueryField(field), "like", (f"%{word}%",)) for field in _SEARCHED))
        for word in visit.optional("q").split()[:_MOST_WORDS]
    ]
    if where := visit.optional("where"):
        conditions.append(parse_where(where))
    rows = STATIC_ROWS if visit.is_static else _ROWS
    return Query(tuple(conditions), parse_sort(visit.optional("sort") or _NEWEST_FIRST), rows, visit.page_number * rows)


def _search_form(visit: Visit) -> Iterator[PageForm]:
    if not visit.is_static:
        fields = [
            FormField("q", visit.optional("q"), "Search", "name, tag, model or note"),
            FormField("where", visit.optional("where"), "Where", "top1 < 0.7 and meta.sdk = '2.3'"),
            *(FormField(name, visit.optional(name)) for name in ("sort", "a")),
        ]
        yield PageForm(visit.address("experiments") or "", fields, "Search")


def _listing(visit: Visit, found: list[Experiment], query: Query) -> Listing:
    columns = list_view.columns(list_view.without_secrets(ExperimentList(tuple(found))))
    # A column that says the same of all, or nothing, only makes the table wider.
    columns = [column for column in columns if not set(column.cells) <= {"", MISSING, "complete"}]
    columns.sort(key=lambda column: column.field not in _LEADING)  # all that a phone shows at first
    key, header, sorted_by = query.sort[0], list[str](), None
    for place, column in enumerate(columns):
        if is_sorted := column.field == key.field.name:
            sorted_by = place, "descending" if key.is_descending else "ascending"
        sort = f"{'-' * (is_sorted and not key.is_descending)}{column.field}"
        wanted = {**visit.parameters, "sort": sort, "page": None}
        can_sort = column.field and not visit.is_static
        header.append(visit.link(column.title, "experiments", **wanted) if can_sort else column.title)
    table = list_view.table(columns)
    rows = [(visit.link(str(row[0]), "experiment", id=each.id), *row[1:]) for each, row in zip(found, table.rows)]
    picked = visit.store.find(visit.optional("a")) if visit.optional("a") else None
    hint = f"A is {picked.label}. Pick the port as B." if picked else "Pick the reference as A, and the port as B."
    table = dataclasses.replace(table, header=header, rows=rows, footer=hint)
    address = None if visit.is_static else visit.address("compare")
    return Listing(table, [each.id for each in found], sorted_by, address, picked.id if picked else "")


def _related(visit: Visit, experiment: Experiment) -> Iterator[PageLink]:
    if experiment.series and len(visit.store.points(experiment.series)) > 1:
        yield visit.link(f"History of {experiment.series}", "history", name=experiment.series)
    references = {saved.reference_id: saved.reference for saved in experiment.verdicts if saved.reference_id}
    # A file for each of hundreds of nights would be megabytes that nobody reads.
    for identifier, label in references.items() if experiment.name or not visit.is_static else ():
        yield visit.link(f"Frames against {label}", "compare", a=identifier, b=experiment.id)
    if not visit.is_static:
        yield visit.link("Compare with another", "experiments", a=experiment.id)


def _lineage(experiment: Experiment) -> Table:
    rows = [
        (
            str(stage.get("stage")),
            str(stage.get("tool_version") or MISSING),
            " ".join(f"{key}={value}" for key, value in dict(stage.get("options") or {}).items() if value is not None),
        )
        for stage in experiment.provenance.lineage
    ]
    return Table(("stage", "tool", "options"), rows, "Lineage")
