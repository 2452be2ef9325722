"""All that the store holds about each frame, in the form that both kinds of export write."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xcheck.checks.ranking import to_probabilities
from xcheck.formats.export_file import kept_fields
from xcheck.records.experiment import Experiment
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.tensors import Array
from xcheck.store.reader import FrameReader


@dataclass(frozen=True)
class ExportedFrame:
    name: str
    repeat: int  # from 1
    label: int | None
    digest: str | None
    latency_ms: float | None
    best: list[tuple[int, float | None]]  # class and probability, for people to read
    outputs: dict[str, Array]  # in their native dtype
    kept: dict[str, Array]


def listed_classes(experiment: Experiment) -> int:
    """How many of its best classes each frame shows."""
    ranking = experiment.ranking
    return min(experiment.top_k, ranking.depth) if ranking and experiment.task == "classification" else 0


def exported_frames(reader: FrameReader) -> Iterator[ExportedFrame]:
    for positions in reader.blocks():
        batch = reader.batch(positions)
        assert batch.labels is not None and batch.digests is not None and batch.latencies_ms is not None
        kept = {key: reader.column(key.removeprefix("kept_"), positions) for key in kept_fields(reader.experiment)}
        best = _best(reader, positions, batch)
        for row, name in enumerate(batch.names):
            digest, latency = batch.digests[row], batch.latencies_ms[row]
            yield ExportedFrame(
                name=name,
                repeat=reader.repeat + 1,
                label=batch.labels[row],
                digest=digest.hex() if digest else None,
                latency_ms=float(str(np.float32(latency))) if math.isfinite(latency) else None,
                best=best[row],
                outputs={output: np.asarray(frames[row]) for output, frames in batch.outputs.items()},
                kept={key: np.asarray(values[row]) for key, values in kept.items()},
            )


def _best(reader: FrameReader, positions: Array, batch: FrameBatch) -> list[list[tuple[int, float | None]]]:
    experiment, ranking, count = reader.experiment, reader.experiment.ranking, listed_classes(reader.experiment)
    if ranking is None or batch.classes is None or not count:
        return [[] for _ in batch.names]
    real = np.full((len(batch), count), np.nan) if batch.scores is None else batch.scores[:, :count]
    if batch.scores is not None and ranking.output:
        real = experiment.output(ranking.output).dequantize(real)
    if experiment.scores == "logits":
        real = to_probabilities(real, reader.column("log_total", positions), ranking.width)
    return [
        [
            (index - experiment.class_offset, float(f"{score:.9g}") if math.isfinite(score) else None)
            for index, score in zip(indices, scores)
            if index != NO_CLASS
        ]
        for indices, scores in zip(batch.classes[:, :count].tolist(), real.tolist())
    ]
