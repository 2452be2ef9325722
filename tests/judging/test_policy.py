from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.tasks.frames import store_frames


@pytest.fixture
def judge(store, cli):
    """100 frames, all right in A. B gets frame 7 wrong, and has NaN in frame 9 on request."""

    def run(policy, status, *, nan=False, **options):
        labels = np.arange(100) % 4
        a = np.eye(4)[labels] * 0.6 + 0.1
        b = a.copy()
        b[7] = np.roll(b[7], 1)
        b[9] += np.nan if nan else 0
        np.save("labels.npy", labels)
        store("a", a, labels="labels.npy"), store("b", b, **options)
        Path("policy.toml").write_bytes(policy if isinstance(policy, bytes) else policy.encode())
        return cli("compare", "a", "b", "--policy", "policy.toml", "--format", "json", status=status)

    return run


def test_every_gate_is_listed_with_its_value_and_limit(judge):
    policy = '[gates]\nmax_flagged_share = "1%"\nmin_accuracy_ratio = 0.99\n[outputs.output]\nmax_error = 0.7'
    gates = {gate["name"]: (gate["value"], gate["limit"], gate["status"]) for gate in judge(policy, 0).json["gates"]}
    assert gates["max_flagged_share"] == (0.01, 0.01, "pass")
    assert gates["min_accuracy_ratio"] == (0.99, 0.99, "pass")
    assert gates["max_error:output"] == (pytest.approx(0.6), 0.7, "pass")


def test_a_missed_gate_fails(judge):
    assert "accuracy_ratio is 0.99" in judge("[gates]\nmin-accuracy-ratio = 0.995", 1).json["reasons"][0]


def test_a_gate_that_cannot_be_computed_never_passes(judge):
    assert "--keep full" in judge("[gates]\nmin_sqnr_db = 1", 3, keep="top-k").json["reasons"][0]


@pytest.mark.parametrize("policy", ["", "delta = 0.5", '[gates]\nmax_slowdown = "10%"\nno_fallback = true'])
def test_without_gates_on_results_the_default_rule_stays(judge, policy):
    assert judge(policy, 1).json["frames"]["flagged"] == 1


def test_a_waived_frame_is_counted_but_not_judged(judge):
    result = judge('[[waivers]]\nframes = ["7"]\nreason = "mislabeled"\nexpires = 2999-01-01', 0).json
    assert result["frames"]["flagged"] == 1
    assert "mislabeled" in " ".join(result["notes"])


@pytest.mark.parametrize(("waiver", "status"), [("", 1), ('[[waivers]]\ngates = "nonfinite"\nreason = "known"', 0)])
def test_nan_needs_a_waiver(judge, waiver, status):
    assert judge(f"[gates]\nmax_flagged = 5\n{waiver}", status, nan=True).json["frames"]["nonfinite"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_saved_on_windows(judge, encoding):
    assert judge("[gates]\r\nmax_flagged = 1\r\n".encode(encoding), 0).json["verdict"] == "pass"


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("[gates]\nmax_flaged_share = 0.1", "Did you mean max_flagged_share?"),
        ("max_flagged = 1", "belongs under [gates]"),
        ("[gates]\nmax_flagged_share = 5", '"5%"'),
        ("[gates]\nmax_flagged = nan", "must be a number"),
        ("[outputs.outptu]\nmax_error = 1", "Did you mean output?"),
        ('[[waivers]]\nframes = ["7"]', "no reason"),
        ('[[waivers]]\nframes = ["*"]\nreason = "x"', "every frame"),
        ('[[waivers]]\nframes = ["7"]\nreason = "x"\nexpires = 2020-01-31', "expired on 2020-01-31"),
        ("delta = -1", "delta in policy.toml must be a finite number, 0 or more"),
        ("[gates]\nmin_flagged = 0", "unknown key"),
        ("[gates]\nmax_accuracy = 1", "unknown key"),
        ("[gates]\nmax_slowdown = 10", "such as 10%"),
        ("[gates]\nmin_accuracy_ratio = 99", '"99%"'),
        ("[gates]\nmax_error = -1", "0 or more"),
        ('[[waivers]]\nframes = ["7"]\nreason = []', "no reason"),
        ("delta = = 1", "not valid TOML"),
        ("x = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_policy_is_refused(judge, policy, message):
    assert message in judge(policy, 2).err


def test_a_policy_can_be_a_dictionary(store):
    a = store("a", [[0.6, 0.4], [0.2, 0.8]])
    assert xcheck.compare(a, store("b", [[0.7, 0.3], [0.2, 0.8]]), policy={"delta": 0.2}).passed


def test_a_waiver_does_not_pass_a_gate_that_cannot_be_computed(judge):
    policy = '[gates]\nmin_cosine = 0.9\n[[waivers]]\ngates = "min_cosine"\nreason = "known"'
    assert judge(policy, 3, keep="top-k").json["gates"][-1]["status"] == "inconclusive"


def test_an_output_without_a_gate_keeps_the_default_rule():
    values = np.random.default_rng(0).normal(size=(5, 4))
    store_frames("a", [{"u": row, "v": row} for row in values])
    store_frames("b", [{"u": row * 1.1, "v": row + 0.1} for row in values])
    gate = {"min_cosine": 0.99}
    assert xcheck.compare("a", "b", policy={"outputs": {"u": gate}}).reasons[0].startswith("In v, which no gate")
    assert xcheck.compare("a", "b", policy={"outputs": {"u": gate, "v": {"max_error": 0.2}}}).passed
    assert xcheck.compare("a", "b", policy={"outputs": ["u"], "gates": gate}).passed
    assert xcheck.compare("a", "b", policy={"outputs": "v", "pair": {"v": "u"}, "gates": gate}).passed
