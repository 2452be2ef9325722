"""Compares detectors box by box."""

from xcheck.checks.judge import Judge


class DetectionJudge(Judge):
    output_metrics = ("recall", "precision", "mean_iou", "worst_iou", "max_score_delta", "missed", "extra", "relabeled", "moved")
