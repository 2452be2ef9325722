"""Train the model that `xcheck demo` ships, and write its four files to `xcheck/samples/`.

    python scripts/train_demo_model.py [--output FOLDER]

Needs xcheck installed from this checkout, with onnx, onnxruntime and ai-edge-litert. Training is plain numpy, and
takes about two minutes and 1 GB on one core. It is seeded, but another CPU or numpy build may round differently and
so end with other weights.
"""

import os

# These are read on import. One thread also keeps the order of sums, and so the weights, repeatable.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
from pathlib import Path

import numpy as np
from demo_model import network, onnx_files, tflite_files, training
from numpy.typing import NDArray
from PIL import Image

from xcheck import samples
from xcheck.samples.drawing import draw_images

# Far from the seeds that the demo and the tests use, so that their drawings are unseen.
TRAINING_SEED = 1_000_001
VALIDATION_SEED = 1_000_002
TRAINING_COUNT = 48_000
VALIDATION_COUNT = 2_400
CALIBRATION_COUNT = 600
EPOCHS = 8


def draw_inputs(count: int, seed: int) -> tuple[network.Floats, NDArray[np.int64]]:
    size = (samples.INPUT_SIZE, samples.INPUT_SIZE)
    images = np.empty((count, *size, 3), np.float32)
    labels = np.empty(count, np.int64)
    for number, (image, label) in enumerate(draw_images(count, seed)):
        images[number] = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32) / 255
        labels[number] = label
    return images, labels


def write_models(folder: Path, parameters: network.Tensors, calibration_images: network.Floats) -> None:
    onnx_files.write_float(folder / "float.onnx", parameters)
    onnx_files.write_int8(folder / "int8.onnx", folder / "float.onnx", calibration_images)
    tflite_files.write(folder / "float.tflite", parameters, calibration_images, int8=False)
    tflite_files.write(folder / "int8.tflite", parameters, calibration_images, int8=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(samples.__file__).parent, metavar="FOLDER")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)

    images, labels = draw_inputs(TRAINING_COUNT, TRAINING_SEED)
    parameters = training.train(images, labels, EPOCHS, TRAINING_SEED)
    write_models(folder, parameters, images[:CALIBRATION_COUNT])

    images, labels = draw_inputs(VALIDATION_COUNT, VALIDATION_SEED)
    probabilities = network.forward(parameters, images)[network.OUTPUT]
    print(f"top-1 on {VALIDATION_COUNT} unseen drawings: {np.mean(probabilities.argmax(axis=1) == labels):.1%}")
    for name in samples.MODEL_NAMES:
        print(f"{name}: {(folder / name).stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
