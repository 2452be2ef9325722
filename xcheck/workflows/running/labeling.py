"""Where a run's labels come from: `--labels`, else `--like`, else the list file, else class folders."""

from collections.abc import Sequence

from xcheck.datasets.classes import labels_from_folders
from xcheck.datasets.labels import LabelFile
from xcheck.datasets.lists import ListedFrames
from xcheck.datasets.sources import FrameSource
from xcheck.formats.files import existing
from xcheck.records.errors import InputError, counted, note, some, warn
from xcheck.records.experiment import PathLike


class Labeling:
    """Reads and matches the labels at once, so that a bad file stops a run before it starts."""

    def __init__(self, source: FrameSource, labels: PathLike | None, inherited: dict[str, int]) -> None:
        self._source, self._inherited = source, inherited
        is_list = isinstance(source, ListedFrames)
        if labels is None and not inherited and isinstance(source, ListedFrames) and source.has_labels:
            labels = source.path
        self.path = existing(labels, "--labels") if labels is not None else None
        self._is_folders = self.path is not None and self.path.is_dir()
        self._file = LabelFile.read(self.path) if self.path and not self._is_folders else None
        # A list picks some frames of a data set whose label file covers them all.
        self._entries = {}
        if self._file:
            by_path = source.by_path if isinstance(source, ListedFrames) else None
            self._entries = self._file.match(source.names, source.path, allow_unknown=is_list, by_path=by_path)
        if self._file and not self._entries:
            raise InputError(f"{self.path} names none of the frames of {source.path}, such as {source.names[0]}.")
        if self._file and is_list and (unused := len(set(self._file.frames or ())) - len(self._entries)) > 0:
            warn(f"{self.path} also labels {counted(unused, 'file')} that {source.path.name} does not list.")

    @property
    def is_by_position(self) -> bool:
        """Whether the rows of an array take `file label` lines in an order that the files' names do not bear out."""
        file = self._file
        return file is not None and file.is_by_position(self._source.names) and not file.counts_its_lines

    def is_inherited(self, labels: dict[str, int]) -> bool:
        """Whether `--like` has the same labels."""
        return bool(self._inherited) and self._inherited.items() <= labels.items()

    def resolve(
        self, frames: Sequence[str], class_names: Sequence[str], count: int | None
    ) -> tuple[dict[str, int], tuple[str, ...]]:
        """The label of each frame that has one, and the class names, which folders may supply."""
        in_folders = labels_from_folders(self._source.names, class_names, count)
        if self._file:
            names = tuple(class_names)
            if not names and in_folders and any(entry.label in in_folders[1] for entry in self._entries.values()):
                names = in_folders[1]
            labels = self._file.resolve(self._entries, names, count)
        elif self._inherited and not self._is_folders:
            labels, names = self._inherited, tuple(class_names)
        elif in_folders:
            labels, names = in_folders
            note("Labels come from the class folders" + ("." if class_names or not names else ", in sorted order."))
        elif self._is_folders:
            raise InputError(
                f"The folders in {self._source.path} do not match the model's classes. Each frame needs a folder "
                "named after its class or index; give the model's class names with --classes."
            )
        else:
            return {}, tuple(class_names)
        if unlabeled := [frame for frame in frames if frame not in labels]:
            warn(f"Accuracy leaves out {counted(len(unlabeled), 'frame')} without a label: {some(unlabeled, 3)}.")
        return labels, names
