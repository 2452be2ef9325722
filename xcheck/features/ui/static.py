"""Writes the site as files that link to each other, by following the links from its first page."""

import hashlib
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from xcheck.features.ui.experiments import STATIC_ROWS
from xcheck.features.ui.pages import HOME, PAGES, respond
from xcheck.formats.files import replacing
from xcheck.records.errors import InputError

_INDEX, _SIGNATURE = "index.html", b"<footer>Made by xcheck "
_OWN_FILE = re.compile(rf"index\.html|({'|'.join(PAGES)})-[0-9a-f]{{16}}\.html")


class StaticSite:
    def __init__(self, repo: Path, folder: Path) -> None:
        self._repo, self._folder = repo, folder
        self._files, self._due = set[str](), deque[tuple[str, str, Mapping[str, str]]]()
        self._experiments = 0

    def write(self) -> int:
        """Returns the number of pages. An earlier site's are replaced, and other files stay."""
        self._check_folder()
        self._address(HOME, {})
        while self._due:
            file, kind, parameters = self._due.popleft()
            with replacing(self._folder / file) as scratch:
                page = respond(self._repo, kind, parameters, self._address, is_static=True)
                scratch.write_text(page.html, encoding="utf-8")
        for path in self._folder.iterdir():
            if _OWN_FILE.fullmatch(path.name) and path.name not in self._files:
                path.unlink()
        return len(self._files)

    def _address(self, kind: str, parameters: Mapping[str, str]) -> str | None:
        """The same in every export, so that it can be shared."""
        digest = hashlib.sha256(ascii(sorted(parameters.items())).encode()).hexdigest()[:16]
        file = _INDEX if kind == HOME else f"{kind}-{digest}.html"
        if file not in self._files:
            self._experiments += kind == "experiment"
            if kind == "experiment" and self._experiments > 2 * STATIC_ROWS:
                return None
            self._files.add(file)
            self._due.append((file, kind, parameters))
        return file

    def _check_folder(self) -> None:
        folder, index = self._folder, self._folder / _INDEX
        if folder.is_file() or folder.suffix.lower() in (".html", ".htm"):
            raise InputError(f"--output {folder} names a file, and a site is many. Name a folder, such as site.")
        if index.is_file() and _SIGNATURE not in index.read_bytes():
            raise InputError(f"{index} is not xcheck's, and would be overwritten. Name another folder.")
