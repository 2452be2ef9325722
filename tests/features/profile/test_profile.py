"""`xcheck profile`, on imported traces whose figures are known."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.importers.profiles.helpers import imported, named, trace
from xcheck.features.profile.profile import timing_metrics
from xcheck.store.repo import Repo

KEYS = {"id", "parent", "phase", "name", "op_types", "unit", "p10", "p50", "p90", "avg", "min", "max"}
KEYS |= {"delegated", "backend"}
CONV = [100, 104, 98, 102, 99, 101, 103, 97]
NODES = {"conv": ("Conv", CONV), "=relu": ("Relu", [10] * 8), "head": ("Conv", [40] * 8)}
CYCLES = """Msg Timestamp,Message,Time,Unit of Measurement,Timing Source,Event Level,Event Identifier
0,NODE,3000,CYCLES,BACKEND,SUB-EVENT,conv:OpId_1 (cycles)
0,NODE,7000,CYCLES,BACKEND,SUB-EVENT,head:OpId_2 (cycles)
"""


@pytest.fixture
def a():
    return imported(trace(NODES), "a")


def test_json_has_the_promised_keys_and_numpys_statistics(cli, a):
    ops = cli("profile", "a", "--format", "json").json["ops"]
    assert all(set(op) >= KEYS for op in ops)
    conv = next(op for op in ops if op["name"] == "conv")
    assert [conv[key] for key in ("min", "p10", "p50", "p90", "max")] == pytest.approx(
        np.percentile(CONV, [0, 10, 50, 90, 100])
    )
    assert (conv["parent"], conv["share"]) == ("model_run", pytest.approx(100.5 / 160.5))
    assert (a.load_us, a.totals[0].unaccounted) == (900, 10)


def test_groups_and_other_formats(cli, a):
    rows = list(csv.DictReader(io.StringIO(cli("profile", "a", "--by", "type", "--format", "csv").out)))
    assert [(row["name"], float(row["avg"]), float(row["max"])) for row in rows] == [
        ("Conv", 140.5, 144),
        ("Relu", 10, 10),
    ]
    assert xcheck.profile("a", by="backend").to_dataframe()["avg"].tolist() == [150.5]
    assert "'=relu" in cli("profile", "a", "--format", "csv").out
    assert "| conv" in cli("profile", "a", "--format", "markdown").out
    assert "2 more, 50 us" in cli("profile", "a", "--show", 1).out


def test_a_trace_nests_ops_in_the_inference_and_gives_cycles_no_duration(cli, a):
    spans = {e["name"]: (e["ts"], e.get("dur")) for e in cli("profile", "a", "--format", "trace").json["traceEvents"]}
    assert [spans[name] for name in ("model_run", "conv", "head")] == [(0, 160.5), (0, 100.5), (110.5, 40)]
    imported(CYCLES, "npu")
    assert not any("dur" in event for event in cli("profile", "npu", "--format", "trace").json["traceEvents"])


def test_the_op_that_changed_is_first_and_the_rest_is_noise(cli, a):
    imported(trace(NODES | {"head": ("Conv", [240] * 8), "extra": ("Cast", [20] * 8)}), "b")
    result = cli("profile", "a", "b", "--format", "json").json
    first = result["ops"][0]
    assert set(first) >= KEYS
    assert (first["name"], first["change"], first["part"]) == ("head", 200, pytest.approx(200 / 220))
    assert 0 < first["low"] < 200 < first["high"]
    assert [op["noise"] for op in result["ops"]] == [False, False, True, True]
    assert (result["only_in_b"], result["verdict"]) == (["extra"], None)
    assert cli("profile", "a", "b", "--max-slowdown", "10%", status=1).out.startswith("FAIL  b is slower than a")
    assert "only by noise" in cli("profile", "a", "a", "--max-slowdown", "0%").out
    assert xcheck.profile("a", "b", by="type").ops[0].name == "Conv"


def test_different_units_are_compared_by_share_and_never_pass_the_gate(cli, a):
    imported(CYCLES, "npu")
    result = xcheck.profile("a", "npu")
    assert (result.basis, result.slowdown) == ("share", None)
    assert (result.ops[0].a, result.ops[0].b) == pytest.approx((40 / 150.5, 0.7))
    assert "+43.4 points" in cli("profile", "a", "npu", "--max-slowdown", "10%", status=3).out
    assert xcheck.profile("a", "npu", clock_mhz=10, max_slowdown="10%").verdict == "fail"


def test_fallbacks(cli, a):
    cuda = "CUDAExecutionProvider"
    mixed = imported(trace({"x": ("Conv", [9], cuda), "y": ("Erf", [5]), "z": ("Conv", [7], cuda)}), "mixed")
    imported(trace({"x": ("Conv", [9], cuda)}), "whole")
    assert [(part.delegated, part.avg) for part in mixed.partitions] == [(True, 9), (False, 5), (True, 7)]
    assert "1 Erf" in cli("profile", "mixed", "--no-fallback", status=1).out
    cli("profile", "mixed", "whole", "--no-fallback")
    cli("profile", "a", "--no-fallback", status=3)
    cli("profile", "whole", "a", "--no-fallback", status=1)


def test_metrics_for_policies_agree_with_the_gate(a, store, repo):
    bare = store("bare", np.zeros((2, 3)))
    imported(trace(NODES | {"head": ("Conv", [60] * 8)}), "b")
    with Repo(repo) as opened:
        pair = opened.find("a"), opened.find("b")
        assert timing_metrics(opened, pair[0], bare) == {"slowdown": None, "fallback_ops": None}
        for limit, verdict in ((0.01, "fail"), (0.1, "inconclusive"), (0.2, "pass")):
            slowdown = timing_metrics(opened, *pair, limit)["slowdown"]
            assert verdict == ("inconclusive" if slowdown is None else "fail" if slowdown > limit else "pass")
            assert xcheck.profile(*pair, max_slowdown=limit).verdict == verdict


def test_a_profile_attaches_once_unless_replaced(cli, store):
    store("port", np.zeros((2, 3)))
    assert "run --profile" in cli("profile", "port", status=2).err
    for durations, flags, status in (([5], (), 0), ([6], (), 2), ([7], ("--replace",), 0)):
        Path("t.json").write_text(trace({"conv": ("Conv", durations)}))
        cli("import", "t.json", "--attach", "port", "--tags", "timed", *flags, status=status)
    assert named(xcheck.profile("tags:timed"), "conv").avg == 7
    assert [(e.name, e.frames) for e in xcheck.list()] == [("port", 2)]


def test_a_failed_import_leaves_no_experiment_and_the_old_name(a, monkeypatch):
    def interrupted(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Repo, "attach", interrupted)
    with pytest.raises(KeyboardInterrupt):
        xcheck.import_results("a.txt", name="a", replace=True)
    assert [(e.name, e.status, e.frames) for e in xcheck.list()] == [("a", "complete", 0)]


@pytest.mark.parametrize(
    "flags", [("--max-slowdown", "10%"), ("--clock-mhz", "0"), ("--clock-mhz", "nan"), ("--show", "-1")]
)
def test_bad_usage(cli, a, flags):
    assert flags[0] in cli("profile", "a", *flags, status=2).err


def test_ops_that_took_no_time(cli):
    Path("zero.json").write_text(json.dumps([{"count": 1}, {"name": "Conv_0", "timeMs": 0, "averageMs": 0}]))
    cli("import", "zero.json", "--name", "zero")
    assert "Conv_0" in cli("profile", "zero").out
    cli("profile", "zero", "zero", "--max-slowdown", "5%", status=3)


def test_html(cli, a):
    assert all("conv" in cli("profile", *names, "--format", "html").out for names in (["a"], ["a", "a"]))


def test_a_policy_gates_profiles_without_frames(cli, a):
    imported(trace(NODES | {"head": ("Conv", [240] * 8)}), "b")
    gates = '[gates]\nmax_slowdown = "10%"\nmax_flagged = 0\n'
    Path("policy.toml").write_text(gates)
    assert "Only the policy's gates on timing" in cli("profile", "a", "b", "--policy", "policy.toml", status=1).err
    cli("profile", "a", "b", "--policy", "policy.toml", "--max-slowdown", "300%")
    cli("profile", "a", "--policy", "policy.toml", status=3)
    Path("policy.toml").write_text(gates + '[[waivers]]\ngates = "max_slowdown"\nreason = "debug build"')
    assert "Waived: debug build" in cli("profile", "a", "b", "--policy", "policy.toml").out
    Path("policy.toml").write_text("delta = 0.1")
    assert "no gate on timing" in cli("profile", "a", "b", "--policy", "policy.toml", status=2).err


def test_an_experiment_of_timings_alone_has_no_task_and_points_to_profile(cli, a):
    assert "\ntask" not in cli("show", "a").out
    assert "xcheck profile a a" in cli("compare", "a", "a", status=2).err


@pytest.mark.parametrize(("count", "verdict"), [(500, "fail"), (1, "inconclusive")])
def test_an_average_of_many_inferences_is_steadier_than_one(count, verdict):
    for name, ms in (("a", 1.0), ("b", 1.2)):
        imported(json.dumps([{"count": count}, {"name": "Conv_0", "timeMs": ms * count, "averageMs": ms}]), name)
    assert xcheck.profile("a", "b", max_slowdown="10%").verdict == verdict
