import numpy as np
import pytest

import xcheck
from xcheck.testing import assert_matches

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 40)


def record(name, frames, source=lambda frame: None, **options):
    with xcheck.record(name, **options) as recorder:
        for frame in frames:
            recorder.log(f"frame{frame}", SCORES[frame], source=source(frame))
    return recorder.experiment


def test_frames_are_joined_by_name():
    assert xcheck.compare(record("a", range(40)), record("b", reversed(range(40))), delta=0).passed


def test_a_missing_frame_fails_unless_only_common_ones_are_wanted():
    whole, part = record("a", range(40)), record("b", range(1))
    for pair, counts in (((whole, part), (39, 0)), ((part, whole), (0, 39))):
        result = xcheck.compare(*pair)
        assert (result.verdict, result.frames["only_in_a"], result.frames["only_in_b"]) == ("fail", *counts)
        assert xcheck.compare(*pair, common=True).passed


def test_an_unfinished_run_is_inconclusive():
    with pytest.raises(KeyboardInterrupt), xcheck.record("b") as recorder:
        recorder.log("frame0", SCORES[0])
        raise KeyboardInterrupt
    assert xcheck.show("b").status == "interrupted"
    assert xcheck.compare(record("a", range(40)), "b").verdict == "inconclusive"


def test_other_sources_fail_and_unknown_ones_do_not():
    reference = record("a", range(5), lambda frame: bytes([frame]))
    assert "frame3" in xcheck.compare(reference, record("b", range(5), lambda f: bytes([f + (f == 3)]))).reasons[0]
    assert xcheck.compare(reference, record("c", range(5))).passed


@pytest.mark.parametrize("task", ["classification", "tensor"])
@pytest.mark.parametrize(("source", "verdict"), [(None, "inconclusive"), (b"one image", "pass")])
def test_a_constant_reference_proves_nothing_unless_its_inputs_are_equal(task, source, verdict):
    with xcheck.record("a", task=task) as recorder:
        for frame in range(4):
            recorder.log(frame, SCORES[0], source=source)
    assert xcheck.compare("a", "a").verdict == verdict


def test_no_common_frame_suggests_like(cli):
    record("a", range(3)), record("b", range(3, 6))
    assert "--like a" in cli("compare", "a", "b", status=2).err


@pytest.mark.parametrize(
    "option", [("--delta", "-0.1"), ("--delta", "nan"), ("--top-k", "0"), ("--flag", "topp1"), ("--show", "many")]
)
def test_bad_options_are_named(cli, option):
    record("a", range(3))
    assert option[0] in cli("compare", "a", "a", *option, status=2).err


def test_tags_select_the_pair(cli):
    record("old", range(3), tags="x"), record("new", range(3), tags="x")
    assert cli("compare", "--tags", "x", "--format", "json").json["a"]["name"] == "old"
    xcheck.tag("new", add="reference")
    assert cli("compare", "--tags", "x", "--format", "json").json["a"]["name"] == "new"
    record("third", range(3), tags="x")
    assert "third" in cli("compare", "--tags", "x", status=2).err
    assert xcheck.compare(tags="x", pick=lambda found: (found[2], found[1])).a.name == "third"


def test_assert_matches_raises_with_the_report(store):
    store("a", SCORES), store("b", SCORES[:, ::-1])
    assert assert_matches("a", "a").frames["compared"] == 40
    with pytest.raises(AssertionError, match="FAIL  40 of 40"):
        assert_matches("a", "b")


def test_results_become_dataframes(store):
    frame = xcheck.compare(store("a", SCORES), store("b", SCORES[:, ::-1]), show="all").to_dataframe()
    assert sorted(frame["a_class_1"]) == sorted(SCORES.argmax(axis=1))
    assert list(xcheck.list().to_dataframe()["name"]) == ["a", "b"]


def test_a_repeated_flag_option_adds_kinds(cli, store):
    store("a", [[0.51, 0.49], [0.2, 0.8]]), store("b", [[0.49, 0.51], [0.2, 0.8]])
    assert "1 top1" in cli("compare", "a", "b", "--delta", 0.1, "--flag", "top1", "--flag", "delta", status=1).out


def test_order_alone_cannot_be_checked_on_class_ids(store):
    store("a", SCORES), store("ids", SCORES.argmin(axis=1))
    assert xcheck.compare("a", "ids", flag="order").verdict == "inconclusive"


def test_a_passing_pair_as_csv_and_markdown(cli, store):
    store("a", [[0.6, 0.4], [0.2, 0.8]]), store("b", [[0.604, 0.396], [0.2, 0.8]])
    table = cli("compare", "a", "b", "--format", "csv")
    assert table.out.endswith("b_class_2,b_name_2,b_probability_2\n")
    assert table.err.startswith("PASS")
    assert "is 0.004 in the worst frame" in cli("compare", "a", "b", "--format", "markdown").out


def test_next_steps_open_the_named_repo(cli, store, repo):
    store("a", SCORES), store("b", SCORES[::-1])
    assert "xcheck --repo xcheck.db explain a b\n" in cli("compare", "a", "b", "--repo", repo.name, status=1).out


@pytest.mark.parametrize(("width", "is_suggested"), [(6, True), (5, False)])
def test_rows_of_six_suggest_the_detection_task(store, width, is_suggested):
    rows = np.random.default_rng(0).normal(size=(3, 8, width))
    steps = xcheck.compare(store("a", rows), store("b", rows[:, ::-1])).next_steps
    assert any("--task detection" in step for step in steps) == is_suggested
