import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xcheck
from tests.adapters.support import (
    board_program,
    chain_tflite,
    copying_program,
    frames,
    has_ended,
    only_output,
    opaque_run,
    script,
    stored,
    two_way_onnx,
)
from xcheck.adapters.command_files import format_ports, parse_ports
from xcheck.engine.replay import replay
from xcheck.records.tensors import TensorSpec
from xcheck.store.repo import Repo

COPY = "./copy {input_list} {output_dir}"
RUN = "command=./run {model} {input_list} {output_dir}"


@pytest.fixture(autouse=True)
def values(tmp_path, monkeypatch):
    """Seven frames. The work folders must be gone after each test."""
    scratch = tmp_path / "scratch space"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield frames()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("model", ["int8.tflite", "vendor.dlc"])
def test_tensors_come_from_the_model_or_else_from_like(cli, models, drawings, model):
    board_program()
    Path(model).write_bytes(models["int8.tflite"].read_bytes())
    reference = xcheck.run(models["int8.tflite"], drawings, preprocess="unit", limit=5, name="reference")
    outcome = cli("run", model, "--runtime", "command", "-o", RUN, "--like", "reference", "--name", "port")
    assert "loading the model" in outcome.out
    assert xcheck.show("port").outputs == reference.outputs
    np.testing.assert_array_equal(only_output("port"), only_output(reference))


def test_each_batch_is_one_call_in_a_fresh_folder(values):
    copying_program(then='echo "$2 $n $3" >> calls')
    np.testing.assert_array_equal(only_output(opaque_run(COPY + " {count}")), values)
    calls = [line.rsplit(" ", 2) for line in Path("calls").read_text().splitlines()]
    assert [call[1:] for call in calls] == [["3", "3"], ["3", "3"], ["1", "1"]]
    assert len({call[0] for call in calls}) == 3


def test_a_batch_that_writes_nothing_never_gets_the_previous_ones_files():
    copying_program("first")
    script("copy", '[ -e called ] && { echo "npu busy"; exit 0; }; touch called; ./first "$@"')
    with pytest.raises(xcheck.ToolError, match="wrote nothing for line 1") as caught:
        opaque_run(COPY, name="port")
    assert "npu busy" in caught.value.log
    assert xcheck.show("port").status == "failed"


@pytest.mark.parametrize(
    ("then", "message"),
    [
        ('rm -r "$2/Result_1"', "nothing for line 2"),
        ('cp -r "$2/Result_0" "$2/Result_3"', "more results than frames"),
        ('echo >> "$2/Result_2/y.raw"', "Result_2/y.raw holds 17 bytes; y, float32 1x4, needs 16 bytes"),
        ("echo out of memory >&2; exit 3", "exited with status 3"),
        ("kill -SEGV $$", "killed by SIGSEGV"),
    ],
)
def test_a_program_that_misbehaves_is_a_failed_experiment(then, message):
    copying_program(then=then)
    with pytest.raises(xcheck.ToolError, match=message):
        opaque_run(COPY, name="port")
    assert message in xcheck.show("port").error


def test_a_timeout_ends_the_program_and_its_children():
    script("copy", "echo waiting; sleep 600 & echo $! > child; wait")
    with pytest.raises(xcheck.ToolError, match="stopped after 1 s") as caught:
        opaque_run(COPY, timeout=1)
    assert "waiting" in caught.value.log
    assert has_ended(int(Path("child").read_text()))


def test_a_command_that_names_single_files_runs_once_per_frame(values):
    np.testing.assert_array_equal(only_output(opaque_run("LC_ALL=C cp {input} {output}")), values)


def test_names_reach_the_program_as_they_are():
    copying_program(then='printf "%s\\n" "$3" "$4" > arguments')
    model = "it's $(touch hacked); {count}.bin"
    opaque_run(COPY + " --model={model} 'two words'", model=model)
    named, words = Path("arguments").read_text().splitlines()
    assert (named.rpartition("/")[2], words) == (model, "two words")
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    "names", [("net/sub:0.raw", "add.raw"), ("net_sub_0.bin", "add_native.raw"), ("output_0.raw", "output_1.npy")]
)
def test_several_tensors_are_listed_and_found_by_name(values, names):
    np.savez("both.npz", a=values[::-1], **{"z:0": values})
    body = f"""
import pathlib, sys, numpy as np
for number, line in enumerate(open(sys.argv[1])):
    z, a = (np.fromfile(path.strip(), "f4") for path in line.removeprefix("z:0:=").split(" a:="))
    for name, result in zip({names}, (z - a, z + a)):
        path = pathlib.Path(sys.argv[2], f"Result_{{number}}", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, result) if name.endswith("npy") else result.tofile(path)
"""
    script("copy", body, sys.executable)
    outputs = stored(xcheck.run(two_way_onnx(), "both.npz", runtime="command", options={"command": COPY}))
    np.testing.assert_array_equal(outputs["net/sub:0"], values - values[::-1])
    np.testing.assert_array_equal(outputs["add"], values + values[::-1])


def test_several_tensors_have_placeholders_of_their_own(values):
    np.savez("both.npz", a=-values, **{"z:0": values})
    script("swap", 'cp "$1" "$4"; cp "$2" "$3"')
    options = {"command": "./swap {input_0} {input_1} {output_0} {output_1}"}
    outputs = stored(xcheck.run(two_way_onnx(), "both.npz", runtime="command", options=options))
    np.testing.assert_array_equal([outputs["net/sub:0"], outputs["add"]], [-values, values])


def test_a_transposed_npy_is_not_reshaped():
    script("copy", 'import sys, numpy; numpy.save(sys.argv[2] + "/0", numpy.zeros((3, 2), "f4"))', sys.executable)
    with pytest.raises(xcheck.ToolError, match="is float32 3x2, and y is float32 1x2x3"):
        opaque_run(COPY, outputs="y=float32,1x2x3", batch_size=1)


def test_a_free_axis_follows_the_length_of_each_file():
    script("grow", 'echo >> calls; head -c $((8 * $(wc -l < calls))) /dev/zero > "$2"')
    assert opaque_run("./grow {input} {output}", outputs="boxes=float32,1x?x2").outputs[0].shape == (None, 2)


def test_a_model_with_a_fixed_batch_gets_that_many_frames_in_a_file(values):
    options = {"command": "cp {input} {output}"}
    experiment = xcheck.run(chain_tflite("NEG", batch=3), "frames.npy", runtime="command", options=options)
    np.testing.assert_array_equal(only_output(experiment), values)


def test_float32_files_hold_real_values_for_a_quantized_model(values):
    ports = {"inputs": "x=int8,1x4,0.5,3", "outputs": "y=int8,1x4,0.5,3"}
    np.testing.assert_array_equal(only_output(opaque_run("cp {input} {output}", **ports)), np.rint(values * 2 + 3))
    np.testing.assert_array_equal(only_output(opaque_run("cp {input} {output}", dtype="float32", **ports)), values)


def test_float32_files_hold_integers_as_floats_too():
    ids = np.arange(8, dtype=np.int64).reshape(2, 4)
    np.save("frames.npy", ids)
    ports = {"inputs": "x=int64,1x4", "outputs": "y=int32,1x4", "dtype": "float32"}
    script("keep", 'cp "$1" "$2"; cat "$1" >> seen')
    result = only_output(opaque_run("./keep {input} {output}", **ports))
    np.testing.assert_array_equal(result, ids.astype(np.int32), strict=True)
    np.testing.assert_array_equal(np.fromfile("seen", "<f4"), ids.ravel())
    script("raw", 'cp native "$2"')
    ids[0].astype("<i4").tofile("native")
    with pytest.raises(xcheck.ToolError, match="writes integers as they are"):
        opaque_run("./raw {input} {output}", **ports)
    np.save("frames.npy", ids + 2**24)
    with pytest.raises(xcheck.InputError, match="too large for float32"):
        opaque_run("./keep {input} {output}", **ports)


def test_the_record_runs_again_from_another_folder(values, monkeypatch):
    copying_program()
    experiment = opaque_run(COPY)
    monkeypatch.chdir("/")
    with Repo(None) as store:
        pipeline = replay(store, experiment)
    with pipeline.engine.opened() as runtime:
        np.testing.assert_array_equal(runtime.infer({"x": values})["y"], values)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (None, {}, "needs a command line"),
        ("./absent {input} {output}", {}, "Cannot start ./absent"),
        ("cp '{input} {output}", {}, "Check its quotes"),
        ("cat {input} > {output}", {}, "not read by a shell"),
        ("cp {input} {outptu}", {}, "Did you mean output"),
        ("./run {model}", {}, "where its inputs and outputs are"),
        (COPY, {"outputs": None}, "cannot read the tensors of vendor.bin"),
        (COPY, {"outputs": "y=float,4"}, "Cannot read 'y=float,4'"),
        (COPY, {"push": "absent.so"}, "absent.so does not exist"),
        (COPY, {"ssh": "-oProxyCommand=true"}, "names no device"),
        (COPY, {"ssh": ""}, "names no device"),
        (COPY, {"adb": "--help"}, "names no device"),
        (COPY, {"ssh": "127.0.0.1", "adb": "any"}, "two devices"),
        (COPY, {"ssh-args": "-p 2222"}, "need a device"),
    ],
)
def test_bad_usage_is_named_and_stores_nothing(command, options, message):
    with pytest.raises(xcheck.InputError, match=message):
        opaque_run(command, **options)
    assert not xcheck.list()


@given(
    st.text(min_size=1),
    st.lists(st.none() | st.integers(1, 999), max_size=4),
    st.none() | st.floats(1e-9, 1e3),
)
def test_any_spec_survives_being_an_option(name, shape, scale):
    specs = (TensorSpec(name, "int8", tuple(shape), scale, -3 if scale else 0), TensorSpec(name + "2", "bool", (1,)))
    assert parse_ports(format_ports(specs), "outputs") == specs


@given(st.text("x=,?1-8 '\"fiuOUS.e", max_size=14))
def test_any_text_is_specs_or_an_input_error(text):
    try:
        assert all(np.dtype(spec.dtype).kind in "biuf" for spec in parse_ports(f"y={text}", "outputs"))
    except xcheck.InputError as error:
        assert "outputs" in str(error)
