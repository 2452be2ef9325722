"""Class names: reading them, lining them up with a model's outputs, and finding a class by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xcheck.formats.json_stream import read_json
from xcheck.formats.kinds import FRAME_SUFFIXES, JSON, PBTXT, YAML, coco_kind, kind_of
from xcheck.formats.text import guess_separator, read_lines, read_text, split_cells
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_UNNAMED_CLASSES

_MOST_BYTES = 4 * 2**20  # both parsers are slow, and 21,000 names take less than 1 MB
_NUMBERED = (
    re.compile(r'"?(?P<number>\d{1,18})(\.0)?"?\s*[\s:,;|]\s*(?P<name>.+)'),
    re.compile(r'(?P<name>.+)[\t,;|] ?"?(?P<number>\d{1,18})"?'),
)
_CELL = r"(?:^|[\s,;|]+)-?\d[\d.e+-]*(?=[\s,;|]|$)"
_FILE_SUFFIXES = "|".join(map(re.escape, sorted(FRAME_SUFFIXES | {".wav", ".flac", ".txt"})))
# What a third of the lines of a file do not hold, if they are class names.
_NO_NAMES = {
    "a list of files": re.compile(rf'\w({_FILE_SUFFIXES})([\s,;|"]|$)', re.IGNORECASE),
    "a table of numbers": re.compile(rf"(?:{_CELL}){{3}}|\d\.\d{{3}}|(^|[,;|])\d+[,;|].*[,;|].*[,;|]"),
    "a report": re.compile(r"\S {3,}\S+ {2,}\S|\S {3,}\d|^(Warning|Info|Error): |[-=]{8}|[│─═]| = "),
}
_HEADER_LINES = 10
_NUMBER_HEADING = r"((class|label)[ _]?)?(id|idx|index|number)"
_HEADER = re.compile(
    rf'\W?({_NUMBER_HEADING}\W+)?(class|label|category|name|display)(es|s)?([ _]?names?)?(\W+{_NUMBER_HEADING})?"?',
    re.IGNORECASE,
)


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, since a class may be called `no`, `null` or `007`."""
    import yaml

    try:
        return yaml.load(read_text(path, _MOST_BYTES), yaml.BaseLoader)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}. Fix that line.") from None


def read_label_map(path: Path) -> dict[int, str]:
    """Names by id, from a StringIntLabelMap of TensorFlow's Object Detection API."""
    from google.protobuf import text_format

    label_map = _empty_label_map()
    try:
        text_format.Parse(read_text(path, _MOST_BYTES), label_map, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise InputError(f"{path} is not a valid label map: {str(error)[:200]}. Fix that line.") from None
    if not label_map.item:
        raise InputError(f"{path} is protobuf text, but no label map. It needs an `item {{ id name }}` per class.")
    names: dict[int, str] = {}
    for number, item in enumerate(label_map.item, 1):
        name = item.display_name or item.name
        if not name or not item.HasField("id") or item.id < 0:
            raise InputError(f"Item {number} of {path} lacks a name, or an id from 0 up. Give it both.")
        if names.setdefault(item.id, name) != name:
            raise InputError(f"{path} gives the id {item.id} to both {names[item.id]} and {name}. Keep one.")
    return names


def _empty_label_map() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    item = file.message_type.add(name="Item")
    item.field.add(name="name", number=1, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL)
    item.field.add(name="id", number=2, type=field.TYPE_INT32, label=field.LABEL_OPTIONAL)
    item.field.add(name="display_name", number=3, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL)
    items = file.message_type.add(name="LabelMap")
    items.field.add(name="item", number=1, type=field.TYPE_MESSAGE, type_name="Item", label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["LabelMap"]()


def read_class_names(path: Path) -> list[str]:
    """One name per line, with or without its number; JSON; Ultralytics' YAML; or a label map.

    The first line of a list stays even if it may be a header.
    """
    lines = [line for _, line in read_lines(path)]
    kind = kind_of(path, lines)
    if kind == PBTXT:
        return _without_gaps({0: "background"} | read_label_map(path), path)  # which the format reserves
    if kind == YAML:
        return _without_gaps(_names_in(read_yaml(path), path, kind), path)
    if kind == JSON:  # or a list or a dict as Python prints it, which YAML reads
        document = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
        return _without_gaps(_counted_from_zero(_names_in(document, path, kind)), path)
    if kind:
        raise _not_class_names(path, kind)
    return _listed_names(lines, path)


def _not_class_names(path: Path, kind: str) -> InputError:
    return InputError(
        f"--classes {path} looks like {kind}, from which xcheck reads no class names. Give one name per line, "
        "a JSON list, a YAML file with `names`, or a label_map.pbtxt."
    )


def _listed_names(lines: list[str], path: Path) -> list[str]:
    lines = [line.strip().rstrip(",;") for line in lines]
    lines = [line for line in lines if line and not re.match(r"#\s+\w", line)]
    if not lines:
        raise InputError(f"--classes {path} is empty. It needs one class name per line.")
    by_number = _by_number(_headed_columns(lines) or lines[bool(_HEADER.fullmatch(lines[0])) :])
    is_numbered = bool(by_number) and min(by_number) in (0, 1)
    names = list(by_number.values()) if is_numbered else [_unquote(line) for line in lines]
    for kind, pattern in _NO_NAMES.items():
        if 3 * sum(bool(pattern.search(name[:1000])) for name in names) >= len(names):
            raise _not_class_names(path, kind)
    return _without_gaps(_counted_from_zero(by_number), path) if is_numbered else names


def _counted_from_zero(by_number: dict[int, str]) -> dict[int, str]:
    """Numbers from 1 may count lines or classes; the model's width tells, unless there are gaps."""
    if sorted(by_number) != list(range(1, len(by_number) + 1)):
        return by_number
    return {number - 1: name for number, name in by_number.items()}


def _without_gaps(by_number: dict[int, str], path: Path) -> list[str]:
    """A class without a name is called by its number."""
    highest = max(by_number)
    if highest + 1 - len(by_number) > MAX_UNNAMED_CLASSES:
        raise InputError(
            f"--classes {path} numbers a class {highest:,} and names only {len(by_number):,}, which leaves more than "
            f"the limit of {MAX_UNNAMED_CLASSES:,} without a name. Number each class as the model does."
        )
    return [by_number.get(number) or str(number) for number in range(highest + 1)]


def _headed_columns(lines: Sequence[str]) -> list[str]:
    """The number and the name from each row of a table, which may have titles above it and other columns."""
    separator = guess_separator(lines) or ","
    for position, line in enumerate(lines[:_HEADER_LINES]):
        headings = split_cells(line, separator)
        numbers = [column for column, text in enumerate(headings) if re.fullmatch(_NUMBER_HEADING, text.lower())]
        names = [column for column, text in enumerate(headings) if column not in numbers and _HEADER.fullmatch(text)]
        if numbers and names:
            rows = (split_cells(row, separator) + [""] * len(headings) for row in lines[position + 1 :])
            return [f"{cells[numbers[0]]}\t{cells[names[0]]}" for cells in rows]
    return []


def _by_number(lines: Sequence[str]) -> dict[int, str]:
    for pattern in _NUMBERED:
        found = {int(match["number"]): _unquote(match["name"]) for match in map(pattern.fullmatch, lines) if match}
        if len(found) == len(lines) > 1:
            return found
    return {}


def _names_in(document: Any, path: Path, kind: str) -> dict[int, str]:
    """A list of names, or names by index or indices by name. Keras gives each as its WordNet id and name."""
    if isinstance(document, dict):
        if coco := coco_kind(document):
            raise _not_class_names(path, coco)
        document = next((document[key] for key in ("id2label", "names") if key in document), document)
    pairs: list[tuple[Any, Any]] = []
    if isinstance(document, list):
        pairs = list(enumerate(document))
    elif isinstance(document, dict) and all(map(_is_index, document)):
        pairs = list(document.items())
    elif isinstance(document, dict) and all(map(_is_index, document.values())):
        # Settings such as `epochs: 100` have this form too, but do not count from 0 or 1.
        is_counted = min(map(int, document.values())) <= 1 and len(set(document.values())) == len(document)
        pairs = [(index, name) for name, index in document.items() if is_counted]
    words = {int(index): name if isinstance(name, list) else [name] for index, name in pairs}
    if not words or not all(isinstance(word, str) for name in words.values() for word in name):
        raise _not_class_names(path, f"{kind} of another kind")
    return {index: " ".join(" ".join(name).split()) for index, name in words.items()}


def _is_index(value: object) -> bool:
    return isinstance(value, int | str) and bool(re.fullmatch(r"[0-9]{1,18}", str(value)))


def _unquote(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"') if is_quoted else text


def align_class_names(names: Sequence[str], width: int | None, offset: int, source: object) -> tuple[str, ...]:
    """Names by class. The file may list every output, the background too, or only the classes."""
    if width is None or width == 1:
        return tuple(names)
    if _HEADER.fullmatch(names[0]) and len(names) - 1 in (width, width - offset):
        names = names[1:]
    if len(names) in (width, width - offset):
        return tuple(names[len(names) - (width - offset) :])
    extra = width - len(names)
    cure = "If output 0 is a background class, add --class-offset 1." if extra == 1 else "List its own, one per line."
    raise InputError(f"{source} names {len(names):,} classes, and the model has {width:,} outputs. {cure}")


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


class ClassIndex:
    """Finds a class by its whole name, else by its WordNet id or one of its comma-separated synonyms."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact, self._whole, self._partial = (defaultdict[str, set[int]](set) for _ in range(3))
        for index, name in enumerate(names):
            self._exact[name].add(index)
            self._whole[_fold(name)].add(index)
            synset = re.fullmatch(r"(n\d{8})\s+(.*)", name)
            parts = [*synset.groups(), *synset[2].split(",")] if synset else name.split(",")
            for part in parts:
                self._partial[_fold(part)].add(index)

    def matches(self, name: str) -> list[int]:
        return sorted(self._exact.get(name) or self._whole.get(_fold(name)) or self._partial.get(_fold(name)) or ())


def labels_from_folders(
    frames: Sequence[str], class_names: Sequence[str], class_count: int | None
) -> tuple[dict[str, int], tuple[str, ...]] | None:
    """Labels and class names, if the first level of folders can only be the model's classes."""
    if not all("/" in frame for frame in frames):
        return None
    folders = sorted({frame.partition("/")[0] for frame in frames})
    index = ClassIndex(class_names)
    if class_names and all(len(index.matches(folder)) == 1 for folder in folders):
        classes = {folder: index.matches(folder)[0] for folder in folders}
    elif len(folders) > 1 and all(folder.isdecimal() and int(folder) < (class_count or 0) for folder in folders):
        classes = {folder: int(folder) for folder in folders}
    elif not class_names and 1 < len(folders) == class_count:
        classes, class_names = {folder: number for number, folder in enumerate(folders)}, folders
    else:
        return None
    return {frame: classes[frame.partition("/")[0]] for frame in frames}, tuple(class_names)
