"""Rounding modes, and the ways in which weights are stored."""

import numpy as np
import pytest

import xcheck
from tests.features.layers.networks import Network, convnet, frames, random, record, scaled
from tests.features.layers.test_dumps import dumped, imported
from xcheck.features.layers.dumps import can_compare_layers
from xcheck.features.layers.precision import Precision
from xcheck.features.layers.rounding import signed_error
from xcheck.store.repo import Repo

EXACT = np.random.default_rng(0).normal(0, 30, (4, 16, 50))
INT8 = Precision(1.0, low=-128, high=127)


@pytest.mark.parametrize(
    ("rounding", "mode", "mean"),
    [(np.rint, None, 0), (np.floor, "floors", -0.5), (np.trunc, "truncates", 0), (np.ceil, "rounds up", 0.5)],
)
@pytest.mark.parametrize("noise", [0, 1])
def test_names_a_rounding_mode_through_noise(rounding, mode, mean, noise):
    noisy = EXACT + np.random.default_rng(1).normal(0, noise, EXACT.shape)
    found = signed_error(rounding(noisy), EXACT, INT8, 1)
    assert (found.mode, found.mean) == (mode, pytest.approx(mean, abs=0.06))


def test_other_errors_with_a_sign_are_no_rounding_mode():
    positive, halves = np.abs(EXACT), np.rint(EXACT) + 0.5
    relu = Precision(1.0, low=0, high=255)
    by_channel = np.resize([-3.0, 2.0], (16, 1))
    assert signed_error(np.rint(positive * 0.98), positive, relu, 1).mode is None
    assert signed_error(np.rint(EXACT + by_channel), EXACT, INT8, 1).mode is None
    assert signed_error(np.floor(EXACT[0, :, :2]), EXACT[0, :, :2], INT8, 0).mode is None
    assert signed_error(halves + 0.5, halves, INT8, 1) is None


def test_bfloat16_by_cutting_bits_off_truncates():
    exact = EXACT.astype(np.float32)
    cut = (exact.view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert signed_error(cut, exact, Precision(epsilon=2.0**-7), 1).mode == "truncates"


def half(values):
    return values.astype(np.float16)


def per_tensor(values):
    step = np.abs(values).max() / 127
    return np.rint(values / step) * step


@pytest.mark.parametrize(("stored", "name"), [(half, "float16"), (per_tensor, "int8 per tensor")])
def test_names_how_one_layer_of_a_dump_holds_its_weights(stored, name):
    report = xcheck.layers(record("a", convnet()), imported("b", dumped({"dense": {"edit": {1: stored}}})))
    assert (report.verdict, {layer.a: layer.weights for layer in report.layers if layer.weights}) == (
        "sound",
        {"dense": name},
    )


@pytest.mark.parametrize("is_dump", [False, True])
@pytest.mark.parametrize(("size", "cause"), [(1e-2, None), (1e-3, "rounding-mode")])
def test_flushed_weights_are_a_fault_where_they_matter(is_dump, size, cause):
    def flushed(values):
        return np.where(np.abs(values * size) < 2.0**-14, 0, half(values * size))

    own = {"conv4": {"edit": {1: lambda values: values * size, 2: np.zeros_like}}, "conv5": scaled(1, 1 / size)}
    port = own | {"conv4": {"edit": {1: flushed, 2: np.zeros_like}}}
    b = imported("b", dumped(port)) if is_dump else record("b", convnet(port))
    report = xcheck.layers(record("a", convnet(own)), b)
    assert "float16 without subnormals in 1 layer" in " ".join(report.notes)
    assert (report.first_bad and report.first_bad.cause) == cause


def test_finds_the_dump_of_a_port_by_its_outputs(cli):
    reference, layers = record("a", convnet()), dumped({"conv4": scaled(1, 1.1)})
    port, sound = (imported(name, {"y": d["softmax"]}, like="a") for name, d in (("b", layers), ("c", dumped())))
    imported("dump", layers)
    report = xcheck.layers("a", "b")
    assert (report.b, report.first_bad.b) == ("b", "conv4")
    assert "if dump is one of it" in cli("layers", "a", "c", status=2).err
    with Repo(None) as repo:
        assert [can_compare_layers(repo, reference, other) for other in (port, sound)] == [True, False]


def test_what_the_activation_cuts_off_does_not_count():
    layers = dumped()
    layers["conv4"], layers["conv2"] = np.maximum(layers["conv4"], -0.1), np.minimum(layers["conv2"], 2)
    report = xcheck.layers(record("a", convnet()), imported("b", layers))
    assert report.verdict == "sound"
    assert max(layer.added for layer in report.layers) < 1e-5


@pytest.mark.slow
def test_names_the_flooring_pool_of_a_real_toolchain(shared):
    ports = shared / "results" / "ports"
    xcheck.run(shared / "models/resnet8/float.onnx", ports / "resnet8.txt", preprocess="raw", name="a")
    with pytest.warns(xcheck.XcheckWarning, match="holds 4 of"):
        xcheck.import_results(ports / "resnet8-mnn-int8.layers.npz", like="a")
    report = xcheck.layers("a", xcheck.import_results(ports / "resnet8-mnn-int8.npy", like="a"))
    assert (report.first_bad.cause, report.first_bad.nodes) == ("rounding-mode", ("model/average_pooling2d/AvgPool",))
    with pytest.raises(xcheck.InputError, match="No dump in the repo holds its outputs"):
        xcheck.layers("a", xcheck.import_results(ports / "resnet8-rknn-int8.npy", like="a"))


@pytest.mark.slow
def test_clears_the_dump_of_a_sound_toolchain(shared):
    files = (shared / "results/rknn/resnet8_accuracy_analysis/simulator/npy").glob("*.npy")
    layers = {file.stem: np.load(file)[None] for file in sorted(files)}
    np.save("input.npy", layers["input_1"][0])
    report = xcheck.layers(xcheck.run(shared / "models/resnet8/float.onnx", "input.npy"), imported("b", layers))
    assert report.verdict == "sound"
    assert sum(layer.weights == "int8 per channel" for layer in report.layers) == 10


@pytest.mark.parametrize(("largest", "blamed"), [(1, None), (60, (("down",), "coarse-quantization"))])
def test_one_scale_is_a_fault_where_it_is_most_of_a_large_error(largest, blamed):
    sizes = np.array([largest, *[1.0] * 15])
    up, down = random("up", 16, 16) / sizes, random("down", 16, 8) * sizes[:, None]
    net = Network([1, 16])
    net.op("down", "MatMul", net.op("up", "MatMul", "x", up), down)
    hidden = frames([1, 16]) @ up
    dump = {"up": hidden.astype(np.float32), "down": (hidden @ per_tensor(down)).astype(np.float32)}
    report = xcheck.layers(record("a", net, task="tensor"), imported("b", dump))
    assert (report.first_bad and (report.first_bad.nodes, report.first_bad.cause)) == blamed
    assert "ruins" not in " ".join(report.notes)
