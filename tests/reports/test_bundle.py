import datetime
import io
import json
import random
import shlex
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

import xcheck
from xcheck.features.share.merge import unpacked
from xcheck.features.share.redaction import Redactor
from xcheck.records.experiment import Experiment, Provenance

USER, HOST = "mkowalski", "lab-host-17"


@pytest.fixture
def pair(models, drawings, monkeypatch):
    """Two runs in a home folder whose path has a space, made by a command line that names it."""
    home = Path("home", USER, "secret project").absolute()
    shutil.copytree(drawings, home / "photos")
    monkeypatch.setenv("LOGNAME", USER)
    monkeypatch.setattr("socket.gethostname", lambda: HOST)
    monkeypatch.setattr("sys.argv", ["xcheck", "run", str(home)])
    for name, model, preprocess in (("a", "float.tflite", "unit"), ("b", "int8.tflite", "unit,channels=bgr")):
        xcheck.run(shutil.copy(models[model], home), home / "photos", preprocess=preprocess, limit=24, name=name)
    return home


@pytest.fixture
def small(store):
    store("a", np.float32([[0.9, 0.1], [0.2, 0.8]])), store("b", np.float32([[0.1, 0.9], [0.2, 0.8]]))
    xcheck.bundle("a", "b", output="case.zip")
    return contents("case.zip")


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def leaks(files, *secrets):
    return [(name, secret) for name, content in files.items() for secret in secrets if str(secret).encode() in content]


def reproduce(cli, monkeypatch, path):
    """Runs the bundle's own commands in an empty folder."""
    Path("empty").mkdir()
    shutil.copy(path, "empty")
    monkeypatch.chdir("empty")
    monkeypatch.setenv("XCHECK_REPO", str(Path("new.db").absolute()))
    *before, last = map(shlex.split, json.loads(contents(path)["manifest.json"])["commands"])
    for program, *words in before:
        Path(words[1]).write_bytes(contents(words[0])[words[1]]) if program == "unzip" else cli(*words)
    return cli(*last[1:], "--format", "json", status=None).json


def test_it_lists_what_it_packs_and_reproduces_its_verdict(cli, pair, monkeypatch, tmp_path):
    original = cli("compare", "a", "b", "--delta", 0.2, "--format", "json", status=1).json
    listed = cli("bundle", "a", "b", "--delta", 0.2, "--show", 2, "--output", "case.zip", "--format", "json").json
    files = contents("case.zip")
    assert {file["name"]: file["bytes"] for file in listed["files"]} == {k: len(v) for k, v in files.items()}
    assert leaks(files, tmp_path.name, USER, HOST, "secret", "TFL3") == []
    assert b"channel-order" in files["report.html"]
    worst = original["flagged"][0]
    folder = f"frames/01-{worst['frame'].replace('/', '_')}"
    assert files[f"{folder}/input.png"] == (pair / "photos" / worst["frame"]).read_bytes()
    expected, actual = (np.load(io.BytesIO(files[f"{folder}/{role}.npy"])) for role in ("expected", "actual"))
    assert (expected.argmax(), actual.argmax(), actual.dtype) == (
        worst["a"][0]["index"],
        worst["b"][0]["index"],
        "int8",
    )
    shutil.rmtree(pair)
    again = reproduce(cli, monkeypatch, "case.zip")
    assert [again[key] for key in ("verdict", "frames", "flagged")] == [
        original[key] for key in ("verdict", "frames", "flagged")
    ]


def test_inputs_can_stay_and_models_can_go(cli, pair):
    listing = cli("bundle", "a", "b", "--no-inputs", "--with-model", "--output", "case.zip").out
    files = contents("case.zip")
    assert leaks(files, "data:image", "PNG") == []
    assert files["models/port/int8.tflite"] == (pair / "int8.tflite").read_bytes()
    assert "models/reference/float.tflite" in listing
    assert "- The inputs, and their thumbnails." in listing
    (pair / "int8.tflite").unlink()
    assert "drop --with-model" in cli("bundle", "a", "b", "--with-model", "--output", "case.zip", status=2).err
    assert contents("case.zip") == files


def test_moved_inputs_are_left_out_without_their_path(pair, tmp_path):
    shutil.rmtree(pair / "photos")
    packed = xcheck.bundle("a", "b", output="case.zip")
    assert any("no longer at" in line for line in packed.left_out)
    assert leaks(contents("case.zip"), tmp_path.name, USER, "secret") == []


@pytest.mark.parametrize("yardstick", ["baseline", "calibrated"])
def test_the_yardstick_travels(cli, pair, models, monkeypatch, yardstick):
    xcheck.run(models["int8.onnx"], like="a", name="accepted") if yardstick == "baseline" else xcheck.calibrate("a")
    options = {"baseline": "accepted"} if yardstick == "baseline" else {"calibrated": True}
    original = xcheck.compare("a", "b", **options).to_dict()
    xcheck.bundle("a", "b", output="case.zip", show=0, **options)
    assert reproduce(cli, monkeypatch, "case.zip")["gates"] == original["gates"]


def test_a_bundle_adds_nothing_to_the_repo_that_it_came_from(pair):
    xcheck.calibrate("a")
    xcheck.bundle("a", "b", calibrated=True, output="case.zip")
    assert {merged.action for merged in xcheck.merge("case.zip").experiments} == {"unchanged"}


def test_a_policy_travels_and_follows_frames_that_were_named_by_path(cli, monkeypatch):
    names = [f"/home/{USER}/{folder}/1.png" for folder in ("cats", "dogs")] + [f"../../{USER}/2.png"]
    for side, first in (("a", 0.9), ("b", 0.1)):
        with xcheck.record(side) as recorder:
            for name, score in zip(names, (first, 0.3, 0.4)):
                recorder.log(name, np.float32([score, 1 - score]))
    waiver = {"frames": [f"/home/{USER}/cats/*"], "reason": 'a "known"\nfault', "expires": datetime.date(2999, 1, 1)}
    packed = xcheck.bundle("a", "b", output="case.zip", policy={"delta": 0.05, "waivers": [waiver]})
    assert leaks(contents("case.zip"), USER) == []
    again = reproduce(cli, monkeypatch, "case.zip")
    assert (packed.verdict, again["verdict"], again["frames"]["flagged"]) == ("pass", "pass", 1)


def test_devices_commands_and_logs_are_taken_out_of_a_record(monkeypatch):
    monkeypatch.setenv("LOGNAME", USER)
    made = Provenance(
        runtime="command",
        options={"ssh": "pi@board.corp", "command": "./private/run {model}", "remote-dir": "/srv/team/x", "timeout": 5},
        python="C:\\Users\\Ann Lee\\env\\python.exe",
        preprocess="/opt/my code/hook.py:load",
        lineage=({"stage": "quantize", "options": {"data": "clients/acme/photos"}},),
        details={"device": "ssh board.corp", "owner": USER, "placement": [{"name": "/conv1/Conv"}]},
    )
    original = Experiment("0" * 32, "x", task="tensor", provenance=made, error="Traceback: /home/ann/run.py")
    shared = Redactor([original], [], []).experiment(original, Path(), None)
    secrets = ("pi@", "board", "private", "team", "Ann", "my code", "acme", USER, "/home")
    assert [secret for secret in secrets if secret in repr(shared)] == []
    assert (shared.provenance.preprocess, shared.provenance.options["timeout"]) == ("hook.py:load", 5)
    assert shared.provenance.details["placement"] == [{"name": "/conv1/Conv"}]


def _manifest(files, /, **changes):
    return files | {"manifest.json": json.dumps(json.loads(files["manifest.json"]) | changes)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            (lambda f, name=name: f | {name: b""}, "points outside")
            for name in ("../x", "/x", "a/../../x", "C:x", "..\\x")
        ),
        (lambda files: files | {"extra.bin": b"0"}, "extra.bin is not in its manifest"),
        (lambda files: {k: v for k, v in files.items() if k != "records.db"}, "records.db is missing"),
        (lambda files: files | {"report.html": files["report.html"].swapcase()}, "report.html fails its checksum"),
        (lambda files: files | {"records.db": bytes(len(files["records.db"]))}, "no whole repo"),
        (lambda files: files | {"manifest.json": "[" * 100_000}, "damaged"),
        (lambda files: _manifest(files, version=2), "Upgrade xcheck"),
        (lambda files: _manifest(files, files={"records.db": 1}), "malformed"),
        (lambda _: {"photo.png": b""}, "no xcheck bundle"),
    ],
)
def test_a_bad_bundle_is_refused(cli, small, change, message):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        for name, content in change(small).items():
            archive.writestr(name, content)
    assert message in cli("merge", "bad.zip", "--repo", "new.db", status=2).err
    assert not Path("new.db").exists()


def test_links_and_oversized_bundles_are_refused(cli, small):
    for field, value, message in (("external_attr", 0o120777 << 16, "outside"), ("file_size", 2**40, "over the limit")):
        with zipfile.ZipFile(shutil.copy("case.zip", "bad.zip"), "a") as archive:
            archive.writestr("more", b"x")
            setattr(archive.getinfo("more"), field, value)
        assert message in cli("merge", "bad.zip", "--repo", "new.db", status=2).err


def test_a_cut_or_flipped_bundle_is_refused_or_unharmed(small):
    whole, rng, refused = Path("case.zip").read_bytes(), random.Random(0), 0
    for trial in range(300):
        at = len(whole) - 1 - rng.randrange(600 if trial % 2 else len(whole))  # half of them in the zip's directory
        Path("bad.zip").write_bytes(whole[:at] + (rng.randbytes(1) + whole[at + 1 :] if trial % 10 else b""))
        try:
            with warnings.catch_warnings(action="error"), unpacked(Path("bad.zip")) as records:
                assert records.read_bytes() == small["records.db"]
        except xcheck.InputError:
            refused += 1
    assert refused > 200


def test_the_output_must_be_a_zip(cli, small, repo):
    assert "FILE.zip" in cli("bundle", "a", "b", "--output", repo, status=2).err
