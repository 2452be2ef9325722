"""The plug-ins of docs/plugins.md, installed by pip as a package of their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.adapters.support import documented, only_output

pytestmark = pytest.mark.slow

IMPORTER = """
[project.entry-points."xcheck.importers"]
scores = "xcheck_scores:Scores"

[tool.setuptools]
py-modules = ["xcheck_evaluator", "xcheck_scores"]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name in ("xcheck_evaluator.py", "xcheck_scores.py"):
        (package / name).write_text(documented("plugins.md", f"# {name}"))
    (package / "pyproject.toml").write_text(documented("plugins.md", "# pyproject.toml") + IMPORTER)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", site, package], check=True)
    return os.pathsep.join([str(site), str(Path(xcheck.__file__).parents[1])])


@pytest.fixture
def run(site):
    """Runs a command line in a process that sees the package."""

    def invoke(*arguments):
        environment = {**os.environ, "PYTHONPATH": site}
        command = [sys.executable, "-m", "xcheck", *arguments, "--format", "json"]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    return invoke


def test_the_documented_runtime_runs_here_and_in_a_worker(run, models, drawings):
    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=3, name="reference")
    assert run("runtimes", "evaluator")["runtimes"][0]["available"]
    for name, where in {"here": (), "worker": ("--python", sys.executable)}.items():
        options = ("--runtime", "evaluator", "-o", "check=true", "--name", name, *where)
        assert run("run", models["float.onnx"], "--like", "reference", *options)["frames"] == 3
        assert xcheck.compare("reference", name).verdict == "pass"


def test_the_documented_runtime_conforms(site, models):
    shutil.copy(models["float.onnx"], "float.onnx")
    test = documented("plugins.md", "# test_evaluator.py") + "test_the_protocol()"
    subprocess.run([sys.executable, "-c", test], env={**os.environ, "PYTHONPATH": site}, check=True)


def test_the_documented_importer_is_detected(run):
    Path("board.scores").write_text("0.25 0.75\n1 0\n")
    run("import", "board.scores", "--name", "board")
    np.testing.assert_array_equal(only_output("board"), [[0.25, 0.75], [1, 0]])
