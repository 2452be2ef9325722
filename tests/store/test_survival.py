"""Real processes under real faults. Children are forked, so that 200 of them cost no imports."""

import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.store.contents import stored
from xcheck.recording import recording
from xcheck.store.health import experiment_problems, file_problems
from xcheck.store.repo import Repo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
VALUES = np.random.default_rng(0).normal(size=(300, 4000)).astype(np.float32)


def start(action):
    if pid := os.fork():
        return pid
    status = 1
    try:
        action()
        status = 0
    except xcheck.XcheckError as error:
        status = error.exit_status
    finally:
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def with_fuse(action, steps):
    """Runs the action, and kills this process at SQLite's step number `steps`. Returns how many steps it took."""
    connect, taken = sqlite3.connect, [0]

    def count():
        taken[0] += 1
        if taken[0] == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_with_fuse(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.execute("PRAGMA cache_size = 2")  # so that uncommitted pages reach the file
        connection.set_progress_handler(count, 5)
        return connection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_with_fuse)
        action()
    return taken[0]


def assert_sound(keeper):
    with Repo() as repo:
        experiments = repo.experiments()
        assert (
            file_problems(repo) + [p for experiment in experiments for p in experiment_problems(repo, experiment)] == []
        )
    assert all(experiment.status != "running" for experiment in experiments)
    assert stored("keeper") == keeper
    return {experiment.name: experiment for experiment in experiments}


@pytest.fixture
def keeper(store):
    return stored(store("keeper", VALUES[:20], task="tensor"))


@pytest.mark.parametrize("command", ["run", "import", "merge", "rm"])
def test_kill_9_at_any_moment(command, keeper, store, repo, models, drawings, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_FRAMES", 16)
    store("x", VALUES, task="tensor", repo=repo if command == "rm" else "other.db")
    action = {
        "run": lambda: xcheck.run(models["int8.tflite"], drawings, preprocess="unit", jobs=1, name="x", resume=True),
        "import": lambda: xcheck.import_results("x.npy", task="tensor", name="x"),
        "merge": lambda: xcheck.merge("other.db"),
        "rm": lambda: xcheck.rm("x"),
    }[command]
    shutil.copy(repo, "before.db")
    whole = stored("x") if command == "rm" else None
    total = with_fuse(action, None)
    whole = whole or stored("x")
    for steps in random.Random(0).choices(range(1, int(total * 0.98)), k=50):
        Path(f"{repo}-journal").unlink(missing_ok=True)
        shutil.copy("before.db", repo)
        assert wait(start(lambda steps=steps: with_fuse(action, steps))) == -signal.SIGKILL
        survivor = assert_sound(keeper).get("x")
        if command == "run":
            survivor = action()
        if survivor and survivor.status == "complete":
            assert stored("x") == whole
        else:
            assert survivor is None or (command, survivor.status) == ("import", "interrupted")


def test_ctrl_c_exits_130_and_the_run_resumes(keeper, models, drawings, cli):
    Path("hook.py").write_text(
        "import itertools, os, signal, time, xcheck\ncalls = itertools.count()\n"
        "def post(scores):\n"
        "    if next(calls) == 50 and 'PRESS' in os.environ:\n"
        "        while not xcheck.list(where=\"name = 'x'\"): time.sleep(0.05)  # this thread may be far ahead\n"
        "        os.kill(os.getpid(), signal.SIGINT)\n"
        "    return scores\n"
    )
    arguments = [
        "run",
        models["float.onnx"],
        "--data",
        drawings,
        "--preprocess",
        "unit",
        "--postprocess",
        "hook.py:post",
    ]
    finished = subprocess.run(
        [sys.executable, "-m", "xcheck", *arguments, "--name", "x", "--jobs", "2"],
        env={**os.environ, "PRESS": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 130 and "Traceback" not in finished.stderr
    assert assert_sound(keeper)["x"].status == "interrupted"
    cli(*arguments, "--name", "x", "--resume"), cli(*arguments, "--name", "whole")
    assert stored("x") == stored("whole")


def test_a_full_disk(keeper, store, repo):
    np.save("big.npy", VALUES)

    def import_into_little_room():
        room = repo.stat().st_size + 500_000
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        xcheck.import_results("big.npy", task="tensor", name="big")

    assert wait(start(import_into_little_room)) == 4
    assert list(assert_sound(keeper)) == ["keeper"]
    assert store("big", VALUES, task="tensor").status == "complete"


def test_eight_writers_with_readers_beside_them(store, monkeypatch):
    monkeypatch.setattr(recording, "CHUNK_FRAMES", 16)
    np.save("x.npy", VALUES[:, :500])
    writers = [start(lambda n=n: xcheck.import_results("x.npy", task="tensor", name=f"w{n}")) for n in range(8)]
    readers = [start(read_while_others_write) for _ in range(2)]
    assert [wait(pid) for pid in writers + readers] == [0] * 10
    assert all(stored(f"w{n}") == stored("w0") for n in range(8))


def read_while_others_write():
    for _ in range(30):
        for experiment in xcheck.list():
            assert not experiment.frames or xcheck.compare(experiment, experiment, common=True).verdict != "fail"


def test_a_read_only_repo(keeper, repo):
    assert xcheck.compare("keeper", "keeper").passed  # loads the modules, which another user may be unable to read
    xcheck.tag("keeper")
    with tempfile.TemporaryDirectory() as folder:
        locked = Path(shutil.copy(repo, folder))
        locked.chmod(0o444)
        locked.parent.chmod(0o555)

        def as_a_guest(action):
            if os.getuid() == 0:
                os.setuid(65534)
            assert action()

        assert wait(start(lambda: as_a_guest(lambda: xcheck.compare("keeper", "keeper", repo=locked)))) == 0
        assert wait(start(lambda: as_a_guest(lambda: xcheck.tag("keeper", add="x", repo=locked)))) == 2
        assert locked.read_bytes() == repo.read_bytes()


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_killed_import_leaves_nothing(store, repo, name):
    old = store("old", VALUES[:2], task="tensor")
    np.save("big.npy", np.tile(VALUES, (4, 1)))
    settings = {"name": name, "replace": name == "old", "task": "tensor", "tags": "nightly"}

    def die_after_a_commit(done, _total):
        if done > 1000:
            os.kill(os.getpid(), signal.SIGKILL)

    assert wait(start(lambda: xcheck.import_results("big.npy", progress=die_after_a_commit, **settings))) == -9
    left = repo.read_bytes()
    assert len(left) > 2**22
    assert [(each.id, each.name) for each in xcheck.list()] == [(old.id, "old")]
    xcheck.merge(repo, repo="merged.db")
    assert [each.id for each in xcheck.list(repo="merged.db")] == [old.id]
    assert repo.read_bytes() == left
    assert xcheck.import_results("old.npy", **settings).name == name
    assert repo.stat().st_size < 2**20


def test_an_import_under_way_is_neither_listed_nor_reclaimed(store):
    np.save("big.npy", np.tile(VALUES, (4, 1)))
    seen = set()

    def meanwhile(done, _total):
        seen.update(each.name for each in xcheck.list())
        store(f"other-{done}", VALUES[:2], task="tensor")

    assert xcheck.import_results("big.npy", name="big", task="tensor", progress=meanwhile).frames == 1200
    assert seen
    assert all(name.startswith("other-") for name in seen)


def test_rm_makes_room_on_a_full_disk(keeper, store, repo, toolchain):
    store("big", VALUES, task="tensor")
    store("last", VALUES[:, :500], task="tensor")
    script = f"""
        mkdir disk && mount -t tmpfs -o size={repo.stat().st_size + 100_000} none disk && cp xcheck.db disk/ || exit 9
        cat /dev/zero > disk/filler
        {sys.executable} -m xcheck rm big --repo disk/xcheck.db && cp disk/xcheck.db xcheck.db
    """
    before, last = repo.stat().st_size, stored("last")
    done = subprocess.run([toolchain("unshare", program="unshare"), "-rm", "sh", "-c", script], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert list(assert_sound(keeper)) == ["keeper", "last"]
    assert stored("last") == last
    assert repo.stat().st_size < before - VALUES.nbytes / 2
