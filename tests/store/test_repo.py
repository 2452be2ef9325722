import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xcheck
from xcheck.recording import recording
from xcheck.store import schema
from xcheck.store import series as chunks
from xcheck.store.repo import Repo

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 40)


def sql(repo, statement):
    with closing(sqlite3.connect(repo)) as connection, connection:
        return connection.execute(statement).fetchall()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.text(st.characters(exclude_characters="\0"), min_size=1), min_size=1, max_size=30, unique=True),
    dtype=st.sampled_from(["bool", "int8", "uint16", ">i4", "int64", "float16", "float32", "float64"]),
    shapes=st.lists(st.sampled_from([(), (0, 3), (2,), (5,), (2, 3), (4, 1, 2)]), min_size=1, max_size=2),
    seed=st.integers(0, 100),
)
def test_any_frames_come_back_exactly_in_any_order(monkeypatch, names, dtype, shapes, seed):
    monkeypatch.setattr(recording, "CHUNK_FRAMES", 11)
    monkeypatch.setattr(chunks, "OUTPUT_CHUNK_BYTES", 100)
    rng = np.random.default_rng(seed)
    frames = [np.asarray(rng.normal(size=shapes[rng.integers(len(shapes))]) ** 2 * 9).astype(dtype) for _ in names]
    with xcheck.record(task="tensor") as recorder:
        for name, frame in zip(names, frames):
            recorder.log(name, {"x": frame})
    with Repo() as store:
        reader = store.reader(recorder.experiment)
        for positions in (np.arange(len(names)), rng.permutation(len(names)), *rng.integers(len(names), size=(3, 2))):
            assert reader.names(positions) == [names[position] for position in positions]
            for found, position in zip(reader.output("x", positions), positions, strict=True):
                assert np.array_equal(found, frames[position]) and found.dtype.name == frames[position].dtype.name


def test_experiments_tags_and_provenance_are_ordinary_rows(store, repo):
    store("a", SCORES, tags="x,y")
    assert sql(repo, "SELECT name, status, frames FROM experiments") == [("a", "complete", 40)]
    assert sql(repo, "SELECT tag FROM tags") == [("x",), ("y",)]
    assert sql(repo, "SELECT value FROM provenance WHERE key = 'imported_from'") == [('"a.npy"',)]


def test_reading_never_writes_and_leaves_one_file(store, cli, repo):
    store("a", SCORES)
    before = repo.read_bytes(), repo.stat().st_mtime_ns
    for command in (["list"], ["show", "a"], ["compare", "a", "a"], ["export", "a"]):
        cli(*command)
    assert (repo.read_bytes(), repo.stat().st_mtime_ns) == before
    assert sorted(path.name for path in Path().iterdir()) == ["a.npy", "xcheck.db"]


def test_a_reader_creates_nothing(cli, repo):
    assert cli("list", "--format", "json").json == {"schema": 1, "experiments": []}
    assert "no repo" in cli("show", "a", status=2).err
    assert not repo.exists()


def test_the_nearest_repo_is_found_up_to_a_git_root(store, monkeypatch, tmp_path):
    store("a", SCORES)
    monkeypatch.delenv("XCHECK_REPO")
    (tmp_path / "project/deep").mkdir(parents=True)
    monkeypatch.chdir("project/deep")
    assert len(xcheck.list()) == 1
    (tmp_path / "project/.git").mkdir()
    assert len(xcheck.list()) == 0


def test_names_ids_and_tags_select_an_experiment(store):
    hostile = "'; DROP TABLE tags; -- %"
    a, b = store("a", SCORES, tags=["x", hostile]), store("b", SCORES, tags="x")
    assert xcheck.show(a.id[:8].upper()) == xcheck.show(f"tags:x,{hostile}") == a
    assert xcheck.tag(b, add="y,z", remove="x").tags == ("y", "z")
    for reference in (a.id[:7], "tags:x,y", "tags:", "%"):
        with pytest.raises(xcheck.InputError):
            xcheck.show(reference)


def test_rm_gives_space_back_and_is_all_or_nothing(store, repo):
    store("a", SCORES)
    small = repo.stat().st_size
    store("big", np.ones((50, 20_000), np.float32), task="tensor")
    with pytest.raises(xcheck.InputError):
        xcheck.rm("big", "missing")
    assert repo.stat().st_size > small + 3_900_000
    xcheck.rm("big")
    assert repo.stat().st_size <= small + 65_536
    assert [experiment.name for experiment in xcheck.list()] == ["a"]


@pytest.mark.parametrize("content", [b"x", b"not a database, but a user's notes\n" * 50, None])
def test_a_file_that_is_no_repo_is_refused_untouched(store, repo, content):
    if content is None:
        sql(repo, "CREATE TABLE theirs (x)")
    else:
        repo.write_bytes(content)
    before = repo.read_bytes()
    with pytest.raises(xcheck.InputError, match="not an xcheck repo"):
        store("a", SCORES)
    assert repo.read_bytes() == before


def test_a_newer_version_is_refused_untouched(store, repo):
    store("a", SCORES)
    sql(repo, "PRAGMA user_version = 99")
    before = repo.read_bytes()
    for action in (xcheck.list, lambda: store("b", SCORES)):
        with pytest.raises(xcheck.InputError, match="Upgrade xcheck"):
            action()
    assert repo.read_bytes() == before


def test_a_failed_migration_changes_nothing(store, repo, monkeypatch):
    store("a", SCORES)
    steps = [lambda c, create: c.execute(f"{create} TABLE later (x)"), lambda c, _: c.execute("nonsense")]
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, *steps])
    before = repo.read_bytes()
    with pytest.raises(xcheck.XcheckError):
        store("b", SCORES)
    assert repo.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE frame_chunks SET data = zeroblob(length(data)) WHERE field = 'scores'",
        "UPDATE frame_chunks SET dtype = '>f8' WHERE field = 'scores'",
        "UPDATE frame_chunks SET data = 'text' WHERE field = 'name'",
        "DELETE FROM frame_chunks WHERE field = 'classes'",
        "UPDATE experiments SET frames = 39",
        "UPDATE experiments SET record = '{'",
    ],
)
def test_damage_is_detected_and_never_compared(store, cli, repo, damage):
    store("a", SCORES)
    sql(repo, damage)
    assert "damaged" in cli("compare", "a", "a", status=2).err


def test_a_frame_cannot_be_recorded_twice():
    with pytest.raises(xcheck.InputError, match="twin occurs more than once"), xcheck.record("a") as recorder:
        recorder.log("twin", SCORES[0])
        recorder.log("twin", SCORES[1])
    assert xcheck.show("a").status == "failed"
