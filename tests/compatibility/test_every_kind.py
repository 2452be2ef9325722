"""Every field that format 1 stores comes back with its value. What is expected is read straight from the old files."""

import dataclasses
import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import xcheck
from xcheck.features.compare.calibration import Calibration
from xcheck.features.sweep.jobs import Receipt
from xcheck.records.plain import from_plain
from xcheck.records.timing import Profile
from xcheck.store.repo import Repo

DOCUMENTS = {"profile": Profile, "calibration": Calibration, "sweep": Receipt, "sweep-verdict": dict}


@pytest.fixture(autouse=True)
def _files():
    with zipfile.ZipFile(Path(__file__).with_name("every-kind-v1.zip")) as archive:
        archive.extractall()
        Path("old.db").write_bytes(archive.read("xcheck.db"))


def query(file, sql, *values):
    with closing(sqlite3.connect(file)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql, values)]


def assert_holds(found, stored, where=""):
    """Later releases may add fields, but lose or change none."""
    if dataclasses.is_dataclass(found):
        found = vars(found)
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in found, f"{where}.{key} is lost"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), where
        for item, value in zip(found, stored):
            assert_holds(item, value, where)
    elif isinstance(found, str):
        assert found.removeprefix(f"{Path.cwd()}/") == stored, where  # a repo holds paths relative to itself
    else:
        assert found == stored or (stored is None and isinstance(found, float) and np.isnan(found)), where


def assert_all_came_back(source):
    for row in query(source, "SELECT * FROM experiments"):
        key, stored = row["id"], json.loads(row["record"])
        stored |= {column: row[column] for column in ("id", "name", "created", "status", "task", "frames")}
        stored["class_names"] = json.loads(row["class_names"])
        tags = query(source, "SELECT tag FROM tags WHERE experiment_id = ? ORDER BY rowid", key)
        stored["tags"] = [each["tag"] for each in tags]
        settings = query(source, "SELECT * FROM provenance WHERE experiment_id = ?", key)
        stored["provenance"] = {each["key"]: json.loads(each["value"]) for each in settings}
        experiment = xcheck.show(key)
        assert_holds(experiment, stored, experiment.label)
        with Repo() as store:
            for document in query(source, "SELECT * FROM documents WHERE experiment_id = ?", key):
                found = from_plain(DOCUMENTS[document["kind"]], store.attachment(experiment, document["kind"]))
                body = json.loads(document["body"])
                if document["kind"] == "calibration":
                    body.pop("imported_from", None)  # a bundle gives every document this key, without a value
                assert_holds(found, body, document["kind"])
            for table in ("frame_chunks", "output_chunks"):
                for chunk in query(source, f"SELECT * FROM {table} WHERE experiment_id = ?", key):
                    assert read_chunk(store.reader(experiment, chunk["repeat"]), table, chunk) == chunk["data"]


def read_chunk(reader, table, chunk):
    positions = np.arange(chunk["count"]) + chunk["start"]
    if table == "output_chunks":
        return b"".join(frame.tobytes() for frame in reader.output(chunk["field"], positions))
    if chunk["field"] == "name":
        return "".join(f"{name}\0" for name in reader.names(positions)).encode()
    return reader.column(chunk["field"], positions).astype(chunk["dtype"]).tobytes()


@pytest.mark.parametrize("way", ["read", "written to", "merged"])
def test_a_repo(repo, way):
    if way == "merged":
        repo.unlink()
        xcheck.merge("old.db")
    if way == "written to":
        xcheck.tag("built", add="new")
        xcheck.tag("built", remove="new")
    assert len(xcheck.list()) == 18
    assert {row["kind"] for row in query("old.db", "SELECT kind FROM documents")} == set(DOCUMENTS)
    assert_all_came_back("old.db")


def test_a_seal_stays_and_counts_for_nobody_else(cli, repo):
    xcheck.tag("hooked", add="new")
    seals = "SELECT name, seal FROM experiments WHERE seal NOT NULL"
    assert [row["name"] for row in query(repo, seals)] == ["hooked", "flaky"]
    assert query(repo, seals) == query("old.db", seals)
    Path("model.onnx").touch()
    assert "--allow-code" in cli("calibrate", "flaky", "--model", "model.onnx", status=2).err


def test_a_bundle(repo):
    repo.unlink()
    xcheck.merge("bundle.zip")
    with zipfile.ZipFile("bundle.zip") as archive:
        assert_all_came_back(archive.extract("records.db"))
        frames = json.loads(archive.read("manifest.json"))["frames"]
    result = xcheck.compare("reference", "built", calibrated=True)
    assert (result.verdict, result.frames["top1"]) == ("fail", frames["top1"])


@pytest.mark.parametrize("suffix", [".json", ".csv"])
def test_exports(suffix):
    files = sorted(Path("exports").glob("*.json"))
    assert len(files) == 17
    for file in files:
        old = json.loads(file.read_text())
        found, stored = xcheck.import_results(file.with_suffix(suffix)), old["experiment"]
        xcheck.export(found, output="again.json")
        assert_holds(json.loads(Path("again.json").read_text())["frames"], old["frames"], stored["name"])
        # An import is a new experiment, and brings no code.
        for key in ("imported_from", "import_format", "details", "command", "classes"):
            del stored["provenance"][key]
        if stored["name"] in ("hooked", "flaky"):
            del stored["provenance"]
        if stored["name"] == "failed":  # its summary was never made, and an import makes one
            del stored["latency_ms"]
        if stored["name"] == "flaky":  # its other repeats, which fail, were not exported
            assert xcheck.compare("steady", found).verdict != "pass"
            stored |= {"status": "interrupted", "error": found.error, "repeats": 1, "unstable_frames": None}
        assert_holds(found, {key: stored[key] for key in stored.keys() - {"id", "name", "created"}}, stored["name"])
