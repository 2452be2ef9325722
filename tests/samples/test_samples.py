"""The shipped models and their drawings, checked with the runtimes alone."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray
from PIL import Image

from xcheck.samples import CLASSES, INPUT_SIZE, MODEL_NAMES, model_path
from xcheck.samples.drawing import draw_images, write_images

Floats = NDArray[np.float32]

KERNEL_SETS = [OpResolverType.BUILTIN_REF, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO]


class Frames(NamedTuple):
    images: Floats
    labels: NDArray[np.int64]

    def accuracy(self, probabilities: Floats) -> float:
        return float(np.mean(probabilities.argmax(axis=1) == self.labels))


@pytest.fixture(scope="module")
def frames() -> Frames:
    drawings = list(draw_images(240))
    resized = [image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR) for image, _ in drawings]
    return Frames((np.array(resized) / 255).astype(np.float32), np.array([label for _, label in drawings]))


def run_onnx(name: str, images: Floats) -> Floats:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path(name), options, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(["probabilities"], {"image": images.transpose(0, 3, 1, 2)})[0])


def run_tflite(name: str, images: Floats, kernels: OpResolverType = OpResolverType.AUTO) -> Floats:
    interpreter = Interpreter(str(model_path(name)), num_threads=1, experimental_op_resolver_type=kernels)
    runner = interpreter.get_signature_runner("serving_default")
    if name == "float.tflite":
        return np.asarray(runner(image=images)["probabilities"])
    scale, zero_point = runner.get_input_details()["image"]["quantization"]
    steps = runner(image=(np.round(images / scale) + zero_point).astype(np.int8))["probabilities"]
    assert steps.dtype == np.int8
    scale, zero_point = runner.get_output_details()["probabilities"]["quantization"]
    return np.asarray((steps.astype(np.float32) - zero_point) * scale)


def run(name: str, images: Floats) -> Floats:
    return run_onnx(name, images) if name.endswith(".onnx") else run_tflite(name, images)


def written_files(folder: Path, count: int, seed: int) -> dict[Path, bytes]:
    write_images(folder, count, seed)
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.png")}


def test_drawings_depend_only_on_the_seed(tmp_path: Path) -> None:
    first = written_files(tmp_path / "first", 12, seed=1)
    assert first == written_files(tmp_path / "again", 12, seed=1)
    assert first.items() < written_files(tmp_path / "more", 24, seed=1).items()
    assert not first.items() & written_files(tmp_path / "other", 12, seed=2).items()


@pytest.mark.parametrize("count", [5, 24, 29])
def test_class_folders_are_balanced_and_sort_into_class_order(tmp_path: Path, count: int) -> None:
    write_images(tmp_path, count)
    assert tuple(sorted(folder.name for folder in tmp_path.iterdir())) == CLASSES
    counts = [len(list(folder.iterdir())) for folder in tmp_path.iterdir()]
    assert sum(counts) == count
    assert max(counts) - min(counts) <= 1


def test_each_drawing_lands_in_its_class_folder(tmp_path: Path) -> None:
    write_images(tmp_path, 12)
    for number, (image, label) in enumerate(draw_images(12)):
        with Image.open(tmp_path / CLASSES[label] / f"{number:04d}.png") as written:
            assert written.tobytes() == image.tobytes()


def test_negative_count_is_refused(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="-1 images"):
        write_images(tmp_path, -1)


def test_float_models_agree(frames: Frames) -> None:
    np.testing.assert_allclose(run("float.tflite", frames.images), run("float.onnx", frames.images), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_accurate_but_not_saturated(frames: Frames, name: str) -> None:
    probabilities = run(name, frames.images)
    assert 0.86 < frames.accuracy(probabilities) < 0.98
    assert np.mean(probabilities.max(axis=1) < 0.9) > 0.1


@pytest.mark.parametrize("kernels", KERNEL_SETS, ids=lambda kernels: kernels.name)
def test_int8_tflite_is_accurate_with_each_kernel_set(frames: Frames, kernels: OpResolverType) -> None:
    assert frames.accuracy(run_tflite("int8.tflite", frames.images, kernels)) > 0.86


@pytest.mark.parametrize("name", ["int8.onnx", "int8.tflite"])
def test_int8_noise_is_visible_but_small(frames: Frames, name: str) -> None:
    worst_per_frame = np.abs(run(name, frames.images) - run("float.onnx", frames.images)).max(axis=1)
    assert 0.003 < worst_per_frame.mean() < 0.03


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bgr_input_wrecks_accuracy(frames: Frames, name: str) -> None:
    assert frames.accuracy(run(name, frames.images[..., ::-1].copy())) < 0.1


def test_models_are_small() -> None:
    assert sum(model_path(name).stat().st_size for name in MODEL_NAMES) < 300_000


def test_unknown_model_name_lists_the_choices() -> None:
    with pytest.raises(ValueError, match=r"float\.onnx, int8\.onnx"):
        model_path("float.pte")
