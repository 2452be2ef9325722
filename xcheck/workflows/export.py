"""`export`: an experiment's frames as CSV or JSON, which `import` reads back."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import TextIO

from xcheck.formats.export_file import exported_repeats
from xcheck.formats.files import replacing
from xcheck.records.errors import check_choice, warn
from xcheck.records.experiment import ExperimentRef, PathLike
from xcheck.records.export import Export
from xcheck.store.repo import Repo
from xcheck.workflows.exporting.frames import exported_frames
from xcheck.workflows.exporting.writers import WRITERS
from xcheck.workflows.sharing.overwriting import check_output
from xcheck.workflows.sharing.secrets import LEFT_OUT, without_secrets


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
    if path is not None:
        check_output(path, {"experiment": experiment, "repo": repo})
    with Repo(repo) as store:
        found = store.find(experiment)
        if found.status != "complete":
            warn(f"{found.label} is {found.status}, so the export holds only the frames recorded so far.")
        readers = [store.reader(found, repeat) for repeat in range(exported_repeats(found))]
        frames = (frame for reader in readers for frame in exported_frames(reader))
        # Nothing is known of what a log holds.
        shared = dataclasses.replace(without_secrets(found), error=found.error and LEFT_OUT)
        if path is None:
            stream = sys.stdout if output is None or isinstance(output, str | os.PathLike) else output
            WRITERS[chosen](shared, frames, stream)
            stream.flush()
        else:
            with (
                replacing(path) as scratch,
                scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                WRITERS[chosen](shared, frames, file)
    return Export(found.label, found.frames, chosen, path)
