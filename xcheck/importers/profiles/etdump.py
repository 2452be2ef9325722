"""ExecuTorch's ETDump."""

from pathlib import Path

from xcheck.formats import etdump
from xcheck.formats.files import open_binary
from xcheck.importers.profiles.base import MICROSECONDS, SKIP, ProfileImporter
from xcheck.records.errors import InputError
from xcheck.records.limits import MAX_TEXT_BYTES
from xcheck.records.options import Option
from xcheck.records.timing import OpSamples


class EtdumpImporter(ProfileImporter):
    """Per-op timings in an ExecuTorch ETDump (.etdp)."""

    options = (
        Option("tick", "The unit of the device's clock.", default="ns", choices=(*MICROSECONDS, "cycles")),
        SKIP,
    )
    shows_cpu_ops = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        with open_binary(path) as file:
            return path.suffix.lower() in (".etdp", ".etdump") or etdump.is_etdump(file.read(12))

    def events(self) -> list[OpSamples]:
        if self.path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{self.path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Record fewer runs.")
        with open_binary(self.path) as file:
            return etdump.read_ops(file.read(), str(self.path), MICROSECONDS.get(self.settings["tick"]))
