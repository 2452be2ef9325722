from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from PIL import Image

import xcheck
from tests.adapters.support import (
    WEIGHTS,
    frames,
    litert_directly,
    matmul_onnx,
    only_output,
    save_onnx,
    stored,
    two_way_onnx,
)
from xcheck.engine.engine import Engine


@pytest.mark.parametrize(("batch", "batch_size"), [("N", None), ("N", 3), (1, None), (3, None)])
def test_any_batch_axis_gives_each_frame_its_own_row(batch, batch_size):
    values = frames(7)
    experiment = xcheck.run(matmul_onnx(batch), "frames.npy", batch_size=batch_size)
    np.testing.assert_allclose(only_output(experiment), values @ WEIGHTS, atol=1e-6)


def test_a_batch_size_that_the_model_cannot_take_is_reported(cli):
    frames()
    assert "fixed batch size of 3" in cli("run", matmul_onnx(3), "--data", "frames.npy", "--batch-size", 2).err


def test_nchw_and_nhwc_models_get_the_same_pictures(models):
    pictures = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    Path("pictures").mkdir()
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"pictures/{number}.png")
    pixels = pictures / np.float32(255)
    expected = litert_directly(models["float.tflite"], pixels)
    for model, shape in {"float.onnx": (3, 32, 32), "float.tflite": (32, 32, 3)}.items():
        experiment = xcheck.run(models[model], "pictures", preprocess="unit")
        assert experiment.provenance.inputs[0].shape[1:] == shape
        np.testing.assert_allclose(only_output(experiment), expected, atol=1e-5)


def test_several_inputs_and_outputs_keep_their_names():
    first, second = frames(3), frames(6)[3:]
    np.savez("both.npz", a=second, **{"z:0": first})
    outputs = stored(xcheck.run(two_way_onnx(), "both.npz"))
    np.testing.assert_array_equal(outputs["net/sub:0"], first - second)
    np.testing.assert_array_equal(outputs["add"], first + second)


def test_external_weights_are_loaded_and_hashed(cli):
    values = frames()
    model = matmul_onnx(save_as_external_data=True, location="weights.bin", size_threshold=0)
    before = xcheck.run(model, "frames.npy")
    np.testing.assert_allclose(only_output(before), values @ WEIGHTS, atol=1e-6)
    Path("weights.bin").write_bytes((2 * WEIGHTS).tobytes())
    assert xcheck.run(model, "frames.npy").provenance.model_hash != before.provenance.model_hash
    Path("weights.bin").unlink()
    assert "weights.bin" in cli("run", model, "--data", "frames.npy", status=2).err


@pytest.mark.parametrize(("level", "ops"), [("none", ["Identity", "Relu"]), ("basic", ["Relu"]), ("all", ["Relu"])])
def test_the_optimization_level_changes_what_runs(level, ops):
    frames()
    nodes = [helper.make_node("Identity", ["x"], ["same"]), helper.make_node("Relu", ["same"], ["y"])]
    experiment = xcheck.run(
        save_onnx(nodes, {"x": [1, 4]}, {"y": [1, 4]}), "frames.npy", options={"optimization": level}
    )
    assert sorted(op["op_type"] for op in experiment.provenance.details["placement"]) == ops


@pytest.mark.usefixtures("no_worker")
def test_threads_and_session_entries_reach_the_session():
    options = {"threads": 2, "providers": "cpu", "session.x64quantprecision": True, "config.mlas.disable_kleidiai": 1}
    with Engine.choose(matmul_onnx(), options=options).opened() as runtime:
        settings = runtime._session.get_session_options()
        assert settings.intra_op_num_threads == 2
        assert settings.get_session_config_entry("session.x64quantprecision") == "1"
        assert settings.get_session_config_entry("mlas.disable_kleidiai") == "1"
        assert runtime.details() == {"providers": ["CPUExecutionProvider"]}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("providers=QNN,CPU", "has no provider QNN"),
        ("providers=CPU,QNNExecutionProvider", "has no provider QNNExecutionProvider"),
        ("provider-library=absent.so", "Cannot load the provider library"),
        ("provider.device_id=1", "-o providers="),
        ("provider-device=npu", "provider-library"),
        ("optimisation=all", "Did you mean optimization?"),
        ("optimization=max", "none, basic, extended, all"),
        ("threads=many", "a whole number"),
    ],
)
def test_a_missing_provider_or_bad_option_never_runs_on_the_cpu(cli, option, message):
    frames()
    assert message in cli("run", matmul_onnx(), "--data", "frames.npy", "-o", option, status=2).err
    assert not xcheck.list()


def test_a_misspelled_session_entry_is_pointed_out(cli):
    frames()
    run = ("run", matmul_onnx(), "--data", "frames.npy", "-o")
    assert "session.x64quantprecison" in cli(*run, "session.x64quantprecison=1").err
    for key in ("x64quantprecision", "disable_prepacking", "intra_op.allow_spinning", "set_denormal_as_zero"):
        assert key not in cli(*run, f"session.{key}=1").err


@pytest.mark.usefixtures("no_worker")
def test_a_provider_that_is_listed_but_does_not_start_is_an_error(cli, monkeypatch):
    frames()
    listed = [*onnxruntime.get_available_providers(), "QNNExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    with pytest.warns(UserWarning), pytest.raises(xcheck.InputError, match="QNN"):
        xcheck.run(matmul_onnx(), "frames.npy", options={"providers": "QNN"})


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x09\x3a\xff\xff"])
def test_a_corrupt_model_is_bad_input(cli, content):
    frames()
    Path("bad.onnx").write_bytes(content)
    assert "bad.onnx" in cli("run", "bad.onnx", "--data", "frames.npy", status=2).err


def test_a_model_of_another_format_names_its_runtime(cli, models):
    frames()
    outcome = cli("run", models["float.tflite"], "--data", "frames.npy", "--runtime", "onnxruntime", status=2)
    assert "--runtime litert" in outcome.err


@pytest.mark.parametrize(
    ("providers", "expected"),
    [("CPU", (None, None)), ("Azure,CPU", ("AzureExecutionProvider", 0)), ("CPU,Azure", ("AzureExecutionProvider", 0))],
)
def test_a_provider_that_takes_no_op_is_recorded_as_such(providers, expected):
    frames()  # this provider has no kernel for a standard op, and so does nothing
    made = xcheck.run(matmul_onnx(), "frames.npy", options={"providers": providers}).provenance
    assert (made.accelerator, made.accelerated_ops) == expected


def test_a_missing_provider_names_two_builds_that_overwrite_each_other(cli, monkeypatch):
    frames()
    run = ("run", matmul_onnx(), "--data", "frames.npy", "-o", "providers=CUDA")
    assert "Give --python an environment with a build" in cli(*run, status=2).err
    info = Path("site/onnxruntime_gpu-1.23.0.dist-info")
    for file, text in {
        info / "METADATA": "Name: onnxruntime-gpu\nVersion: 1.23.0\n",
        info / "RECORD": "onnxruntime/capi/libonnxruntime_providers_cuda.so,,\n",
        info.parent / "onnxruntime/capi/libonnxruntime_providers_cuda.so": "",
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.syspath_prepend(info.parent.absolute())
    assert "onnxruntime and onnxruntime-gpu are installed together" in cli(*run, status=2).err


def test_a_release_that_reports_no_assignment_is_asked_through_its_profiler(no_worker, monkeypatch):
    monkeypatch.delattr(onnxruntime.capi.onnxruntime_inference_collection.Session, "get_provider_graph_assignment_info")
    frames()
    made = xcheck.run(matmul_onnx(3), "frames.npy", options={"providers": "Azure,CPU"}).provenance
    assert "placement" not in made.details
    assert (made.accelerator, made.accelerated_ops) == ("AzureExecutionProvider", 0)
