"""Which runtime and which toolchains a run needs, whether they are installed, and in which version."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xcheck import registry
from xcheck.adapters.base import Runtime, install_hint_for
from xcheck.engine.engine import Engine, find_interpreter, named_runtime, runtime_version
from xcheck.features.build.chain import Chain, find_tools
from xcheck.formats.model_files import DEFAULT_RUNTIMES, readers_of
from xcheck.records.errors import InputError, ToolError
from xcheck.records.options import parse_options

_PROBE_SECONDS = 30.0


class UnavailableError(InputError):
    """A runtime, an interpreter or a toolchain is not installed."""


@dataclass(frozen=True)
class Choice:
    name: str
    adapter: type[Runtime]
    options: dict[str, Any]


class Tools:
    """Asks each question once per sweep."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[tuple[str, str | None], str] = {}
        self._versions: dict[tuple[object, ...], str | UnavailableError | None] = {}

    def choose(self, model: str, chain: Chain | None, runtime: str | None, options: Mapping[str, Any]) -> Choice:
        """The runtime for a model, or for what a chain will make of it, with its checked options."""
        runtime = named_runtime(runtime, options)
        if chain is None and (model, runtime) not in self._names:
            self._names[model, runtime] = Engine.choose(model, runtime).name
        name = _reader(chain, runtime) if chain else self._names[model, runtime]
        adapter: type[Runtime] = registry.load("runtime", name)
        return Choice(name, adapter, parse_options(adapter.options, options, f"The runtime {name}", self._folder))

    def version(self, choice: Choice, python: str | None, timeout: float) -> str | None:
        """None for a runtime that is there but does not answer: its job will show why."""
        if python and not choice.adapter.runs_in_worker:
            raise InputError(f"The runtime {choice.name} does not run in a worker. Drop the key python.")
        if (choice.name, python) not in self._versions:
            try:
                self._versions[choice.name, python] = _version(choice, self._interpreter(python), timeout)
            except UnavailableError as error:
                self._versions[choice.name, python] = error
        if isinstance(found := self._versions[choice.name, python], UnavailableError):
            raise found
        return found

    def stage_versions(self, chain: Chain, python: str | None) -> tuple[str | None, list[str]]:
        """The run's interpreter if it has a toolchain of the chain, and the version of each stage's tool."""
        interpreter = self._interpreter(python)
        try:
            serves = interpreter and any(link.toolchain and link.toolchain.version(interpreter) for link in chain.links)
            shared = interpreter if serves else None
            return shared, [tool.version for tool in find_tools(chain, shared)]
        except InputError as error:
            raise UnavailableError(str(error)) from None

    def _interpreter(self, python: str | None) -> str | None:
        try:
            return find_interpreter(python, self._folder, "python =") if python else None
        except InputError as error:
            raise UnavailableError(str(error)) from None


def _reader(chain: Chain, runtime: str | None) -> str:
    last = chain.links[-1]
    suffix = Path(f"model{last.writes}").suffix
    if runtime:
        formats = registry.load("runtime", runtime).formats
        if formats and suffix not in formats:
            raise InputError(
                f"{runtime} does not read the {suffix} file that {last.name} builds. Drop the key runtime."
            )
        return runtime
    if name := last.stage.runtime or next(iter(readers_of(suffix)), None):
        return name
    raise InputError(f"No runtime claims the {suffix} file that {last.name} builds. Name one with the key runtime.")


def _version(choice: Choice, python: str | None, timeout: float) -> str | None:
    name, adapter = choice.name, choice.adapter
    # The default ones are quick to import. Any other is asked in a worker, where it may crash or hang.
    asked = python if python or adapter.toolchain or name in DEFAULT_RUNTIMES.values() else sys.executable
    try:
        return runtime_version(name, asked, min(timeout or _PROBE_SECONDS, _PROBE_SECONDS))
    except (ImportError, ToolError, InputError) as error:
        lacks_toolchain = adapter.toolchain and isinstance(error, InputError)
        if not lacks_toolchain and "No module named" not in f"{error}{getattr(error, 'log', '')}":
            return None
    where = f" for {python}" if python else ""
    raise UnavailableError(f"The runtime {name} is not installed{where}. {install_hint_for(adapter, python)}".strip())
