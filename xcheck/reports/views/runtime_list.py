"""Runtimes, and the options of a single one."""

from xcheck.records.catalog import OptionHelp, RuntimeList
from xcheck.reports.document import Commands, Document, Table
from xcheck.reports.words import MISSING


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
