"""What a bundle holds, so that its sender knows what leaves the building."""

from xcheck.records.bundle import Bundle, PackedFile
from xcheck.records.errors import counted, some
from xcheck.reports.document import Bullets, Commands, Document, Headline, Table


def document(bundle: Bundle) -> Document:
    frames = counted(len(bundle.frames), "frame")
    has_inputs = any(file.kind == "input" for file in bundle.files)
    about = {
        "report": "the comparison" + ", with thumbnails" * has_inputs,
        "records": f"every frame's name, label and outputs in {some(bundle.experiments)}",
        "policy": "the gates and waivers",
        "input": f"the inputs of the worst {frames}",
        "output": f"expected and actual outputs of the worst {frames}",
        "model": "the models, as they are",
        "guide": "versions, commands and checksums",
    }
    groups = {kind: [file for file in bundle.files if file.kind == kind] for kind in about}
    rows = [(_names(files), _size(sum(f.bytes for f in files)), about[kind]) for kind, files in groups.items() if files]
    return [
        Headline(f"Packed {bundle.path} ({_size(bundle.bytes)}), whose verdict is {bundle.verdict}"),
        Table(("packed", "size", "what"), rows, right_aligned=(1,)),
        Bullets(bundle.left_out, "Left out"),
        Commands(bundle.commands, "To reproduce the verdict elsewhere"),
    ]


def _names(files: list[PackedFile]) -> str | tuple[str, ...]:
    if files[0].name.startswith("frames/"):
        return f"frames/ ({counted(len(files), 'file')})"
    return (*(file.name for file in files[:6]), *[f"... {len(files) - 6:,} more"] * (len(files) > 6))


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
