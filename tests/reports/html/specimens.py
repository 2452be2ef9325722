"""One result of each kind that has a page of its own, made by real runs in the current folder."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import xcheck
from scripts.faults.layer_edits import Fault, open_model
from tests.tasks.frames import store_frames
from xcheck import samples
from xcheck.samples.drawing import write_images

MARKUP = "<img src=x onerror=alert(1)>\"'&\x1b[31m<script>alert(2)<!--"
_SWEEP = """
data = "images"
preprocess = "unit"
reference = { model = "float.onnx" }
port = [{ model = "float.tflite" }, { model = "int8.tflite", matrix = { preprocess = ["unit", "unit,channels=bgr"] } }]
"""


def classifiers(count=96):
    write_images(Path("images"), count)
    for name in samples.MODEL_NAMES:
        Path(name).write_bytes(samples.model_path(name).read_bytes())
    xcheck.run("float.onnx", "images", preprocess="unit", name="reference")
    xcheck.run("int8.tflite", like="reference", name="int8")
    xcheck.run("int8.tflite", like="reference", preprocess="unit,channels=bgr", name="bgr")


def scenes(count=4):
    """Images of 200 x 100 pixels, each with a disc in the box 20,20,80,80."""
    Path("scenes").mkdir(exist_ok=True)
    for number in range(count):
        image = Image.new("RGB", (200, 100), (150, 190 - 20 * number, 220))
        ImageDraw.Draw(image).ellipse((20, 20, 80, 80), (200, 60, 40))
        image.save(f"scenes/{number}.png")
    return "scenes"


def detection():
    disc, other = [20, 20, 80, 80, 0.9, 1], [110, 10, 190, 60, 0.7, 2]
    ports = [[disc], [[30, 25, 90, 85, 0.9, 1], other], [disc, other, [120, 65, 160, 95, 0.6, 3]], [disc, other]]
    for name, frames in (("boxes", [[disc, [*other[:4], 0.7 + n / 999, 2]] for n in range(4)]), ("npu-boxes", ports)):
        _store_scenes(name, [np.float32(boxes) for boxes in frames], task="detection")
    return xcheck.compare("boxes", "npu-boxes", data=scenes())


def segmentation():
    rows, columns = np.mgrid[:100, :200]
    for name, shift in (("masks", 0), ("npu-masks", 4)):
        discs = [np.hypot(rows - 50, columns - 50 - shift * n) < 30 + n for n in range(4)]
        _store_scenes(name, [np.int32(np.where(disc, 1, 2 * (rows > 85))) for disc in discs], task="segmentation")
    return xcheck.compare("masks", "npu-masks", data=scenes())


def _store_scenes(name, frames, **options):
    Path("names.txt").write_text("".join(f"{number}.png 0\n" for number in range(len(frames))))
    Path(name).mkdir()
    for number, frame in enumerate(frames):
        np.save(f"{name}/{number}.npy", frame)
    xcheck.import_results(name, name=name, labels="names.txt", **options)


def tensors():
    values = np.random.default_rng(0).normal(size=(6, 8, 24, 24)).astype(np.float32)
    ported = values + np.float32(1e-3) * values[::-1]
    ported[:, 3, :, -2:] += 0.02
    ported[2, 0, 5, 7] = np.nan
    store_frames("features", values), store_frames("npu-features", ported)
    return xcheck.compare("features", "npu-features")


def hostile():
    """Markup in the name of a frame, a class and an experiment."""
    Path("classes.txt").write_text(f"{MARKUP}\nplain\n")
    for name, scores in (("honest", [[0.9, 0.1], [0.2, 0.8]]), (MARKUP, [[0.1, 0.9], [0.3, 0.7]])):
        with xcheck.record(name=name, classes="classes.txt") as recorder:
            for frame, values in zip((MARKUP, "b"), scores):
                recorder.log(frame, np.float32(values))
    return xcheck.compare("honest", MARKUP)


def layers():
    model = open_model(Path("int8.tflite"))
    model.plant(model.layers()[2], Fault("noise", 0.2, np.random.default_rng(0)))
    xcheck.run(model.save(Path("faulty.tflite")), like="reference", name="faulty")
    return xcheck.layers("reference", "faulty")


def everything():
    classifiers()
    for name, kernels in (("builtin", "builtin"), ("xnnpack", "xnnpack")):
        xcheck.run("int8.tflite", like="reference", limit=8, options={"kernels": kernels}, profile=True, name=name)
    Path("sweep.toml").write_text(_SWEEP)
    return {
        "compare": xcheck.compare("reference", "int8", show=200),
        "baseline": xcheck.compare("reference", "bgr", baseline="int8", show=6),
        "pass": xcheck.compare("reference", "reference"),
        "detection": detection(),
        "segmentation": segmentation(),
        "tensors": tensors(),
        "hostile": hostile(),
        "explain": xcheck.explain("reference", "bgr"),
        "layers": layers(),
        "profile": xcheck.profile("xnnpack"),
        "profiles": xcheck.profile("builtin", "xnnpack"),
        "sweep": xcheck.sweep("sweep.toml"),
        "list": xcheck.list(),
    }
