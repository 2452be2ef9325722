"""The folder that RKNN's `accuracy_analysis` writes for one frame: a file per layer, and a map of their names."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from xcheck.records.errors import InputError

NAME_MAP, _ERRORS = "map_name_to_file.txt", "error_analysis.txt"
# Names are padded into columns, and a layer's may hold spaces.
_ENTRY = re.compile(r"(\S.*?)\s+([^\s/\\]+)\.(?:txt|npy)\s*")


def layer_files(folder: Path, side: str, read_text: Callable[[Path], str]) -> dict[str, Path]:
    """By layer, in the order in which they run. An array wins over the text beside it, which has no shape.

    Left out are the layers that this side lacks, and those inside a fused op, which the NPU never holds.
    """
    entries = (_ENTRY.fullmatch(line) for line in read_text(folder / NAME_MAP).splitlines())
    errors = read_text(folder / _ERRORS) if (folder / _ERRORS).is_file() else ""
    fused = {line.partition("] ")[2].strip() for line in errors.splitlines()}  # a row with no figures is a name
    files = {}
    for entry in (entry for entry in entries if entry and entry[1] not in fused):
        places = (folder / side / place for place in (f"npy/{entry[2]}.npy", f"{entry[2]}.npy", f"{entry[2]}.txt"))
        if file := next((place for place in places if place.is_file()), None):
            files[entry[1]] = file
    if not files:
        raise InputError(f"{folder / side} holds none of the files that {NAME_MAP} lists. Copy the whole folder again.")
    return files
