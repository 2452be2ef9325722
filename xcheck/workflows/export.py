"""`export`: an experiment's frames as CSV or JSON, which `import` reads back without loss."""

import os
import sys
from pathlib import Path
from typing import TextIO

from xcheck.formats.files import replacing
from xcheck.records.errors import check_choice, warn
from xcheck.records.experiment import ExperimentRef, PathLike
from xcheck.records.export import Export
from xcheck.store.repo import Repo
from xcheck.workflows.exporting.frames import exported_frames
from xcheck.workflows.exporting.writers import WRITERS


def export(
    experiment: ExperimentRef,
    *,
    output: PathLike | TextIO | None = None,
    format: str | None = None,
    repo: PathLike | None = None,
) -> Export:
    """Write every frame to `output`: a file, a text stream, or by default standard output.

    `format` is `csv` or `json`; by default the file's suffix decides, else it is `csv`.
    """
    path = os.fspath(output) if isinstance(output, str | os.PathLike) and output != "-" else None
    chosen = format or ("json" if Path(path or "").suffix.lower() == ".json" else "csv")
    check_choice("--format", chosen, WRITERS)
    with Repo(repo) as store:
        found = store.find(experiment)
        if found.status != "complete":
            warn(f"{found.label} is {found.status}, so the export holds only the frames recorded so far.")
        frames = exported_frames(store.reader(found))
        if path is None:
            stream = sys.stdout if output is None or isinstance(output, str | os.PathLike) else output
            WRITERS[chosen](found, frames, stream)
            stream.flush()
        else:
            with (
                replacing(path) as scratch,
                scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                WRITERS[chosen](found, frames, file)
    return Export(found.label, found.frames, chosen, path)
