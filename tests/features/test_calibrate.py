from pathlib import Path

import numpy as np
import pytest

import xcheck


def test_kernel_noise_passes_and_a_defect_fails(cli, models, drawings):
    xcheck.run(models["int8.tflite"], drawings, preprocess="unit", options={"kernels": "reference"}, name="a")
    xcheck.run(models["int8.tflite"], like="a", name="healthy")
    xcheck.run(models["int8.tflite"], like="a", preprocess="unit,crop=0.9", name="cropped")
    assert "Run: xcheck calibrate a" in cli("compare", "a", "healthy", "--calibrated", status=2).err
    assert "xcheck verify a cropped" in cli("compare", "a", "cropped", status=1).out
    changes = [run["changes"] for run in cli("calibrate", "a", "--format", "json").json["configurations"]]
    assert {"kernels": "xnnpack"} in changes
    assert cli("compare", "a", "healthy", "--calibrated", "--format", "json").json["noise"]["ratio"] <= 1
    assert "times the noise of a" in cli("compare", "a", "cropped", "--calibrated", status=1).out
    assert len(xcheck.list()) == 3


@pytest.mark.parametrize("task", ["classification", "tensor"])
def test_a_float_reference_gets_a_floor_from_its_precision(models, drawings, task):
    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=60, task=task, name="a")
    assert xcheck.calibrate("a").at_floor
    assert xcheck.compare("a", xcheck.run(models["float.tflite"], like="a"), calibrated=True).passed
    slightly_off = xcheck.run(models["float.tflite"], like="a", preprocess="unit,std=1.004")
    assert xcheck.compare("a", slightly_off, calibrated=True).verdict == "fail"


def test_an_imported_reference_cannot_be_calibrated(cli, store):
    store("a", np.eye(3))
    assert "--baseline" in cli("calibrate", "a", status=2).err
    assert "--baseline" in cli("compare", "a", "a", "--calibrated", status=2).err


def test_a_random_reference_is_warned_of(cli, models, drawings):
    Path("hook.py").write_text("import numpy as np\ndef noise(outputs): return np.random.default_rng().normal(size=4)")
    options = {"preprocess": "unit", "postprocess": "hook.py:noise", "task": "tensor", "limit": 3}
    xcheck.run(models["float.tflite"], drawings, name="a", **options)
    assert "differs from itself in a plain repeat" in cli("calibrate", "a").err
