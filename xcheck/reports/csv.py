"""A result's rows as CSV, in which no text is a formula or a terminal's escape code."""

import csv
import io

from xcheck.formats.export_file import escape_controls
from xcheck.formats.text import defuse_formula
from xcheck.records.plain import to_plain
from xcheck.records.result import Result


def render(result: Result) -> str:
    text, columns = io.StringIO(), result.columns()
    # With this terminator the writer also quotes a cell that holds a lone carriage return.
    writer = csv.writer(text, lineterminator="\r\n")
    for row in [columns, *([row.get(column) for column in columns] for row in to_plain(result.to_rows()))]:
        writer.writerow([defuse_formula(escape_controls(cell)) if isinstance(cell, str) else cell for cell in row])
        text.seek(text.tell() - 2)
        text.write("\n")
        text.truncate()
    return text.getvalue().removesuffix("\n")
