"""`merge`: repos and bundles from elsewhere, into this repo."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from xcheck.formats.files import existing, open_binary
from xcheck.records.errors import InputError, XcheckError, check_text, note, warn
from xcheck.records.experiment import PathLike
from xcheck.records.merge import Merge, MergedExperiment
from xcheck.store.connection import DamageError
from xcheck.store.location import locate
from xcheck.store.merge import copy_experiments
from xcheck.store.repo import Repo

_SQLITE, _ZIP = b"SQLite format 3\0", b"PK"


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
            from xcheck.workflows.sharing.unbundle import unpacked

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
    except InputError as error:
        raise InputError(str(error).replace(" with --repo.", ".")) from None
