"""What a page is made from, whether it is served or written to a file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xcheck.records.errors import InputError
from xcheck.reports.html.blocks import PageLink
from xcheck.store.repo import Repo

# The address of a kind of page with these parameters, or None where the site lacks that page.
Addresses = Callable[[str, Mapping[str, str]], str | None]


@dataclass(frozen=True)
class Visit:
    store: Repo
    parameters: Mapping[str, str]
    addresses: Addresses
    is_static: bool

    def address(self, kind: str, /, **parameters: object) -> str | None:
        return self.addresses(kind, {key: str(value) for key, value in parameters.items() if value})

    def link(self, text: str, kind: str, /, **parameters: object) -> PageLink:
        return PageLink(text, self.address(kind, **parameters))

    def optional(self, name: str) -> str:
        return self.parameters.get(name, "").strip()

    def required(self, name: str) -> str:
        if not self.parameters.get(name):
            raise InputError(f"This address lacks its {name}=. Go back, and choose from the table.")
        return self.parameters[name]

    @property
    def page_number(self) -> int:
        """From 0."""
        text = self.optional("page") or "1"
        if not (text.isascii() and text.isdecimal() and len(text) < 9 and int(text)):
            raise InputError(f"There is no page {text}. Pages are numbered from 1.")
        return int(text) - 1

    def pager(self, kind: str, count: int, size: int) -> list[PageLink]:
        numbers = {"Previous": self.page_number, "Next": self.page_number + 2}
        return [
            self.link(text, kind, **{**self.parameters, "page": number if number > 1 else None})
            for text, number in numbers.items()
            if 0 < number <= -(-count // size)
        ]
