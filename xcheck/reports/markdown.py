"""Reports as GitHub-flavored Markdown, fit for a pull request or a job summary."""

import html
import re

from tabulate import tabulate

from xcheck.reports.document import Block, Bullets, Commands, Document, Headline, Log, Paragraph, Table, is_empty
from xcheck.reports.words import printable, printable_lines

# An underscore between letters or digits cannot start emphasis, so names such as top_k stay readable.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def render(document: Document) -> str:
    return "\n\n".join(_block(block) for block in document if not is_empty(block))


def _escape(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _titled(title: str, body: str) -> str:
    return f"**{_escape(title)}**\n\n{body}" if title else body


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _block(block: Block) -> str:
    match block:
        case Headline(text, verdict):
            return f"## {verdict.upper()}: {_escape(text)}" if verdict else f"## {_escape(text)}"
        case Paragraph(text):
            return _escape(text)
        case Bullets(items, title):
            return _titled(title, "\n".join(f"- {_escape(item)}" for item in items))
        case Commands(lines, title):
            return _titled(title, _fenced("\n".join(map(printable, lines)), "sh"))
        case Log(text, title):
            return _titled(title, _fenced(printable_lines(text), "text"))
    return _titled(block.title, _table(block) + (f"\n\n{_escape(block.footer)}" if block.footer else ""))


def _table(table: Table) -> str:
    rows = [[_escape(c) if isinstance(c, str) else "<br>".join(map(_escape, c)) for c in row] for row in table.rows]
    alignment = ["right" if column in table.right_aligned else "left" for column in range(len(table.header))]
    header = [_escape(text) or " " for text in table.header]
    return tabulate(rows, header, tablefmt="pipe", colalign=alignment, disable_numparse=True)
