"""What `--like`, `--labels` and a manifest tell an importer about its frames."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from xcheck.records.errors import InputError
from xcheck.records.experiment import Experiment
from xcheck.records.tensors import TensorSpec


@dataclass(frozen=True)
class ImportContext:
    like: Experiment | None = None
    names: Sequence[str] | None = None
    names_from: str = ""
    task: str | None = None
    outputs: Sequence[TensorSpec] = ()  # the reference's, per frame
    layout: str | None = None  # the reference's axis order, nchw or nhwc, where its input shows it
    class_offset: int | None = None  # as the user gave it
    class_names: Sequence[str] = ()
    input_files: frozenset[str] = frozenset()  # what the manifest lists
    is_format_named: bool = False  # by --from, which vouches that the file holds results
    # Called when a frame takes one of `names` by its position.
    on_position: Callable[[], None] = field(default=lambda: None)
    # One of `names`, from a path, base name or stem.
    find: Callable[[str], str | None] = field(default=lambda _text: None)
    # The shape of one of the reference's outputs in one frame.
    shape_in_frame: Callable[[str, str], tuple[int, ...] | None] = field(default=lambda _output, _frame: None)

    def name(self, number: int) -> str:
        """What to call frame `number` of a format that does not name its frames."""
        if self.names is None:
            return str(number)
        if not 0 <= number < len(self.names):
            raise InputError(
                f"The results hold frame number {number:,}, and {self.names_from} names only {len(self.names):,} "
                "frames, from 0. Check that both describe the same data."
            )
        self.on_position()
        return self.names[number]

    def named(self, text: str) -> str:
        """What to call a frame that the source calls `text`: the reference's name for the same file, if it has one."""
        return self.find(text) or self.find(text.rpartition(".")[0]) or text

    def are_frames(self, keys: Collection[str]) -> bool:
        """Whether the keys of an archive or an object name frames, and not outputs."""
        outputs = {spec.name for spec in self.outputs}
        return len(keys) > 1 and not outputs & set(keys) and all(self.find(key) for key in keys)

    @property
    def class_count(self) -> int | None:
        """The length of the reference's score vector, if it is a classifier."""
        ranking = self.like.ranking if self.like and self.task == "classification" else None
        return ranking.width if ranking else None
