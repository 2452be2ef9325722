"""Refuses an output file that would take the place of an input, a model or a repo."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xcheck.datasets.hooks import names_code
from xcheck.datasets.sources import open_source
from xcheck.formats.bundle_file import is_bundle
from xcheck.formats.files import absolute, open_binary
from xcheck.formats.model_files import lineage_path, model_files, model_suffixes
from xcheck.formats.text import read_toml
from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment, HookRef, PathLike
from xcheck.records.options import as_list
from xcheck.store.connection import locate
from xcheck.store.repo import Repo

_DATA_SUFFIXES = {".pt", ".npy", ".npz"}
_HEAD_BYTES = 2**16
_NOT_A_REPORT = re.compile(rb"\x00|<net\s")  # reports are text; the second is how a model in XML starts
# The arguments of the public functions, by what they name.
_EXPERIMENTS = ("a", "b", "experiment", "experiments", "like", "baseline", "attach")
_MODELS = ("model", "port_model", "input")
_DATA = ("data", "port_data")
_WHOLE_FOLDERS = ("path", "imported_from")


def check_output(output: PathLike, arguments: Mapping[str, Any]) -> None:
    """`arguments` are the other ones of the function that writes `output`, by name."""
    target, repo = absolute(output), locate(arguments.get("repo"))
    if target.resolve() in (repo, Path(f"{repo}-journal")):
        raise _refusal(output, "the repo")
    if {target.suffix.lower(), target.resolve().suffix.lower()} & (_DATA_SUFFIXES | model_suffixes()):
        cure = "Use --save-model for the model." if "save_model" in arguments else "Name another file."
        raise InputError(f"--output takes the report, and {output} is named like a model or data. {cure}")
    if not target.is_file():
        return
    if _is_among(target, _files_of(arguments)):
        raise _refusal(output, "an input of this command")
    for experiment in _in_play(arguments, repo):
        if _is_among(target, _files_of(vars(experiment.provenance))):
            raise _refusal(output, f"a file that {experiment.label} was made from")
    with open_binary(target) as file:
        is_foreign = _NOT_A_REPORT.search(file.read(_HEAD_BYTES))
    if is_foreign and not (target.suffix.lower() == ".zip" and is_bundle(target)):
        raise _refusal(output, "no earlier report, but perhaps a model, a database or data")


def _refusal(output: PathLike, what: str) -> InputError:
    return InputError(f"--output {output} is {what}, and would be overwritten. Name another file.")


def _is_among(target: Path, files: Iterable[Path]) -> bool:
    """Whatever the links on the way to either."""
    wanted = target.stat()
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # most words name no file
            if os.path.samestat(file.stat(), wanted):
                return True
    return False


def _files_of(settings: Mapping[str, Any], folder: Path = Path()) -> Iterator[Path]:
    """Every file that these arguments, or these fields of a record, may name."""
    any_files = names_code(settings.get("preprocess"))
    for key, value in settings.items():
        if key in ("command", "details", "inputs", "raw_outputs"):  # a record's, which name no input
            continue
        for text in _texts(value):
            words = re.split(r"""[\s"',=]+""", text)
            hook = HookRef.parse(text)
            yield from (absolute(folder / word) for word in (text, hook.file if hook else f"{text}.py", *words))
            # What cannot be read is the command's to report.
            with contextlib.suppress(InputError, OSError):
                yield from _files_behind(key, absolute(folder / text), any_files)


def _files_behind(key: str, path: Path, any_files: bool) -> Iterator[Path]:
    if key in _MODELS:
        yield from (*model_files(path), lineage_path(path))
    elif key in _DATA:
        source = open_source(path, any_files=any_files)
        yield from (file for index in range(len(source.names)) for file in source.files(index).values())
    elif key in _WHOLE_FOLDERS:
        yield from path.rglob("*")
    elif key == "file":
        for table in _tables(read_toml(path)):
            settings = {name: value for name, value in table.items() if name != "file"}
            yield from _files_of(settings, path.parent)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.path.expanduser(value)  # noqa: PTH111  (Path's raises on ~nobody)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _tables(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tables(item)


def _in_play(arguments: Mapping[str, Any], repo: Path) -> list[Experiment]:
    named: list[Any] = []
    for key in _EXPERIMENTS:
        value = arguments.get(key) or ()
        named += value if isinstance(value, tuple) else [value]
    policy = arguments.get("policy")
    with contextlib.suppress(InputError):
        table = read_toml(absolute(policy)) if isinstance(policy, str | os.PathLike) else policy or {}
        named += _texts(table.get("baseline"))
    tags = as_list(arguments.get("tags")) if "a" in arguments else []
    if not repo.exists() or not (named or tags):
        return []
    with Repo(repo) as store:
        found = store.experiments(tags) if tags else []
        for reference in named:
            with contextlib.suppress(InputError):
                found.append(store.find(reference))
    return found
