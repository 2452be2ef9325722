"""What a merge brought in, and every name that it had to change."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from xcheck.records.errors import counted
from xcheck.records.merge import Merge, MergedExperiment
from xcheck.reports.document import Bullets, Document, Headline, Table

_MOST_ROWS, _MOST_REMARKS = 30, 12


def document(result: Merge) -> Document:
    actions = Counter(merged.action for merged in result.experiments)
    counts = ", ".join(f"{count:,} {action}" for action, count in actions.items()) or "nothing to add"
    changed = [merged for merged in result.experiments if merged.action != "unchanged"]
    hidden = len(changed) - _MOST_ROWS
    remarks = [remark for merged in result.experiments for remark in _remarks(merged)]
    if len(remarks) > _MOST_REMARKS:
        remarks[_MOST_REMARKS:] = [f"... {len(remarks) - _MOST_REMARKS:,} more (--format csv)"]
    return [
        Headline(f"Merged {counted(len(result.experiments), 'experiment')} into {result.repo}: {counts}"),
        Table(
            ("experiment", "action", "status", "frames", "from", "with"),
            [_row(merged) for merged in changed[:_MOST_ROWS]],
            footer=f"... {hidden:,} more (--format csv)" if hidden > 0 else "",
            right_aligned=(3,),
        ),
        Bullets(remarks),
    ]


def _row(merged: MergedExperiment) -> tuple[str, ...]:
    extras = [kind for kind in merged.new_records if not kind.startswith("sweep")]  # a sweep's own bookkeeping
    extras += [f"tags {','.join(merged.new_tags)}"] if merged.new_tags else []
    return merged.label, merged.action, merged.status, f"{merged.frames:,}", Path(merged.file).name, ", ".join(extras)


def _remarks(merged: MergedExperiment) -> Iterator[str]:
    file = Path(merged.file).name
    if merged.renamed_from and merged.action == "added":
        yield f"The name {merged.renamed_from} is taken, so that experiment of {file} was renamed {merged.label}."
    elif merged.renamed_from:
        yield f"{merged.renamed_from} of {file} is here as {merged.label}; --replace renames it."
    if merged.displaced:
        yield f"The name {merged.label} moved to the experiment of {file}. The old one is {merged.displaced[:12]}."
    if merged.differs:
        yield f"{merged.label} has other results in {file}, where it was finished separately. This repo's were kept."
