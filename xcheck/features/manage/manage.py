"""`list`, `show`, `tag`, `note` and `rm`."""

from xcheck.formats.expression import parse_sort, parse_where
from xcheck.records.errors import InputError, check_at_least, check_text, warn
from xcheck.records.experiment import (
    Experiment,
    ExperimentList,
    ExperimentRef,
    PathLike,
    Tags,
)
from xcheck.records.options import as_list
from xcheck.records.query import Condition, Query, QueryField
from xcheck.records.tracking import Note
from xcheck.store.connection import locate
from xcheck.store.repo import Repo, now


def list(
    tags: Tags = None,
    *,
    where: str | None = None,
    sort: str | None = None,
    limit: int | None = None,
    differing: bool = False,
    repo: PathLike | None = None,
) -> ExperimentList:
    """The experiments that carry all of `tags`, oldest first. The arguments are the options of `xcheck list`."""
    check_at_least("--limit", limit, 1)
    conditions = [Condition(QueryField("tag"), "=", (tag,)) for tag in as_list(tags)]
    query = Query(
        (*conditions, *([] if where is None else [parse_where(where)])), () if sort is None else parse_sort(sort), limit
    )
    if not locate(repo).exists():
        warn(f"There is no repo at {locate(repo)} yet.")
        return ExperimentList(())
    with Repo(repo) as store:
        found = store.search(query) if where or sort or limit else store.experiments(as_list(tags))
    return ExperimentList(tuple(found), differing)


def show(experiment: ExperimentRef, *, repo: PathLike | None = None) -> Experiment:
    """One experiment, by name, by 8 or more characters of its id, or by `tags:a,b`."""
    with Repo(repo) as store:
        return store.find(experiment)


def tag(
    experiment: ExperimentRef, *, add: Tags = None, remove: Tags = None, repo: PathLike | None = None
) -> Experiment:
    """Add and remove tags. Returns the experiment as it now stands."""
    added, removed = as_list(add), as_list(remove)
    for text in (*added, *removed):
        check_text("The tag", text)
    with Repo(repo, write=bool(added or removed)) as store:
        found = store.find(experiment)
        if absent := [text for text in removed if text not in found.tags]:
            warn(f"{found.label} has no tag {', '.join(absent)}.")
        if added or removed:
            store.retag(found, added, removed)
        return store.find(found)


def note(experiment: ExperimentRef, text: str, *, accept: bool = True, repo: PathLike | None = None) -> Experiment:
    """Add a note. With `accept`, `history` no longer fails a regression that the experiment lies in."""
    check_text("The note", text)
    with Repo(repo, write=True) as store:
        found = store.find(experiment)
        store.annotate(found, {}, [Note(text, now(), accept)])
        return store.find(found)


def rm(*experiments: ExperimentRef, repo: PathLike | None = None) -> ExperimentList:
    """Remove all of these experiments or, if one cannot be, none. Returns what was removed."""
    with Repo(repo, write=True) as store:
        found = {experiment.id: experiment for experiment in map(store.find, experiments)}
        for experiment in found.values():
            if experiment.status == "running":
                raise InputError(f"{experiment.label} is still being written. Stop that process, then remove it.")
        store.remove(found.values())
        return ExperimentList(tuple(found.values()))
