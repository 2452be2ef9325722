"""Embeddings: directions, lengths and neighbors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xcheck.tasks.task import Criterion, Metric, Task, score

if TYPE_CHECKING:
    from xcheck.tasks.judge import Judge


class Embedding(Task):
    name = "embedding"
    content = "vectors"
    criteria = (
        Criterion("min_cosine", "the lowest cosine allowed [default: 0.99]", float, 1, ("cosine",)),
        Criterion("rtol", "the largest change of a vector's length [default: 0.02]", decides=("norm",)),
        Criterion("top_k", "how many neighbors to compare [default: 10]", int),
    )
    metrics = (
        score("worst_cosine", is_signed=True),
        score("mean_cosine", is_signed=True),
        Metric("norm_ratio", ("min", "max"), gross=(0.75, 1.33)),
        Metric("max_norm_error"),
        score("neighbor_overlap", agreement_of="nearest neighbors"),
    )
    takes_mask = True
    thumbnail_side = 160

    def judge(self) -> type[Judge]:
        from xcheck.tasks.embedding.judge import EmbeddingJudge

        return EmbeddingJudge
