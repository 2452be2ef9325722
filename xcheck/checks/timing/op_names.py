"""What op names and op types have in common across runtimes."""

import re

from xcheck.records.timing import OpSamples

# The first that fits wins. They are matched against a type's letters and digits, in lower case.
_FAMILIES = {
    "deconvolution": r"deconv|convtranspose|transposeconv|convolutionbackprop",
    "convolution": r"conv(?!ert)",
    "matmul": r"gemm|matmul|fullyconnected|matrixmultiply|^(addmm|linear|mm|bmm|dense)$",
    "maxpool": r"maxpool",
    "averagepool": r"(average|avg)pool|^pooling|^(reduce)?mean",
    "softmax": r"^(qlinear)?softmax",
    "activation": r"^(relu6?|clamp|clip|hardtanh|activation)$",
    "sigmoid": r"^(sigmoid|logistic)$",
    "add": r"^(qlinear)?add(ition)?$",
    "multiply": r"^(qlinear)?mul(tiply|tiplication)?$",
    "concatenate": r"concat|^cat$",
    "transpose": r"^(transpose|permute)",
    "reshape": r"reshape|^(flatten|squeeze|unsqueeze|expanddims|view)",
    "dequantize": r"^dequantize",
    "quantize": r"^quantize",
}
_DECORATIONS = re.compile(r"(_token_\d+(_\d+)?)?([: ]OpId_\d+.*)?$|(_nchwc|/WithoutBiases)$")
_TYPE_IN_NAME = re.compile(r"(?:^|[/_])([A-Z][a-z][A-Za-z]*)(?:_\d+)*$")
_PARTITION = re.compile(r"delegate|edgetpu-custom-op|ethos-u|neutrongraph", re.IGNORECASE)
_TFLITE_NAME = re.compile(r"\[(.*)\]:\d+")


def family(op_type: str) -> str:
    """One word for the types that do the same work, such as Conv, CONV_2D and aten.convolution.default."""
    bare = op_type.split(".")[1] if op_type.count(".") >= 2 else op_type.partition(" (")[0]
    letters = re.sub(r"[^a-z0-9]", "", bare.lower())
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, letters)), letters)


def types_in_name(name: str) -> tuple[str, ...]:
    """For sources that hold no types. Exporters name a node after its own: Conv_0, /layer1/Relu."""
    parts = (_TYPE_IN_NAME.search(_DECORATIONS.sub("", part)) for part in name.split(" + "))
    return tuple(found[1] for found in parts if found)


def is_partition(op: OpSamples) -> bool:
    """Whether the op is a whole piece of the graph, which a delegate ran without timing its insides."""
    if op.name == "DELEGATE_CALL" or (op.delegated and "ExecutionProvider_" in op.name):
        return True
    return bool(op.op_types and _PARTITION.search(op.op_types[0]))


def name_keys(op: OpSamples) -> set[str]:
    """The names of the model's nodes and tensors that the op mentions, without what tools add to them."""
    keys = set()
    for name in (op.name, *op.aliases):
        outputs = _TFLITE_NAME.fullmatch(name)
        parts = re.split(r",\s|\t ?", outputs[1]) if outputs else [name]
        if not name.startswith("Reformatting "):  # TensorRT's copies are named after the layer that they serve
            parts += [piece for part in parts for piece in re.split(r" \+ | \|\| ", part)]
        keys |= {re.sub(r"\W", "_", _DECORATIONS.sub("", part)) for part in parts}
    return keys - {""}
