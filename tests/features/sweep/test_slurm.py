"""Sweeps on a real one-node Slurm."""

import json
import signal

import numpy as np
import pytest

import xcheck
from tests.features.sweep import cluster, support
from tests.features.sweep.cluster import ask
from tests.features.sweep.support import CORRUPT, CRASHING, HEAD, HEALTHY, hooked, statuses

pytestmark = pytest.mark.toolchain
SLURM = ("--executor", "slurm", "--format", "json")


@pytest.fixture(scope="module", autouse=True)
def _slurm(toolchain):
    pytest.importorskip("submitit")
    with (
        pytest.MonkeyPatch.context() as patch,
        cluster.running(lambda program: toolchain("slurm", program=program), patch.setenv),
    ):
        yield


def queued(*options):
    return ask("squeue", "--noheader", "--array", "--format=%i", *options).split()


def start_and_wait_for_hook(project, file):
    """Returns once `healthy` is merged and only the waiting job is left."""
    sweep = support.start_sweep(file, *SLURM)
    support.wait_for(lambda: support.pids_in(project.folder) or sweep.poll() is not None)
    assert sweep.poll() is None, sweep.communicate()
    support.wait_for(lambda: "healthy" in [experiment.name for experiment in xcheck.list()] and len(queued()) == 1)
    return sweep


def test_broken_cells_cost_the_same_and_predictions_are_equal_on_both_executors(project):
    file = project(
        HEAD, CORRUPT, CRASHING, hooked("hang", more="timeout = 10"), HEALTHY, '[[port]]\nmodel = "int8.tflite"'
    )
    results = [xcheck.sweep(file, executor=executor, jobs=2, repo=f"{executor}.db") for executor in ("local", "slurm")]
    for result in results:
        assert list(statuses(result).values()) == ["failed", "failed", "timeout", "complete", "complete"]
        assert [cell.verdict for cell in result.cells[3:]] == ["pass", "fail"]
        assert (result.exit_status, "last words" in result.cells[1].log) == (4, True)
    for name in ("nightly/reference", "healthy", "nightly/int8"):
        np.testing.assert_array_equal(support.outputs_of(name, "local.db"), support.outputs_of(name, "slurm.db"))
    assert not queued()


def test_a_cancelled_job_costs_one_cell_which_the_next_sweep_runs(project):
    file = project(HEAD, HEALTHY, hooked("wait"))
    sweep = start_and_wait_for_hook(project, file)
    ask("scancel", *queued())
    healthy, cancelled = json.loads(sweep.communicate()[0])["cells"]
    assert (sweep.returncode, healthy["verdict"], cancelled["status"]) == (4, "pass", "interrupted")
    assert "was cancelled" in cancelled["reasons"][0]
    (project.folder / "go").touch()
    assert [(cell.verdict, cell.reused) for cell in xcheck.sweep(file).cells] == [("pass", True), ("pass", False)]


def test_a_sweep_picks_up_the_jobs_of_one_that_died(project, tmp_path):
    file = project(HEAD, HEALTHY, hooked("wait"))
    first = start_and_wait_for_hook(project, file)
    first.kill()
    first.communicate()
    known = queued("--states=all")
    second = support.start_sweep(file, *SLURM)
    assert "Picking up 1 job" in second.stderr.readline()
    (project.folder / "go").touch()
    assert json.loads(second.communicate()[0])["verdict"] == "pass"
    assert set(queued("--states=all")) <= set(known)
    assert (len(xcheck.list()), (project.folder / "starts").read_text()) == (3, "x")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my project", "xcheck.db"]


def test_an_interrupt_cancels_the_jobs_and_keeps_what_finished(project):
    sweep = start_and_wait_for_hook(project, project(HEAD, HEALTHY, hooked("wait")))
    sweep.send_signal(signal.SIGINT)
    sweep.communicate()
    assert (sweep.returncode, queued(), len(xcheck.list())) == (130, [], 2)
    assert not any(map(support.is_running, support.pids_in(project.folder)))


def test_resources_reach_slurm_and_a_timed_job_has_its_node_alone(cli, project):
    file = project(HEAD, HEALTHY, 'profile = true\nslurm = { gres = "npu:1" }\n[slurm]\npartition = "main"')
    cli("sweep", file, *SLURM, "--partition", "other", "--time", 7, "--memory", "1G")
    listed = ask("squeue", "--noheader", "--states=all", "--partition=other", "--sort=i", "--format=%l %m %h %b")
    reference, port = (line.split() for line in listed.splitlines())
    assert (reference[:3], port[:3]) == (["7:00", "1G", "OK"], ["7:00", "1G", "NO"])
    assert port[3].endswith("npu:1")


def test_a_refusal_by_slurm_is_passed_on(cli, project, tmp_path):
    error = cli("sweep", project(HEAD, HEALTHY), *SLURM, "--partition", "absent", status=2).err
    assert "invalid partition" in error.lower()
    assert not list(tmp_path.glob(".xcheck-jobs*"))
