"""What an experiment's frames say about it: its outputs' shapes, its task, its kind of scores and its accuracy."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from xcheck.recording.filing import Filing
from xcheck.records.errors import InputError, some
from xcheck.records.experiment import Accuracy, Experiment, Ranking, Tally
from xcheck.records.frames import NO_CLASS, FrameBatch
from xcheck.records.tensors import Array, Stack, TensorSpec, vector_width
from xcheck.tasks.classification.ranking import (
    FINITE,
    NOT_FINITE,
    PROBABILITY_RANGE,
    STORED_CLASSES,
    Ranked,
    hits,
    rank,
    rank_lists,
)


def pad_columns(values: Array, width: int, filler: float) -> Array:
    return np.pad(values[:, :width], ((0, 0), (0, max(0, width - values.shape[1]))), constant_values=filler)


class Summarizer:
    def __init__(self, filing: Filing, specs: Iterable[TensorSpec], expects_classes: bool) -> None:
        self._filing, self._declared = filing, {spec.name: spec for spec in specs}
        self._has_labels = expects_classes
        self._expects_classes = expects_classes or filing.classes is not None or filing.scores != "auto"

    def declare(self, experiment: Experiment, specs: Iterable[TensorSpec]) -> Experiment:
        self._declared.update({spec.name: spec for spec in specs})
        return dataclasses.replace(experiment, outputs=tuple(self._as_declared(spec) for spec in experiment.outputs))

    def absorb(self, experiment: Experiment, batch: FrameBatch, is_repeat: bool) -> tuple[Experiment, dict[str, Array]]:
        """The experiment with these frames counted in, and their ranking columns."""
        outputs = self._outputs(experiment, batch)
        ranking = experiment.ranking if experiment.frames else self._first_ranking(batch, outputs)
        if ranking and ranking.output and vector_width(outputs[ranking.output].shape) != (ranking.width or 1):
            ranking = None  # its length has begun to vary, so it holds no class scores
        self._check_comparable(ranking, outputs.values())
        experiment = dataclasses.replace(experiment, outputs=tuple(outputs.values()), ranking=ranking)
        ranked = _rank(batch, ranking, outputs) if ranking else None
        if not is_repeat:
            tally = _tally(experiment, batch, ranked) if ranked else Tally()
            experiment = self.conclude(
                dataclasses.replace(experiment, frames=experiment.frames + len(batch), tally=tally)
            )
        if ranking is None or ranked is None:
            return experiment, {}
        scores = {"scores": ranked.scores, "log_total": ranked.log_total} if ranking.has_scores else {}
        return experiment, {"classes": ranked.classes, "state": ranked.state, **scores}

    def hints(self, experiment: Experiment) -> Iterator[str]:
        if experiment.task == "tensor" and self._filing.chosen_task is None and experiment.ranking:
            lost = " --keep top-k has left it nothing to compare." if experiment.keep == "top-k" else ""
            yield (
                f"The output is one vector that does not hold probabilities, so the task is tensor.{lost} If it holds "
                "logits, add --scores logits or --labels to compare it by class; otherwise, --task tensor confirms."
            )
        elif self._has_labels and self._filing.chosen_task is None and experiment.task == "tensor":
            yield (
                "The labels give no accuracy, since the outputs are not one score vector and so the task is tensor. "
                "For a classifier, add --task classification; otherwise, --task tensor confirms."
            )
        elif experiment.tally.labeled and experiment.task == "classification" and experiment.accuracy.top1 is None:
            yield (
                "The labels give no accuracy, since a single score ranks no classes. "
                "A --postprocess that returns [1 - p, p] gives it."
            )

    def _as_declared(self, spec: TensorSpec) -> TensorSpec:
        return dataclasses.replace(self._declared.get(spec.name, spec), dtype=spec.dtype, shape=spec.shape)

    def _outputs(self, experiment: Experiment, batch: FrameBatch) -> dict[str, TensorSpec]:
        known = {spec.name: spec for spec in experiment.outputs}
        if experiment.frames and known.keys() != batch.outputs.keys():
            raise InputError(
                f"Frame {batch.names[0]} has the outputs [{some(batch.outputs)}], and earlier frames have "
                f"[{some(known)}]. Every frame must give the same outputs."
            )
        outputs = {}
        for name in known or batch.outputs:
            frames = batch.outputs[name]
            dtypes = {frame.dtype.name for frame in _distinct(frames)} | ({known[name].dtype} if known else set())
            if len(dtypes) > 1 or frames[0].dtype.kind not in "biuf":
                raise InputError(
                    f"Near frame {batch.names[0]}, the output {name} holds {' and '.join(sorted(dtypes))} values. "
                    "It must keep one type of real number in every frame."
                )
            shapes = [frame.shape for frame in _distinct(frames)] + ([known[name].shape] if known else [])
            outputs[name] = self._as_declared(TensorSpec(name, dtypes.pop(), _common_shape(shapes)))
        return outputs

    def _first_ranking(self, batch: FrameBatch, outputs: dict[str, TensorSpec]) -> Ranking | None:
        if batch.classes is not None:
            return Ranking(None, None, batch.classes.shape[1], batch.scores is not None)
        name, width = self._filing.score_output(batch)
        if name is None or width is None:
            return None
        if width == 1 and np.dtype(outputs[name].dtype).kind in "iu" and outputs[name].scale is None:
            return Ranking(name, None, 1, has_scores=False)
        return Ranking(name, width, min(width, max(STORED_CLASSES, self._filing.top_k)), has_scores=True)

    def _check_comparable(self, ranking: Ranking | None, outputs: Iterable[TensorSpec]) -> None:
        found = some(f"{spec.name} ({spec})" for spec in outputs)
        if ranking is None and self._filing.chosen_task == "classification":
            raise InputError(
                f"Classification needs a score vector of one length per frame, and the outputs are {found}. "
                "Choose another --task, or reduce them with --postprocess."
            )
        if ranking is None and self._filing.keep == "top-k":
            raise InputError(f"--keep top-k needs class scores, and the outputs are {found}. Use --keep full.")

    def conclude(self, experiment: Experiment) -> Experiment:
        """The experiment with the kind of scores, the task and the accuracy that its tally implies."""
        ranking, tally = experiment.ranking, experiment.tally
        scores = experiment.scores if experiment.scores_declared else _kind_of_scores(ranking, tally)
        is_classifier = ranking and (self._expects_classes or not ranking.has_scores or scores == "probabilities")
        task = self._filing.chosen_task or ("classification" if is_classifier else "tensor")
        accuracy = Accuracy()
        if task == "classification" and ranking and tally.labeled and ranking.width != 1:
            top5 = tally.top5_hits / tally.labeled if ranking.holds_top(5) else None
            accuracy = Accuracy(tally.top1_hits / tally.labeled, top5)
        return dataclasses.replace(experiment, scores=scores, task=task, accuracy=accuracy)


def _distinct(frames: Stack) -> Stack:
    """Enough of the frames to see every shape and dtype."""
    return frames[:1] if isinstance(frames, np.ndarray) else frames


def _common_shape(shapes: Iterable[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    distinct = set(shapes)
    axis_count = max(map(len, distinct))
    axes = zip(*((1,) * (axis_count - len(shape)) + shape for shape in distinct))
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)


def _rank(batch: FrameBatch, ranking: Ranking, outputs: dict[str, TensorSpec]) -> Ranked:
    if ranking.output is not None:
        frames = batch.outputs[ranking.output]
        vectors = (frames if isinstance(frames, np.ndarray) else np.array([f.ravel() for f in frames])).reshape(
            len(batch), -1
        )
        return (
            rank(vectors, outputs[ranking.output], ranking.depth) if ranking.has_scores else rank_lists(vectors, None)
        )
    if batch.classes is None or (batch.scores is not None) != ranking.has_scores:
        raise InputError(f"Near frame {batch.names[0]}, some frames have scores and others do not. Give all the same.")
    ranked = rank_lists(batch.classes, batch.scores)
    classes, scores = pad_columns(ranked.classes, ranking.depth, NO_CLASS), pad_columns(ranked.scores, ranking.depth, 0)
    return dataclasses.replace(ranked, classes=classes, scores=scores)


def _tally(experiment: Experiment, batch: FrameBatch, ranked: Ranked) -> Tally:
    before = experiment.tally
    labels = np.array([NO_CLASS if label is None else label for label in batch.labels or [None] * len(batch)])
    top1, top5 = hits(ranked.classes, ranked.state != NOT_FINITE, labels, experiment.class_offset)
    # Masked logits may hold minus infinity in every frame, and then only those frames can tell what they are.
    finite = ranked.state == FINITE
    telling = finite if finite.any() or before.lowest_score is not None else ranked.state != NOT_FINITE
    ends = [*ranked.lowest[telling].tolist(), *ranked.highest[telling].tolist()]
    ends += [end for end in (before.lowest_score, before.highest_score) if end is not None]
    return Tally(
        before.labeled + int(np.count_nonzero(labels != NO_CLASS)),
        before.top1_hits + int(top1.sum()),
        before.top5_hits + int(top5.sum()),
        min(ends, default=None),
        max(ends, default=None),
    )


def _kind_of_scores(ranking: Ranking | None, tally: Tally) -> str | None:
    if ranking is None or not ranking.has_scores:
        return None
    low, high = PROBABILITY_RANGE
    return "probabilities" if low <= (tally.lowest_score or 0) and (tally.highest_score or 0) <= high else "logits"
