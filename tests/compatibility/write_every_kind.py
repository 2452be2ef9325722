"""Writes a repo with every kind of record, its exports and a bundle, into an empty working folder.

every-kind-v1.zip holds what this gave with commit a108c8f on PYTHONPATH, in /mnt/project on a host named example.
"""

import contextlib
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np

import xcheck
from xcheck import samples
from xcheck.samples.drawing import write_images

HOOKS = """import numpy as np
def same(outputs): return outputs
"""
DEVICE = """import os, sys, numpy as np
step = -1 if os.path.exists("warm") else 1
open("warm", "w")
for n, line in enumerate(open(sys.argv[1]).read().splitlines()):
    os.makedirs(f"{sys.argv[2]}/Result_{n}")
    np.fromfile(line, "f4")[::step].tofile(f"{sys.argv[2]}/Result_{n}/y.raw")
"""
SWEEP = """data = "images"
preprocess = "unit"
limit = 6
tags = ["night"]
[reference]
model = "float.onnx"
[[port]]
model = "int8.tflite"
"""


def store(name, values, **options):
    np.save(f"{name}.npy", values)
    xcheck.import_results(f"{name}.npy", name=name, **options)


def write_runs():
    for name in ("float.onnx", "int8.tflite"):
        shutil.copyfile(samples.model_path(name), name)
    write_images(Path("images"), 12)
    Path("hooks.py").write_text(HOOKS)
    xcheck.run("float.onnx", "images", preprocess="unit", name="reference", tags="a,b", profile=True, batch_size=1)
    xcheck.calibrate("reference")
    xcheck.run("int8.tflite", like="reference", name="top-k", keep="top-k", top_k=3, options={"kernels": "reference"})
    xcheck.run("float.onnx", like="reference", name="hooked", postprocess="hooks.py:same")
    xcheck.build("float.onnx", [{"quantize": {"frames": 8}}], data="images", preprocess="unit", save_model="built.onnx")
    xcheck.run("built.onnx", like="reference", name="built", preprocess="unit,channels=bgr", repeat=2)
    Path("nightly.toml").write_text(SWEEP)
    xcheck.sweep("nightly.toml")


def write_imports(rng):
    store("steady", rng.dirichlet(np.ones(4), 5).astype("f4"))
    Path("device.py").write_text(DEVICE)
    options = {"command": "python device.py {input_list} {output_dir}"}
    options |= {"inputs": "x=float32,1x4", "outputs": "y=float32,1x4"}
    xcheck.run("device.py", "steady.npy", runtime="command", options=options, repeat=3, name="flaky")
    Path("classes.txt").write_text("cat\ndog\nbird\n")
    store("logits", rng.normal(size=(5, 4)).astype("f2"), scores="logits", class_offset=1, classes="classes.txt")
    store("tensor", np.zeros((2, 3), "f4"), task="tensor")
    quantized = {"scale": 0.5, "zero-point": 3}
    store("tensor", rng.integers(-9, 9, (3, 2, 2), "i1"), task="tensor", options=quantized, replace=True)
    store("detection", np.float32([[[10, 10, 50, 60, 0.9, 1], [100, 20, 180, 90, 0.7, 2]]] * 2), task="detection")
    store("segmentation", rng.integers(0, 3, (2, 4, 4), "u1"), task="segmentation")
    store("embedding", rng.normal(size=(4, 8)).astype("f4"), task="embedding")
    np.savez("dump.npz", conv=rng.normal(size=(3, 2, 4)).astype("f4"), relu=rng.random((3, 4), "f4"))
    xcheck.import_results("dump.npz", name="dump", task="tensor")
    Path("lists.csv").write_text("frame,class,score\n=a,3,0.75\n=a,1,0.125\nb\\u0041,0,0.5\n")
    xcheck.import_results("lists.csv", name="lists")
    layers = [{"count": 10}, {"name": "conv", "timeMs": 5.0, "averageMs": 0.5, "medianMs": 0.4, "percentage": 100}]
    Path("layers.json").write_text(json.dumps(layers))
    xcheck.import_results("layers.json", name="timings")
    with contextlib.suppress(KeyError), xcheck.record("failed") as recorder:
        recorder.log("x", {"rows": np.ones((2, 2), "f4")}, latency_ms=1.5, source=b"x")
        recorder.log("é", {"rows": np.ones((3, 2), "f4")})
        raise KeyError("the board went away")


if __name__ == "__main__":
    write_runs()
    write_imports(np.random.default_rng(0))
    xcheck.bundle("reference", "built", calibrated=True, show=1, output="bundle.zip")
    files = ["xcheck.db", "bundle.zip"]
    for experiment in xcheck.list():
        for suffix in ("json", "csv") if experiment.frames else ():
            files.append(xcheck.export(experiment, output=f"exports/{experiment.id}.{suffix}").path)
    with zipfile.ZipFile("every-kind.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file)
