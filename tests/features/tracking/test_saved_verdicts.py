import shutil
from pathlib import Path

import numpy as np
import pytest
import sqlite_utils

import xcheck

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 40)
SWEEP = """data = "{data}"
preprocess = "unit"
limit = 30
meta = {{ board = "a", sdk = 1 }}
[policy]
verify = {verify}
[reference]
model = "float.onnx"
[[port]]
model = "float.tflite"
meta.board = "b"
"""


def test_compare_saves_only_when_asked_and_each_verdict_once(store, cli, repo):
    reference = store("a", SCORES)
    store("b", SCORES.round(2))
    cli("compare", "a", "b")
    assert xcheck.show("b").verdict is None
    for delta in (0.001, 0.001, 0.1, 0.001):
        result = xcheck.compare("a", "b", delta=delta, flag="delta", save=True)
    verdicts = xcheck.show("b").verdicts
    assert [saved.verdict for saved in verdicts] == ["fail", "pass", "fail"]
    assert (verdicts[-1].reference_id, verdicts[-1].reasons) == (reference.id, result.reasons)
    assert list(verdicts[-1].gates) == result.to_dict()["gates"]
    assert [each.name for each in xcheck.list(where="verdict = 'fail' and distance > 0")] == ["b"]
    database = sqlite_utils.Database(repo)
    failed = [(row["gate"], row["value"], row["threshold"]) for row in database["gates"].rows_where("status = 'fail'")]
    database.close()
    assert failed == [("flagged", result.frames["flagged"], 0)] * 2


def test_verdicts_travel_with_merge_and_go_with_rm(store, cli, repo):
    store("a", SCORES, meta={"sdk": 1}, note="First")
    cli("compare", "a", "a", "--save")
    for news in (("meta", "note", "verdict"), ()):
        assert xcheck.merge(repo, repo="copy.db").experiments[0].new_records == news
    assert xcheck.show("a", repo="copy.db").verdicts == xcheck.show("a").verdicts
    xcheck.rm("a")
    database = sqlite_utils.Database(repo)
    assert [database[table].count for table in ("series", "meta", "notes", "verdicts")] == [0] * 4
    database.close()


def test_verify_saves_its_cause_and_takes_metadata(store, cli):
    store("reference", SCORES)
    np.save("port.npy", np.roll(SCORES, 1, axis=0))
    result = cli("verify", "reference", "port.npy", "--name", "port", "--meta", "sdk=2", "--format", "json", status=1)
    port = xcheck.show("port")
    (saved,) = port.verdicts
    assert (port.meta, saved.command, saved.cause) == ({"sdk": "2"}, "verify", result.json["explanation"]["cause"])
    assert list(saved.gates) == result.json["gates"]


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["false", "true"])
def test_a_sweep_saves_one_verdict_for_each_night_of_a_cell(models, drawings, verify):
    for name in ("float.onnx", "float.tflite"):
        shutil.copyfile(models[name], name)
    Path("nightly.toml").write_text(SWEEP.format(data=drawings, verify=verify))
    for sdk in (2, 2, 3):
        (cell,) = xcheck.sweep("nightly.toml", meta={"sdk": sdk}).cells
    nights = xcheck.list(where=f"series = '{cell.name}'")
    assert [each.meta for each in nights] == [{"board": "b", "sdk": "2"}, {"board": "b", "sdk": "3"}]
    assert [[(saved.command, saved.verdict) for saved in each.verdicts] for each in nights] == [[("sweep", "pass")]] * 2
    assert nights[1].verdicts[0].distance == cell.distance
