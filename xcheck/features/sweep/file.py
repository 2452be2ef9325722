"""Reads an experiment file, and expands its matrices into references with their ports."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from xcheck.features.sweep.result import name_prefix
from xcheck.features.sweep.settings import Settings, Table, canonical, flattened, shown, spelled, texts, with_variables
from xcheck.formats.model_files import split_selector
from xcheck.formats.text import read_toml
from xcheck.recording.secrets import Secrets
from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.limits import MAX_NESTING
from xcheck.records.options import is_hidden

_LONGEST_WORD = 32
_PATH_KEYS = ("model", "data", "labels", "classes", "policy")
MAX_RUNS = 10_000
MAX_FILE_BYTES = 2**20
Pairs = list[tuple[str, Any]]


def short_name(settings: Settings, table: Table, point: Table, reference: Settings | None = None) -> str:
    """The given name, else the model with what its table does to it; then its values in the matrix."""
    point = shown(point, settings, Secrets())
    if "name" in point:
        return "-".join([settings.run["name"], *_words({key: point[key] for key in point if key != "name"})])
    if "name" in settings.run:
        unsaid = {
            key: value for key, value in point.items() if f"{{{key.removeprefix('vars.')}}}" not in str(table["name"])
        }
        return "-".join([settings.run["name"], *_words(unsaid)])
    file = _model_file(settings)
    model = file.stem if reference and _model_file(reference).suffix == file.suffix else file.name
    own = {key: value for key, value in table.items() if key.partition(".")[0] in ("runtime", "options")}
    varied = {key: value for key, value in point.items() if key not in ("model", "build")}
    words = [
        *(name for name, _ in settings.stages),
        *_words(shown(own, settings, Secrets()), brief=True),
        *_words(varied),
    ]
    is_said = {str(value) for key, value in point.items() if key.startswith("vars.") and str(value) in model}
    return "-".join([_slug(model), *(word for word in words if word not in is_said)])


def _model_file(settings: Settings) -> PurePath:
    return PurePath(split_selector(settings.run["model"])[0])


class Names:
    """Hands out each name once. Generated ones start with the file's name, so that files can share a repo."""

    def __init__(self, file: Path) -> None:
        self._prefix, self._taken, self._uses = name_prefix(file.name), set[str](), Counter[str]()

    def claim(self, short: str, settings: Settings) -> str:
        is_given = "name" in settings.run
        first = name = short if is_given else self._prefix + short
        if name in self._taken and name == settings.run.get("name"):
            raise InputError(f"The name {name} is given twice. Choose another.")
        while name in self._taken:
            self._uses[first] += 1
            name = f"{first}-{self._uses[first] + 1}"
        self._taken.add(name)
        return name


def _words(values: Table, *, brief: bool = False) -> Iterator[str]:
    """`brief` leaves out what makes no word, such as a command line."""
    for key, value in flattened(values):
        if not brief or re.fullmatch(r"[\w.,+-]{1,20}", str(value)):
            yield _word(key, value)


def _word(key: str, value: Any) -> str:
    if is_hidden(value):  # what stands in for it differs between machines, and a name must not
        return _slug(key.rpartition(".")[2])
    if isinstance(value, bool | int | float):
        return f"{_slug(key.rpartition('.')[2])}={str(value).lower()}"
    if isinstance(value, dict):
        return _slug("-".join(f"{name}-{_word(name, item)}" for name, item in value.items()))
    if isinstance(value, list):
        return "+".join(_word(key, item) for item in value) or "none"
    return _slug(PurePath(str(value)).stem if key in _PATH_KEYS else str(value))


def _slug(text: str) -> str:
    return re.sub(r"[^\w.,=+]+", "-", text).strip("-")[:_LONGEST_WORD].strip("-") or "none"


@dataclass(frozen=True)
class Entry:
    """One run as the file describes it."""

    name: str  # of its experiment
    aliases: tuple[str, ...]  # what a policy's `baseline` and --only may also call it
    where: str
    settings: Settings
    matrix: Table
    ports: list["Entry"] = field(default_factory=list)


@dataclass(frozen=True)
class _Section:
    where: str
    values: Table
    matrix: dict[str, list[Any]]

    def __len__(self) -> int:
        return math.prod(map(len, self.matrix.values()))

    def points(self) -> Iterator[Table]:
        return (dict(zip(self.matrix, values)) for values in itertools.product(*self.matrix.values()))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Says in which part of the file an error lies."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_entries(path: Path) -> list[Entry]:
    """The references of the file."""
    top, references, ports = _sections(path)
    reference_count = len(top) * sum(map(len, references))
    served = sum(len(top) * len(r) * len(p) for r in references for p in ports if _serves(r, p))
    if reference_count + served > MAX_RUNS:
        raise _too_large(path.name, reference_count + served)
    names, entries = Names(path), []
    with_several = [len(top) * sum(len(r) for r in references if _serves(r, port)) > 1 for port in ports]
    for shared, section in itertools.product(top.points(), references):
        common = [*top.values.items(), *shared.items()]
        for point in section.points():
            own = [*section.values.items(), *point.items()]
            with located(section.where):
                settings = _settings(path.parent.resolve(), [*common, *own])
                is_sole = reference_count == 1 and "name" not in settings.run
                short = "reference" if is_sole else short_name(settings, section.values, shared | point)
                reference = Entry(names.claim(short, settings), (short,), section.where, settings, shared | point)
            for port, is_shared in zip(ports, with_several):
                if _serves(section, port):
                    variables = [pair for pair in own if pair[0].partition(".")[0] == "vars"]
                    reference.ports.extend(_ports(port, reference, [*common, *variables], names, is_shared))
            entries.append(reference)
    return entries


def _ports(section: _Section, reference: Entry, common: Pairs, names: Names, is_shared: bool) -> Iterator[Entry]:
    for point in section.points():
        pairs = [*common, *section.values.items(), *point.items()]
        with located(section.where):
            inherits = "model" not in section.values and "model" not in point
            settings = _settings(
                reference.settings.folder, pairs, reference.settings if inherits else None, len(common)
            )
            short = short_name(settings, section.values, point, reference.settings)
            is_distinct = "name" in settings.run and settings.run["name"] != dict(pairs)["name"]  # through a variable
            full = f"{reference.aliases[0]}/{short}" if is_shared and not is_distinct else short
            name = names.claim(full, settings)
        yield Entry(name, (short, full), section.where, settings, reference.matrix | point)


def _settings(folder: Path, pairs: Pairs, source: Settings | None = None, after: int = 0) -> Settings:
    """With `source`, the run takes that one's model and build, unless a pair from position `after` on sets them."""
    variables: Table = {}
    for key, value in pairs:
        if key == "vars" and not isinstance(value, dict):
            raise InputError(f'vars must be a table, such as {{ net = "resnet" }}, not {value!r}.')
        if key == "vars":
            variables |= value
        elif key.startswith("vars."):
            variables[key.removeprefix("vars.")] = value
    if source is not None:
        stages = [{name: options} for name, options in source.stages]
        inherited = [("model", source.run["model"]), ("build", stages), ("script_args", source.script_args)]
        inherited += [("depends", source.depends)] if source.depends is not None else []
        pairs = [*pairs[:after], *inherited, *pairs[after:]]
    settings = Settings(folder)
    for key, value in pairs:
        if key.partition(".")[0] not in ("vars", "reference"):
            settings.set(key, with_variables(value, variables))
    if "model" not in settings.run:
        raise InputError('There is no model. Add model = "FILE".')
    return settings


def _serves(reference: _Section, port: _Section) -> bool:
    return "reference" not in port.values or str(reference.values.get("name")) in port.values["reference"]


def _sections(path: Path) -> tuple[_Section, list[_Section], list[_Section]]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is above the limit of {MAX_FILE_BYTES:,} bytes for an experiment file. Use a matrix, or split it."
        )
    table = read_toml(path)
    with located(path.name):
        _check_nesting(table)
        table = _canonical_keys(table, ("port", "matrix"))
        tables = {role: _tables(role, table.pop(role, [])) for role in ("reference", "port")}
    top = _section(path.name, table)
    references, ports = (_numbered(f"{path.name}, {role}", tables[role]) for role in ("reference", "port"))
    if "name" in top.values or "name" in top.matrix:
        raise InputError(f"{path.name}: A name cannot apply to every run. Put it under [reference] or [[port]].")
    _check_references(references, ports)
    return top, references, ports


def _tables(role: str, value: Any) -> list[Table]:
    tables = value if isinstance(value, list) else [value]
    if not tables or not all(isinstance(table, dict) for table in tables):
        header = "[reference]" if role == "reference" else "[[port]]"
        raise InputError(f'There is no {header} table. Add the line {header}, and below it model = "FILE".')
    return tables


def _numbered(where: str, tables: Sequence[Table]) -> list[_Section]:
    return [_section(f"{where} {number}" if len(tables) > 1 else where, each) for number, each in enumerate(tables, 1)]


def _section(where: str, table: Table) -> _Section:
    with located(where):
        values = _canonical_keys(table, ("matrix",))
        matrix = _matrix(values.pop("matrix")) if "matrix" in values else {}
        if both := [key for key in matrix if key in values and key not in ("tags", "options", "policy", "vars")]:
            raise InputError(f"{both[0]} is given both as a key and in the matrix. Keep one.")
        if "reference" in values:
            values["reference"] = texts("reference", values["reference"])
    return _Section(where, values, matrix)


def _matrix(table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise InputError('matrix must be a table of lists, such as { "options.threads" = [1, 2] }.')
    matrix = _canonical_keys(list(flattened(table)), ())
    if not matrix:
        raise InputError("The matrix is empty. Give it a key with a list of values, or remove it.")
    for key, values in matrix.items():
        if not isinstance(values, list):
            raise InputError(f"{key} in the matrix must be a list, such as [{values!r}].")
        if not values:
            raise InputError(f"The matrix is empty, since {key} lists no values. Add some, or remove the key.")
    if "reference" in matrix:
        raise InputError('A matrix cannot choose references. Write reference = ["a", "b"] in the port.')
    if (size := math.prod(map(len, matrix.values()))) > MAX_RUNS:
        raise _too_large("The matrix", size)
    return matrix


def _canonical_keys(table: Table | Pairs, also: tuple[str, ...]) -> Table:
    found: Table = {}
    for key, value in table.items() if isinstance(table, dict) else table:
        if (spelling := canonical(key, also)) in found:
            raise InputError(f"{spelled(key)} is given twice. Keep one.")
        found[spelling] = value
    # A whole group comes before its single entries, wherever the file has them.
    return dict(sorted(found.items(), key=lambda pair: pair[0].startswith(("build.", "policy."))))


def _check_references(references: Sequence[_Section], ports: Sequence[_Section]) -> None:
    names = [str(section.values["name"]) for section in references if "name" in section.values]
    for section in references:
        if "reference" in section.values:
            raise InputError(f"{section.where}: Only a port has the key reference. Remove it.")
    for section in ports:
        wanted = section.values.get("reference")
        unknown = [""] if wanted == [] else [name for name in wanted or () if name not in names]
        if unknown:
            hint = did_you_mean(unknown[0], names) or ' Give the reference a name = "...".'
            raise InputError(f"{section.where}: No reference is named {unknown[0]!r}.{hint}")
    for section in references:
        if not any(_serves(section, port) for port in ports):
            raise InputError(f"{section.where}: No port is compared with it. Add one, or remove it.")


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"It is nested more than {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"The text {value!r} holds a null character. Remove it.")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_nesting([key, item], depth + key.count("."))
    elif isinstance(value, list):
        for item in value:
            _check_nesting(item, depth + 1)


def _too_large(what: str, size: int) -> InputError:
    count = f"{size:,}" if size < 10**15 else "over 10^15"
    return InputError(
        f"{what} expands to {count} runs, above the limit of {MAX_RUNS:,}. Shorten its lists, or split it."
    )
