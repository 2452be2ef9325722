"""Preprocessing against the libraries whose arithmetic it claims."""

import subprocess

import cv2
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import TensorProto, helper
from PIL import Image

from xcheck import InputError, TensorSpec
from xcheck.adapters.tflite_ports import port_spec
from xcheck.datasets.feeder import from_image
from xcheck.datasets.preprocess import Preprocess
from xcheck.graphs import Quantization

# Margins that are even and odd, with halves that round up and down; and an image that must be enlarged.
SIZES = [(375, 500), (500, 333), (256, 259), (261, 256), (300, 300), (90, 131)]
PHOTOS = [np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8) for size in SIZES]
TORCHVISION = """
import numpy as np
from PIL import Image
from torchvision import transforms as T

steps = [T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
np.save("fed.npy", [T.Compose(steps)(Image.fromarray(photo)).numpy() for photo in np.load("photos.npz").values()])
"""


def fed(photo, preprocess, shape=(1, 224, 224, 3)):
    return from_image(Image.fromarray(photo), TensorSpec("x", "float32", shape), Preprocess.parse(preprocess))[0]


@pytest.mark.toolchain
def test_resize_and_crop_equal_torchvisions(toolchain):
    python = toolchain("torchvision", program="/usr/bin/python3")
    if subprocess.run([python, "-c", "import torchvision"], capture_output=True).returncode:
        pytest.skip("needs `scripts/toolchain torchvision`")
    np.savez("photos.npz", *PHOTOS)
    subprocess.run([python, "-c", TORCHVISION], check=True)
    ours = [fed(photo, "torchvision,short-side=256", (1, 3, 224, 224)) for photo in PHOTOS]
    np.testing.assert_array_equal(ours, np.load("fed.npy"))


@pytest.mark.parametrize(
    ("method", "flag"),
    [
        ("linear", cv2.INTER_LINEAR),
        ("area", cv2.INTER_AREA),
        ("nearest", cv2.INTER_NEAREST),
        ("cubic", cv2.INTER_CUBIC),
    ],
)
def test_opencvs_arithmetic_in_mlperfs_order_and_stretched(method, flag):
    for photo in PHOTOS:
        height, width = photo.shape[:2]
        size = (256, int(256 * height / width)) if height > width else (int(256 * width / height), 256)
        left, top = (int((side - 224) / 2) for side in size)
        expected = cv2.resize(photo, size, interpolation=flag)[top : top + 224, left : left + 224]
        assert np.array_equal(fed(photo, f"raw,short-side=256,resize=opencv-{method}"), expected)
        stretched = cv2.resize(photo, (224, 224), interpolation=flag)
        assert np.array_equal(fed(photo, f"raw,fit=stretch,resize=opencv-{method}"), stretched)


def test_letterbox_as_ultralytics_does_it():
    for photo in PHOTOS:
        zoom = min(224 / side for side in photo.shape[:2])
        height, width = (round(side * zoom) for side in photo.shape[:2])
        bars = [round((224 - side) / 2 + nudge) for side in (height, width) for nudge in (-0.1, 0.1)]
        expected = cv2.copyMakeBorder(cv2.resize(photo, (width, height)), *bars, cv2.BORDER_CONSTANT, value=(114,) * 3)
        assert np.array_equal(fed(photo, "raw,fit=letterbox,pad=114,resize=opencv-linear"), expected)


@pytest.mark.parametrize(
    ("keys", "message"), [("short-side=200", "Raise it to 224"), ("short-side=256,crop=0.9", "Drop")]
)
def test_a_short_side_that_cannot_be_kept_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        fed(PHOTOS[0], f"raw,{keys}")


TIES = np.float32([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 300])


def test_ties_round_as_in_onnxruntime():
    constants = [
        helper.make_tensor("s", TensorProto.FLOAT, [], [1]),
        helper.make_tensor("z", TensorProto.INT8, [], [1]),
    ]
    x, y = (helper.make_tensor_value_info(*port, [8]) for port in (("x", TensorProto.FLOAT), ("y", TensorProto.INT8)))
    graph = helper.make_graph([helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])], "g", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": TIES})
    assert np.array_equal(TensorSpec("x", "int8", (8,), 1.0, 1).quantize(TIES), expected)
    assert np.array_equal(Quantization("int8", np.ones(1), np.ones(1)).quantize(TIES), expected)


def test_ties_round_as_in_tflites_reference_kernel():
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def made(kind, **fields):
        table = kind()
        vars(table).update(fields)
        return table

    steps = made(schema.QuantizationParametersT, scale=[1.0], zeroPoint=[1])
    tensors = [
        made(schema.TensorT, shape=[8], name="x"),
        made(schema.TensorT, shape=[8], name="y", type=schema.TensorType.INT8, quantization=steps),
    ]
    op = made(schema.OperatorT, inputs=[0], outputs=[1])
    graph = made(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[1], operators=[op])
    number = schema.BuiltinOperator.QUANTIZE
    code = made(schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=number)
    model = made(schema.ModelT, version=3, operatorCodes=[code], subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    runtime = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    runtime.allocate_tensors()
    runtime.set_tensor(0, TIES)
    runtime.invoke()
    assert np.array_equal(port_spec("x", "int8", [8], [1.0], [1]).quantize(TIES), runtime.get_tensor(1))
