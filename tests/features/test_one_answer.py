"""`compare`, `explain` and `layers` agree on what differs, under any of the options that say what to look at."""

import uuid

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import xcheck

TOKENS, WIDTH, HEADS = 6, 8, ("mean", "var")
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(size=(WIDTH, WIDTH)).astype("f") for name in ("trunk", *HEADS)}
INPUTS = {
    "x": RANDOM.normal(size=(24, TOKENS, WIDTH)).astype("f"),
    "mask": (np.arange(TOKENS) < RANDOM.integers(2, TOKENS, (24, 1))).astype("f"),
}
SPELLINGS = {"same": HEADS, "suffixed": ("mean:0", "var:0"), "opaque": ("out_q", "out_p")}


def record(names=HEADS, is_reversed=False, var_gain=1.0, padding=1.0, like=None):
    """Two heads of one shape on one trunk, which is `padding` where the mask is 0."""
    constants = {**WEIGHTS, "var": WEIGHTS["var"] * var_gain, "padding": np.float32(padding), "axis": np.array([2])}
    nodes = [
        helper.make_node("MatMul", ["x", "trunk_w"], ["hidden"]),
        helper.make_node("Unsqueeze", ["mask", "axis_w"], ["column"]),
        helper.make_node("Cast", ["column"], ["kept"], to=TensorProto.BOOL),
        helper.make_node("Where", ["kept", "hidden", "padding_w"], ["filled"]),
        *(helper.make_node("MatMul", ["filled", f"{head}_w"], [name]) for head, name in zip(HEADS, names)),
    ]
    inputs = [helper.make_tensor_value_info(k, TensorProto.FLOAT, [1, *v.shape[1:]]) for k, v in INPUTS.items()]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, TOKENS, WIDTH]) for name in names]
    weights = [numpy_helper.from_array(np.asarray(value), f"{name}_w") for name, value in constants.items()]
    graph = helper.make_graph(nodes, "heads", inputs, outputs[::-1] if is_reversed else outputs, weights)
    path = f"{uuid.uuid4().hex}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    np.savez("inputs.npz", **INPUTS)
    return xcheck.run(path, like=like, jobs=1) if like else xcheck.run(path, "inputs.npz", task="tensor", jobs=1)


@pytest.mark.slow
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    spelling=st.sampled_from(list(SPELLINGS)),
    is_reversed=st.booleans(),
    var_gain=st.sampled_from([1.0, 2.0]),
    padding=st.sampled_from([1.0, 3.0]),
    outputs=st.sampled_from([None, "mean"]),
    mask=st.sampled_from([None, "mask"]),
    task=st.sampled_from([None, "embedding"]),
)
def test_a_fault_counts_for_all_three_or_for_none(spelling, is_reversed, var_gain, padding, outputs, mask, task):
    a = record()
    b = record(SPELLINGS[spelling], is_reversed, var_gain, padding, like=a)
    pair = dict(zip(HEADS, SPELLINGS[spelling])) if spelling == "opaque" else None
    scope = {"pair": pair, "outputs": outputs, "mask": mask, "task": task}
    is_faulty = (var_gain != 1 and outputs is None) or (padding != 1 and mask is None)

    passed = xcheck.compare(a, b, rtol=1e-5, **scope).verdict == "pass"
    found_nothing = xcheck.explain(a, b, **scope).cause == "none"
    is_sound = xcheck.layers(a, b, **scope).verdict == "sound"
    assert (passed, found_nothing, is_sound) == (not is_faulty,) * 3
