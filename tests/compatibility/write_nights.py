"""Writes a repo in which names have moved on, in every way that they could, into an empty working folder.

nights-v1.zip holds what this gave with commit a108c8f on PYTHONPATH.
Each experiment has a tag `is:NAME`, or for a sweep's cell its kernels, that tells the name it was recorded under.
"""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import xcheck
from xcheck import samples
from xcheck.samples.drawing import write_images

SWEEP = """data = "images"
preprocess = "unit"
limit = 4
[reference]
model = "float.onnx"
[[port]]
model = "port.tflite"
matrix = { "options.kernels" = ["builtin", "reference"] }
"""


def command(line):
    subprocess.run([sys.executable, "-m", "xcheck", *line.split()], check=True)


def write_sweeps():
    write_images(Path("images"), 12)
    shutil.copyfile(samples.model_path("float.onnx"), "float.onnx")
    Path("nightly.toml").write_text(SWEEP)
    for model in ("float.tflite", "float.tflite", "int8.tflite"):
        shutil.copyfile(samples.model_path(model), "port.tflite")
        xcheck.sweep("nightly.toml", retry="all")


def write_imports():
    for file in ("a.npy", "b.npy", "c.npy"):
        np.save(file, np.eye(3, dtype="f4"))
    command("import a.npy --name board --tags is:board")
    command("import a.npy --name=other --tags is:other")
    command("import b.npy --name board --replace --tags is:board")
    command("import a.npy --name=other --replace --tags is:other")
    command("import a.npy --name board --tags is:board --repo elsewhere.db")
    command("merge elsewhere.db")
    for _ in range(2):
        xcheck.import_results("b.npy", name="script", replace=True, tags="is:script")
        for name in ("twin-1", "twin-2"):
            xcheck.import_results("c.npy", name=name, replace=True, tags=f"is:{name}")


if __name__ == "__main__":
    write_sweeps()
    write_imports()
    with zipfile.ZipFile("nights.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("xcheck.db")
