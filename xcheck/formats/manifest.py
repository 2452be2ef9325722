"""The manifest that `inputs` writes, from which an import learns what each frame's source was."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xcheck.formats.json_stream import read_json
from xcheck.formats.text import open_text
from xcheck.records.errors import InputError
from xcheck.records.frames import DIGEST_BYTES
from xcheck.records.result import SCHEMA

MANIFEST_NAME = "manifest.json"
_KIND = "xcheck inputs"


@dataclass(frozen=True)
class ManifestFrame:
    name: str
    digest: bytes | None
    files: tuple[str, ...]  # below the folder


@dataclass(frozen=True)
class Manifest:
    path: Path
    frames: tuple[ManifestFrame, ...]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        document = read_json(path)
        try:
            frames = tuple(map(_frame, document["frames"]))
            if document["kind"] != _KIND or len({frame.name for frame in frames}) < max(1, len(frames)):
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a manifest from `xcheck inputs`. Write it again with that.") from None
        return cls(path, frames)


def is_manifest(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_text(path) as text:
        return bool(re.search(rf'"kind":\s*"{_KIND}"', text.read(4096)))


def write_manifest(path: Path, facts: dict[str, Any], frames: Iterable[ManifestFrame]) -> None:
    """A frame to a line."""
    head = json.dumps({"schema": SCHEMA, "kind": _KIND, **facts}, indent=2).removesuffix("\n}")
    lines = (
        json.dumps({"frame": frame.name, "digest": frame.digest and frame.digest.hex(), "files": frame.files})
        for frame in frames
    )
    path.write_text(head + ',\n  "frames": [\n    ' + ",\n    ".join(lines) + "\n  ]\n}\n", encoding="utf-8")


def _frame(entry: Any) -> ManifestFrame:
    digest = None if entry["digest"] is None else bytes.fromhex(entry["digest"])
    if not isinstance(entry["frame"], str) or (digest is not None and len(digest) != DIGEST_BYTES):
        raise ValueError
    return ManifestFrame(entry["frame"], digest, tuple(map(str, entry["files"])))
