import csv
import dataclasses
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xcheck
from tests.importers.stored import frames, probabilities, reference, refused
from xcheck.store.repo import Repo

FORMATS = pytest.mark.parametrize("file", ["out.csv", "out.json"])
NAMES = ["=1+1", "'=a", 'a,"b"', "line\r\nbreak", " é😀 ", "007"]


def everything(experiment):
    batch, found = frames(experiment), xcheck.show(experiment)
    with Repo() as store:
        ranked = [store.reader(found).column("state")] if found.ranking else []
        ranked += [store.reader(found).column("log_total")] if batch.scores is not None else []
    outputs = {
        name: [(v.dtype, v.shape, v.tobytes()) for v in map(np.asarray, values)]
        for name, values in batch.outputs.items()
    }
    made = dataclasses.replace(found.provenance, imported_from=None, import_format=None, classes=None, details={})
    record = dataclasses.asdict(dataclasses.replace(found, id="", name="", series="", created="", provenance=made))
    return record, dataclasses.asdict(dataclasses.replace(batch, outputs={})), outputs, ranked


def assert_round_trip(experiment, file):
    xcheck.export(experiment, output=file)
    np.testing.assert_equal(everything(xcheck.import_results(file)), everything(experiment))


@FORMATS
@pytest.mark.parametrize("keep", ["full", "top-k"])
def test_a_quantized_run(models, drawings, file, keep):
    ran = xcheck.run(models["int8.tflite"], data=drawings, preprocess="unit", limit=8, keep=keep, top_k=3, tags="a,b")
    assert_round_trip(ran, file)


@FORMATS
@pytest.mark.parametrize("keep", ["full", "top-k"])
def test_logits_under_awkward_names(file, keep):
    logits = np.random.default_rng(0).standard_normal((6, 40)).astype(np.float32) * 5
    logits[0, 0], logits[1, 1], logits[2, 2] = np.nan, np.inf, -np.inf
    Path("classes.txt").write_text("".join(f"@{'n' * 900}{index}\n" for index in range(39)))
    with xcheck.record(scores="logits", keep=keep, class_offset=1, classes="classes.txt") as recorder:
        for name, row in zip(NAMES, logits):
            recorder.log(name, {"=y": row}, label=int(row.argmax()) or None, latency_ms=0.1, source=row)
    assert_round_trip(recorder.experiment, file)


@FORMATS
def test_tensors_of_every_kind(file):
    outputs = {
        "boxes": [np.full((n, 4), 1 / 3, np.float16) for n in range(3)],
        "frame": np.int64([[2**62 + 1], [0], [-1]]),
        "mask": np.arange(12).reshape(3, 2, 2) % 2 == 0,
        "wide": np.random.default_rng(0).standard_normal((3, 16_001)),
        "scalar": np.float32([-0.0, 1e-45, 3e38]),
    }
    assert_round_trip(reference(outputs, task="tensor"), file)


@FORMATS
@pytest.mark.parametrize("text", ["file,prediction\na,3\nb,0\n", "frame,class,score\na,3,0.7\na,1,0.1\nb,0,0.5\n"])
def test_lists_of_classes(file, text):
    Path("lists.csv").write_text(text)
    assert_round_trip(xcheck.import_results("lists.csv"), file)


def test_csv_is_a_row_per_frame_without_formulas(cli):
    values = probabilities()
    with xcheck.record("a") as recorder:
        for name, row in zip(NAMES, values):
            recorder.log(name, row)
    text = cli("export", "a").out
    table = pd.read_csv(io.StringIO(text))
    assert table["class_1"].tolist() == values.argmax(1).tolist()
    np.testing.assert_array_equal(table.filter(like="output[").astype("float32"), values)
    assert not any(cell.startswith(("=", "+", "@")) for row in csv.reader(io.StringIO(text)) for cell in row)
    assert [frame["frame"] for frame in cli("export", "a", "--format", "json").json["frames"]] == NAMES


def test_a_csv_that_a_spreadsheet_sorted_and_saved():
    xcheck.export(reference(probabilities()), output="out.csv")
    pd.read_csv("out.csv")[::-1].to_csv("saved.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    np.testing.assert_array_equal(frames(xcheck.import_results("saved.csv")).outputs["probs"], probabilities()[::-1])


@FORMATS
@pytest.mark.parametrize("cut", [lambda text: text[:-9], lambda text: text[: text.rindex("\n", 0, -5)]])
def test_a_cut_export_is_refused(cli, file, cut):
    xcheck.export(reference(probabilities()), output=file)
    Path(file).write_text(cut(Path(file).read_text()))
    assert "truncated" in refused(cli, file)


def test_an_unfinished_run_stays_unfinished():
    with pytest.raises(KeyError), xcheck.record("a") as recorder:
        recorder.log("x", probabilities()[0])
        raise KeyError
    xcheck.export("a", output="out.json")
    assert xcheck.import_results("out.json").status == "failed"


def test_code_does_not_travel(cli, models, drawings):
    xcheck.export(xcheck.run(models["float.onnx"], data=drawings, preprocess="unit", limit=2), output="out.json")
    Path("hook.py").write_text("open('ran', 'w')\ndef hook(x): return x")
    document = json.loads(Path("out.json").read_text())
    document["experiment"]["provenance"] |= dict.fromkeys(("preprocess", "postprocess"), f"{Path.cwd()}/hook.py:hook")
    document["experiment"]["provenance"]["python"] = "/bin/false"
    Path("out.json").write_text(json.dumps(document))
    assert "names code" in cli("import", "out.json", "--name", "foreign").err
    made = xcheck.show("foreign").provenance
    assert (made.preprocess, made.postprocess, made.python, made.model) == (None,) * 4
    assert "Give the --preprocess" in cli("run", models["float.onnx"], "--like", "foreign", status=2).err
    cli("run", models["float.onnx"], "--like", "foreign", "--preprocess", "unit")
    cli("inputs", "foreign", "folder", status=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "change", [{"top_k": "five"}, {"outputs": [{"name": "y", "dtype": "O", "shape": []}]}, {"tags": [1]}]
)
def test_a_damaged_description_is_refused(cli, change):
    xcheck.export(reference(probabilities()), output="out.json")
    document = json.loads(Path("out.json").read_text())
    document["experiment"] |= change
    Path("out.json").write_text(json.dumps(document))
    assert "damaged" in refused(cli, "out.json")


def flaky(keep, changes=True):
    """Right in its first repeat, and reversed in the later ones."""
    np.save("data.npy", probabilities())
    Path("model.bin").touch()
    Path("device.py").write_text(
        "import os, sys, numpy as np\n"
        "step = -1 if os.path.exists('warm') and sys.argv[3] == 'True' else 1\n"
        "open('warm', 'w')\n"
        "for n, line in enumerate(open(sys.argv[1]).read().splitlines()):\n"
        "    os.makedirs(f'{sys.argv[2]}/Result_{n}')\n"
        "    np.fromfile(line, 'f4')[::step].tofile(f'{sys.argv[2]}/Result_{n}/y.raw')\n"
    )
    shape = f"float32,1x{probabilities().shape[1]}"
    options = {"command": f"{sys.executable} device.py {{input_list}} {{output_dir}} {changes}"}
    options |= {"inputs": f"x={shape}", "outputs": f"y={shape}"}
    xcheck.import_results("data.npy", name="good")
    return xcheck.run("model.bin", "data.npy", options=options, repeat=3, keep=keep, name="flaky")


@FORMATS
@pytest.mark.parametrize(("keep", "changes"), [("full", True), ("top-k", True), ("full", False)])
def test_repeats_travel(file, keep, changes):
    xcheck.export(flaky(keep, changes), output=file)
    back = xcheck.import_results(file)
    assert (back.repeats, back.frames, back.unstable_frames) == (3, 6, 6 * changes)
    before, after = xcheck.compare("good", "flaky"), xcheck.compare("good", back)
    assert (after.verdict, after.frames) == ("fail" if changes else "pass", before.frames)


def test_an_export_that_lost_its_repeats_is_refused(cli):
    xcheck.export(flaky("full"), output="out.csv")
    pd.read_csv("out.csv").query("repeat == 1").to_csv("first.csv", index=False)
    assert "truncated" in refused(cli, "first.csv")


def test_no_escape_code_reaches_a_terminal_through_csv(cli):
    names = ["\x1b[31ma", "\x9b2J", "b\\u001b", "\\\x1b", "C:\\users\\c"]
    for side, rows in (("a", probabilities()), ("b", probabilities()[:, ::-1])):
        with xcheck.record(side, tags="\x1b]0;x\x07") as recorder:
            for name, row in zip(names, rows):
                recorder.log(name, {"\x1by": row})
    printed = [cli(*words, "--format", "csv", status=None).out for words in (["list"], ["compare", "a", "b"])]
    text = cli("export", "a").out
    assert all("\\u001b" in each and not set(each) & set("\x1b\x9b\x07") for each in (text, *printed))
    assert "C:\\users\\c," in text
    Path("piped.csv").write_text(text)
    np.testing.assert_equal(everything(xcheck.import_results("piped.csv")), everything("a"))


@FORMATS
def test_a_port_keeps_its_reference(models, drawings, file):
    first = xcheck.run(models["float.onnx"], data=drawings, preprocess="unit", limit=4)
    port = xcheck.run(models["int8.tflite"], like=first)
    assert port.provenance.reference_id == first.id
    assert_round_trip(port, file)
