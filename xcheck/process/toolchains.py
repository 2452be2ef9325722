"""Heavy packages that may live in an environment of their own: where they are, and in which version."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xcheck.records.errors import ToolError

PINS = Path(__file__).with_name("pins")  # a file of pip requirements for each built-in toolchain
_CHECKOUT = Path(__file__).parents[2]
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Toolchain:
    environment: str  # its name for `xcheck toolchain`
    packages: Mapping[str, str]  # the module of each distribution that it cannot work without
    requirements: str = ""  # for pip, where `PINS` has no file of that name
    helpers: Sequence[str] = ()  # further distributions whose version may change a result

    @property
    def install_hint(self) -> str:
        command = shlex.join(["xcheck", "toolchain", self.environment])
        return f"Set it up with `{command}`, or give --python an environment that has {' and '.join(self.packages)}."

    def find(self) -> str | None:
        """An interpreter that has it: xcheck's own, else that of the environment made for it."""
        made = (python_in(home / self.environment) for home in _homes())
        candidates = [sys.executable, *(str(python) for python in made if python.is_file())]
        return next((python for python in candidates if self.version(python)), None)

    def version(self, python: str) -> str | None:
        """Such as `torch 2.13.0, onnx 1.24.0`; None where it is not installed. Imports none of it."""
        names = [*self.packages, *self.helpers]
        if python == sys.executable:
            found = versions_here(self.packages, self.helpers)
        elif folders := _site_packages(Path(python)):
            found = _versions(names, folders)
        else:
            found = _ask(python, self)
        if any(name not in found for name in self.packages):
            return None
        return ", ".join(f"{name} {found[name]}" for name in names if name in found)


def versions_here(packages: Mapping[str, str], helpers: Sequence[str]) -> dict[str, str]:
    found = _versions([*packages, *helpers], sys.path)
    for name, module in packages.items():
        # A source build, or a vendor's fork under another name, is told apart by its date.
        if name not in found and (spec := importlib.util.find_spec(module)) and spec.origin:
            found[name] = f"of {Path(spec.origin).stat().st_mtime:.0f}"
    return found


def _versions(names: Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    """From the names of the .dist-info folders, which is far quicker than parsing what they hold."""
    installed: dict[str, str] = {}
    for folder in folders:
        for entry in Path(folder).glob("*.dist-info"):
            name, _, version = entry.stem.partition("-")
            installed.setdefault(name.lower().replace("_", "-"), version)
    return {name: installed[name] for name in names if name in installed}


def _site_packages(python: Path) -> list[str]:
    """Where a plain virtual environment keeps its packages; nothing where only the interpreter can tell."""
    root = python.parents[1]
    try:
        is_sealed = "include-system-site-packages = false" in (root / "pyvenv.cfg").read_text(errors="replace")
    except OSError:
        return []
    folders = list(root.glob("lib/python*/site-packages"))
    reaches_out = os.environ.get("PYTHONPATH") or any(_adds_paths(folder) for folder in folders)
    return [str(folder) for folder in folders] if is_sealed and python.is_symlink() and not reaches_out else []


def _adds_paths(folder: Path) -> bool:
    lines = (line for file in folder.glob("*.pth") for line in file.read_text(errors="replace").splitlines())
    return any(line.startswith(("/", ".")) for line in lines)


def _ask(python: str, toolchain: Toolchain) -> dict[str, str]:
    from xcheck.process.worker import Worker

    try:
        with Worker(python, what="The search for a toolchain", timeout=_PROBE_SECONDS) as worker:
            return dict(worker.call(f"{__name__}:versions_here", toolchain.packages, toolchain.helpers))
    except ToolError as error:
        if "No module named 'numpy'" in error.log:  # which every toolchain needs
            return {}
        raise


def python_in(environment: Path) -> Path:
    return environment / "Scripts" / "python.exe" if os.name == "nt" else environment / "bin" / "python"


def environment_folder(name: str) -> Path:
    """Where a toolchain's environment is, or else where it is to be made."""
    folders = [home / name for home in _homes()]
    return next((folder for folder in folders if folder.is_dir()), folders[0])


def _homes() -> list[Path]:
    is_checkout = (_CHECKOUT / "scripts" / "toolchain").is_file()
    if named := os.environ.get("XCHECK_TOOLCHAINS"):
        return [(_CHECKOUT if is_checkout else Path.cwd()) / Path(named).expanduser()]
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "xcheck" / "toolchains"
    return [_CHECKOUT / ".toolchains", data] if is_checkout else [data]
