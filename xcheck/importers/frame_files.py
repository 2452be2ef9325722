"""Finds the files of a folder of results, and says which frame each belongs to."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from xcheck.importers.base import Importer
from xcheck.importers.frames import check_no_gaps
from xcheck.importers.outputs import sanitized
from xcheck.records.errors import InputError, counted, did_you_mean, note, some, warn
from xcheck.records.options import Option

FRAME = Option("frame", "The frame whose layers a single folder holds; else the first.", harmless=True)
_DIGITS = re.compile(r"(\d{1,18})")


def numbered_folders(folder: Path, prefix: str) -> dict[int, Path]:
    """The folders called `prefix` and a number, in its order."""
    pattern, found = re.compile(rf"{prefix}(\d{{1,18}})", re.IGNORECASE), dict[int, Path]()
    if not folder.is_dir():
        return {}
    for path in folder.iterdir():
        if (match := pattern.fullmatch(path.name)) and path.is_dir() and found.setdefault(int(match[1]), path) != path:
            raise InputError(f"{path} and {found[int(match[1])]} have the same number. Remove one.")
    return dict(sorted(found.items()))


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def name_folders(folders: Sequence[Path], importer: Importer) -> dict[str, Path]:
    """Each frame's folder of layers. With no `folders`, the importer's own is one frame's."""
    context, chosen = importer.context, importer.settings["frame"]
    if folders and chosen:
        raise InputError(f"{importer.path} holds a folder for each frame. Name one of those, or drop -o frame.")
    if folders:
        named = name_files([f"{folder.name}.dump" for folder in folders], importer)
        return {frame: importer.path / file.removesuffix(".dump") for frame, file in named.items()}
    if chosen and context.names is not None and not context.find(chosen):
        raise InputError(f"{context.names_from} has no frame {chosen}.{did_you_mean(chosen, context.names)}")
    if not chosen and context.names is not None:
        note(f"Taking {importer.path.name} for the first frame, {context.name(0)}. Name another with -o frame=NAME.")
    return {context.named(chosen) if chosen else context.name(0): importer.path}


def by_output(files: Sequence[str], outputs: Sequence[str]) -> dict[str, Sequence[str]]:
    """The files of each of several outputs, if all are named as `3_boxes.raw`, `3/boxes.raw` or `boxes/3.raw` are."""
    words = {output: sanitized(output) for output in sorted(outputs, key=len, reverse=True)}
    groups: dict[str, list[str]] = {}
    for file in files:
        stem = sanitized(file.rpartition(".")[0])
        found = [output for output, word in words.items() if stem.endswith(f"_{word}") or stem.startswith(f"{word}_")]
        if not found:
            return {"output": files}
        groups.setdefault(found[0], []).append(file)
    return dict(groups) if len(groups) > 1 else {"output": files}


def name_files(files: Sequence[str], importer: Importer) -> dict[str, str]:
    """Each frame's file, by the frame's name and in the frames' order. `files` are paths below the importer's."""
    context = importer.context
    stems = [file.rpartition(".")[0] or file for file in files]
    numbers = _numbers(stems)
    if context.names is None:
        is_counted = numbers is not None and (min(numbers) == 0 or importer.settings.get("first") is not None)
        if numbers and (is_counted or all(stem.isdecimal() for stem in stems)):
            return _by_number(files, numbers, importer)
        return _distinct(stems, files, importer.path)
    found = [
        context.find(stem) or context.find(file) or _find_loosely(stem, importer) for stem, file in zip(stems, files)
    ]
    if not any(found):
        found = _find_inside(stems, importer) or found
    matched = sum(name is not None for name in found)
    is_named = matched in (len(files), len(context.names)) or (matched > 0 and not numbers)
    if is_named and importer.settings.get("first") is None:
        if strays := [file for file, name in zip(files, found) if name is None]:
            warn(f"{context.names_from} has no frame for {counted(len(strays), 'file')}: {some(strays, 3)}.")
        order = {name: position for position, name in enumerate(context.names)}
        named = _distinct([name or stem for name, stem in zip(found, stems)], files, importer.path)
        return dict(sorted(named.items(), key=lambda item: order.get(item[0], len(order))))
    if numbers:
        return _by_number(files, numbers, importer)
    if len(files) != len(context.names):
        raise InputError(
            f"The {counted(len(files), 'file')} in {importer.path} ({some(files, 3)}) fit none of the frames that "
            f"{context.names_from} names. Call each after its frame, or number them from 0. "
            "If each is a layer, add -o each=layer."
        )
    warn(f"The files in {importer.path} are neither numbered nor called after frames, so they are paired in order.")
    return {context.name(number): file for number, file in enumerate(files)}


def _find_loosely(stem: str, importer: Importer) -> str | None:
    """`cat.rgb8.txt` and `cat_out.raw` stand for `cat.jpg`."""
    shorter = (stem.rpartition(".")[0], re.sub(r"[-_.](out|output|result)s?$", "", stem))
    return next((name for text in shorter if (name := importer.context.find(text))), None)


def _find_inside(stems: Sequence[str], importer: Importer) -> list[str | None] | None:
    """`out_cat.raw` and `cat/prob.raw` stand for `cat.jpg`, if all files add the same words to their frames' names.

    A bare number is left to count as a position.
    """
    words = [re.split(r"([-_./ ])", stem) for stem in stems]
    before, after = _shared_start(words), _shared_start([parts[::-1] for parts in words])
    for start, cut in itertools.product(range(0, before + 1, 2), range(0, after + 1, 2)):
        cores = ["".join(parts[start : len(parts) - cut]) for parts in words]
        if not all(map(str.isdecimal, cores)) and all(map(importer.context.find, cores)):
            return list(map(importer.context.find, cores))
    return None


def _shared_start(rows: Sequence[Sequence[str]]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows)))


def _numbers(stems: Sequence[str]) -> list[int] | None:
    """The one number in which the names differ."""
    parts = [_DIGITS.split(stem) for stem in stems]
    if len({tuple(part[::2]) for part in parts}) != 1 or len(parts[0]) == 1:
        return None
    columns = [[int(digits) for digits in column] for column in zip(*(part[1::2] for part in parts))]
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    return varying[0] if len(varying) == 1 and len(set(varying[0])) == len(stems) else None


def _by_number(files: Sequence[str], numbers: list[int], importer: Importer) -> dict[str, str]:
    first = first_number(sorted(numbers), importer)
    check_no_gaps(sorted(numbers), first, "the file of frame {}", importer.path, importer.settings["gaps"])
    return {importer.context.name(number - first): file for number, file in sorted(zip(numbers, files))}


def first_number(numbers: Sequence[int], importer: Importer) -> int:
    """Where the sorted numbers start: at 1 only if they cannot be a series from 0 that has lost its first."""
    given, names = importer.settings.get("first"), importer.context.names
    if given is not None:
        if numbers[0] < given:
            raise InputError(f"{importer.path} holds frame {numbers[0]}, which is before -o first={given}. Lower it.")
        return int(given)
    if numbers[0] == 1 and names is not None and numbers[-1] == len(names):
        note(f"The frames in {importer.path.name} are numbered from 1.")
        return 1
    if numbers[0] == 1 and importer.settings["gaps"] != "allow":
        raise InputError(
            f"{importer.path} lacks frame 0. If its frames are numbered from 1, add -o first=1; "
            "if that one was lost, fetch it again or add -o gaps=allow."
        )
    return 0


def _distinct(names: Sequence[str], files: Sequence[str], folder: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, file in zip(names, files):
        if named.setdefault(name, file) != file:
            raise InputError(f"In {folder}, {named[name]} and {file} both belong to frame {name}. Remove one.")
    return named
