import subprocess
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import chain_tflite, frames, only_output, softmax


@pytest.fixture(scope="module")
def delegate(toolchain, tmp_path_factory):
    library = tmp_path_factory.mktemp("delegate") / "libnpu.so"
    source = Path(__file__).with_name("softmax_delegate.c")
    subprocess.run([toolchain("compiler", program="gcc"), "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return library


def placed(experiment):
    return [(op["op_type"], op["backend"], op["fallback"]) for op in experiment.provenance.details["placement"]]


@pytest.mark.parametrize(("kernels", "rest"), [("xnnpack", "XNNPACK"), ("builtin", "CPU")])
@pytest.mark.parametrize("package", ["ai_edge_litert", "tflite_runtime"])
def test_the_delegate_runs_its_ops_and_the_rest_is_recorded_as_fallback(delegate, toolchain, package, kernels, rest):
    values, model = frames(), chain_tflite("SOFTMAX", "NEG", "SOFTMAX", "SIN", batch=1)
    python = toolchain("tflite-runtime") if package == "tflite_runtime" else None
    with pytest.warns(xcheck.XcheckWarning, match="2 of 4 ops fell back to the CPU: 1 NEG, 1 SIN"):
        options = {"delegate": delegate, "delegate.beta": 3, "kernels": kernels}
        experiment = xcheck.run(model, "frames.npy", options=options, python=python)
    np.testing.assert_allclose(only_output(experiment), np.sin(softmax(-3 * softmax(3 * values))), atol=1e-6)
    on_npu = ("SOFTMAX", "libnpu.so", False)
    assert placed(experiment)[:3] == [on_npu, ("NEG", rest, True), on_npu]
    assert placed(experiment)[3][2]
    assert (experiment.provenance.accelerator, experiment.provenance.accelerated_ops) == ("libnpu.so", 2)


def test_no_fallback_refuses_what_xnnpack_would_take_quietly(cli, delegate):
    frames()
    model = chain_tflite("NEG", "SOFTMAX")
    refusal = cli("run", model, "--data", "frames.npy", "-o", f"delegate={delegate}", "--no-fallback", status=2)
    assert "1 of 2 ops fell back to the CPU: 1 NEG" in refusal.err
    assert not xcheck.list()


def test_no_fallback_accepts_a_model_that_the_delegate_takes_whole(delegate):
    values = frames()
    options = {"delegate": delegate, "delegate.beta": 2}
    experiment = xcheck.run(chain_tflite("SOFTMAX"), "frames.npy", options=options, no_fallback=True, batch_size=3)
    np.testing.assert_allclose(only_output(experiment), softmax(2 * values), atol=1e-6)


def test_a_delegate_that_takes_nothing_is_all_fallback(delegate):
    frames()
    experiment = xcheck.run(chain_tflite("NEG"), "frames.npy", options={"delegate": delegate})
    assert placed(experiment) == [("NEG", "XNNPACK", True)]
    assert (experiment.provenance.accelerator, experiment.provenance.accelerated_ops) == ("libnpu.so", 0)


def test_a_delegate_in_the_current_folder_is_recorded_by_its_whole_path(delegate):
    frames()
    Path("libnpu.so").symlink_to(delegate)
    experiment = xcheck.run(chain_tflite("SOFTMAX"), "frames.npy", options={"delegate": "libnpu.so"})
    assert experiment.provenance.options["delegate"] == str(Path("libnpu.so").absolute())


def test_an_option_that_the_delegate_rejects_is_reported_in_its_words(cli, delegate):
    frames()
    options = ["-o", f"delegate={delegate}", "-o", "delegate.colour=red"]
    assert "no such option" in cli("run", chain_tflite("SOFTMAX"), "--data", "frames.npy", *options, status=2).err


def test_a_native_crash_is_a_failed_experiment_with_its_log(cli, delegate):
    frames()
    options = ["-o", f"delegate={delegate}", "-o", "delegate.fault=crash"]
    outcome = cli("run", chain_tflite("SOFTMAX"), "--data", "frames.npy", *options, "--name", "npu", status=4)
    assert "SIGABRT" in outcome.err
    assert "the firmware is unwell" in outcome.err
    assert xcheck.show("npu").status == "failed"
    assert "the firmware is unwell" in xcheck.show("npu").error


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [("*(volatile int *)0 = 0", 4, "SIGSEGV"), ("exit(0)", 4, "exited with status 0"), ("return 0", 2, "Cannot load")],
)
def test_a_delegate_that_ends_while_loading_leaves_no_pass_under_the_name(cli, toolchain, ending, status, message):
    Path("dying.c").write_text(
        "#include <stdio.h>\n#include <stdlib.h>\nvoid tflite_plugin_destroy_delegate(void) {}\n"
        f'void *tflite_plugin_create_delegate(void) {{ fputs("no firmware\\n", stderr); {ending}; }}'
    )
    subprocess.run([toolchain("compiler", program="gcc"), "-shared", "-fPIC", "dying.c", "-o", "dying.so"], check=True)
    frames()
    model = chain_tflite("NEG")
    old = [xcheck.run(model, "frames.npy", name=name) for name in ("ref", "npu")][1]
    outcome = cli("run", model, "--like", "ref", "--name", "npu", "--replace", "-o", "delegate=dying.so", status=status)
    assert message in outcome.err
    assert "no firmware" in outcome.err
    assert cli("compare", "ref", "npu", status=None).status != 0
    assert xcheck.show(old.id).status == "complete"
    if status == 4:
        assert "no firmware" in xcheck.show("npu").error
