"""A real detector and a real sentence encoder."""

import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import xcheck
from tests.tasks.frames import figures, store_frames

STRETCHED = "inception,fit=stretch"


def test_the_ssd_matches_rows_made_without_xcheck(shared):
    model = shared / "models/ssd/uint8.tflite"
    photos = [shared / "inputs/photos" / name for name in ("cats_and_dogs.jpg", "multi_objects.jpg")]
    pixels = np.stack([Image.open(path).convert("RGB").resize((300, 300)) for path in photos])
    np.save("pixels.npy", pixels)
    xcheck.run(model, data="pixels.npy", task="detection", name="ssd")
    interpreter, frames = Interpreter(str(model)), []
    interpreter.allocate_tensors()
    for image in pixels:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
        interpreter.invoke()
        boxes, classes, scores, _ = (interpreter.get_tensor(o["index"])[0] for o in interpreter.get_output_details())
        frames.append(np.column_stack([boxes[:, [1, 0, 3, 2]], scores, classes])[::-1])
    result = xcheck.compare("ssd", store_frames("rows", frames))
    assert result.passed
    assert figures(result)["reference_boxes"] == sum((frame[:, 4] >= 0.25).sum() for frame in frames) > 4
    result = xcheck.compare("ssd", store_frames("best_lost", [frame[:-1] for frame in frames]))
    assert (result.verdict, figures(result)["missed"]) == ("fail", 2)


@pytest.mark.slow
def test_yardsticks_pass_the_ssds_other_kernels_and_fail_bgr(shared):
    model = shared / "models/ssd/uint8.tflite"
    xcheck.run(model, data=shared / "inputs/imagenet", limit=60, preprocess=STRETCHED, task="detection", name="a")
    xcheck.run(model, like="a", options={"kernels": "builtin"}, name="builtin")
    xcheck.run(model, like="a", preprocess=f"{STRETCHED},channels=bgr", name="bgr")
    xcheck.calibrate("a")
    assert xcheck.compare("a", "builtin", calibrated=True).passed
    assert xcheck.compare("a", "bgr", calibrated=True).verdict == "fail"
    assert xcheck.compare("a", "bgr", baseline="builtin").verdict == "fail"


def test_minilm_against_its_quantized_copy(toolchain):
    command = [toolchain("embeddings"), Path(__file__).with_name("prepare_minilm.py")]
    full, quantized = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    feeds = dict(np.load("sentences.npz"))
    xcheck.run(full, data="sentences.npz", task="embedding", name="float")
    for name, model in (("plain-float", full), ("plain-int8", quantized)):
        xcheck.run(model, like="float", options={"optimization": "none"}, name=name)
    xcheck.run(quantized, like="float", name="int8")
    a, b = (token_vectors(model, feeds) for model in (full, quantized))
    cosines = (a * b).sum(axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    is_token, masked = feeds["attention_mask"] == 1, {"mask": "attention_mask"}

    assert xcheck.compare("float", "plain-float", **masked).passed
    found = figures(xcheck.compare("float", "int8", **masked))
    assert found["vectors"] == is_token.sum()
    assert found["worst_cosine"] == pytest.approx(cosines[is_token].min(), abs=1e-4)
    assert figures(xcheck.compare("float", "int8"))["worst_cosine"] == pytest.approx(cosines.min(), abs=1e-4)
    assert xcheck.compare("float", "plain-int8", baseline="int8", **masked).passed

    unmasked = token_vectors(quantized, feeds | {"attention_mask": np.ones_like(feeds["attention_mask"])})
    np.save("attends_to_padding.npy", unmasked)
    fault = xcheck.import_results("attends_to_padding.npy", like="float")
    assert xcheck.compare("float", fault, baseline="int8", **masked).verdict == "fail"


def token_vectors(model, feeds):
    """One sentence at a time, since dynamic quantization takes its scales from the batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    rows = range(len(feeds["input_ids"]))
    return np.concatenate([session.run(None, {name: x[[row]] for name, x in feeds.items()})[0] for row in rows])
