"""Files written by released versions. Never regenerate them: add a pair for each new format instead."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.store.contents import stored
from xcheck.store.health import experiment_problems, file_problems
from xcheck.store.repo import Repo

HERE = Path(__file__).parent


@pytest.mark.parametrize("way", ["read", "written to", "merged"])
def test_a_repo_of_format_1_opens_whole(repo, way):
    if way == "merged":
        xcheck.merge(shutil.copy(HERE / "repo-v1.db", "old.db"))
    else:
        shutil.copy(HERE / "repo-v1.db", repo)
    if way == "written to":
        xcheck.tag("bgr", add="broken")
    assert [(e.name, e.frames) for e in xcheck.list()] == [
        ("reference", 36),
        ("healthy", 36),
        ("bgr", 36),
        ("ragged", 3),
    ]
    reference = xcheck.show("tags:shapes,reference")
    assert (reference.accuracy.top1, reference.class_names[0]) == (33 / 36, "blue-circle")
    assert reference.provenance.options["kernels"] == "reference"
    assert xcheck.compare(reference, "bgr").frames["top1"] == 36
    assert xcheck.compare(reference, "healthy", calibrated=True).passed
    assert len(xcheck.profile(reference).to_dict()["ops"]) == 11
    assert stored("healthy")[:3] == stored(reference)[:3]
    with Repo() as store:
        assert not file_problems(store) + [p for e in store.experiments() for p in experiment_problems(store, e)]
        ragged = store.reader(store.find("ragged")).batch(np.arange(3))
    assert (ragged.names[2], ragged.outputs["rows"][2].tolist()) == ("é2", [[0, 1], [2, 3], [4, 5], [6, 7]])


def test_a_bundle_of_format_1_gives_its_verdict():
    xcheck.merge(HERE / "bundle-v1.zip")
    result = xcheck.compare("reference", "bgr", calibrated=True)
    assert (result.verdict, result.frames["top1"]) == ("fail", 36)
