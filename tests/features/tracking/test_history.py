from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.features.tracking.nights import BROKEN_FROM, SLOW_FROM, record_night
from xcheck.judging.pair import Pair

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 20)


def timed(*milliseconds, **options):
    return [record_night("port", SCORES[:2], each, **options).id for each in milliseconds]


def steps(**options):
    return [(change.metric, change.id) for change in xcheck.history("port", **options).series[0].changes]


def test_each_step_names_its_night_its_settings_and_its_frames(nights, cli):
    (series,) = cli("history", "port", "--against", "reference", "--format", "json").json["series"]
    assert [point["id"] for point in series["points"]] == nights
    changes = {change["metric"]: change for change in series["changes"]}
    assert {metric: (change["id"], change["settings"]) for metric, change in changes.items()} == {
        "top1": (nights[BROKEN_FROM], {"meta.sdk": ["2.2", "2.3"]}),
        "distance": (nights[BROKEN_FROM], {"meta.sdk": ["2.2", "2.3"]}),
        "latency_ms": (nights[SLOW_FROM], {"meta.governor": ["fast", "save"]}),
    }
    assert changes["latency_ms"]["after"] / changes["latency_ms"]["before"] == pytest.approx(13, rel=0.05)
    compared = xcheck.compare(nights[BROKEN_FROM - 1], nights[BROKEN_FROM], show="all")
    assert changes["top1"]["frames"][0]["name"] == max(compared.flagged, key=lambda frame: frame.distance).frame
    assert changes["distance"]["after"] == pytest.approx(xcheck.compare("reference", "port").metrics["mean_distance"])
    assert changes["top1"]["command"] == f"xcheck explain {nights[BROKEN_FROM - 1][:8]} {nights[BROKEN_FROM][:8]}"


@pytest.mark.parametrize("format", ["table", "markdown", "html", "junit", "csv"])
def test_every_format_holds_the_regression(nights, cli, format):
    assert nights[SLOW_FROM][:8] in cli("history", "--gate", "--format", format, status=1).out


def test_a_note_accepts_only_the_regressions_that_it_lies_in(nights, cli):
    def regressed():
        return [each.metric for each in xcheck.history("port").series[0].regressions]

    xcheck.note(nights[0], "Before any")
    xcheck.note("port", "Only a remark", accept=False)
    assert regressed() == ["top1", "distance", "latency_ms"]
    xcheck.note(nights[BROKEN_FROM], "Known")
    assert regressed() == ["latency_ms"]
    cli("note", "port", "Saves power")
    cli("history", "--gate")


def test_distances_are_measured_once(nights, monkeypatch):
    first, measured, measure = xcheck.history("port", against="reference"), [], Pair.measure
    monkeypatch.setattr(Pair, "measure", lambda pair: measured.append(pair.a.experiment.name) or measure(pair))
    assert xcheck.history("port", against="reference") == first
    assert measured == [None]  # the two nights around the step


@pytest.mark.parametrize(
    ("milliseconds", "passes"),
    [
        ([1, 13], False),
        ([1, 1.2], True),
        ([1, 1.02, 0.99, 1.01, 1, 1.01, 13], False),
        ([1, 1.02, 13, 0.99, 1.01, 1, 1.01], True),
        ([1, 1.02, 0.99, 13, 13.1, 13, 12.9, 1], True),
        ([13, 13.1, 13, 1, 1.02, 0.99], True),
        ([1] * 10 + [1.04] * 10 + [1.08] * 10 + [1.12] * 10, False),
    ],
)
def test_the_gate_on_latency(milliseconds, passes, cli):
    timed(*milliseconds)
    cli("history", "--gate", status=0 if passes else 1)
    assert bool(xcheck.history()) == passes
    cli("history")


def test_latency_is_compared_on_like_machines_only():
    for _ in range(4):
        timed(1, meta={"machine": "fast"})
        timed(5, meta={"machine": "slow"})
    assert steps() == []
    (slow,) = timed(5, meta={"machine": "fast"})
    assert steps() == [("latency_ms", slow)]


def test_a_doubtful_night_is_settled_by_the_settings():
    noise = np.random.default_rng(0).normal(0, 0.02, 30)
    identifiers = []
    for night, level in enumerate([0] * 14 + [0.052] + [0.1] * 15):
        identifiers += timed(np.exp(level + noise[night] * (night != 14)), meta={"sdk": night > 14})
    assert steps() == [("latency_ms", identifiers[15])]


def test_a_slower_op_is_named():
    for ticks in (100, 100, 2000):
        Path("board.log").write_text(f"CONV_2D took 900 ticks (0 ms)\nSOFTMAX took {ticks} ticks (0 ms)\n")
        xcheck.import_results("board.log", attach=timed((900 + ticks) / 100)[0])
    (change,) = xcheck.history().series[0].changes
    assert [("SOFTMAX" in op.name, op.amount[:6]) for op in change.ops] == [(True, "+1,900")]
    assert change.command.startswith("xcheck profile ")


def test_a_crash_and_nan_are_regressions(store, cli):
    store("reference", SCORES)
    broken = SCORES.copy()
    broken[3] = np.nan
    for scores in (SCORES, SCORES, broken):
        store("port", scores, replace=True)
    assert "frames with NaN went from 0 to 1" in cli("history", "--against", "reference", "--gate", status=1).out
    with pytest.raises(KeyError), xcheck.record("port", replace=True) as recorder:
        recorder.log(0, SCORES[0])
        raise KeyError
    assert "is failed" in cli("history", "port", "--gate", status=1).out


def test_a_point_on_other_frames_has_no_distance(store):
    store("reference", SCORES)
    timed(1)
    (series,) = xcheck.history("p*", against="reference").series
    assert "distance" not in series.points[0].metrics
    assert "no frame name in common" in series.notes[0]


def test_bad_input(store, cli):
    np.save("unnamed.npy", SCORES)
    xcheck.import_results("unnamed.npy")
    assert "There is no series yet" in cli("history", "--gate", status=3).out
    store("port", SCORES)
    assert "Did you mean port?" in cli("history", "prot", status=2).err
    assert "There is no experiment other" in cli("history", "--against", "other", status=2).err
