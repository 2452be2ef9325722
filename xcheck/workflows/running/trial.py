"""Finds the preprocessing under which a classifier is most accurate on a sample of labeled frames."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xcheck.adapters.base import Runtime
from xcheck.datasets.feeder import Feeder, spread
from xcheck.records.errors import XcheckWarning, counted, note, quietly
from xcheck.records.experiment import Provenance
from xcheck.records.frames import FrameBatch
from xcheck.records.tensors import Array
from xcheck.workflows.execution.pipeline import Pipeline
from xcheck.workflows.recording.filing import Filing, class_count
from xcheck.workflows.running.labeling import Labeling

_FRAMES = 100
_LUCK = 1e-3  # how often a model that knows nothing may get one of the candidates chosen
_SMALLEST_LEAD = 0.1  # over chance, as a share of the frames


@dataclass(frozen=True)
class AccuracyTrial:
    """The pipeline's own feeder is replaced by each candidate."""

    pipeline: Pipeline
    runtime: Runtime
    filing: Filing
    labeling: Labeling

    def __call__(self, candidates: Sequence[Feeder]) -> Feeder | str:
        if self.filing.chosen_task not in (None, "classification"):
            return ""
        (first,) = self._run(candidates[0], self.pipeline.indices[:1])
        output = self.filing.score_output(first)[0]
        with quietly(), warnings.catch_warnings(action="ignore", category=XcheckWarning):  # the run says these itself
            planned = self.filing.new_experiment(Provenance(), first)
            classes = class_count(self.filing, planned, first)
            labels, _ = self.labeling.resolve([], planned.class_names, classes)
        if output is None or classes is None:
            return ""
        names = self.pipeline.source.names
        indices = spread([index for index, name in enumerate(names) if name in labels], _FRAMES)
        if not indices:
            return "With --labels, xcheck would choose by accuracy."
        truth = np.array([labels[names[index]] for index in indices]) + planned.class_offset
        results = [self._result(feeder, indices, output, truth) for feeder in candidates]
        best = max(range(len(candidates)), key=results.__getitem__)
        scores = ", ".join(
            f"{str(feeder.description).partition(',')[0]} {hits / len(truth):.0%}"
            for feeder, (hits, _) in zip(candidates, results)
        )
        measured = f"top-1 on {counted(len(truth), 'labeled frame')}: {scores}"
        chance = max(1 / classes, max(Counter(truth.tolist()).values()) / len(truth))  # or of always naming one class
        if not _is_above_chance(results[best][0], len(truth), chance, len(candidates)):
            doubts = "The frames may be too few, or the labels or --class-offset wrong."
            return f"No preset is clearly above chance ({measured}). {doubts}"
        note(f"Images get --preprocess {candidates[best].description}, the most accurate preset ({measured}).")
        return candidates[best]

    def _run(self, feeder: Feeder, indices: Sequence[int]) -> list[FrameBatch]:
        return list(dataclasses.replace(self.pipeline, feeder=feeder, indices=indices).batches(self.runtime))

    def _result(self, feeder: Feeder, indices: Sequence[int], output: str, truth: Array) -> tuple[int, float]:
        """The hits; and to settle a tie, the label's mean lead over the next class, as a share of the scores' range."""
        frames = [np.ravel(frame) for batch in self._run(feeder, indices) for frame in batch.outputs[output]]
        scores = np.nan_to_num(np.array(frames, np.float64), nan=0, posinf=0, neginf=0)
        is_label = np.arange(scores.shape[1]) == truth[:, None]
        lead = (scores * is_label).sum(axis=1) - np.where(is_label, -np.inf, scores).max(axis=1)
        return int((scores.argmax(axis=1) == truth).sum()), float(lead.mean() / (np.ptp(scores) or 1))


def _is_above_chance(hits: int, frames: int, chance: float, tries: int) -> bool:
    luck = sum(math.comb(frames, k) * chance**k * (1 - chance) ** (frames - k) for k in range(hits, frames + 1))
    return luck * tries < _LUCK and hits / frames >= chance + _SMALLEST_LEAD
