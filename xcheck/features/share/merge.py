"""`merge`: repos and bundles from elsewhere, into this repo."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from xcheck.formats.bundle_file import RECORDS, extract_records
from xcheck.formats.files import existing, open_binary
from xcheck.records.errors import InputError, XcheckError, check_text, counted, note, warn
from xcheck.records.experiment import PathLike
from xcheck.records.plain import to_plain
from xcheck.records.result import Result
from xcheck.reports.document import Bullets, Document, Headline, Table
from xcheck.store.connection import DamageError, NotARepoError, locate
from xcheck.store.merge import MergedExperiment, copy_experiments
from xcheck.store.repo import Repo

_SQLITE, _ZIP = b"SQLite format 3\0", b"PK"
_MOST_ROWS, _MOST_REMARKS = 30, 12


@dataclass(frozen=True)
class Merge(Result):
    repo: str
    experiments: tuple[MergedExperiment, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            to_plain(merged) | {"new_tags": ",".join(merged.new_tags), "new_records": ",".join(merged.new_records)}
            for merged in self.experiments
        ]

    def columns(self) -> list[str]:
        return [field.name for field in fields(MergedExperiment)]


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The bundle's repo, as a temporary file. Raises InputError unless the whole bundle is sound."""
    with tempfile.TemporaryDirectory(prefix="xcheck-") as folder:
        records = Path(folder) / RECORDS
        extract_records(path, records)
        yield records


def merge(*files: PathLike, prefix: str | None = None, replace: bool = False, repo: PathLike | None = None) -> Merge:
    """Copy every experiment of these repos or bundles into the repo. The arguments are the options of `xcheck merge`.

    Each file enters whole or not at all, and is only read.
    """
    if not files:
        raise InputError("Name at least one repo or bundle to merge.")
    if prefix:
        check_text("--prefix", prefix)
    target = locate(repo)
    merged: list[MergedExperiment] = []
    with ExitStack() as held:
        # Every file is checked before the first is merged.
        sources = {path: held.enter_context(_repo_in(path)) for path in _other_files(files, target)}
        store = held.enter_context(Repo(target, create=True))
        for number, (path, file) in enumerate(sources.items()):
            try:
                with Repo(file) as source:
                    merged += copy_experiments(source, store, prefix=prefix or "", take_names=replace, origin=path)
            except XcheckError:
                if number:
                    note(f"The files before {path.name} were merged.")
                raise
    return Merge(str(target), tuple(merged))


def _other_files(files: tuple[PathLike, ...], target: Path) -> Iterator[Path]:
    for path in dict.fromkeys(existing(file, "The file").resolve() for file in files):
        if not path.is_file():
            raise InputError(f"{path} is not a file. Name a repo, such as {path / 'xcheck.db'}, or a bundle.")
        if target.exists() and path.samefile(target):
            warn(f"Left out {path}, which is the repo that is merged into.")
        else:
            yield path


@contextmanager
def _repo_in(path: Path) -> Iterator[Path]:
    with open_binary(path) as file:
        start = file.read(len(_SQLITE))
    with ExitStack() as held:
        found = path
        if start.startswith(_ZIP):
            found = held.enter_context(unpacked(path))
        elif start != _SQLITE:
            cure = "It is a Git LFS pointer: run `git lfs pull`." if start.startswith(b"version https") else ""
            raise InputError(
                f"{path} is {'not an xcheck repo or bundle' if start else 'empty'}. "
                + (cure or "Name a repo such as xcheck.db; results in other formats go through `xcheck import`.")
            )
        _check_repo(found, path)
        yield found


def _check_repo(file: Path, origin: Path) -> None:
    """Refuses a newer, foreign or damaged database. The store's own cures are for the repo that is merged into."""
    try:
        with Repo(file):
            pass
    except DamageError as error:
        raise InputError(f"{origin} is damaged: {error.what}. Nothing was merged; get a sound copy.") from None
    except NotARepoError:
        raise NotARepoError(origin, "Name another file.") from None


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
