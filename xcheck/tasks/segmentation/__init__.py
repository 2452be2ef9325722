"""Segmentations: class maps and their areas."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xcheck.tasks.task import Criterion, Task, score

if TYPE_CHECKING:
    from xcheck.tasks.judge import Judge


class Segmentation(Task):
    name = "segmentation"
    content = "pixels"
    criteria = (
        Criterion("min_agreement", "the share of pixels that must agree [default: 0.99]", float, 1, ("pixels",)),
        Criterion("iou", "the least overlap of a class [default: 0.5]", float, 1, ("class",)),
    )
    metrics = (score("pixel_agreement"), score("worst_agreement"), score("mean_iou", gross=0.5), score("worst_iou"))

    def judge(self) -> type[Judge]:
        from xcheck.tasks.segmentation.judge import SegmentationJudge

        return SegmentationJudge
