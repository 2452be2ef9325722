"""`run --profile` on real runtimes. Only gross effects are asserted; the benchmark measures the gate's error rates."""

import itertools
import sys

import numpy as np
import pytest

import xcheck
from scripts.benchmarks.profiles import SHAPE, write_convolutions
from tests.importers.profiles.helpers import ops_of
from xcheck.adapters import litert_profile as litert_c_api
from xcheck.adapters.litert import LiteRT
from xcheck.adapters.onnxruntime import OnnxRuntime
from xcheck.adapters.openvino import samples_from_averages
from xcheck.engine.engine import Engine
from xcheck.features.profile import sampler as profiling


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    for name, value in {"_PAUSE_SECONDS": 0, "_MOST_BLOCKS": 3, "_MOST_RUNS": 5, "_BLOCK_SECONDS": 100}.items():
        monkeypatch.setattr(profiling, name, value)


@pytest.fixture
def chain(tmp_path):
    np.save("frames.npy", np.random.default_rng(0).random((4, *SHAPE), np.float32))

    def run(name, sizes, **options):
        model = write_convolutions(tmp_path / f"{name}.onnx", sizes)
        return xcheck.run(model, "frames.npy", name=name, profile=True, **options)

    return run


@pytest.fixture
def demo(models, drawings):
    def run(model, **options):
        return xcheck.profile(xcheck.run(models[model], drawings, preprocess="unit", limit=6, profile=True, **options))

    return run


@pytest.mark.parametrize("runtime", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.toolchain)])
def test_a_much_heavier_convolution_is_ranked_first(chain, runtime):
    result = xcheck.profile(chain("a", (1, 1, 1), runtime=runtime), chain("b", (1, 17, 1), runtime=runtime))
    assert result.ops[0].name.startswith("conv1")
    assert result.ops[0].change > 0


@pytest.mark.usefixtures("no_worker")
def test_latency_is_the_runtimes_own_and_not_the_way_to_it(chain, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "timed_infer", lambda self, feeds: (self.infer(feeds), 7.0))
    assert xcheck.profile(chain("a", (1,))).to_dict()["latency_us"]["p50"] == 7e6


def test_fused_ops_are_traced_to_the_models_nodes(chain):
    plain, fused = chain("plain", (3, 3), options={"optimization": "none"}), chain("fused", (3, 3))
    pairs = {op.a_ops: op.b_ops for op in xcheck.profile(plain, fused).ops if op.paired_by}
    assert pairs == {("conv0", "relu0"): ("conv0",), ("conv1", "relu1"): ("conv1",)}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("float.onnx", {}),
        ("int8.onnx", {}),
        *(("int8.tflite", {"kernels": k}) for k in ("reference", "builtin", "xnnpack")),
    ],
)
def test_every_op_has_samples_within_the_whole(demo, capfd, model, options):
    report = demo(model, options=options, batch_size=3)
    assert {op.count for op in ops_of(report)} == {report.latency_us.count} == {15}
    assert 0 < sum(op.share for op in ops_of(report)) <= 1
    assert any("conv" in op.op_types[0].lower() and op.avg > 0 for op in ops_of(report))
    assert any(op.delegated for op in report.ops) == (options.get("kernels") == "xnnpack")
    assert (report.load_us > 0, report.frames_per_inference, report.notes) == (True, 3, ())
    assert capfd.readouterr().err == ""


def test_xnnpacks_convolutions_pair_with_the_graphs_by_name(demo):
    a, b = (demo("float.tflite", options={"kernels": kernels}).experiment for kernels in ("builtin", "xnnpack"))
    convolutions = [op for op in xcheck.profile(a, b).ops if op.op_types == ("CONV_2D",)]
    assert convolutions
    assert all(op.a_ops == op.b_ops and op.paired_by == "name" for op in convolutions)


@pytest.mark.parametrize("model", ["float.onnx", "int8.tflite"])
def test_in_a_worker(demo, model):
    assert len(ops_of(demo(model, python=sys.executable))) == len(ops_of(demo(model)))


@pytest.mark.parametrize(
    ("owner", "method", "stand_in", "model", "reason"),
    [
        (LiteRT, "version", lambda *_: "2.1.0", "int8.tflite", "2.3 or 2.4"),
        (litert_c_api.ProfiledModel, "outputs", lambda _, like: [a + 1 for a in like], "int8.tflite", "other outputs"),
        (OnnxRuntime, "profile", lambda *_: [], "float.onnx", "does not time its ops"),
    ],
)
@pytest.mark.usefixtures("no_worker")
def test_where_ops_cannot_be_timed_it_says_so_and_keeps_the_latency(
    demo, monkeypatch, owner, method, stand_in, model, reason
):
    monkeypatch.setattr(owner, method, stand_in)
    with pytest.warns(xcheck.XcheckWarning, match=reason):
        report = demo(model)
    assert (ops_of(report), report.latency_us.count) == ([], 15)
    assert reason in str(report)
    assert "only by noise" in str(xcheck.profile(report.experiment, report.experiment))


@pytest.mark.usefixtures("no_worker")
def test_litert_frees_every_handle(demo, monkeypatch):
    counts = {"_create": 0, "_destroy": 0}
    for name in counts:

        def counting(*arguments, name=name, original=getattr(litert_c_api.ProfiledModel, name)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(litert_c_api.ProfiledModel, name, counting)
    demo("float.tflite")
    assert counts["_create"] == counts["_destroy"] > 0


def test_litert_outputs_that_have_no_shape_in_the_file(shared):
    with Engine.choose(shared / "models/ssd/uint8.tflite").opened() as runtime:
        ops = runtime.profile([{spec.name: np.zeros(spec.shape, spec.dtype) for spec in runtime.inputs}], 0, 1)
    assert ops[-1].op_types == ("TFLite_Detection_PostProcess",)


def test_openvinos_running_averages_give_back_the_samples():
    samples = [5000, 310, 290, 900, 305, 300, 0, 295]
    averages = [total // count for count, total in enumerate(itertools.accumulate(samples), 1)]
    errors = np.abs(np.subtract(samples_from_averages(averages), samples))
    assert (errors < np.arange(1, 9)).all()
