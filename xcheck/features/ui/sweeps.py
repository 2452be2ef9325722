"""The list of sweeps, and the table of one."""

import dataclasses

from xcheck.features.sweep.stored import stored_sweep, stored_sweeps
from xcheck.features.ui.visit import Visit
from xcheck.records.errors import InputError, counted
from xcheck.reports import page_of
from xcheck.reports.document import Headline, Paragraph, Table
from xcheck.reports.html.blocks import Page


def overview_page(visit: Visit) -> Page:
    sweeps = stored_sweeps(visit.store)
    rows = [(visit.link(file, "sweep", file=file), f"{len(runs):,}") for file, runs in sweeps.items()]
    hint = "A sweep runs many ports from one file, and `xcheck sweep FILE` starts one."
    table = Table(("file", "runs"), rows, right_aligned=(1,)) if rows else Paragraph(hint)
    return Page("sweeps", "", [Headline(counted(len(rows), "sweep")), table])


def sweep_page(visit: Visit) -> Page:
    file = visit.required("file")
    if not (receipts := stored_sweeps(visit.store).get(file)):
        raise InputError(f"No sweep of {file} is in this repo. The page Sweeps lists them.")
    result = stored_sweep(visit.store, file, receipts)
    identifiers = {result.label(cell): cell.id for cell in (*result.references, *result.cells) if cell.id}

    def linked(table: Table) -> Table:
        rows = [
            (visit.link(label, "experiment", id=identifiers[label]) if label in identifiers else label, *row[1:])
            for row in table.rows
            for label in [str(row[0])]
        ]
        return dataclasses.replace(table, rows=rows)

    page = page_of(result)
    return dataclasses.replace(page, parts=[linked(part) if isinstance(part, Table) else part for part in page.parts])
