import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

import xcheck
from tests.importers.stored import frames


@pytest.fixture
def pixels(drawings):
    """Three images in `photos`, and their values."""
    Path("photos").mkdir()
    images = [Image.open(path).convert("RGB").resize((32, 32)) for path in sorted(drawings.glob("*/*"))[::40]]
    for number, image in enumerate(images):
        image.save(f"photos/{number}.png")
    return np.stack(images)


@pytest.fixture
def ref(models, pixels):
    return xcheck.run(models["float.onnx"], data="photos", preprocess="unit", name="ref")


def listed(folder="device"):
    return [Path(folder, line) for line in Path(folder, "input_list.txt").read_text().splitlines()]


def raw(dtype):
    return np.stack([np.fromfile(path, dtype) for path in listed()])


def test_raw_files_reproduce_the_reference(cli, ref, models, pixels):
    cli("inputs", "ref", "device")
    np.testing.assert_allclose(raw("<f4"), pixels.transpose(0, 3, 1, 2).reshape(3, -1) / 255, atol=1e-7)
    again = xcheck.run(models["float.onnx"], data="device/input_list.txt")
    np.testing.assert_equal(frames(again).outputs, frames(ref).outputs)


def test_layout_and_quantization_of_the_device(cli, ref, pixels):
    cli("inputs", "ref", "device", "--layout", "nhwc", "--dtype", "int8", "--scale", 1 / 255, "--zero-point", -128)
    np.testing.assert_array_equal(raw("i1"), pixels.reshape(3, -1).astype(int) - 128)
    assert json.loads(Path("device/manifest.json").read_text())["inputs"][0]["shape"] == [1, *pixels.shape[1:]]


def test_a_quantized_reference_converts_exactly(models, pixels):
    ran = xcheck.run(models["int8.tflite"], data="photos", preprocess="unit")
    xcheck.inputs(ran, "device")
    steps, spec = raw("i1").astype(int), ran.provenance.inputs[0]
    xcheck.inputs(ran, "device", dtype="uint8", replace=True)
    np.testing.assert_array_equal(raw("u1"), steps + 128)
    xcheck.inputs(ran, "device", dtype="float32", byte_order="big", replace=True)
    np.testing.assert_allclose(raw(">f4"), (steps - spec.zero_point) * spec.scale, rtol=1e-6)


def test_lossy_conversions_are_never_silent(cli, ref):
    assert "--scale" in cli("inputs", "ref", "device", "--dtype", "uint8", status=2).err
    assert not Path("device").exists()
    assert "clipped" in cli("inputs", "ref", "device", "--dtype", "int8", "--scale", 1 / 255).err


def test_original_files(cli, ref):
    cli("inputs", "ref", "device", "--as", "original", "--limit", 2)
    assert [path.read_bytes() for path in listed()] == [Path(f"photos/{n}.png").read_bytes() for n in range(2)]


@pytest.mark.parametrize("kind", ["raw", "npy", "c", "original"])
def test_names_cannot_lead_outside_the_folder(models, pixels, tmp_path, kind):
    Path("lists").mkdir()
    Path("lists/list.txt").write_text("../photos/0.png\n../photos/1.png\n")
    ran = xcheck.run(models["float.onnx"], data="lists/list.txt", preprocess="unit")
    xcheck.inputs(ran, "deep/device", as_format=kind)
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["device"]
    assert [path.is_file() for path in listed("deep/device")] == [True, True]


def test_other_files_are_never_touched(cli, ref):
    cli("inputs", "ref", "device")
    assert "--replace" in cli("inputs", "ref", "device", status=2).err
    cli("inputs", "ref", "device", "--replace", "--as", "npy", "--limit", 1)
    assert sorted(path.name for path in Path("device").iterdir()) == ["00000.npy", "input_list.txt", "manifest.json"]
    Path("device/mine.txt").write_text("keep")
    assert "mine.txt" in cli("inputs", "ref", "device", "--replace", status=2).err


def test_moved_or_changed_data(cli, ref):
    Path("photos").rename("moved")
    assert "--data" in cli("inputs", "ref", "device", status=2).err
    cli("inputs", "ref", "device", "--data", "moved")
    shutil.copy("moved/0.png", "moved/2.png")
    assert "has changed" in cli("inputs", "ref", "device", "--data", "moved", "--replace", status=2).err
    assert len(listed()) == 3 and all(path.is_file() for path in listed())


def test_the_manifest_exposes_results_for_other_inputs(cli, ref, models):
    (scores,) = frames(ref).outputs.values()
    shutil.copy("photos/0.png", shutil.copytree("photos", "others") + "/2.png")
    other = xcheck.run(models["float.onnx"], like="ref", data="others")
    for source, status in ((ref, 0), (other, 1)):
        xcheck.inputs(source, source.id)
        for number, row in enumerate(scores):
            Path(source.id, f"output/Result_{number}").mkdir(parents=True)
            row.tofile(f"{source.id}/output/Result_{number}/y.raw")
        imported = xcheck.import_results(f"{source.id}/output", like="ref")
        assert frames(imported).digests == frames(source).digests
        cli("compare", "ref", imported.id, status=status)
    unchecked = xcheck.import_results(f"{other.id}/output", like="ref", options={"manifest": "none"})
    assert frames(unchecked).digests == [None] * 3


@pytest.fixture
def two_inputs():
    arrays = {"x": np.float32([[0.1, -1e-45, np.inf], [np.nan, 3e38, 2]]), 'id*/"s': np.int64([[-(2**63)], [7]])}
    types = (TensorProto.FLOAT, TensorProto.INT64)
    sides = [
        [helper.make_tensor_value_info(n + end, t, [1, a.shape[1]]) for (n, a), t in zip(arrays.items(), types)]
        for end in ("", "_out")
    ]
    graph = helper.make_graph([helper.make_node("Identity", [name], [name + "_out"]) for name in arrays], "g", *sides)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), "two.onnx")
    np.savez("data.npz", **arrays)
    xcheck.run("two.onnx", data="data.npz", name="two")
    return arrays


def test_options_per_input(cli, two_inputs):
    cli("inputs", "two", "device", "--as", "npy", "--dtype", "x=float64")
    assert Path("device/input_list.txt").read_text().splitlines()[1] == "00001_0.npy 00001_1.npy"
    assert [np.load(f"device/00001_{number}.npy").dtype for number in range(2)] == [np.float64, np.int64]
    assert "the inputs are" in cli("inputs", "two", "other", "--dtype", "z=int8", status=2).err


def test_c_arrays_compile_to_the_same_bytes(cli, two_inputs, toolchain):
    cli("inputs", "two", "device", "--as", "c")
    Path("main.c").write_text("""#include <stdio.h>
#include "device/inputs.h"
int main(void) {
  for (int i = 0; i < XCHECK_FRAMES; i++) fwrite(xcheck_input0[i], 4, xcheck_input0_length[i], stdout);
  for (int i = 0; i < XCHECK_FRAMES; i++) fwrite(xcheck_input1[i], 8, xcheck_input1_length[i], stdout);
  return printf("%s%s", xcheck_names[1], XCHECK_INPUT1_NAME) < 0;
}""")
    subprocess.run(
        [toolchain("compiler", program="gcc"), "-std=c99", "-Wall", "-Werror", "main.c", "-o", "main"], check=True
    )
    printed = subprocess.run(["./main"], capture_output=True, check=True).stdout
    assert printed == b"".join(values.tobytes() for values in two_inputs.values()) + b'1id*/"s'
