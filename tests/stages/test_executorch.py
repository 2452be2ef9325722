import shutil
import zipfile
from pathlib import Path

import numpy as np

import xcheck
from tests.adapters.support import frames, only_output
from xcheck.testing import assert_conforms

SCRIPT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5))

    def forward(self, image):
        scores = self.body(image)
        return {"scores": scores, "running": scores.cumsum(1)}

Net().eval()(torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last))
"""


def test_both_back_ends_match_eager_pytorch_with_timings(cli, toolchain):
    python = toolchain("torch")
    Path("net.py").write_text(SCRIPT)
    np.save("frames.npy", np.random.default_rng(0).standard_normal((6, 3, 8, 8), np.float32))
    xcheck.run("net.py", "frames.npy", name="eager", profile=True)
    assert ["Conv2d"] in [op["op_types"] for op in cli("profile", "eager", "--format", "json").json["ops"]]
    for backend in ("portable", "xnnpack"):
        model = f"{backend}.pte"
        cli("build", "--python", python, "--save-model", model, "net.py", "executorch", "--backend", backend)
        assert zipfile.is_zipfile(f"{model}.etrecord")
        port = xcheck.run(model, like="eager", name=backend, profile=True)
        assert [spec.name for spec in port.outputs] == ["scores", "running"]
        cli("compare", "eager", backend)
        ops = cli("profile", backend, "--format", "json").json["ops"]
        (convolution, *_) = [op for op in ops if "convolution" in op["op_types"]]
        assert convolution["p50"] > 0
        assert convolution["backend"] == {"portable": "CPU", "xnnpack": "XnnpackBackend"}[backend]
        assert any(op["delegated"] for op in ops) == (backend == "xnnpack")
    assert "cumsum" in [op["op_type"] for op in port.provenance.details["placement"] if op["fallback"]]
    for model in ("net.py", "xnnpack.pte"):
        assert_conforms(model)
    xcheck.run(shutil.copy("xnnpack.pte", "alone.pte"), like="eager", name="alone")
    cli("compare", "eager", "alone", "--pair", "scores=output_0")


RUNNING_SUM = """
import torch

class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        return self.total.add_(x) * 2

Sum()(torch.ones(1, 4))
"""


def test_a_mutable_buffer_starts_afresh_for_each_frame(cli, toolchain):
    Path("sum.py").write_text(RUNNING_SUM)
    values = frames()
    cli("build", "--python", toolchain("torch"), "--save-model", "sum.pte", "sum.py", "executorch")
    np.testing.assert_array_equal(only_output(xcheck.run("sum.pte", "frames.npy")), 2 * values)
