"""Format 1 kept no series and no verdicts as such. What its records tell of them is recovered."""

import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import xcheck
from xcheck.store.health import file_problems
from xcheck.store.repo import Repo


def query(file, sql):
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute(sql).fetchall()


@pytest.fixture(params=["read", "written to", "merged"])
def way(request, repo):
    with zipfile.ZipFile(Path(__file__).with_name("nights-v1.zip")) as archive:
        old = archive.read("xcheck.db")
    source = Path("old.db") if request.param == "merged" else repo
    source.write_bytes(old)
    if request.param == "merged":
        xcheck.merge(source)
    if request.param == "written to":
        xcheck.tag("board", add="new")
    yield request.param
    assert (source.read_bytes() == old) == (request.param != "written to")
    assert query(repo, "PRAGMA user_version") == [(1 if request.param == "read" else 2,)]


def recorded_name(experiment):
    if experiment.tags:
        return experiment.tags[0].removeprefix("is:")
    kernels = experiment.provenance.options.get("kernels")
    return f"nightly/port.tflite-{kernels}" if kernels else "nightly/reference"


def test_a_replaced_experiment_is_back_in_its_series_unless_two_would_fit(way):
    experiments = xcheck.list()
    assert (len(experiments), sum(each.name is None for each in experiments)) == (20, 11)
    for each in experiments:
        is_lost = each.name is None and recorded_name(each).startswith("twin")
        assert each.series == (None if is_lost else recorded_name(each))


def test_the_verdicts_of_sweeps_are_saved_ones(way):
    nights = xcheck.list(where="series = 'nightly/port.tflite-builtin'")
    assert [each.verdict for each in nights] == ["pass", "pass", "fail"]
    (saved,) = nights[2].verdicts
    again = xcheck.compare("nightly/reference", nights[2])
    assert (saved.command, saved.flagged) == ("sweep", again.frames["flagged"])
    assert saved.distance == pytest.approx(again.metrics["mean_distance"])


def test_the_file_is_sound_and_merges_again_without_news(way):
    with Repo() as store:
        assert file_problems(store) == []
    xcheck.merge("xcheck.db", repo="copy.db")
    assert {each.action for each in xcheck.merge("xcheck.db", repo="copy.db").experiments} == {"unchanged"}
