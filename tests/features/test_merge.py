import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import xcheck
from xcheck.store.merge import copy_experiments
from xcheck.store.repo import Repo

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 20).astype(np.float32)


def sql(path, statement, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def names():
    return [experiment.name for experiment in xcheck.list()]


@pytest.fixture
def other(store, tmp_path):
    path = tmp_path / "board" / "board.db"
    store("port", SCORES, tags="board", repo=path)
    return path


def test_merging_twice_adds_once_and_leaves_the_source_alone(cli, other):
    before = other.read_bytes()
    assert [e["action"] for e in cli("merge", other, "--format", "json").json["experiments"]] == ["added"]
    assert "1 unchanged" in cli("merge", other).out
    assert other.read_bytes() == before
    assert xcheck.show("port") == xcheck.show("port", repo=other)
    with Repo() as store:
        merged = store.find("port")
        np.testing.assert_array_equal(store.reader(merged).output(merged.outputs[0].name, np.arange(20)), SCORES)


def test_new_tags_and_records_of_a_known_experiment_come_along(other):
    xcheck.merge(other)
    with Repo(other, write=True) as source:
        source.attach(source.find("port"), "calibration", {"noise": 1})
        source.retag(source.find("port"), ["accepted"], [])
    (merged,) = xcheck.merge(other).experiments
    assert (merged.action, merged.new_tags, merged.new_records) == ("updated", ("accepted",), ("calibration",))
    with Repo() as store:
        assert store.attachment(store.find("tags:accepted,board"), "calibration") == {"noise": 1}


def test_a_taken_name_stays_with_its_holder_and_the_report_says_so(cli, store, other):
    mine, theirs = store("port", SCORES[::-1]), xcheck.show("port", repo=other)
    assert f"renamed port-{theirs.id[:8]}" in cli("merge", other).out
    assert f"is here as port-{theirs.id[:8]}" in cli("merge", other).out
    assert (xcheck.show("port").id, len(xcheck.list())) == (mine.id, 2)
    assert mine.id[:12] in cli("merge", other, "--replace").out
    assert (xcheck.show("port").id, xcheck.show(mine.id).name) == (theirs.id, None)


def test_a_prefix_keeps_names_apart(store, other):
    store("port", SCORES)
    xcheck.merge(other, prefix="pinned/")
    assert sorted(names()) == ["pinned/port", "port"]


def test_a_further_copy_replaces_an_unfinished_one_but_not_the_other_way(repo, other, models, drawings, monkeypatch):
    def stop(done, total):
        if done >= 16:
            raise KeyboardInterrupt

    options = {"preprocess": "unit", "name": "long", "limit": 40, "jobs": 1, "repo": other}
    with pytest.raises(KeyboardInterrupt):
        xcheck.run(models["float.onnx"], drawings, **options, progress=stop)
    Path("early.db").write_bytes(other.read_bytes())
    xcheck.merge(other)
    assert (xcheck.show("long").status, xcheck.show("long").frames) == ("interrupted", 16)
    xcheck.run(models["float.onnx"], drawings, **options, resume=True)
    assert [merged.action for merged in xcheck.merge(other).experiments] == ["unchanged", "replaced"]
    assert {merged.action for merged in xcheck.merge("early.db").experiments} == {"unchanged"}
    assert xcheck.compare("long", "long").frames["compared"] == 40


def test_paths_name_the_same_files_or_those_beside_the_target(other, tmp_path):
    xcheck.merge(other, repo="deep/er/x.db")
    assert xcheck.show("port", repo="deep/er/x.db").provenance.imported_from == str(tmp_path / "port.npy")
    (tmp_path / "downloads/a").mkdir(parents=True)
    moved = other.rename(tmp_path / "downloads/a/board.db")
    xcheck.merge(moved, repo="board/new.db")
    assert xcheck.show("port", repo="board/new.db").provenance.imported_from == str(tmp_path / "port.npy")


def test_code_in_a_merged_record_needs_consent(cli, other, models, drawings):
    Path("hook.py").write_text("def same(scores):\n    return scores\n")
    model = models["float.onnx"]
    xcheck.run(model, drawings, preprocess="unit", postprocess="hook.py:same", limit=2, name="hooked", repo=other)
    xcheck.merge(other)
    assert "--allow-code" in cli("run", model, "--like", "hooked", status=2).err
    cli("run", model, "--like", "hooked", "--allow-code")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE output_chunks SET data = zeroblob(length(data)) WHERE id = 2", "fails its checksum"),
        ("UPDATE frame_chunks SET start = 'x' WHERE field = 'label'", "fails its checksum"),
        ("DELETE FROM output_chunks WHERE id = 2", "are missing"),
        ("UPDATE experiments SET record = '[' WHERE name = 'last'", "cannot be read"),
        ("UPDATE experiments SET frames = 'many'", "malformed"),
        ("UPDATE documents SET body = '{}'", "profile of last fails its checksum"),
        ("DROP TABLE documents", "no such table"),
        ("PRAGMA user_version = 99", "newer"),
        ("PRAGMA application_id = 7", "not an xcheck repo"),
    ],
)
def test_a_damaged_newer_or_foreign_file_adds_nothing(cli, store, other, damage, message):
    store("mine", SCORES)
    last = store("last", SCORES, repo=other)
    with Repo(other, write=True) as source:
        source.attach(last, "profile", {"ops": []})
    sql(other, damage)
    before = other.read_bytes()
    error = cli("merge", other, status=2).err
    assert message in error
    assert other.name in error
    assert "--repo" not in error
    assert (names(), other.read_bytes()) == (["mine"], before)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"frame,class\n", "xcheck import"), (b"version https://", "git lfs pull")],
)
def test_every_file_is_checked_before_any_is_merged(cli, repo, other, content, message):
    Path("bad.db").write_bytes(content)
    assert message in cli("merge", other, "bad.db", status=2).err
    assert "does not exist" in cli("merge", other, "absent.db", status=2).err
    assert not repo.exists()


def test_a_truncated_repo_is_refused(cli, repo, other):
    other.write_bytes(other.read_bytes()[: other.stat().st_size // 2])
    assert "get a sound copy" in cli("merge", other, status=2).err
    assert not repo.exists()


def test_a_bundle_is_merged_like_a_repo(cli, store, other):
    store("reference", SCORES, repo=other)
    cli("bundle", "reference", "port", "--output", "pair.zip", "--repo", other)
    assert "2 added" in cli("merge", "pair.zip").out
    assert "2 unchanged" in cli("merge", other).out
    assert xcheck.compare("reference", "port").passed


def test_the_repo_itself_is_left_out(cli, repo, store, other):
    store("mine", SCORES)
    assert "Left out" in cli("merge", repo, other).err
    assert sorted(names()) == ["mine", "port"]


def test_chosen_experiments_can_be_copied_into_a_fresh_repo(store, repo):
    chosen = [store(name, SCORES) for name in "abc"][:2]
    with Repo(repo) as source, Repo("pair/pair.db", create=True) as target:
        copy_experiments(source, target, chosen)
    assert xcheck.compare("a", "b", repo="pair/pair.db").passed
    assert sql("pair/pair.db", "SELECT value FROM provenance WHERE key = 'imported_from'") == [
        ('"../a.npy"',),
        ('"../b.npy"',),
    ]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_in_the_middle_leaves_the_repo_as_it_was(repo, store, other):
    store("mine", SCORES)
    store("large", np.ones((8, 2**18), np.float32), repo=other)  # more than SQLite caches, so it reaches the file
    script = """
import os, sys, xcheck
from xcheck.store import merge
original = merge._Copier._add_tags
merge._Copier._add_tags = lambda self, e: os.kill(os.getpid(), 9) if e.name == "large" else original(self, e)
xcheck.merge(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, other], check=False).returncode == -signal.SIGKILL
    assert names() == ["mine"]
    assert sql(repo, "PRAGMA integrity_check") == [("ok",)]
    assert [merged.action for merged in xcheck.merge(other).experiments] == ["added", "added"]
