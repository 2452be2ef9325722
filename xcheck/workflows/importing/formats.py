"""Which importer reads a path, and which options it takes."""

import itertools
import pickletools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from xcheck import registry
from xcheck.formats.kinds import kind_of
from xcheck.importers.outputs import COMMON_OPTIONS, OUTPUT_OPTIONS
from xcheck.importers.sniff import head_bytes, head_text
from xcheck.records.errors import InputError
from xcheck.records.options import Option

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_ALIASES = {"raw": "folder", "qnn": "folder", "logcat": "serial", "tsv": "csv", "ndjson": "jsonl", "loadgen": "mlperf"}


def refuse_unreadable(path: Path) -> None:
    if not path.is_file() and not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, and an import reads twice. Save it to a file first.")
    if path.is_file() and (path.suffix.lower() in _PICKLE_SUFFIXES or _is_pickle(head_bytes(path))):
        raise InputError(
            f"{path} is a pickle, which could run code, so xcheck never reads it. Save the outputs with numpy.save."
        )


def _is_pickle(head: bytes) -> bool:
    """Raw values may start like one, so its first opcodes must make sense too. Listing them runs nothing."""
    if not re.match(rb"\x80[\x02-\x05]|\([dl]p0\n|cnumpy\.", head):
        return False
    try:
        opcodes = [opcode.name for opcode, _, _ in itertools.islice(pickletools.genops(head), 6)]
    except (ValueError, MemoryError):
        return False
    return len(opcodes) > 2


def named_format(name: str, path: Path) -> str:
    """The importer that `--from` means. A folder of .npy files is a folder."""
    return "folder" if path.is_dir() and name in ("npy", "npz") else _ALIASES.get(name, name)


def detect_format(path: Path, given_options: Collection[str]) -> str:
    """The one format that claims the path at the highest priority."""
    importers = registry.load_all("importer")
    for name, kind in importers.items():
        if getattr(kind, "implied_by", None) in given_options:
            return name
    for priority in sorted({getattr(kind, "priority", 0) for kind in importers.values()}, reverse=True):
        claims = [n for n, kind in importers.items() if getattr(kind, "priority", 0) == priority and kind.detect(path)]
        if len(claims) > 1:
            raise InputError(f"{path} could be read as {' or '.join(claims)}. Choose with --from.")
        if claims:
            return claims[0]
    if path.is_file() and not head_bytes(path).strip(b"[]{} \t\r\n"):
        raise InputError(f"{path} is empty. Check that the tool finished and wrote its results.")
    text = head_text(path)
    found = kind_of(path, text.splitlines()) if text else "binary data"
    cause = f": it looks like {found}" if found else ""
    raise InputError(
        f"The format of {path} is unknown{cause}. For a log, describe its lines with -o pattern=REGEX; "
        f"else name the format with --from: {', '.join(importers)}."
    )


def declared_options(kind: Any) -> list[Option]:
    """An importer's own declaration replaces the common one of the same name."""
    return list({option.name: option for option in (*COMMON_OPTIONS, *OUTPUT_OPTIONS, *kind.options)}.values())
