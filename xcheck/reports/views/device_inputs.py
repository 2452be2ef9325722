"""The inputs that were written for a device, and how its results come back."""

import shlex

from xcheck.records.device_inputs import DeviceInputs
from xcheck.records.errors import counted
from xcheck.reports.document import Commands, Document, Headline, Table

_FORMATS = {"raw": "raw tensors", "npy": ".npy files", "c": "C arrays", "original": "their original files"}


def document(written: DeviceInputs) -> Document:
    frames = counted(written.frames, "frame")
    facts = [(f"input {spec.name}", str(spec)) for spec in written.inputs]
    back = ["xcheck", "import", "RESULTS", "--like", written.experiment, "-o", f"manifest={written.manifest}"]
    return [
        Headline(f"Wrote {frames} of {written.experiment} to {written.folder} as {_FORMATS[written.format]}"),
        Table(("", ""), [*facts, ("list", written.input_list), ("manifest", written.manifest)]),
        Commands([shlex.join(back)], "After running them"),
    ]
