"""Compares segmentations pixel by pixel and class by class."""

from xcheck.checks.judge import Judge


class SegmentationJudge(Judge):
    output_metrics = ("pixel_agreement", "worst_agreement", "mean_iou", "worst_iou")
