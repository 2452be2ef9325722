"""The rules for classification, one frame at a time in plain Python. Shares no code with the product."""

import math

import numpy as np


def kinds(a, b, delta=0.01, k=5, tie=1e-6):
    """`a` and `b` map each class to its probability."""
    if not all(math.isfinite(score) for side in (a, b) for score in side.values()):
        return {"nonfinite"}
    top_a, top_b = (sorted(side, key=lambda c, side=side: (-side[c], c))[:k] for side in (a, b))
    best_a, best_b = ({c for c in side if max(side.values()) - side[c] <= tie} for side in (a, b))
    flat_a, flat_b = len(best_a) > 5 or len(best_a) == len(a), len(best_b) > 5 or len(best_b) == len(b)
    listed = {c: (a.get(c, 0.0), b.get(c, 0.0)) for c in top_a + top_b}.values()
    found = set()
    if not best_a & best_b or flat_a != flat_b:
        found.add("top1")
    elif any(a1 - a2 > tie and b2 - b1 > tie for a1, b1 in listed for a2, b2 in listed):
        found.add("order")
    if any(abs(sum(side.values()) - 1) > 0.05 for side in (a, b)):
        listed = [(a[c], b[c]) for c in a if c >= 0] + list(listed)
    if any(abs(in_a - in_b) > delta for in_a, in_b in listed):
        found.add("delta")
    return found


def flagged(a, b, offsets=(0, 0), **rules):
    """The kinds of each flagged frame of two arrays, by frame number."""
    sides = [
        [{index - offset: score for index, score in enumerate(row)} for row in side.tolist()]
        for side, offset in zip((a, b), offsets)
    ]
    return {frame: found for frame, pair in enumerate(zip(*sides)) if (found := kinds(*pair, **rules))}


def softmax(logits):
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
