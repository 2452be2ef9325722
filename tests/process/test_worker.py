import ast
import importlib
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from onnx import helper

import xcheck
from tests.adapters.support import chain_tflite, frames, has_ended, only_output, save_onnx, script, softmax
from xcheck import registry
from xcheck.engine.engine import Engine
from xcheck.engine.session import Session
from xcheck.process.channel import receive, send
from xcheck.process.worker import Worker

MOODY = """
import ctypes, os, pathlib, time
from xcheck import InputError, Option, Runtime, TensorSpec
from xcheck.records.errors import warn

class Moody(Runtime):
    options = (Option("fault", "What goes wrong."), Option("at", "At which call; 0 is loading.", int, 0))
    inputs, outputs = (TensorSpec("x", "float32", (1, 4)),), (TensorSpec("y", "float32", (1, 4)),)

    def __init__(self, model, options):
        self.settings, self.calls = options, 0
        pathlib.Path("pid").write_text(str(os.getpid()))
        self.misbehave()

    @classmethod
    def version(cls):
        return "1"

    def infer(self, feeds):
        self.calls += 1
        self.misbehave()
        return {"y": -feeds["x"]}

    def timed_infer(self, feeds):
        return self.infer(feeds), 0.25

    def misbehave(self):
        os.write(1, b"vendor banner\\n")
        if self.settings["fault"] and self.calls == self.settings["at"]:
            print("last words", flush=True)
            exec(self.settings["fault"])
"""


@pytest.fixture
def moody(tmp_path, monkeypatch):
    """A command line for a plug-in that only this process can find, so the worker must borrow it."""
    site = tmp_path / "site"
    (site / "moody-1.dist-info").mkdir(parents=True)
    (site / "moody-1.dist-info/METADATA").write_text("Name: moody\nVersion: 1\n")
    (site / "moody-1.dist-info/entry_points.txt").write_text("[xcheck.runtimes]\nmoody = moody:Moody\n")
    (site / "moody.py").write_text(MOODY)
    monkeypatch.syspath_prepend(site)
    registry._entry_points.cache_clear()
    Path("model.bin").touch()
    frames(20)
    yield ("run", "model.bin", "--data", "frames.npy", "--runtime", "moody", "--name", "port", "--python")
    registry._entry_points.cache_clear()
    sys.modules.pop("moody", None)


def test_what_a_runtime_or_its_wrapper_prints_does_not_disturb_the_run(cli, moody):
    wrapper = script("vendor-python", f'printf "SDK ready"; exec {sys.executable} "$@"')
    outcome = cli(*moody, wrapper, "-o", "fault=warn('old firmware')", "--format", "json")
    assert outcome.json["frames"] == 20
    assert "old firmware" in outcome.err
    np.testing.assert_array_equal(only_output("port"), -np.load("frames.npy"))
    assert has_ended(int(Path("pid").read_text()))


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("ctypes.string_at(0)", 0, "was killed by SIGSEGV"),
        ("ctypes.string_at(0)", 12, "was killed by SIGSEGV"),
        ("os._exit(0)", 12, "exited with status 0"),
        ("raise OSError('device lost')", 12, "OSError: device lost"),
        ("time.sleep(600)", 12, "gave no answer in 4 s"),
    ],
)
def test_a_crash_or_hang_is_a_failed_experiment_with_its_log(cli, moody, fault, at, message):
    outcome = cli(*moody[:-1], "-o", f"fault={fault}", "-o", f"at={at}", "--timeout", 4, status=4)
    experiment = xcheck.show("port")
    assert (experiment.status, experiment.frames) == ("failed", 8 if at else 0)
    for text in (outcome.err, experiment.error):
        assert message in text
        assert "last words" in text
    assert has_ended(int(Path("pid").read_text()))


def test_bad_input_in_a_worker_is_still_bad_input(cli, moody):
    refusal = cli(*moody, sys.executable, "-o", "fault=raise InputError('no such core')", status=2).err
    assert "no such core It printed:\n  vendor banner\n  last words" in refusal
    assert not xcheck.list()


def test_latency_is_what_the_worker_measured(moody):
    with Session(Engine.choose("model.bin", "moody", python=sys.executable)) as session:
        assert [seconds for _, seconds in session.timed([{"x": np.zeros((1, 4), np.float32)}])] == [0.25]


@pytest.mark.parametrize(
    ("body", "message"),
    [(f'exec {sys.executable} -S "$@"', "Install numpy"), ("exit 1", "Check that it is a Python interpreter")],
    ids=["no numpy", "no python"],
)
def test_an_unfit_interpreter_is_told_what_it_lacks(cli, moody, body, message):
    assert message in cli(*moody, script("python", body), status=4).err


def test_a_missing_interpreter_is_bad_input(cli, moody):
    assert "is not an interpreter" in cli(*moody, "absent/python", status=2).err


def test_plain_models_share_a_warm_worker_and_outlive_its_crash():
    engine, feeds = Engine.choose(chain_tflite("NEG")), {"t0": np.ones((1, 4), np.float32)}
    with engine.opened() as first, engine.opened() as second, engine.opened(alone=True) as third:
        assert first._worker is second._worker is not third._worker
        first.abort()
        with pytest.raises(xcheck.ToolError, match="SIGKILL"):
            first.infer(feeds)
        np.testing.assert_array_equal(second.infer(feeds)["t1"], -feeds["t0"])
        warm = second._worker
    with engine.opened() as later:
        assert later._worker.is_alive()
        assert warm.is_alive()


def test_a_warm_worker_quotes_nothing_that_an_earlier_model_printed():
    Path("bad.tflite").write_bytes(b"no model")
    for _ in range(2):
        with Engine.choose(chain_tflite("NEG")).opened() as runtime:
            runtime._worker.call("builtins:print", "an earlier model's chatter")
        with pytest.raises(xcheck.InputError, match="cannot load") as caught:
            Engine.choose("bad.tflite").open()
        assert "printed" not in str(caught.value)


def test_an_error_among_frames_that_are_sent_together_names_its_own_frame():
    nodes = [helper.make_node("Cast", ["x"], ["row"], to=7), helper.make_node("Gather", ["table", "row"], ["y"])]
    model = save_onnx(nodes, {"x": [1, 1]}, {"y": [1, 1]}, {"table": np.ones(21, np.float32)})
    np.save("rows.npy", np.arange(24, dtype=np.float32)[:, None])
    with pytest.raises(xcheck.ToolError, match=r"At frame 21: .*out of data bounds"):
        xcheck.run(model, "rows.npy", jobs=1)


def test_a_worker_calls_functions_and_holds_objects():
    with Worker(sys.executable, what="A test", timeout=None) as worker:
        np.testing.assert_array_equal(worker.call("numpy:negative", np.arange(3)), [0, -1, -2])
        worker.hold("collections:Counter", "abca")
        assert worker.method("most_common", 1) == [["a", 2]]


@given(arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_the_channel_carries_any_array_and_notices_a_cut(array):
    stream = io.BytesIO()
    send(stream, {"first": array.T, "rest": [array]})
    message = receive(io.BytesIO(stream.getvalue()))
    np.testing.assert_array_equal(message["first"], array.T, strict=True)
    np.testing.assert_array_equal(message["rest"][0], array, strict=True)
    with pytest.raises(EOFError):
        receive(io.BytesIO(stream.getvalue()[:-1]))


def test_what_a_worker_loads_needs_only_numpy_and_the_syntax_of_python_3_9():
    adapters = [
        f"xcheck.adapters.{name}"
        for name in ("hosting", "litert", "onnxruntime", "openvino", "armnn", "tflm", "ncnn", "mnn", "qnn")
    ]
    listing = f"import sys; before = set(sys.modules); import {', '.join(adapters)}; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded if not name.startswith(("_", "cython"))}
    assert packages - sys.stdlib_module_names == {"numpy", "xcheck"}
    for name in (name for name in loaded if name.startswith("xcheck")):
        ast.parse(Path(importlib.import_module(name).__file__).read_text(), feature_version=(3, 9))


@pytest.mark.slow
def test_a_worker_runs_under_python_3_9():
    # CI may have another HOME and no PYENV_ROOT; pyenv's own place, or this interpreter's, still tells.
    roots = [os.environ.get("PYENV_ROOT"), Path.home() / ".pyenv", Path(sys.base_prefix).parent.parent]
    roots += [Path(found).parent.parent for found in map(shutil.which, ("pyenv", "python3.9")) if found]
    installed = (python for root in roots if root for python in Path(root).glob("versions/3.9*/bin/python"))
    old = next(installed, None) or shutil.which("python3.9")
    if not old:
        pytest.skip("needs python3.9, on PATH or in pyenv")
    subprocess.run([old, "-m", "venv", "--without-pip", "old"], check=True)
    pins = Path(__file__).parents[2] / "scripts/toolchains/tflite-runtime.txt"
    subprocess.run([sys.executable, "-m", "pip", "--python", "old", "install", "--no-compile", "-qr", pins], check=True)
    values = frames()
    experiment = xcheck.run(chain_tflite("SOFTMAX"), "frames.npy", python="old")
    np.testing.assert_allclose(only_output(experiment), softmax(values), atol=1e-6)
    listed = {info.name: info for info in xcheck.runtimes(python="old").runtimes}
    assert listed["litert"].version == "2.14.0"


@pytest.mark.parametrize("keeps_descriptors", [True, False])
def test_arrays_cross_whether_or_not_they_fit_shared_memory(keeps_descriptors):
    closing = f'exec {sys.executable} -c "import subprocess, sys; subprocess.run(sys.argv[1:])" {sys.executable} "$@"'
    python = None if keeps_descriptors else str(script("sealed-python", closing).resolve())
    random = np.random.default_rng(0)
    sent = [random.random(size) for size in (75_000, 2_000_000, 0, 3)]
    with Worker(python, what="The test", timeout=60) as worker:
        answers = [worker.call("builtins:list", arrays) for arrays in (sent, sent, sent[::-1])]
        assert worker._shares == (keeps_descriptors and sys.platform == "linux")
    for answer in (*answers[:2], answers[2][::-1]):  # so no later call has overwritten an earlier one's
        assert all(np.array_equal(found, array) for found, array in zip(answer, sent, strict=True))
