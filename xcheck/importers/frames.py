"""Helps importers that read one frame at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from xcheck.records.errors import InputError, counted, some, warn
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.options import Option
from xcheck.records.tensors import Array, Tensors, stack
from xcheck.records.truth import FrameTruth

BATCH_BYTES = 4 * 2**20
BATCH_FRAMES = 4096

FIRST = Option("first", "The number of the first frame, usually 0 or 1.", int, minimum=0)
GAPS = Option(
    "gaps", "Import the rest when numbered frames are missing.", default="refuse", choices=("refuse", "allow")
)


@dataclass(frozen=True)
class ImportedFrame:
    name: str
    outputs: Tensors = field(default_factory=dict)
    classes: Sequence[int] | None = None
    scores: Sequence[float] | None = None
    label: int | None = None
    latency_ms: float | None = None
    digest: bytes | None = None
    truth: FrameTruth | None = None


def frames_per_batch(frame_bytes: int) -> int:
    return max(1, min(BATCH_FRAMES, BATCH_BYTES // max(1, frame_bytes)))


def batched(frames: Iterable[ImportedFrame], source: object) -> Iterator[FrameBatch]:
    first: ImportedFrame | None = None
    pending: list[ImportedFrame] = []
    size = 0
    for frame in frames:
        first = first or frame
        if _contents(frame) != _contents(first):
            raise InputError(
                f"In {source}, frame {frame.name} holds {some(_contents(frame)) or 'nothing'}, and frame {first.name} "
                f"holds {some(_contents(first)) or 'nothing'}. Every frame must give the same outputs."
            )
        pending.append(frame)
        size += sum(values.nbytes for values in frame.outputs.values())
        if size >= BATCH_BYTES or len(pending) >= BATCH_FRAMES:
            yield _join(pending)
            pending, size = [], 0
    if pending:
        yield _join(pending)


def _contents(frame: ImportedFrame) -> list[str]:
    lists = [name for name, values in (("classes", frame.classes), ("scores", frame.scores)) if values is not None]
    return sorted(f"{name} ({values.dtype.name})" for name, values in frame.outputs.items()) + lists


def _join(frames: list[ImportedFrame]) -> FrameBatch:
    first = frames[0]
    return FrameBatch(
        names=[frame.name for frame in frames],
        outputs={name: stack([frame.outputs[name] for frame in frames]) for name in first.outputs},
        classes=None if first.classes is None else _padded([frame.classes or () for frame in frames], NO_CLASS),
        scores=None if first.scores is None else _padded([frame.scores or () for frame in frames], 0.0),
        labels=[frame.label for frame in frames],
        digests=[frame.digest for frame in frames],
        latencies_ms=[np.nan if frame.latency_ms is None else frame.latency_ms for frame in frames],
        truths=[frame.truth for frame in frames],
    )


def _padded(rows: list[Sequence[float]], filler: float) -> Array:
    width = max(1, *map(len, rows))
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows])


def are_class_ids(values: Array, limit: int = 2**31 - 1) -> bool:
    """Class -1 is a background class after its offset."""
    with np.errstate(invalid="ignore"):
        return bool(np.all((values >= -1) & (values < limit) & (values == np.floor(values))))


def class_ids(values: Array, where: object) -> Array:
    if not are_class_ids(values):
        odd = next(value for value in values.reshape(-1) if not are_class_ids(value))
        raise InputError(
            f"{where} holds {odd} where a class id should be. If the values are no class ids, add -o payload=vector; "
            "else check their dtype."
        )
    return values.astype(np.int32)


def check_no_gaps(numbers: Sequence[int], first: int, pattern: str, source: object, gaps: str) -> None:
    """`numbers` are sorted and distinct. `pattern` spells one, such as `Result_{}`."""
    count = numbers[-1] + 1 - first - len(numbers) if numbers else 0
    if count <= 0:
        return
    steps = zip([first - 1, *numbers], numbers)
    lost = [pattern.format(number) for low, high in steps for number in range(low + 1, min(high, low + 6))][:5]
    more = " and more" if count > len(lost) else ""
    problem = f"{source} lacks {', '.join(lost)}{more}: a gap of {counted(count, 'frame')}."
    if gaps != "allow":
        raise InputError(f"{problem} Fetch or run them again, or add -o gaps=allow to import the rest.")
    warn(problem)
