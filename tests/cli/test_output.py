"""`--output` replaces an earlier report, and nothing else."""

import shutil
import stat
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import xcheck

SCORES = "frame,p0,p1\na,0.1,0.9\nb,0.8,0.2\n"
SWEEP = 'data = "list.txt"\npolicy = "p.toml"\n[reference]\nmodel = "m.onnx"\n[[port]]\nmodel = "m.onnx"\n'


@pytest.fixture
def project(models):
    Path("results").mkdir()
    texts = {"board.csv": SCORES, "other.csv": SCORES, "p.toml": "delta = 0.1\n", "labels.txt": "a 1\nb 0\n"}
    texts |= {"ir.xml": '<?xml version="1.0"?>\n<net name="m">', "results/0.txt": "1 2", "s.toml": SWEEP}
    for name, text in (texts | {"list.txt": "frame.raw\n", "frame.raw": "abcd"}).items():
        Path(name).write_text(text)
    shutil.copy(models["float.onnx"], "m.onnx")
    shutil.copy(models["float.onnx"], "renamed.model")
    Path("link.json").symlink_to("labels.txt")
    Path("hard.json").hardlink_to("board.csv")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("1.png", "x")
    xcheck.import_results("board.csv", labels="labels.txt", name="b", tags="t")
    xcheck.import_results("other.csv", name="c", tags="t")


@pytest.mark.parametrize(
    "line",
    [
        "import board.csv --output board.csv",
        "import board.csv --output hard.json",
        "import results --output results/0.txt",
        "import other.csv -o manifest=p.toml --output p.toml",
        "import other.csv --like b --output labels.txt",
        "import board.csv --repo new.db --output new.db",
        "compare b c --policy p.toml --output p.toml",
        "compare c c --baseline b --output link.json",
        "compare --tags t --output other.csv",
        "run m.onnx --data list.txt --output frame.raw",
        "sweep s.toml --output s.toml",
        "sweep s.toml --output p.toml",
        "sweep s.toml --output frame.raw",
        "rm b --output board.csv",
        "export b --output board.csv",
        "export b --output m.onnx",
        "export b --output xcheck.db",
        "list --output renamed.model",
        "list --output ir.xml",
        "bundle b c --output photos.zip",
    ],
)
def test_what_is_no_report_is_never_overwritten(cli, project, line):
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert "--output" in cli(*line.split(), status=2).err
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("line", "file"), [("show b", "r.json"), ("export b", "r.csv"), ("bundle b c", "r.zip"), ("compare b c", "r.html")]
)
def test_an_earlier_report_is_replaced_and_keeps_its_mode(cli, project, line, file):
    Path(file).write_text("old")
    Path(file).chmod(0o640)
    for _ in range(2):
        cli(*line.split(), "--output", file)
    assert Path(file).read_bytes() != b"old"
    assert stat.S_IMODE(Path(file).stat().st_mode) == 0o640


@pytest.mark.parametrize("line", ["demo --repo mine.db", "--repo mine.db demo"])
def test_the_demo_refuses_a_repo(cli, line):
    assert "--folder" in cli(*line.split(), status=2).err
    assert not list(Path().iterdir())


def test_junit_keeps_to_the_rules_of_junit_10_xsd(cli, store):
    problem = (set(), {"type", "message"}, set())
    rules = {  # required attributes, optional ones, children
        "testsuites": (set(), {"name", "time", "tests", "failures", "errors"}, {"testsuite"}),
        "testsuite": ({"name", "tests", "failures", "errors"}, {"skipped", "time", "timestamp"}, {"testcase"}),
        "testcase": ({"name"}, {"time", "classname", "group"}, {"failure", "error", "skipped"}),
    }
    store("a", np.eye(4))
    store("b", np.eye(4)[::-1])
    root = ElementTree.fromstring(cli("compare", "a", "b", "--format", "junit", status=1).out)
    assert root.find("testsuite/testcase/failure") is not None
    for node in root.iter():
        required, optional, children = rules.get(node.tag, problem)
        assert required <= set(node.attrib) <= required | optional
        assert {child.tag for child in node} <= children
