"""Fills the templates."""

from pathlib import Path
from typing import Any

import jinja2

from xcheck.reports.document import is_empty


def page(title: str, blocks: list[Any]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    return template.render(title=title, blocks=[block for block in blocks if not is_empty(block)])
