from hypothesis import given
from hypothesis import strategies as st

from xcheck.features.profile.op_pairing import pair_ops
from xcheck.numerics.timings import family
from xcheck.records.timing import OpSamples


def ops(*described):
    return [OpSamples(str(n), name, (1.0,), (op_type,)) for n, (name, op_type) in enumerate(described)]


def paired(a, b):
    return [([op.name for op in p.a], [op.name for op in p.b], p.paired_by) for p in pair_ops(ops(*a), ops(*b))]


def test_a_fused_op_gathers_its_parts_but_not_the_copy_named_after_it():
    copy = "Reformatting CopyNode for Input Tensor 0 to Conv_0 + Relu_1"
    assert paired([("Conv_0", "Conv"), ("Relu_1", "Relu")], [(copy, "Reformat"), ("Conv_0 + Relu_1", "Conv")]) == [
        (["Conv_0", "Relu_1"], ["Conv_0 + Relu_1"], "name"),
        ([], [copy], None),
    ]


def test_names_are_found_under_what_tools_add():
    a = [("/net/conv", "A"), ("net/pool", "B")]
    b = [("[net/pool]:3", "C"), ("_net_conv_token_7:OpId_24 (cycles)", "D")]
    assert paired(a, b) == [([a[0][0]], [b[1][0]], "name"), ([a[1][0]], [b[0][0]], "name")]


def test_without_names_types_pair_in_order_or_as_a_whole():
    a = [("a0", "Conv"), ("a1", "Conv"), ("a2", "Gemm"), ("a3", "Gemm"), ("a4", "Erf")]
    b = [("b0", "CONV_2D"), ("b1", "DEPTHWISE_CONV_2D"), ("b2", "FULLY_CONNECTED")]
    assert paired(a, b) == [
        (["a0"], ["b0"], "order"),
        (["a1"], ["b1"], "order"),
        (["a2", "a3"], ["b2"], "type"),
        (["a4"], [], None),
    ]


def test_families():
    assert {family(t) for t in ("QLinearConv", "aten.convolution.default", "Convolution (NHWC, F32) IGEMM")} == {
        "convolution"
    }
    assert len({family(t) for t in ("Conv", "Convert", "ConvTranspose", "Transpose", "Add", "addmm")}) == 6


_names = st.lists(st.sampled_from("abcde"), min_size=1, max_size=3).map(" + ".join)
_sides = st.lists(st.tuples(_names, st.sampled_from(["Conv", "Add", "Vx Delegate"])), max_size=6)


@given(_sides, _sides)
def test_every_op_is_in_exactly_one_pair(a, b):
    pairs = pair_ops(ops(*a), ops(*b))
    assert sorted(int(op.id) for pair in pairs for op in pair.a) == list(range(len(a)))
    assert sorted(int(op.id) for pair in pairs for op in pair.b) == list(range(len(b)))
    assert all(bool(pair.paired_by) == bool(pair.a and pair.b) for pair in pairs)
