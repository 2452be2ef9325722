"""Small projects to sweep, with runtimes that crash and hang for real."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from xcheck import samples
from xcheck.samples.drawing import write_images
from xcheck.store.repo import Repo

HEAD = """
data = "images"
preprocess = "unit"

[reference]
model = "float.tflite"
"""
CRASHING = """
[[port]]
name = "crashing"
runtime = "command"
options = { command = "sh -c 'echo LAST WORDS | tr A-Z a-z; kill -SEGV $$' {input_list} {output_dir}" }
"""
CORRUPT = '\n[[port]]\nname = "corrupt"\nmodel = "corrupt.onnx"\n'
HEALTHY = '\n[[port]]\nname = "healthy"\nmodel = "float.onnx"\n'
_HOOKS = """
import ctypes, os, pathlib, signal, subprocess, time

def _helper():
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("pids.draft").write_text(f"{os.getpid()} {helper.pid}")
    pathlib.Path("pids.draft").rename("pids")

def crash(scores):
    _helper()
    ctypes.string_at(0)

def hang(scores):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("waiting for the device")
    _helper()
    time.sleep(600)

def wait(scores):
    if not pathlib.Path("go").exists():
        with open("starts", "a") as file:
            file.write("x")
        pathlib.Path("pids").write_text(str(os.getpid()))
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return scores

def clock(scores):
    with open("clock", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(0.1)
    return scores
"""


def make_project(folder):
    folder.mkdir(exist_ok=True)
    for name in samples.MODEL_NAMES:
        shutil.copy(samples.model_path(name), folder)
    write_images(folder / "images", 12)
    (folder / "corrupt.onnx").write_bytes(samples.model_path("float.onnx").read_bytes()[:999])
    (folder / "hooks.py").write_text(_HOOKS)

    def write(*parts):
        (folder / "nightly.toml").write_text("".join(parts), encoding="utf-8")
        return folder / "nightly.toml"

    write.folder = folder
    return write


def hooked(name, function=None, more=""):
    return f'\n[[port]]\nname = "{name}"\npostprocess = "hooks.py:{function or name}"\n{more}\n'


def by_name(result):
    return {result.label(cell): cell for cell in result.cells}


def statuses(result):
    return {name: cell.status for name, cell in by_name(result).items()}


def start_sweep(*arguments):
    command = [sys.executable, "-m", "xcheck", "sweep", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def pids_in(folder):
    file = folder / "pids"
    return [int(pid) for pid in file.read_text().split()] if file.exists() else []


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def outputs_of(name, repo=None):
    with Repo(repo) as store:
        experiment = store.find(name)
        return store.reader(experiment).output(experiment.outputs[0].name, np.arange(experiment.frames))
