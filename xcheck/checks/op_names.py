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
_DECORATIONS = re.compile(r"[: ]OpId_\d+.*$|_token_\d+(_\d+)?$|_nchwc$|/WithoutBiases$")
_TFLITE_NAME = re.compile(r"\[(.*)\]:\d+")


def family(op_type: str) -> str:
    """One word for the types that do the same work, such as Conv, CONV_2D and aten.convolution.default."""
    bare = op_type.split(".")[1] if op_type.count(".") >= 2 else op_type.partition(" (")[0]
    letters = re.sub(r"[^a-z0-9]", "", bare.lower())
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, letters)), letters)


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
