"""What a sweep calls its experiments. A name comes from its own table, so it survives edits of other ports."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from xcheck.formats.model_files import split_selector
from xcheck.records.errors import InputError
from xcheck.records.sweep import name_prefix
from xcheck.workflows.sharing.secrets import Secrets, is_hidden
from xcheck.workflows.sweeping.settings import Settings, Table, flattened, shown

_LONGEST_WORD = 32
_PATH_KEYS = ("model", "data", "labels", "classes", "policy")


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
