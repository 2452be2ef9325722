"""The verdict, the gates, the cause and the settings; then charts, and the worst frames in pictures."""

import dataclasses
from collections.abc import Iterator

from xcheck.records.comparison import Comparison
from xcheck.records.explanation import Explanation
from xcheck.reports.document import Block, Commands, Headline, Paragraph, Table, is_empty
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Callout, Page, Part, Row
from xcheck.reports.html.cards import class_title, gallery
from xcheck.reports.html.histogram import distance_chart
from xcheck.reports.views import comparison as view
from xcheck.reports.views.explanation import document as explanation_document
from xcheck.reports.words import number, percent
from xcheck.workflows.explaining.likely_cause import likely_cause


def page(result: Comparison, *, frames: int | None = None, cause: bool = True, inputs: bool = True) -> Page:
    """`frames` limits the gallery, `cause` looks for one, and `inputs` allows thumbnails."""
    headline, reasons, gates, settings, statistics, *outputs = view.summary(result)
    found = likely_cause(result) if cause else None
    chart = distance_chart(result.distances, result.b.label, result.noise.yardstick if result.noise else "")
    parts: list[Part] = [
        headline,
        reasons,
        Row([_titled(_default_gates(result) if is_empty(gates) else gates, "Gates"), *_causes(found)]),
        _titled(settings, "What differs" if result.differences else "Side by side"),
        statistics,
        Row([*filter(None, [chart]), _class_changes(result), *(_titled(table, "Metrics") for table in outputs)]),
        gallery(result, result.flagged[:frames], inputs=inputs),
        Commands(result.next_steps),
    ]
    return Page("compare", f"{result.b.label} against {result.a.label}", parts)


def _titled(block: Block, title: str) -> Block:
    return dataclasses.replace(block, title=title) if isinstance(block, Table) else block


def _default_gates(result: Comparison) -> Table:
    """The terminal leaves these out, since the headline says as much."""
    rows = [(gate.name, number(gate.value), f"at most {number(gate.limit)}", gate.status) for gate in result.gates]
    return Table(("gate", "value", "limit", "result"), rows)


def _causes(found: Explanation | None) -> Iterator[Callout]:
    """A callout for each finding: its headline, and the evidence and the fix that follow that."""
    blocks = explanation_document(found) if found else []
    for place, block in enumerate(blocks):
        if isinstance(block, Headline):
            details = [detail for detail in blocks[place + 1 : place + 3] if isinstance(detail, Paragraph)]
            yield Callout(block.text, details)


def _class_changes(result: Comparison) -> Bars:
    statistics, a, b = result.statistics, result.a.label, result.b.label
    rows = [
        BarRow(
            class_title(change.index, change.name),
            [
                Bar(count / change.frames, percent(count / change.frames), style)
                for count, style in ((change.a, "a"), (change.b, "b"))
            ],
            f"{change.b - change.a:+,} of {change.frames:,}",
        )
        for change in (statistics.hardest_hit if statistics else ())
    ]
    if statistics and statistics.accuracy_change is None:
        caption = f"There are no labels, so this is the share of the frames that {a} puts in a class which stay there."
        return Bars(("class", a, b, "frames"), rows, "Agreement by class", caption)
    return Bars(("class", a, b, "frames"), rows, "Accuracy by class", "Top-1 of the classes that lost the most frames.")
