"""What an op does, in words that ONNX and TFLite share."""

CONVERT = "convert"  # changes how values are held, not what they mean
WEIGHTED = ("conv", "matmul")
REARRANGING = ("reshape", "transpose")

_TYPES = {
    "conv": "conv conv2d conv3d depthwiseconv2d convtranspose transposeconv convinteger fusedconv",
    "matmul": "gemm qgemm matmul batchmatmul fullyconnected matmulinteger matmulnbits fusedgemm fusedmatmul",
    "pool": "averagepool averagepool2d globalaveragepool maxpool maxpool2d globalmaxpool mean reducemean",
    "activation": "relu relu6 relun1to1 relu0to1 clip leakyrelu prelu sigmoid logistic tanh hardswish hardsigmoid elu "
    "gelu fastgelu quickgelu selu celu mish swish softplus softsign thresholdedrelu",
    "batchnorm": "batchnormalization",
    "concat": "concat concatenation",
    "pad": "pad padv2 mirrorpad",
    "resize": "resize upsample resizebilinear resizenearestneighbor",
    "slice": "slice stridedslice",
    "split": "split splitv",
    "reshape": "reshape flatten squeeze unsqueeze expanddims",
    CONVERT: "quantize dequantize quantizelinear dequantizelinear identity",
}
_KINDS = {op_type: kind for kind, op_types in _TYPES.items() for op_type in op_types.split()}


def kind_of(op_type: str) -> str:
    """An op that is not listed is a kind of its own, such as `add` or `softmax`."""
    plain = op_type.lower().replace("_", "").removeprefix("qlinear")
    return _KINDS.get(plain, plain)
