"""The verdict, the gates, the cause and the settings; then charts, and the worst frames in pictures."""

from collections.abc import Iterator

from xcheck.records.comparison import Comparison
from xcheck.records.explanation import Explanation
from xcheck.reports.document import Commands, Headline, Paragraph, Table
from xcheck.reports.html.blocks import Bar, BarRow, Bars, Callout, Page, Part
from xcheck.reports.html.cards import class_title, gallery
from xcheck.reports.html.histogram import distance_chart
from xcheck.reports.views import comparison as view
from xcheck.reports.views.explanation import document as explanation_document
from xcheck.reports.words import number, percent
from xcheck.workflows.likely_cause import likely_cause


def page(result: Comparison, *, frames: int | None = None, cause: bool = True, inputs: bool = True) -> Page:
    """`frames` limits the gallery, `cause` looks for one, and `inputs` allows thumbnails."""
    headline, reasons, gates, settings, *evidence = view.summary(result)
    found = likely_cause(result) if cause else None
    chart = distance_chart(result.distances, result.b.label, result.noise.yardstick if result.noise else "")
    parts: list[Part] = [
        headline,
        reasons,
        gates if isinstance(gates, Table) and gates.rows else _default_gates(result),
        *(_causes(found) if found else ()),
        settings,
        *evidence,
        *([chart] if chart else []),
        _class_changes(result),
        gallery(result, result.flagged[:frames], inputs=inputs),
        Commands(result.next_steps),
    ]
    return Page("compare", f"{result.b.label} against {result.a.label}", parts)


def _default_gates(result: Comparison) -> Table:
    """The terminal leaves these out, since the headline says as much."""
    rows = [(gate.name, number(gate.value), f"at most {number(gate.limit)}", gate.status) for gate in result.gates]
    return Table(("gate", "value", "limit", "result"), rows)


def _causes(found: Explanation) -> Iterator[Callout]:
    """A callout for each finding: its headline, and the evidence and the fix that follow that."""
    blocks = explanation_document(found)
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
