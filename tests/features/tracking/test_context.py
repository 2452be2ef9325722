"""Series, metadata, notes and the git commit: recorded, merged, exported, and kept out of bundles."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import xcheck

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 40)
HOSTILE = "'); DROP TABLE notes; -- <script>\x1b[2J"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def commit():
    if not shutil.which("git"):
        pytest.skip("needs git")
    Path("tracked.txt").write_text("one")
    git("init")
    git("add", "tracked.txt")
    git("commit", "-m", "First")
    return git("rev-parse", "HEAD")


def test_a_name_that_moves_on_leaves_a_series(store, models, drawings, cli):
    first = [store("port", SCORES), xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=2, name="cpu")]
    store("port", SCORES, replace=True)
    xcheck.run(models["float.onnx"], like="cpu", name="cpu", replace=True)
    assert [(each.name, each.series) for each in map(xcheck.show, first)] == [(None, "port"), (None, "cpu")]
    assert [line.split()[0] for line in cli("list").out.splitlines()[1:]] == ["(port)", "(cpu)", "port", "cpu"]
    assert xcheck.show("cpu").provenance.model_bytes == models["float.onnx"].stat().st_size


def test_metadata_and_notes_stay_text(cli):
    np.save("a.npy", SCORES)
    cli("import", "a.npy", "--name", "a", "--meta", "sdk=2.20", "--meta", f"odd=a={HOSTILE}", "--note", "First")
    assert cli("show", "a", "--format", "json").json["note"] == "First"
    cli("note", "a", HOSTILE)
    shown = cli("show", "a", "--format", "json").json
    assert (shown["meta"], shown["note"]) == ({"sdk": "2.20", "odd": f"a={HOSTILE}"}, HOSTILE)
    assert [(note["text"], note["accepts"]) for note in shown["notes"]] == [("First", False), (HOSTILE, True)]
    assert "\x1b" not in cli("show", "a").out
    cli("show", "a", "--output", "a.html")
    assert "&lt;script&gt;" in Path("a.html").read_text()


@pytest.mark.parametrize("words", [("--meta", "sdk"), ("--meta", "=1"), ("--meta", "a b=1"), ("--note", " ")])
def test_bad_context_is_refused_before_anything_is_stored(cli, repo, words):
    np.save("a.npy", SCORES)
    assert words[0] in cli("import", "a.npy", *words, status=2).err
    assert not repo.exists()


def test_a_report_leaves_out_the_credentials_of_a_url(store, cli):
    store("a", SCORES, meta={"job": "https://me:hunter2@ci.example/7"}, note="https://ci.example/7?token=hunter2")
    for command in (["show", "a"], ["list", "--format", "csv"], ["export", "a"]):
        printed = cli(*command).out
        assert "ci.example/7" in printed and "hunter2" not in printed


def test_the_commit_and_whether_tracked_files_changed(store, commit):
    clean = store("clean", SCORES).provenance
    Path("tracked.txt").write_text("two")
    with xcheck.record("dirty") as recorder:
        recorder.log("frame", SCORES[0])
    dirty = recorder.experiment.provenance
    assert [(made.git_commit, made.git_dirty) for made in (clean, dirty)] == [(commit, False), (commit, True)]


def test_without_git_there_is_no_commit(store, commit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert store("a", SCORES).provenance.git_commit is None


def test_a_merge_brings_all_of_it_once(store):
    store("port", SCORES)
    theirs = store("port", SCORES, meta={"sdk": 2.3}, note="First", repo="board.db")
    xcheck.merge("board.db")
    xcheck.note("port", "Second", repo="board.db")
    assert [xcheck.merge("board.db").experiments[0].new_records for _ in range(2)] == [("note",), ()]
    merged = xcheck.show(theirs)
    assert (merged.name, merged.series, merged.meta) == (f"port-{theirs.id[:8]}", "port", {"sdk": "2.3"})
    assert merged.notes == xcheck.show("port", repo="board.db").notes
    xcheck.merge("board.db", prefix="board/", repo="third.db")
    assert xcheck.show(theirs, repo="third.db").series == "board/port"


def test_an_export_brings_metadata_and_the_note_into_a_new_series(store):
    store("a", SCORES, meta={"sdk": "2.2", "board": "x"}, note="First")
    xcheck.export("a", output="a.json")
    copy = xcheck.import_results("a.json", name="copy", meta={"board": "y"})
    assert (copy.series, copy.meta, copy.note) == ("copy", {"sdk": "2.2", "board": "y"}, "First")


@pytest.mark.parametrize("verify", [False, True])
def test_a_bundle_holds_none_of_it(store, commit, verify):
    store("a", SCORES, meta={"customer": "acme-one"}, note="acme-two")
    store("b", SCORES[::-1], meta={"customer": "acme-three"})
    xcheck.compare(store("acme-four", SCORES), "b", save=True)
    assert {"meta.customer"} == {each.setting for each in xcheck.compare("a", "b").differences}
    xcheck.bundle("a", "b", output="case.zip", verify=verify)
    with zipfile.ZipFile("case.zip") as archive:
        packed = b"".join(map(archive.read, archive.namelist()))
    assert [word for word in ("acme", "customer", commit[:8]) if word.encode() in packed] == []
