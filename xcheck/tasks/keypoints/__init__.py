"""Pose and landmark models: the place of each joint."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xcheck.records.experiment import Experiment
from xcheck.tasks.task import JOINT_METRICS, MAX_SHIFT, Criterion, Task

if TYPE_CHECKING:
    from xcheck.tasks.judge import Judge


class Keypoints(Task):
    name = "keypoints"
    content = "joints"
    criteria = (
        MAX_SHIFT,
        Criterion("min_score", "the score from which a joint counts [default: 0.25]", float, 1),
        Criterion("delta", "the largest difference in a joint's score [default: 0.05]", decides=("joint_score",)),
    )
    metrics = JOINT_METRICS

    def judge(self) -> type[Judge]:
        from xcheck.tasks.keypoints.judge import KeypointsJudge

        return KeypointsJudge

    def question(self, experiment: Experiment) -> str | None:
        shapes = [[size for size in spec.shape if size != 1] for spec in experiment.outputs]
        return "are these joints?" if len(shapes) == 1 and shapes[0][1:] in ([2], [3]) else None
