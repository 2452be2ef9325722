"""Every report, in real Chromium."""

import json
import subprocess
from pathlib import Path

import pytest

import xcheck
from tests.reports.html import specimens
from xcheck.reports.words import printable

PAGES = (
    *("compare", "baseline", "pass", "detection", "segmentation", "tensors", "hostile"),
    *("explain", "layers", "profile", "profiles", "sweep", "list"),
)
_HOST = "<!doctype html><link rel=icon href=data:,><h1 class=outside>a</h1><table><tr><th class=outside>b</table>"


@pytest.fixture(scope="module")
def browsed(toolchain, tmp_path_factory):
    """The results, and what the browser saw of each."""
    command = [toolchain("browser"), Path(__file__).with_name("browse.py"), toolchain("browser", program="chromium")]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reports"))
        patch.setenv("XCHECK_REPO", str(Path("xcheck.db").absolute()))
        results = specimens.everything()
        pages = {name: xcheck.render(result, "html") for name, result in results.items()}
        pages |= {"host": _HOST + "<p class=xcheck>", "notebook": _HOST + results["compare"]._repr_html_()}
        for name, page in pages.items():
            Path(f"{name}.html").write_text(page)
        finished = subprocess.run([*command, *(f"{name}.html" for name in pages)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return results, json.loads(finished.stdout)


@pytest.mark.parametrize("name", [*PAGES, "notebook"])
def test_a_page_opens_offline_and_fits_a_phone(browsed, name):
    seen = browsed[1][name]
    assert seen["problems"] == []
    assert [Path(url).name for url in seen["requests"]] == [f"{name}.html"]
    assert all(seen["images"])
    assert seen["narrow_width"] <= 360
    assert seen["light"][:2] == seen["print"][:2] != seen["dark"][:2]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("compare", ["FAIL", "threshold 0.01", "Gates"]),
        ("baseline", ["channel-order (confirmed)", "its range", "Accuracy by class", "the worst 6 of 96"]),
        ("pass", ["PASS"]),
        ("explain", ["channel-order", "What was tried"]),
        ("layers", ["first bad: CONV_2D", "Error by layer"]),
        ("profile", ["Time per op", "XNNPACK"]),
        ("profiles", ["Time, side by side", "CPU to XNNPACK"]),
        ("sweep", ["Accuracy against latency", "float.tflite (pass)"]),
        ("hostile", [printable(specimens.MARKUP)]),
    ],
)
def test_a_page_shows_its_findings(browsed, name, words):
    assert [word for word in words if word not in browsed[1][name]["text"]] == []


@pytest.mark.parametrize("name", ["compare", "detection", "segmentation", "tensors"])
def test_filters_search_and_sorting(browsed, name):
    frames, shown = browsed[0][name].flagged, browsed[1][name]["shown"]
    names = [frame.frame for frame in frames]
    assert shown["all"] == shown["kind="] == shown["sort=rank"] == names
    assert shown["sort=name"] == sorted(names)
    if all(frame.distance is not None for frame in frames):
        assert shown["sort=distance"] == [frame.frame for frame in sorted(frames, key=lambda frame: -frame.distance)]
    for kind in {kind for frame in frames for kind in frame.kinds}:
        assert shown[f"kind={kind}"] == [frame.frame for frame in frames if kind in frame.kinds]
    found = [frame.frame for frame in frames if names[-1][-8:] in " ".join([frame.frame, *frame.lines])]
    assert shown["search"] == found


def test_the_class_filter_finds_labels_first_classes_and_boxes(browsed):
    frames, shown = browsed[0]["compare"].flagged, browsed[1]["compare"]["shown"]
    names = [key.removeprefix("class=") for key in shown if key.startswith("class=") and key != "class="]
    assert len(names) == 3
    for name in names:
        expected = [frame.frame for frame in frames if name in (frame.label_name, frame.a[0].name, frame.b[0].name)]
        assert shown[f"class={name}"] == expected
    assert browsed[1]["detection"]["shown"]["class=class 3"] == ["2.png"]


def test_a_notebook_keeps_its_own_styles(browsed):
    assert browsed[1]["notebook"]["outside"] == browsed[1]["host"]["outside"] != []
    assert "shown" not in browsed[1]["notebook"]
