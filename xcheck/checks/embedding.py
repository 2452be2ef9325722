"""Compares embeddings by direction, length and neighbors."""

from xcheck.checks.judge import Judge


class EmbeddingJudge(Judge):
    output_metrics = ("worst_cosine", "mean_cosine", "norm_ratio", "max_norm_error", "neighbor_overlap")
