"""What RKNN's `accuracy_analysis` leaves: a folder for each frame, with a file for each layer."""

from collections.abc import Iterator
from pathlib import Path

from xcheck.formats.rknn_dump import NAME_MAP, layer_files
from xcheck.formats.text import read_text
from xcheck.importers.folder import FolderImporter
from xcheck.importers.frame_files import FRAME, name_folders, subfolders
from xcheck.importers.frames import FIRST, GAPS
from xcheck.records.errors import InputError, note
from xcheck.records.frames import FrameBatch
from xcheck.records.options import Option

_SIDES = ("runtime", "simulator", "golden")


class RknnAnalysisImporter(FolderImporter):
    """The layers in a folder of RKNN's accuracy_analysis, or in a folder that holds one for each frame."""

    aliases = ()
    options = (
        Option("side", "The board's layers, the simulator's or the float model's.", choices=_SIDES, harmless=True),
        FRAME,
        FIRST,
        GAPS,
    )
    priority = 0

    @classmethod
    def detect(cls, path: Path) -> bool:
        return path.is_dir() and any((folder / NAME_MAP).is_file() for folder in (path, *subfolders(path)))

    def batches(self) -> Iterator[FrameBatch]:
        if not self.detect(self.path):
            raise InputError(f"{self.path} holds no {NAME_MAP}. Name the output_dir of accuracy_analysis.")
        folders = name_folders([] if (self.path / NAME_MAP).is_file() else subfolders(self.path), self)
        for folder in folders.values():
            if not (folder / NAME_MAP).is_file():
                raise InputError(f"{folder} lacks {NAME_MAP}. Copy it again, or move it out of {self.path}.")
        side = self._side(list(folders.values()))
        self.details |= {"side": side, "simulated": side == "simulator"}
        frames = {name: layer_files(path, side, read_text) for name, path in folders.items()}
        return self.layer_batches(frames, folders)

    def _side(self, folders: list[Path]) -> str:
        """Never the float model's unasked, which would pass for a perfect port."""
        if self.settings["side"]:
            return str(self.settings["side"])
        if any((folder / "runtime").is_dir() for folder in folders):
            return "runtime"
        note(f"{self.path.name} holds no layers from a board, so these are the simulator's.")
        return "simulator"
