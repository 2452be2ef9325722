"""Result objects to text. A view lays a result out as a document, and a module per format prints that."""

import importlib
import json
import shlex
from types import ModuleType

from xcheck.records.errors import InputError, check_choice
from xcheck.records.result import Result
from xcheck.reports import text
from xcheck.reports.document import Commands, Document

FORMATS = ("table", "json", "csv", "markdown", "junit", "html", "notebook", "trace")


def view_of(result: Result) -> ModuleType:
    return importlib.import_module(f"xcheck.reports.views.{result.view}")


def document_of(result: Result) -> Document:
    document: Document = view_of(result).document(result)
    return document


def render(result: Result, format: str = "table", *, color: bool = False, repo: str | None = None) -> str:
    """What the command prints for `--format`. `color` applies to tables; `repo` goes into the suggested next steps."""
    check_choice("--format", format, FORMATS)
    result = _without_secrets(result)
    if format == "table":
        return text.render(_in_repo(document_of(result), repo), color=color)
    if format == "json":
        return json.dumps(result.to_dict(), indent=2, allow_nan=False)
    renderer = importlib.import_module(f"xcheck.reports.{format}")
    try:
        return str(renderer.render(_in_repo(document_of(result), repo) if format == "markdown" else result))
    except NotImplementedError:
        raise InputError(f"A {type(result).__name__} has no {format} form. Use the table or json format.") from None


def _without_secrets(result: Result) -> Result:
    """A result that holds options' true values, for use in Python, has a view that takes them out."""
    view = view_of(result)
    shown: Result = view.without_secrets(result) if hasattr(view, "without_secrets") else result
    return shown


def _in_repo(document: Document, repo: str | None) -> Document:
    if repo is None:
        return document
    prefix = f"xcheck --repo {shlex.quote(repo)} "
    return [
        Commands([line.replace("xcheck ", prefix, 1) for line in block.lines])
        if isinstance(block, Commands) and block.title == Commands.title
        else block
        for block in document
    ]
