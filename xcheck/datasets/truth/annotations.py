"""What every form of boxes or masks offers, and how its images are found among frames."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import ClassVar

from xcheck.datasets.labels import FrameFinder
from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.truth import FrameTruth, Size, TruthKind


class Annotations(ABC):
    kind: ClassVar[TruthKind]
    path: Path
    images: Sequence[str]  # as it names them, in its order
    categories: Mapping[int, str]  # the classes that it declares, if it does

    @abstractmethod
    def read(self, image: int | None, size: Size | None) -> FrameTruth | None:
        """`image` indexes `images`, and is None for a frame that has none. `size` is that of the frame, if known."""

    def by_frame(self, frames: Sequence[str]) -> dict[str, int]:
        """The index in `images` of each frame that has one. Suffixes may differ, and either path may be the longer."""
        stems = [without_suffix(image.replace("\\", "/")) for image in self.images]
        # A suffix keeps the finder from taking a dot in a stem for one.
        keys = {f"{stem}.image": index for index, stem in enumerate(stems)}
        finder, found = FrameFinder(list(keys)), {}
        for frame in frames:
            stem = without_suffix(frame)
            key = finder.find(f"{stem}.image") or finder.find(f"{frame}.image")
            if key is not None:
                found[frame] = keys[key]
        if len(set(found.values())) < len(found):
            first: dict[int, str] = {}
            frame, index = next((f, index) for f, index in found.items() if first.setdefault(index, f) != f)
            raise InputError(
                f"{self.images[index]} in {self.path} fits both {first[index]} and {frame}. Name it by its whole path "
                "below the data, or rename one frame."
            )
        return found

    def match(self, frames: Sequence[str], data: object) -> dict[str, int]:
        """It may cover more images than there are frames, as that of a whole data set does."""
        found = self.by_frame(frames)
        if not found:
            raise self.for_other_images(frames, data)
        return found

    def for_other_images(self, frames: Sequence[str], data: object) -> InputError:
        return InputError(
            f"--labels {self.path} is for other images: it names {some(self.images, 2)}, and {data} has "
            f"{some(frames, 2)}. Give the ground truth of these frames, under the same file names."
        )

    def tell_of_missing(self, frames: Sequence[str], found: Mapping[str, int]) -> None:
        if missing := [frame for frame in frames if frame not in found]:
            warn(f"The score leaves out {counted(len(missing), 'frame')} without ground truth: {some(missing, 3)}.")


def without_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)
