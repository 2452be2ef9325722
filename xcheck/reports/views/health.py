"""The state of the repo, then that of each runtime."""

import shlex

from xcheck.records.errors import counted
from xcheck.records.health import Health
from xcheck.reports.document import Bullets, Commands, Document, Headline, Paragraph, Table
from xcheck.reports.words import MISSING


def document(result: Health) -> Document:
    state = "is damaged" if result.problems else f"is sound, with {counted(result.experiments, 'experiment')}"
    rows = [(each.name, each.status, each.version or MISSING, each.detail or "") for each in result.runtimes]
    rescue = "Restore a copy of the file. Failing that, remove what is damaged and record it again."
    return [
        Headline(f"The repo {result.repo} {state}." if result.repo else "There is no repo yet."),
        Bullets(result.problems),
        Paragraph(rescue if result.problems else ""),
        Bullets(result.unfinished, "Unfinished; `xcheck run --resume` continues a run"),
        Table(("runtime", "status", "version", ""), rows),
        Commands([shlex.join(["xcheck", "rm", *result.damaged])] * bool(result.damaged)),
    ]
