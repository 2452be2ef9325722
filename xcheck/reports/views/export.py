"""Where an export went."""

from xcheck.records.errors import counted
from xcheck.records.export import Export
from xcheck.reports.document import Document, Paragraph


def document(export: Export) -> Document:
    place = f" to {export.path}" if export.path else ""
    return [Paragraph(f"Wrote {counted(export.frames, 'frame')} of {export.experiment}{place} as {export.format}.")]
