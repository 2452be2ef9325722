"""Folders with a file for each layer: anyone's, and those of RKNN's accuracy_analysis."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.importers.stored import frames, probabilities, reference, refused

HIDDEN = np.random.default_rng(1).random((3, 2, 5), np.float32)
PROBS = probabilities(3)


def write_layers(folder, frame, suffix=".npy", names=("block/conv", "probs"), gain=1):
    for name, values in zip(names, (HIDDEN, PROBS)):
        file, value = Path(folder, name + suffix), gain * values[frame : frame + 1]
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, value) if suffix == ".npy" else value.tofile(file, sep="\n" * (suffix == ".txt"))


def write_analysis(folder, frame, sides):
    for side, (place, suffix, gain) in sides.items():
        write_layers(f"{folder}/{side}/{place}", frame, suffix, ("a_my_conv__0", "probs"), gain)
    rows = ["layer_name     file_name", "-" * 30, "a/my conv__0   a_my_conv__0.txt  ", "probs          probs.txt"]
    Path(folder, "map_name_to_file.txt").write_text("\n".join(rows))


def assert_holds(experiment, rows, gain=1):
    batch = frames(experiment)
    assert list(batch.names) == [f"img/{row}.jpg" for row in rows]
    for (_, found), expected in zip(sorted(batch.outputs.items()), (HIDDEN, PROBS), strict=True):
        np.testing.assert_allclose(np.ravel(found), gain * expected[rows].ravel(), rtol=1e-6)


@pytest.fixture(autouse=True)
def _reference(repo):
    reference(PROBS)


@pytest.mark.parametrize("suffix", [".npy", ".bin", ".txt"])
@pytest.mark.parametrize("pattern", ["{}", "frame_{}", "{}.jpg"])
def test_a_folder_for_each_frame(pattern, suffix):
    for frame in range(3):
        write_layers(Path("out", pattern.format(frame)), frame, suffix)
    assert_holds(xcheck.import_results("out", like="ref", options={"each": "layer"}), [0, 1, 2])


def test_one_frames_folder(cli):
    write_layers("out", 2)
    assert "-o each=layer" in refused(cli, "out", "--like", "ref")
    assert "has no frame 7.jpg" in refused(cli, "out", "--like", "ref", "-o", "each=layer", "-o", "frame=7.jpg")
    assert_holds(xcheck.import_results("out", like="ref", options={"each": "layer", "frame": "2.jpg"}), [2])


def test_a_frame_that_lacks_a_layer(cli):
    for frame in range(3):
        write_layers(f"out/{frame}", frame)
    Path("out/1/probs.npy").unlink()
    assert "out/1 lacks the file of probs" in refused(cli, "out", "--like", "ref", "-o", "each=layer")


def test_an_analysis_gives_the_board_then_the_simulator_and_never_the_float_model_unasked(cli):
    for frame in range(3):
        sides = {"golden": ("npy", ".npy", 1), "simulator": ("npy", ".npy", 2), "runtime": ("", ".txt", 3)}
        write_analysis(f"out/{frame}", frame, sides)
    board = xcheck.import_results("out", like="ref")
    assert {spec.name for spec in board.outputs} == {"a/my conv__0", "probs"}
    assert_holds(board, [0, 1, 2], gain=3)
    shutil.rmtree("out/1/runtime")
    assert "out/1/runtime holds none" in refused(cli, "out", "--like", "ref")
    assert_holds(xcheck.import_results("out/1", like="ref", options={"frame": "1.jpg"}), [1], gain=2)
    shutil.rmtree("out/1/simulator")
    assert "out/1/simulator holds none" in refused(cli, "out/1", "--like", "ref")
    assert_holds(xcheck.import_results("out", like="ref", options={"side": "golden"}), [0, 1, 2])


def test_a_real_analysis_of_a_sound_port(shared):
    made = xcheck.run(shared / "models/resnet8/float.onnx", shared / "inputs/cifar10/images", preprocess="raw", limit=1)
    dump = xcheck.import_results(shared / "results/rknn/resnet8_accuracy_analysis", like=made)
    assert len(dump.outputs) == 20 and dump.precision == "int8"
    assert not [spec for spec in dump.outputs if "_FAF_" in spec.name]  # each comes before a fused ReLU
    assert xcheck.layers(made, dump).verdict == "sound"
