import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xcheck

XCHECK = str(Path(sys.executable).with_name("xcheck"))
HEAVY = {"pandas", "sqlite_utils", "scipy", "tabulate", "onnx", "onnxruntime", "ai_edge_litert", "torch", "PIL", "rich"}


def on_a_terminal(*arguments, typed=b""):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [XCHECK, *map(str, arguments)], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as child:
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal
            pass
    os.close(ours)
    return child.returncode, shown.decode()


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["show", "a"], ["compare", "a", "a"]])
def test_quick_commands_import_nothing_heavy(store, arguments):
    store("a", np.eye(3))
    log = subprocess.run(
        [sys.executable, "-X", "importtime", XCHECK, *arguments], capture_output=True, text=True, check=True
    )
    assert not HEAVY & {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}


def test_a_terminal_gets_a_progress_bar(models, drawings):
    status, shown = on_a_terminal("run", models["float.tflite"], "--data", drawings, "--preprocess", "unit")
    assert status == 0 and "120/120" in shown and "accuracy" in shown


def test_a_terminal_offers_a_pair_to_pick(store):
    for name, scores in (("a", np.eye(3)), ("b", np.eye(3)), ("c", np.eye(3)[::-1])):
        store(name, scores, tags="x")
    status, shown = on_a_terminal("compare", "--tags", "x", typed=b"2\n3\n")
    assert status == 1 and "xcheck explain b c" in shown


def test_a_closed_pipe_does_not_change_the_verdict(store):
    store("a", np.eye(3))
    with subprocess.Popen([XCHECK, "compare", "a", "a"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_the_shell_completes_experiments(store):
    store("reference", np.eye(3))
    words = {"_XCHECK_COMPLETE": "bash_complete", "COMP_WORDS": "xcheck compare re", "COMP_CWORD": "2"}
    assert subprocess.check_output([XCHECK], env={**os.environ, **words}, text=True) == "plain,reference\n"


def test_a_bug_exits_4_without_a_traceback(monkeypatch, capfd):
    from xcheck.cli.main import invoke

    monkeypatch.delenv("XCHECK_DEBUG", raising=False)
    monkeypatch.setattr("xcheck.features.manage.manage.locate", lambda _: 1 / 0)
    assert invoke(["list"]) == 4
    assert "Traceback" not in capfd.readouterr().err


def test_mistyped_commands_and_options_get_a_hint(cli):
    assert "Did you mean compare?" in cli("compair", status=2).err
    assert "KEY=VALUE" in cli("run", "model.onnx", "-o", "threads", status=2).err


@pytest.mark.slow
def test_the_demo_passes_fails_and_explains_in_a_repo_of_its_own(cli, repo):
    steps = cli("demo", "--format", "json").json["steps"]
    assert [step["result"].get("verdict") for step in steps] == ["pass", "fail", "pass"]
    found = steps[1]["result"]
    assert (found["explanation"]["cause"], found["retry"]["verdict"]) == ("channel-order", "pass")
    assert Path("xcheck-demo/report.html").is_file() and not repo.exists()
    assert cli(*steps[1]["command"].split()[1:], status=1).out.startswith("FAIL")


def test_the_demo_leaves_a_foreign_folder_alone():
    Path("float.onnx").write_text("mine")
    with pytest.raises(xcheck.InputError, match="--folder"):
        xcheck.demo(".")
    assert Path("float.onnx").read_text() == "mine"


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    root = Path(__file__).parents[2]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", root]
    subprocess.run(install, check=True)
    script = "import xcheck; print(xcheck.__file__); print(xcheck.demo())"
    shown = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": "site"}, text=True)
    assert shown.startswith(str(tmp_path / "site")) and "PASS" in shown and "FAIL" in shown
    script = "import xcheck; print(*(info.folder for info in xcheck.toolchain().toolchains))"
    plain = {"PYTHONPATH": "site", "XDG_DATA_HOME": str(tmp_path)}
    assert f"{tmp_path}/xcheck/toolchains/tvm" in subprocess.check_output(
        [sys.executable, "-c", script], env=plain, text=True
    )
