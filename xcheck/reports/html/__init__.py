"""Pages as one HTML file that needs no network, or as a fragment for a notebook."""

import base64
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

import xcheck
from xcheck.reports.document import Block, Headline, is_empty
from xcheck.reports.html.blocks import Bars, Card, Gallery, Links, Page, PageLink, Part, Row
from xcheck.reports.words import number, printable, printable_lines, shorten

MOST_BYTES = 4_500_000
MOST_CARDS = 500
_MOST_ROWS, _MOST_CHARACTERS, _MOST_LOG_CHARACTERS = 1000, 2000, 20_000
_FILTER_BYTES = 100  # what a class adds to the filter, besides its name
_COMMAND = re.compile(r"`(xcheck [^`]*)`|(?<= )(--[a-z][a-z-]*)")
_FOLDER = Path(__file__).with_name("templates")
Redactor = Callable[[str], str]


@dataclasses.dataclass(frozen=True)
class _Shown:
    """The cards that fit on the page."""

    cards: list[Card] = dataclasses.field(default_factory=list)
    markup: list[Markup] = dataclasses.field(default_factory=list)


def whole_file(page: Page, redact: Redactor = str) -> str:
    """`redact` sees every text on the page."""
    style, script = _asset("report.css"), _asset("gallery.js")
    if page.navigation:
        script += _asset("listing.js")
    forms = "'self'" if page.navigation else "'none'"
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        f"base-uri 'none'; form-action {forms}"
    )
    headline = next((part for part in page.parts if isinstance(part, Headline)), Headline(""))
    return _fill("page.html", page, redact, script=script, policy=policy, headline=headline, is_interactive=True)


def fragment(page: Page) -> str:
    """Without a script, and with styles that reach nothing outside it."""
    return _fill("fragment.html", page, str, is_interactive=False)


def _fill(name: str, page: Page, redact: Redactor, **values: Any) -> str:
    environment = _environment(redact)
    values["page"] = page
    template = environment.get_template(name, globals={"style": _asset("report.css"), "version": xcheck.__version__})
    shown = _Shown()
    if gallery := next((part for part in page.parts if isinstance(part, Gallery)), None):
        room = MOST_BYTES - len(template.render(values, shown=shown).encode())
        draw = vars(environment.get_template("gallery.html").module)["card"]
        for rank, card in enumerate(itertools.islice(gallery.cards, MOST_CARDS), 1):
            markup = draw(card, rank)
            room -= len(markup.encode()) + sum(len(Markup.escape(name)) + _FILTER_BYTES for name in card.classes)
            if room < 0:
                break
            shown.cards.append(card)
            shown.markup.append(markup)
    # Plain ASCII survives whatever encoding a shell redirects it in.
    return template.render(values, shown=shown).encode("ascii", "xmlcharrefreplace").decode()


def _is_empty(part: Part) -> bool:
    if isinstance(part, Gallery):
        return not part.flagged
    if isinstance(part, Links):
        return not any(link.address for link in part.items)
    if isinstance(part, Row):
        return all(map(_is_empty, part.parts))
    return not part.rows if isinstance(part, Bars) else isinstance(part, Block) and is_empty(part)


@functools.lru_cache(maxsize=1)
def _environment(redact: Redactor) -> jinja2.Environment:
    def as_text(value: object) -> object:
        if isinstance(value, Markup) or not isinstance(value, str):
            return value
        return _escaped(shorten(printable(redact(value)), _MOST_CHARACTERS))

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["most_rows"] = _MOST_ROWS
    environment.tests["empty"] = _is_empty
    environment.tests["link"] = lambda value: isinstance(value, PageLink) and value.address is not None
    environment.filters.update(
        kind=lambda value: type(value).__name__,
        share=lambda value: Markup(f"{value:.2%}"),
        count=lambda value: Markup(f"{value:,}"),
        number=number,
        lines=lambda text: _escaped(printable_lines(redact(text))[-_MOST_LOG_CHARACTERS:]),
        prose=lambda text: Markup(_COMMAND.sub(r"<code>\1\2</code>", str(as_text(text)))),
        trusted=Markup,
        uncut=_escaped,
    )
    return environment


def _escaped(text: str) -> Markup:
    """In ASCII already, so that the room that it takes is known."""
    return Markup(Markup.escape(text).encode("ascii", "xmlcharrefreplace").decode())


@functools.cache
def _asset(name: str) -> Markup:
    return Markup((_FOLDER / name).read_text(encoding="ascii"))


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
