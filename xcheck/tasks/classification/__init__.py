"""Classifiers: lists of best classes, accuracy, and paired statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from xcheck.records.experiment import Experiment
from xcheck.tasks.task import Columns, Criterion, Declared, Task

if TYPE_CHECKING:
    from xcheck.tasks.judge import Judge


class Classification(Task):
    name = "classification"
    content = "classes"
    criteria = (
        Criterion("delta", "the largest difference in a probability [default: 0.01]", decides=("delta",)),
        Criterion("top_k", "how many classes to compare [default: 5]", int),
        Criterion("tie", "scores this close count as equal [default: 1e-6]"),
    )
    thumbnail_side = 160

    def judge(self) -> type[Judge]:
        from xcheck.tasks.classification.judge import ClassificationJudge

        return ClassificationJudge

    def columns(self, declared: Declared) -> Columns:
        from xcheck.tasks.classification.columns import ClassColumns

        return ClassColumns(self, declared)

    def known_pairs(self, a: Experiment, b: Experiment) -> Mapping[str, str]:
        ours, theirs = (side.ranking.output if side.ranking else None for side in (a, b))
        return {ours: theirs} if ours and theirs else {}
