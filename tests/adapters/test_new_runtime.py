"""A runtime and a model format that xcheck has never heard of need one file and one entry point."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import install_plugin, only_output

RUNTIME = """
import numpy as np
from xcheck import Option, Runtime, TensorSpec


class Dense(Runtime):
    '''One matrix product, with its weights in a file beside the model.'''

    formats = (".dense",)
    options = (Option("dtype", "What it computes in.", default="float32", choices=("float32", "float64")),)

    def __init__(self, model, options):
        self.weights = np.load(model.with_name(model.read_text())).astype(options["dtype"])
        self.inputs = (TensorSpec("x", "float32", (None, self.weights.shape[0])),)
        self.outputs = (TensorSpec("y", "float32", (None, self.weights.shape[1])),)

    @classmethod
    def version(cls):
        return "7"

    @classmethod
    def side_files(cls, model):
        return [model.read_text()]

    @classmethod
    def equivalents(cls, options):
        return [{"dtype": "float64"}]

    def infer(self, feeds):
        return {"y": (feeds["x"] @ self.weights).astype(np.float32)}
"""
SWEEP = """
data = "x.npy"

[reference]
model = "good.dense"

[[port]]
model = "good.dense"
options = { dtype = "float64" }
"""
RANDOM = np.random.default_rng(0)
FRAMES, WEIGHTS = RANDOM.normal(size=(40, 6)).astype("f"), RANDOM.normal(size=(6, 5)).astype("f")


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    np.save("x.npy", FRAMES)
    for name, weights in {"good": WEIGHTS, "bad": 2 * WEIGHTS}.items():
        np.save(f"{name}-weights.npy", weights)
        Path(f"{name}.dense").write_text(f"{name}-weights.npy")
    with install_plugin(monkeypatch, "dense", "Dense", RUNTIME):
        yield


def test_the_commands_take_it_up():
    assert [(found.name, found.version) for found in xcheck.runtimes("dense").runtimes] == [("dense", "7")]
    assert xcheck.run("good.dense", "x.npy", name="good").provenance.runtime == "dense"
    np.testing.assert_allclose(only_output("good"), np.einsum("fi,io->fo", FRAMES, WEIGHTS), atol=1e-5)

    xcheck.run("good.dense", like="good", options={"dtype": "float64"}, name="wide")
    xcheck.run("bad.dense", like="good", name="bad")
    xcheck.calibrate("good")
    assert [xcheck.compare("good", port, calibrated=True).verdict for port in ("wide", "bad")] == ["pass", "fail"]
    assert xcheck.explain("good", "bad").confirmed

    xcheck.bundle("good", "bad", output="case.zip", with_model=True)
    with zipfile.ZipFile("case.zip") as packed:
        assert {"bad.dense", "bad-weights.npy"} <= {Path(name).name for name in packed.namelist()}


def test_a_sweep_takes_it_up():
    Path("dense.toml").write_text(SWEEP)
    assert xcheck.sweep("dense.toml").verdict == "pass"
