"""Real models, and a stand-in for a device that runs them. None of this uses xcheck's own loading or adapters."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

from scripts.benchmarks.harness import SHARED_DATA

MODELS, INPUTS = SHARED_DATA / "models", SHARED_DATA / "inputs"
FRAMES = 120


class Device:
    """A TFLite model that takes and gives real values."""

    def __init__(self, model, kernels="AUTO"):
        self._interpreter = Interpreter(str(model), experimental_op_resolver_type=OpResolverType[kernels])
        self._interpreter.allocate_tensors()
        (self.input,), (self.output,) = self._interpreter.get_input_details(), self._interpreter.get_output_details()

    def raw(self, frames):
        scale, zero_point = self.input["quantization"]
        if scale:
            limits = np.iinfo(self.input["dtype"])
            frames = np.clip(np.rint(frames / scale + zero_point), limits.min, limits.max)
        outputs = []
        for frame in frames.astype(self.input["dtype"]):
            self._interpreter.set_tensor(self.input["index"], np.ascontiguousarray(frame).reshape(self.input["shape"]))
            self._interpreter.invoke()
            outputs.append(self._interpreter.get_tensor(self.output["index"])[0])
        return np.stack(outputs)

    def real(self, raw):
        scale, zero_point = self.output["quantization"]
        return ((raw.astype(np.float32) - zero_point) * scale if scale else raw).astype(np.float32)

    def __call__(self, frames):
        return self.real(self.raw(frames))


@dataclass(frozen=True)
class Subject:
    """The model is fed `gain * byte + offset`."""

    name: str
    reference: str
    quantized: str
    data: str
    preprocess: str | None
    gain: float = 1.0
    offset: float = 0.0
    size: int = 0  # of an image's side; 0 for tensors
    crop: float = 1.0
    output: str = "probabilities"  # or logits, or tensor

    def model(self, name):
        return MODELS / self.name / name

    @cached_property
    def files(self):
        files = sorted(path for path in (INPUTS / self.data).rglob("*") if path.is_file())
        return [files[index] for index in np.linspace(0, len(files) - 1, min(FRAMES, len(files))).astype(int)]

    @cached_property
    def levels(self):
        """Each frame as the reference loads it, in bytes."""
        if self.size:
            return self.pixels()
        if self.output == "tensor":
            return (np.fromfile(self.files[0], np.float32).reshape(-1, 640) - self.offset) / self.gain
        return np.stack([np.fromfile(path, np.int8).reshape(49, 10, 1) for path in self.files]) + np.float32(128)

    def values(self, levels=None):
        return ((self.levels if levels is None else levels) * self.gain + self.offset).astype(np.float32)

    def pixels(self, fit="crop", crop=None, method="BILINEAR", pad=0):
        return np.stack([self._pixels(path, fit, crop or self.crop, method, pad) for path in self.files])

    def write_data(self, folder: Path) -> Path:
        if not self.size:
            np.save(folder / "data.npy", self.values())
            return folder / "data.npy"
        (folder / "data.txt").write_text("".join(f"{path}\n" for path in self.files))
        return folder / "data.txt"

    def _pixels(self, path, fit, crop, method, pad):
        image, method = Image.open(path).convert("RGB"), Image.Resampling[method]
        if fit == "crop":
            side = int(min(image.size) * crop + 1e-6)
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side))
        if fit == "letterbox":
            image = image.resize([max(1, round(side * self.size / max(image.size))) for side in image.size], method)
            canvas = Image.new("RGB", (self.size, self.size), (pad,) * 3)
            canvas.paste(image, ((self.size - image.width) // 2, (self.size - image.height) // 2))
            image = canvas
        return np.asarray(image.resize((self.size, self.size), method), np.float32)


_IMAGENET = {"data": "imagenet/images", "preprocess": "inception,crop=0.875", "gain": 1 / 127.5, "offset": -1.0}
SUBJECTS = (
    Subject("resnet8", "float.tflite", "int8.tflite", "cifar10/images", "raw", size=32),
    Subject("mobilenet-v1", "float.tflite", "uint8.tflite", **_IMAGENET, size=224, crop=0.875),
    Subject("vww", "float.tflite", "int8.tflite", "imagenet/images", "unit", 1 / 255, size=96),
    Subject("kws", "float.tflite", "int8.tflite", "kws/bin", None, 0.5847029, -211 * 0.5847029),
    Subject("anomaly", "float.tflite", "int8.tflite", "anomaly", None, 0.3910152, -217 * 0.3910152, output="tensor"),
)
