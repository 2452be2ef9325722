"""The change of a score against ground truth."""

import numpy as np
import pytest
from scipy.stats import binomtest

from tests.tasks.oracle import softmax
from xcheck.judging.pair import Pair
from xcheck.judging.score import score_change
from xcheck.recording.recording import record_like
from xcheck.records.frames import FrameBatch
from xcheck.store.repo import Repo


def test_a_port_in_memory_is_scored_with_the_labels_of_its_reference(store):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(300, 10))
    labels = np.where(rng.random(300) < 0.8, logits.argmax(axis=1), 0)
    port = softmax(logits + rng.normal(size=logits.shape))
    np.save("labels.npy", labels)
    reference, bare = store("a", softmax(logits), labels="labels.npy"), store("bare", port)
    with Repo(None) as repo, Repo("scratch.db", create=True) as scratch:
        frames = record_like(scratch, [FrameBatch(list(map(str, range(300))), {"output": port})], (), reference)
        change = score_change(Pair.align(repo.reader(reference), frames))
        assert score_change(Pair.align(repo.reader(bare), frames)) is None
    before, after = logits.argmax(axis=1) == labels, port.argmax(axis=1) == labels
    assert (change.metric, change.label, change.frames) == ("top1", "top-1", 300)
    assert (change.reference, change.port) == (before.mean(), after.mean())
    differences = after * 1.0 - before
    reach = 1.96 * differences.std() / np.sqrt(300)
    assert (change.low, change.high) == pytest.approx(differences.mean() + np.array([-reach, reach]), abs=0.003)
    assert change.p == pytest.approx(binomtest((before & ~after).sum(), (before != after).sum()).pvalue)
