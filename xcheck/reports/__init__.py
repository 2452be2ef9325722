"""Result objects to text. A view lays a result out as a document, and a module per format prints that."""

import importlib
import json
from types import ModuleType

from xcheck.records.errors import InputError, check_choice
from xcheck.records.result import Result
from xcheck.reports import text
from xcheck.reports.document import Document

FORMATS = ("table", "json", "csv", "markdown", "junit", "html", "notebook", "trace")


def view_of(result: Result) -> ModuleType:
    return importlib.import_module(f"xcheck.reports.views.{result.view}")


def document_of(result: Result) -> Document:
    document: Document = view_of(result).document(result)
    return document


def render(result: Result, format: str = "table", *, color: bool = False) -> str:
    """What the command prints for `--format`. `color` applies to tables."""
    check_choice("--format", format, FORMATS)
    if format == "table":
        return text.render(document_of(result), color=color)
    if format == "json":
        return json.dumps(result.to_dict(), indent=2, allow_nan=False)
    renderer = importlib.import_module(f"xcheck.reports.{format}")
    try:
        return str(renderer.render(document_of(result) if format == "markdown" else result))
    except NotImplementedError:
        raise InputError(f"A {type(result).__name__} has no {format} form. Use the table or json format.") from None
