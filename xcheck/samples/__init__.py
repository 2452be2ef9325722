"""The small image classifier that `xcheck demo` ships, in four ports, and drawings to feed it.

Each model takes `image`, 32x32 RGB resized with Pillow's bilinear filter and scaled as pixel / 255, and returns
`probabilities`, a softmax over `CLASSES`. The ONNX files are NCHW and the TFLite files NHWC; `int8.tflite` has
int8 input and output. `scripts/train_demo_model.py` makes them.
"""

from pathlib import Path

COLORS = ("blue", "red", "yellow")
SHAPES = ("circle", "cross", "square", "triangle")
# Sorted, so that a data set of class folders gives the indices that the models were trained on.
CLASSES: tuple[str, ...] = tuple(sorted(f"{color}-{shape}" for color in COLORS for shape in SHAPES))

MODEL_NAMES = ("float.onnx", "int8.onnx", "float.tflite", "int8.tflite")
INPUT_SIZE = 32


def model_path(name: str) -> Path:
    """Return the path of a shipped model, named by one of `MODEL_NAMES`."""
    if name not in MODEL_NAMES:
        raise ValueError(f"no sample model is named {name!r}; choose from {', '.join(MODEL_NAMES)}")
    return Path(__file__).with_name(name)
