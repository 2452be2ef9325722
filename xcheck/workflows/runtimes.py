"""`runtimes`: what can run a model here."""

from xcheck import registry
from xcheck.adapters.base import Runtime, install_hint_for
from xcheck.process.worker import Worker
from xcheck.records.catalog import OptionHelp, RuntimeInfo, RuntimeList
from xcheck.records.errors import InputError, XcheckError
from xcheck.records.experiment import PathLike
from xcheck.workflows.execution.engine import DEFAULT_TIMEOUT, canonical_runtime, find_interpreter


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
        version = _version(adapter, name, python)
    except Exception as error:  # a broken install can raise anything
        problem = install_hint_for(adapter, python) or str(error)
    options = tuple(OptionHelp(option.name, option.help, option.default, option.choices) for option in adapter.options)
    description = (adapter.__doc__ or "").strip().partition("\n")[0]
    return RuntimeInfo(name, problem is None, version, adapter.formats, description, problem, options)


def _version(adapter: type[Runtime], name: str, python: str | None) -> str:
    if adapter.toolchain:
        interpreter = python or adapter.toolchain.find()
        if not interpreter or not (version := adapter.toolchain.version(interpreter)):
            raise InputError(adapter.toolchain.install_hint)
        return version
    if python is None or not adapter.runs_in_worker:
        return adapter.version()
    with Worker(python, what=name, timeout=DEFAULT_TIMEOUT, borrow=[adapter.__module__]) as worker:
        return str(worker.call(f"{adapter.__module__}:{adapter.__name__}.version"))
