import base64
import dataclasses
import html
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import xcheck
from tests.reports.html import specimens
from xcheck.reports.words import printable


def pictures(page):
    found = re.findall(r'<img src="data:image/\w+;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB")) for text in found]


@pytest.fixture
def bgr():
    specimens.classifiers(48)
    return xcheck.compare("reference", "bgr", show=3)


def test_the_verdict_gates_cause_and_settings_come_first(cli, bgr):
    page = cli("compare", "reference", "bgr", "--format", "html", "--show", 3, status=1).out.partition("<body>")[2]
    order = ["FAIL", "Gates", "channel-order", "unit,channels=bgr", "Distance per frame", "the worst 3 of 48"]
    assert [page.index(words) for words in order] == sorted(page.index(words) for words in order)
    for frame, picture in zip(bgr.flagged, pictures(page), strict=True):
        original = Image.open(Path("images", frame.frame)).resize(picture.shape[:2], Image.Resampling.BILINEAR)
        assert np.array_equal(picture, original)


def test_moved_and_changed_images_are_said_and_not_shown(bgr):
    Path("images").rename("moved")
    page = xcheck.render(bgr, "html")
    assert "no thumbnails: the inputs have moved" in page
    assert (len(pictures(page)), page.count("<article")) == (0, 3)
    shutil.copy(Path("moved", bgr.flagged[1].frame), Path("moved", bgr.flagged[0].frame))
    page = xcheck.render(xcheck.compare("reference", "bgr", show=3, data="moved"), "html")
    assert f"{bgr.flagged[0].frame} in {Path.cwd() / 'moved'} has changed" in page
    assert len(pictures(page)) == 2


def test_a_report_needs_no_repo(store, repo):
    store("a", [[0.9, 0.1], [0.2, 0.8]]), store("b", [[0.1, 0.9], [0.2, 0.8]])
    result = xcheck.compare("a", "b")
    repo.unlink()
    assert "Showing 1 of 1 flagged frame." in xcheck.render(result, "html")


def test_stored_outputs_alone_can_give_the_cause(store):
    scores = np.random.default_rng(0).dirichlet(np.full(10, 0.2), 200).astype(np.float32)
    store("a", scores), store("b", np.roll(scores, 1, axis=1))
    assert "class-offset (confirmed)" in xcheck.render(xcheck.compare("a", "b", show=1), "html")


def test_no_hook_runs(models, drawings):
    Path("hook.py").write_text(
        "import numpy, pathlib, PIL.Image\npathlib.Path('loaded').touch()\n"
        "def load(path): return numpy.float32(PIL.Image.open(path).resize((32, 32)))[..., ::-1] / 255\n"
    )
    xcheck.run(models["float.tflite"], drawings, preprocess="hook.py:load", limit=12, name="a")
    xcheck.run(models["float.tflite"], drawings, preprocess="unit", limit=12, name="b")
    Path("loaded").unlink()
    assert len(pictures(xcheck.render(xcheck.compare("a", "b", show=2), "html"))) == 2
    assert not Path("loaded").exists()


def test_rows_of_an_array_have_thumbnails(models):
    frames = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    np.save("frames.npy", frames)
    for name, preprocess in (("a", "unit"), ("b", "inception")):
        xcheck.run(models["float.onnx"], "frames.npy", preprocess=preprocess, name=name)
    result = xcheck.compare("a", "b", delta=0)
    assert np.array_equal(pictures(result._repr_html_()), frames[[int(frame.frame) for frame in result.flagged]])


def test_boxes_lie_where_the_model_put_them():
    page = xcheck.render(specimens.detection(), "html")
    box = '<svg x="55.00%" y="10.00%" width="40.00%" height="50.00%" class="changed">'  # 110,10,190,60 of 200 x 100
    assert page.count(box) == 1
    assert "missed: class 2 0.70" in page


def test_a_segmentation_map_is_white_where_classes_differ(store):
    a = np.zeros((2, 12, 20), np.int32)
    a[:, :6], a[1, 8] = 1, 2
    b = a.copy()
    b[1, 2:5, 10:] = 2
    store("a", a, task="segmentation"), store("b", b, task="segmentation")
    differences, map_a, map_b = pictures(xcheck.render(xcheck.compare("a", "b"), "html"))
    assert np.array_equal(differences.all(axis=2), a[1] != b[1])
    assert np.array_equal((map_a != map_b).any(axis=2), a[1] != b[1])


def test_a_tensor_map_shows_one_wrong_element_among_many(store):
    a = np.random.default_rng(0).normal(size=(2, 3, 480, 320)).astype(np.float32)
    b = a.copy()
    b[1, 2, 301, 31] += 2
    store("a", a), store("b", b)
    page = xcheck.render(xcheck.compare("a", "b"), "html")
    (picture,) = pictures(page)
    assert np.argwhere(picture.any(axis=2)).tolist() == [[100, 10]]
    assert "axis 1 down and 2 across: black is 0, white is 2" in page


@pytest.mark.parametrize("format", ["html", "notebook"])
def test_names_stay_text(format):
    page = xcheck.render(specimens.hostile(), format)
    assert page.isascii()
    assert not re.search("<img|<!--|\x1b|<script>alert", page)
    assert page.count("<script") == (format == "html")
    assert html.unescape(page).count(printable(specimens.MARKUP)) >= 3


def test_a_report_stays_under_5_mb_and_counts_its_frames(store):
    store("a", [[0.9, 0.1], [0.2, 0.8]]), store("b", [[0.1, 0.9], [0.2, 0.8]])
    result = xcheck.compare("a", "b")
    frame = dataclasses.replace(result.flagged[0], frame="\u00e9<" * 5000)
    result = dataclasses.replace(result, flagged=(frame,) * 50_000, frames=result.frames | {"flagged": 50_000})
    page = xcheck.render(result, "html")
    assert 4e6 < len(page.encode()) < 5e6
    assert f"the worst {page.count('<article')} of 50,000 flagged frames" in page


def test_any_result_has_a_page_and_a_notebook_form(store):
    experiment = store("only", [[0.9, 0.1]])
    assert "only: complete, 1 frame" in xcheck.render(experiment, "html")
    assert xcheck.list()._repr_html_().startswith('<div class="xcheck')
