"""`runtimes`: what can run a model here."""

from dataclasses import dataclass
from typing import Any

from xcheck import registry
from xcheck.adapters.base import Runtime, install_hint_for
from xcheck.engine.engine import canonical_runtime, find_interpreter, runtime_version
from xcheck.records.errors import XcheckError
from xcheck.records.experiment import PathLike
from xcheck.records.result import Result
from xcheck.reports.document import Commands, Document, Table
from xcheck.reports.words import MISSING


@dataclass(frozen=True)
class OptionHelp:
    name: str
    help: str
    default: Any
    choices: tuple[str, ...]


@dataclass(frozen=True)
class RuntimeInfo:
    name: str
    available: bool
    version: str | None
    formats: tuple[str, ...]
    description: str
    problem: str | None  # why it is not available, and the cure
    options: tuple[OptionHelp, ...]


@dataclass(frozen=True)
class RuntimeList(Result):
    runtimes: tuple[RuntimeInfo, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        return [
            {"name": info.name, "available": info.available, "version": info.version, "formats": " ".join(info.formats)}
            for info in self.runtimes
        ]


def runtimes(name: str | None = None, *, python: PathLike | None = None) -> RuntimeList:
    """Every runtime, or one, with its version and options. `python` asks another interpreter which it has."""
    interpreter = find_interpreter(python) if python else None
    if name is not None:
        registry.load("runtime", canonical_runtime(name))
    names = [canonical_runtime(name)] if name else registry.names("runtime")
    return RuntimeList(tuple(_describe(each, interpreter) for each in names))


def _describe(name: str, python: str | None) -> RuntimeInfo:
    try:
        adapter: type[Runtime] = registry.load("runtime", name)
    except XcheckError as error:
        return RuntimeInfo(name, False, None, (), "", str(error), ())
    version, problem = None, None
    try:
        version = runtime_version(name, python)
    except (ImportError, XcheckError) as error:
        problem = install_hint_for(adapter, python) or str(error)
    except Exception as error:  # a broken install can raise anything
        problem = f"It fails to load ({type(error).__name__}: {error}). {install_hint_for(adapter, python)}".strip()
    options = tuple(OptionHelp(option.name, option.help, option.default, option.choices) for option in adapter.options)
    description = (adapter.__doc__ or "").strip().partition("\n")[0]
    return RuntimeInfo(name, problem is None, version, adapter.formats, description, problem, options)


def document(result: RuntimeList) -> Document:
    rows = [
        (info.name, info.version or "not installed", " ".join(info.formats) or "any", info.problem or info.description)
        for info in result.runtimes
    ]
    overview = Table(("runtime", "version", "models", "about"), rows)
    if len(result.runtimes) > 1:
        return [overview, Commands(["xcheck runtimes NAME"], "A runtime's options")]
    return [overview, Table(("option (-o)", "default", "meaning"), [_row(o) for o in result.runtimes[0].options])]


def _row(option: OptionHelp) -> tuple[str, str, str]:
    choices = f" One of {', '.join(option.choices)}." if option.choices else ""
    return option.name, MISSING if option.default is None else str(option.default), option.help + choices
