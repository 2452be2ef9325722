"""One table of ports, the one to choose, and what went wrong with the others."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from xcheck.records.errors import counted, some
from xcheck.records.sweep import Cell, Sweep
from xcheck.reports.document import Bullets, Case, Commands, Document, Headline, Log, Paragraph, Table
from xcheck.reports.words import MISSING, number, percent, shorten

_MOST_REMARKS, _MOST_LOGS, _LOG_LINES = 12, 3, 8
_OUTCOMES = {"pass": "passed", "fail": "failed", "failed": "broke", "timeout": "timed out"}


def _size(count: int | None) -> str:
    if count is None:
        return MISSING
    return f"{count / 1e6:,.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


_FIGURES: dict[str, Callable[[Cell], str]] = {
    "top-1": lambda cell: percent(cell.accuracy.top1),
    "distance": lambda cell: number(cell.distance),
    "latency": lambda cell: MISSING if cell.latency_ms is None else f"{number(cell.latency_ms)} ms",
    "size": lambda cell: _size(cell.size_bytes),
    "arena": lambda cell: _size(cell.arena_bytes),
}


def document(result: Sweep) -> Document:
    if result.dry_run:
        return _plan(result)
    has_marks = any(cell.best_trade_off for cell in result.cells)
    return [
        Headline(_headline(result), "fail" if result.verdict == "error" else result.verdict),
        *(Paragraph(sentence) for sentence in _fastest(result)),
        Table(
            ("", "verdict", *_FIGURES, ""),
            [_row(result, cell) for cell in _in_order(result)],
            footer="* a best trade-off: no other port is as good in quality, latency, size and arena" * has_marks,
            right_aligned=range(2, 2 + len(_FIGURES)),
        ),
        Bullets(_remarks(result)),
        *_logs(result),
        Commands(list(_next_steps(result))),
    ]


def _in_order(result: Sweep) -> list[Cell]:
    ports = defaultdict(list)
    for cell in result.cells:
        ports[cell.reference].append(cell)
    return [cell for reference in result.references for cell in (reference, *ports[reference.name])]


def _headline(result: Sweep) -> str:
    outcomes = Counter(cell.verdict or cell.status for cell in result.cells)
    parts = [f"{outcomes.pop('pass', 0):,} of {counted(len(result.cells), 'port')} passed"]
    parts += [f"{count:,} {_OUTCOMES.get(outcome, outcome)}" for outcome, count in outcomes.items()]
    reused = sum(cell.reused for cell in result.cells)
    return ", ".join(parts) + (f" ({reused:,} unchanged, so not run again)" if reused else "")


def _fastest(result: Sweep) -> Iterator[str]:
    references = {reference.name: reference for reference in result.references}
    for cell in [cell for cell in result.cells if cell.fastest][:_MOST_REMARKS]:
        reference = references[cell.reference or ""]
        before, after = reference.latency_ms, cell.latency_ms or 0
        ratio = f", {after / before:.2f}x the time of {result.label(reference)}" if before else ""
        yield f"The fastest port that passes is {result.label(cell)}: {number(after)} ms{ratio}."


def _row(result: Sweep, cell: Cell) -> tuple[str, ...]:
    outcome = {"complete": "reference", "failed": "broken"}.get(cell.status, cell.status)
    marks = " ".join(["*"] * cell.best_trade_off + ["fastest"] * cell.fastest)
    return result.label(cell), cell.verdict or outcome, *(figure(cell) for figure in _FIGURES.values()), marks


def _remarks(result: Sweep) -> list[str]:
    """Broken cells first. Cells of which the same is said share a line."""
    about: dict[str, list[str]] = defaultdict(list)
    cells = sorted(_in_order(result), key=lambda cell: not cell.is_broken)
    for cell in cells:
        if cell.reasons:
            about[shorten(" ".join(" ".join(cell.reasons).split()), 300)].append(result.label(cell))
    for cell in cells:
        for warning in cell.warnings:
            about[warning].append(result.label(cell))
    remarks = [f"{some(names, 3)}: {remark}" for remark, names in about.items()]
    if len(remarks) > _MOST_REMARKS:
        remarks[_MOST_REMARKS:] = [f"... {len(remarks) - _MOST_REMARKS:,} more (--format json)"]
    if not result.dry_run and not all(cell.timed_alone for cell in result.cells):
        remarks.append("Jobs shared the machine, so latencies are rough. With profile = true, a port runs alone.")
    return remarks


def _logs(result: Sweep) -> Sequence[Log]:
    logs = []
    for cell in _in_order(result):
        printed = cell.log.rpartition("Error: ")[0] if "\nError: " in f"\n{cell.log}" else cell.log  # said above
        if lines := [line for line in printed.splitlines() if line.strip()]:
            shown = "\n".join(shorten(line, 200) for line in lines[-_LOG_LINES:])
            logs.append(Log(shown, f"The log of {result.label(cell)}"))
    return logs[:_MOST_LOGS]


def _next_steps(result: Sweep) -> Iterator[str]:
    if failing := next((cell for cell in result.cells if cell.verdict == "fail"), None):
        yield shlex.join(["xcheck", "explain", failing.reference or "", failing.name])
    statuses = {cell.status for cell in (*result.references, *result.cells)}
    if kinds := [kind for kind in ("failed", "timeout") if kind in statuses]:
        yield shlex.join(["xcheck", "sweep", result.file, "--retry", ",".join(kinds)])
    elif "interrupted" in statuses:
        yield shlex.join(["xcheck", "sweep", result.file])


def _plan(result: Sweep) -> Document:
    cells = _in_order(result)
    due = sum(cell.status == "planned" for cell in cells)
    counts = f"{counted(len(result.references), 'reference')} and {counted(len(result.cells), 'port')}"
    return [
        Headline(f"The plan holds {counts}: {counted(due, 'job')} to run"),
        Table(("", "action", "model", "build", "runtime", "options"), [_planned(result, cell) for cell in cells]),
        Bullets(_remarks(result)),
    ]


def _planned(result: Sweep, cell: Cell) -> tuple[str, ...]:
    action = {"planned": "run", "complete": "unchanged"}.get(cell.status, f"skip ({cell.status})")
    options = shorten(" ".join(f"{key}={value}" for key, value in cell.options.items()), 60)
    return result.label(cell), action, cell.model, " ".join(cell.stages) or MISSING, cell.runtime, options or MISSING


def cases(result: Sweep) -> list[Case]:
    """One per port, and one for a reference that is broken. A port that was not run is skipped, never passed."""
    found = []
    for cell in _in_order(result):
        if cell.reference or cell.is_broken:
            status = "error" if cell.is_broken else cell.verdict or "waived"
            message = " ".join(cell.reasons) or "This was a dry run." * result.dry_run
            found.append(
                Case(cell.reference or cell.name, cell.name, status, message, f"{message}\n{cell.log}".strip())
            )
    if not result.dry_run and all(cell.status == "unavailable" for cell in result.cells):
        found.append(Case(result.file, "verdict", "inconclusive", "No port could run, so nothing was checked."))
    return found
