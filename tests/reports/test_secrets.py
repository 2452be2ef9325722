"""No option's value leaves the repo unless it is known to be harmless."""

import re
import sys
import zipfile
from pathlib import Path

import pytest

import xcheck
from xcheck.recording.secrets import without_secrets
from xcheck.records.experiment import Experiment, Provenance

SECRET = re.compile(r"SECRET|lic\.example")
OPTIONS = {"session.key": "SECRET1", "config.vendor.server": "https://bob:SECRET2@lic.example:8443"}
DEVICE = "import sys\nsys.exit(f'refused {sys.argv[3]}; HOME_TOKEN=SECRET5 at https://u:SECRET6@host/')"


@pytest.fixture
def runs(cli, models, drawings, monkeypatch):
    xcheck.run(models["float.onnx"], drawings, preprocess="unit", limit=12, name="a")
    for name, key in (("b", "SECRET1"), ("c", "SECRET3")):
        words = ["run", str(models["int8.onnx"]), "--like", "a", "--name", name, "--profile", "-o", "threads=2"]
        words += [f"-osession.key={key}", f"--option=config.vendor.server={OPTIONS['config.vendor.server']}"]
        monkeypatch.setattr(sys, "argv", ["xcheck", *words])
        assert not SECRET.search(cli(*words).out)


def test_reports_and_exports_hold_no_secret(cli, runs):
    lines = [f"compare a b --format {kind}" for kind in ("table", "json", "markdown", "csv", "junit", "html")]
    lines += [f"{line} --format {kind}" for line in ("show b", "list", "profile b c") for kind in ("table", "json")]
    lines += ["export b", "export b --format json", "explain a b --format json", "calibrate b --format json"]
    for line in lines:
        printed = cli(*line.split(), status=None).out
        assert printed and not SECRET.search(printed), line
    assert "threads=2" in cli("show", "b").out
    assert OPTIONS.items() <= xcheck.show("b").provenance.options.items()


def test_a_difference_stays_visible_in_a_report_a_bundle_and_an_export(cli, runs):
    xcheck.bundle("b", "c", output="case.zip")
    with zipfile.ZipFile("case.zip") as archive:
        assert [name for name in archive.namelist() if SECRET.search(archive.read(name).decode("latin-1"))] == []
    xcheck.merge("case.zip", repo="theirs.db")
    xcheck.export("c", output="c.json")
    xcheck.import_results("c.json", name="back")
    for result in (xcheck.compare("b", "c"), xcheck.compare("b", "c", repo="theirs.db"), xcheck.compare("b", "back")):
        (difference,) = result.differences
        assert difference.setting == "-o session.key"
        assert difference.a != difference.b
    assert xcheck.compare("c", "back").differences == ()
    assert "hid its option session.key" in cli("calibrate", "back", status=2).err


def test_a_sweep_hides_them_in_names_settings_and_logs(cli, models, drawings):
    Path("device.py").write_text(DEVICE)
    command = f"{sys.executable} device.py {{input_list}} {{output_dir}} SECRET4"
    Path("s.toml").write_text(
        f'data = "{drawings}"\npreprocess = "unit"\nlimit = 4\n[reference]\nmodel = "{models["float.onnx"]}"\n'
        '[[port]]\noptions."session.pin" = "SECRET0"\nmatrix = { "options.session.key" = ["SECRET1", "SECRET2"] }\n'
        '[[port]]\nname = "board"\nruntime = "command"\n'
        f'model = "{models["float.tflite"]}"\noptions.command = "{command}"\n'
    )
    printed = [cli("sweep", "s.toml", "--dry-run").out]
    printed += [cli("sweep", "s.toml", "--format", kind, status=4).out for kind in ("junit", "json", "csv", "html")]
    printed += [cli("show", "board").out, cli("list", "--format", "json").out, cli("export", "board").out]
    assert [text for text in printed if SECRET.search(text)] == []
    assert "refused (left out)" in printed[1]
    assert "SECRET4" in xcheck.show("board").error
    cells = xcheck.sweep("s.toml").cells
    assert [cell.name for cell in cells] == ["s/float-key", "s/float-key-2", "board"]
    assert cells[0].matrix != cells[1].matrix


def test_of_an_unknown_plug_in_only_numbers_and_switches_are_shown():
    made = Provenance(
        runtime="vendor",
        options={"host": "SECRET1", "cores": 2, "fast": True},
        details={"link": "connected to SECRET1"},
        lineage=({"stage": "export", "options": {"opset": 17, "script-args": "--token SECRET2"}},),
        command=("nightly.py", "--password", "SECRET3"),
    )
    shown = without_secrets(Experiment("0" * 32, "x", task="tensor", provenance=made)).provenance
    assert not SECRET.search(repr(shown))
    assert (shown.options["cores"], shown.options["fast"], shown.lineage[0]["options"]["opset"]) == (2, True, 17)
