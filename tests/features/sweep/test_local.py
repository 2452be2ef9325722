"""Sweeps on this machine, with real jobs."""

import csv
import io
import itertools
import shutil
import signal
from xml.etree import ElementTree

import numpy as np
import pytest

import xcheck
from tests.features.sweep import support
from tests.features.sweep.support import CORRUPT, CRASHING, HEAD, HEALTHY, by_name, hooked, statuses

INT8 = '\n[[port]]\nmodel = "int8.tflite"\n'


def test_a_sweep_judges_its_ports_and_then_runs_only_what_changed(cli, project, tmp_path):
    file = project('tags = ["night"]\n', HEAD, HEALTHY, INT8)
    document = cli("sweep", file, "--jobs", 2, "--format", "json", status=1).json
    healthy, int8 = document["cells"]
    assert (document["schema"], document["fastest"]) == (1, ["healthy"])
    assert (healthy["verdict"], int8["verdict"], int8["timed_alone"]) == ("pass", "fail", False)
    assert int8["size_bytes"] == (project.folder / "int8.tflite").stat().st_size
    a, b = support.outputs_of("nightly/reference"), (support.outputs_of("nightly/int8") + 128.0) / 256
    assert int8["distance"] == pytest.approx(np.abs(a - b).sum(axis=1).mean() / 2, rel=0.2)
    assert int8["accuracy"]["top1"] == np.mean(b.argmax(axis=1) == np.arange(12))
    assert xcheck.show("healthy").provenance.data == str(project.folder / "images")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my project", "xcheck.db"]

    rows = list(csv.DictReader(io.StringIO(cli("sweep", file, "--format", "csv", status=1).out)))
    assert [(row["id"], row["verdict"], row["reused"]) for row in rows] == [
        (cell["id"], cell["verdict"], "True") for cell in (healthy, int8)
    ]
    assert "fastest port that passes is healthy" in cli("sweep", file, "--format", "markdown", status=1).out
    assert "<svg" in cli("sweep", file, "--format", "html", status=1).out

    # Another policy, new tags and another place change no cell.
    project('tags = ["new"]\n', HEAD, HEALTHY, INT8, "[policy.gates]\nmax_accuracy_drop = 0.5")
    moved = project.folder.rename(tmp_path / "moved")
    assert xcheck.sweep(moved / file.name)
    assert (len(xcheck.list(tags="night")), len(xcheck.list(tags="new"))) == (3, 0)

    shutil.copy(moved / "int8.onnx", moved / "float.onnx")
    assert [cell.reused for cell in xcheck.sweep(moved / file.name).cells] == [False, True]
    assert [experiment.name for experiment in xcheck.list(tags="new")] == ["healthy"]  # only what ran tonight
    assert xcheck.show(healthy["id"]).name is None


@pytest.mark.slow
def test_a_broken_cell_costs_only_itself_and_is_not_retried_unasked(cli, project):
    file = project(HEAD, CORRUPT, CRASHING, hooked("crash"), HEALTHY)
    first = xcheck.sweep(file, jobs=2)
    cells = by_name(first)
    assert statuses(first) == {"corrupt": "failed", "crashing": "failed", "crash": "failed", "healthy": "complete"}
    assert (first.exit_status, cells["healthy"].verdict, cells["crash"].verdict) == (4, "pass", None)
    assert "last words" in cells["crashing"].log
    assert "SIGSEGV" in cells["crash"].reasons[0]
    assert not any(map(support.is_running, support.pids_in(project.folder)))
    assert "hooks.py" in xcheck.show("crash").error
    assert xcheck.show("corrupt").status == "failed"

    suite = ElementTree.fromstring(cli("sweep", file, "--format", "junit", status=4).out)
    assert (suite.get("tests"), suite.get("errors"), len(xcheck.list())) == ("4", "3", 5)
    assert "last words" in cli("sweep", file, status=4).out
    for retry, due in (("failed", 3), ("timeout", 0), ("all", 4)):
        assert list(statuses(xcheck.sweep(file, retry=retry, dry_run=True)).values()).count("planned") == due


def test_a_broken_reference_blocks_its_ports(project):
    result = xcheck.sweep(project(HEAD.replace("float.tflite", "corrupt.onnx"), HEALTHY))
    assert (result.references[0].status, statuses(result), result.exit_status) == ("failed", {"healthy": "blocked"}, 4)


@pytest.mark.slow
def test_a_hang_is_stopped_with_all_that_it_started(project):
    stuck = CRASHING.replace("crashing", "stuck").replace("kill -SEGV $$", "sleep 600")
    file = project(HEAD, hooked("hang", more="timeout = 12"), stuck, "timeout = 12")
    result = xcheck.sweep(file, jobs=2)
    assert statuses(result) == {"hang": "timeout", "stuck": "timeout"}
    assert ["waiting for the device" in result.cells[0].log, "last words" in result.cells[1].log] == [True, True]
    assert [support.is_running(pid) for pid in support.pids_in(project.folder)] == [False, False]
    for options, status in (({}, "timeout"), ({"retry": "timeout"}, "planned"), ({"timeout": 99}, "planned")):
        assert statuses(xcheck.sweep(file, dry_run=True, **options))["hang"] == status


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_keeps_finished_cells_and_leaves_no_process(project, tmp_path, number):
    sweep = support.start_sweep(project(HEAD, HEALTHY, hooked("hang")))
    pids = support.wait_for(lambda: support.pids_in(project.folder))
    sweep.send_signal(number)
    _, error = sweep.communicate()
    if number == signal.SIGKILL:
        support.wait_for(lambda: not any(map(support.is_running, pids)), 30)
    else:
        assert (sweep.returncode, "Kept 2 finished runs" in error, "Traceback" in error) == (130, True, False)
        assert not any(map(support.is_running, pids))
    assert [experiment.name for experiment in xcheck.list()] == ["nightly/reference", "healthy"]
    assert by_name(xcheck.sweep(project(HEAD, HEALTHY)))["healthy"].reused
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my project", "xcheck.db"]


@pytest.mark.slow
def test_a_profiled_cell_has_the_machine_to_itself(project):
    ports = hooked("a", "clock"), hooked("timed", "clock", "profile = true"), hooked("b", "clock")
    result = xcheck.sweep(project(HEAD, *ports), jobs=3)
    calls = (project.folder / "clock").read_text().split()
    turns = [pid for pid, _ in itertools.groupby(calls)]
    assert (len(set(calls)), turns.count(calls[-1])) == (3, 1)
    assert [cell.timed_alone for cell in result.cells] == [False, True, False]
    assert xcheck.profile("timed").to_dict()["ops"]
    xcheck.run(project.folder / "float.onnx", like="a", limit=1)  # its hook needs no --allow-code


@pytest.mark.slow
def test_builds_and_calibration_run_in_the_jobs(project):
    port = '[[port]]\nbuild = ["optimize", "quantize"]\n[[port]]\n[policy]\ncalibrated = true'
    result = xcheck.sweep(project(HEAD.replace("images", "demo:120").replace("tflite", "onnx"), port), jobs=2)
    assert [cell.verdict for cell in result.cells] == ["fail", "pass"]
    lineage = xcheck.show("nightly/float-optimize-quantize").provenance.lineage
    assert [stage["stage"] for stage in lineage] == ["optimize", "quantize"]
    assert result.cells[0].size_bytes < result.references[0].size_bytes / 2


@pytest.mark.slow
def test_a_fresh_runner_gates_on_a_pinned_baseline(cli, project, tmp_path):
    head = HEAD.replace("images", "pictures")
    support.write_images(project.folder / "pictures", 120)
    xcheck.sweep(project(head, INT8), repo=project.folder / "baseline.db")
    project(head, INT8, '[policy]\nbaseline = "pinned/{name}"')
    clone = project.folder.rename(tmp_path / "clone")
    cli("merge", clone / "baseline.db", "--prefix", "pinned/")
    assert not cli("sweep", clone / "nightly.toml", "--format", "json").json["cells"][0]["reused"]
    text = (clone / "nightly.toml").read_text().replace("[policy]", 'preprocess = "unit,channels=bgr"\n[policy]')
    (clone / "nightly.toml").write_text(text)
    assert "pinned/nightly/int8" in cli("sweep", clone / "nightly.toml", status=1).out


@pytest.mark.slow
def test_two_sweeps_at_once_do_the_work_once(project):
    file = project(HEAD, HEALTHY)
    sweeps = [support.start_sweep(file) for _ in range(2)]
    assert [sweep.communicate()[0].startswith("PASS") for sweep in sweeps] == [True, True]
    assert len(xcheck.list()) == 2
