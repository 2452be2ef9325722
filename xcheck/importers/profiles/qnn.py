"""The CSV of Qualcomm's qnn-profile-viewer, and its twin from onnxruntime's QNN provider."""

import dataclasses
from pathlib import Path

from xcheck.formats.qnn_profile import read_events
from xcheck.importers.profiles.base import SKIP, ProfileImporter, has_columns, table_rows
from xcheck.numerics.timings import types_in_name
from xcheck.records.errors import InputError
from xcheck.records.timing import OpSamples

_WANTED = "QNN events. Convert the log with: qnn-profile-viewer --input_log qnn-profiling-data_0.log --output x.csv"


class QnnImporter(ProfileImporter):
    """Per-op cycles or times in a QNN profile CSV."""

    options = (SKIP,)

    @classmethod
    def detect(cls, path: Path) -> bool:
        return has_columns(path, "msgtimestamp", "eventidentifier")

    def events(self) -> list[OpSamples]:
        try:
            events = read_events(table_rows(self.path, "msgtimestamp", _WANTED), self.duration)
        except ValueError as error:
            raise self.broken(str(error)) from None
        if not events:
            raise InputError(f"{self.path} holds no per-op rows. Record it with --profiling_level detailed.")
        return [dataclasses.replace(e, op_types=types_in_name(e.name)) if e.delegated else e for e in events]
