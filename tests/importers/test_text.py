import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xcheck
from tests.importers.stored import frames, names, only_output, probabilities, reference, refused
from xcheck.importers.printed import PrintedNumbers

VALUES = probabilities().astype(np.float64).round(6)
BEST = np.argsort(-VALUES)[:, :2]
BARE = pd.DataFrame(VALUES, columns=[f"p{index}" for index in range(4)])
WIDE = BARE.assign(frame=names(6))[["frame", *BARE]]
LONG = pd.DataFrame(
    [(name, index, VALUES[row, index]) for index in (2, 0, 3, 1) for row, name in enumerate(names(6))],
    columns=["Image", "Class", "Probability"],
)
ROWS = list(zip(names(6), VALUES.tolist()))


def lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


TABLES = {
    "wide.csv": WIDE.to_csv(index=False),
    "indexed.csv": WIDE.to_csv(),
    "default.csv": pd.DataFrame(VALUES).to_csv(),
    "numbered-columns.csv": pd.DataFrame(VALUES).to_csv(index=False),
    "bare.csv": BARE.to_csv(index=False, header=False),
    "headed.csv": BARE.to_csv(index=False),
    "named.csv": WIDE.to_csv(index=False, header=False),
    "counted.csv": BARE.to_csv(header=False),
    "animals.csv": WIDE.set_axis(["photo", "cat", "dog", "cow", "hen"], axis=1).to_csv(index=False),
    "classes.csv": WIDE.rename(columns=lambda name: name.replace("p", "class_")).to_csv(index=False),
    "german.csv": "sep=;\nResults of Monday;;;;\n;;;;\n" + WIDE.to_csv(index=False, sep=";", decimal=","),
    "german-bare.csv": BARE.to_csv(index=False, header=False, sep=";", decimal=","),
    "quoted.csv": WIDE.to_csv(index=False, decimal=",", quoting=1),
    "tabs.txt": WIDE.to_csv(index=False, sep="\t"),
    "spaces.txt": BARE.to_csv(index=False, header=False, sep=" "),
    "stems.csv": WIDE.assign(frame=[f"C:\\data\\img\\{n}.jpg" for n in range(6)]).to_csv(index=False),
    "cells.csv": pd.DataFrame(ROWS, columns=["file", "scores"]).to_csv(index=False),
    "both.csv": WIDE.assign(prediction=BEST[:, 0], label=1, note="fine").to_csv(index=False),
    "extra.csv": WIDE.assign(celsius=41.5, note="two\nlines").to_csv(index=False) + "Total,1,2,1,2\n",
    "long.csv": LONG.to_csv(index=False),
    "long-label.csv": LONG.rename(columns={"Class": "label"}).to_csv(index=False),
    "long-output.csv": LONG.set_axis(["frame", "index", "value"], axis=1).assign(output="probs").to_csv(index=False),
    "melted.csv": WIDE.melt("frame", var_name="index").to_csv(index=False),
    "melted-default.csv": WIDE.melt("frame").to_csv(index=False),
    "wide.jsonl": WIDE.to_json(orient="records", lines=True),
    "long.jsonl": LONG.to_json(orient="records", lines=True),
    "vectors.jsonl": lines(VALUES.tolist()),
    "scores.jsonl": lines({"frame": name, "scores": row} for name, row in reversed(ROWS)),
    "output.jsonl": lines({"name": name, "output": row, "label": None} for name, row in ROWS),
    "outputs.jsonl": lines({"id": name, "outputs": {"probs": [row]}, "latency_ms": 2} for name, row in ROWS),
    "array.json": json.dumps([{"frame": name, "probs": row} for name, row in ROWS], indent=1),
    "matrix.json": json.dumps(VALUES.tolist()),
    "capture.log": "boot\n" + "".join(f"I/app: \x1b[32mm-results-{row}\x1b[0m\nm-ready\n" for _, row in ROWS),
}


@pytest.mark.parametrize("file", TABLES)
def test_every_spelling_of_a_table_gives_the_same_frames(file):
    reference(VALUES)
    encoding = ("utf-8", "utf-8-sig", "utf-16")[len(file) % 3]
    Path(file).write_text(TABLES[file], encoding=encoding, newline="\r\n")
    batch = frames(xcheck.import_results(file, like="ref"))
    assert dict(zip(batch.names, batch.outputs["probs"].tolist())) == dict(ROWS)


LISTS = {
    "ranked.csv": "frame,class_1,score_1,class_2,score_2\na,3,0.75,1,0.125\nb,0,0.5,2,0.25\n",
    "long.csv": "frame,rank,class,score\na,1,3,0.75\na,2,1,0.125\nb,1,0,0.5\nb,2,2,0.25\n",
    "lists.jsonl": lines(
        [
            {"frame": "a", "classes": [3, 1], "scores": [0.75, 0.125]},
            {"frame": "b", "classes": [0, 2], "scores": [0.5, 0.25]},
        ]
    ),
    "pairs.jsonl": lines(
        {"frame": f, "top_k": [{"class": c, "prob": p} for c, p in top]}
        for f, top in [("a", [(3, 0.75), (1, 0.125)]), ("b", [(0, 0.5), (2, 0.25)])]
    ),
}


@pytest.mark.parametrize("file", LISTS)
def test_best_classes_stay_lists(file):
    Path(file).write_text(LISTS[file])
    batch = frames(xcheck.import_results(file))
    assert (batch.names, batch.classes.tolist()) == (["a", "b"], [[3, 1], [0, 2]])
    assert batch.scores.tolist() == [[0.75, 0.125], [0.5, 0.25]]


@pytest.mark.parametrize("text", ["file,label,prediction\na,3,3\nb,1,0\n", "a,3\nb,0\n", "3\n0\n"])
def test_class_ids(text):
    Path("ids.csv").write_text(text)
    assert frames(xcheck.import_results("ids.csv")).classes.tolist() == [[3], [0]]


def test_published_anomaly_scores(shared):
    path = shared / "results/anomaly-scores/anomaly_score_ToyCar_id_01.csv"
    expected = pd.read_csv(path, header=None, converters={1: float})
    imported = xcheck.import_results(path)
    assert frames(imported).names == expected[0].tolist()
    np.testing.assert_array_equal(only_output(imported)[:, 0], expected[1])


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("t.csv", "frame,a,b\nx,1,2\ny,1\n", "line 3 holds an empty cell"),
        ("t.csv", "frame,a,b\nx,1,2\ny,1,2,3\n", "line 3 has 4 cells"),
        ("t.csv", "frame,a,b\nx,1,2\ny,1,oops\n", "line 3 holds 'oops'"),
        ("t.csv", "frame,a,b\nx,1,2\nx,1,2\n", "more than once"),
        ("t.csv", "frame,a,b\n", "no rows"),
        ("t.csv", "frame,index,value\nx,0,1\nx,1,1\ny,1,1\n", "no row for index 0 of frame y"),
        ("t.csv", "frame,index,value\nx,0,1\nx,0,2\n", "several rows"),
        ("t.jsonl", '{"scores": [1, 2]}\n{"scores": [1,', "line 2 is not valid JSON"),
        ("t.jsonl", '{"scores": [1, 2]}\n{"scores": [1]}', "line 2 holds 1 value"),
        ("t.log", "m-results-[0.1,0.9]\nm-results-[0.1,0.\n", "line 2 has a result that is cut"),
        ("t.log", "m-results-[0.1,0.9]\nm-results-[0.1]\n", "line 2 holds 1 value"),
        ("t.json", '{"frame": "a", "x": [[{}]]}', "no column of scores"),
        ("t.json", '{"x": [[{}]]}', "is unknown"),
        ("t.log", "nothing here\n", "-o pattern"),
    ],
)
def test_bad_text_is_named(cli, file, text, cause):
    Path(file).write_text(text)
    assert cause in refused(cli, file)


PATTERN = r"pattern=out (?P<frame>\d+): (?P<values>.*)"


def capture(*numbers):
    Path("uart.txt").write_text("".join(f"out {n}: {' '.join(f'{v:.2f}' for v in VALUES[n])}\n" for n in numbers))


def test_lost_and_repeated_lines_are_reported(cli):
    capture(0, 1, 3, 4)
    assert "lacks the line of frame 2" in refused(cli, "uart.txt", "-o", PATTERN)
    capture(0, 1, 1, 2)
    outcome = cli("import", "uart.txt", "-o", PATTERN, "--format", "json")
    assert "repeated lines for frame 1" in outcome.err and outcome.json["frames"] == 3
    Path("uart.txt").write_text("out 0: 1 2\nout 0: 1 3\n")
    assert "lines 1 and 2, and they disagree" in refused(cli, "uart.txt", "-o", PATTERN)


def test_tolerances_widen_by_half_of_the_last_digit(cli):
    reference(VALUES)
    capture(*range(6))
    cli("import", "uart.txt", "-o", PATTERN, "--like", "ref", "--name", "board")
    assert xcheck.show("board").outputs[0].print_error == pytest.approx(0.005)
    cli("compare", "ref", "board", "--delta", "0.0001")


def test_printed_integers_take_the_quantization_of_the_reference():
    values = np.int8(VALUES * 255 - 128)
    reference(values, scale=1 / 256, zero_point=-128)
    Path("uart.txt").write_text("".join(f"m-results-{row}\n" for row in values.tolist()))
    assert xcheck.import_results("uart.txt", like="ref").outputs == xcheck.show("ref").outputs


def errors(words):
    printed = PrintedNumbers()
    printed.parse(words, "")
    return printed.errors()


@pytest.mark.parametrize(
    ("text", "absolute", "relative"),
    [
        ("0.5000 0.1234 12.0000", 5e-5, 0),
        ("0.5 0.1234 0 1.0", 5e-5, 0),
        ("0.5 0.987654 1.23457e-05", 5e-11, 5e-6),
        ("1.50e+02 2.25e-01", 5e-4, 5e-3),
        ("0.5 0.25 0.75", 0, 0),
        ("3 -128", 0, 0),
    ],
)
def test_print_errors(text, absolute, relative):
    assert errors(text.split()) == pytest.approx((absolute, relative))


@given(st.integers(0, 999), st.sampled_from(["{:.3f}", "{:g}", "{:.3g}", "{:.4e}", "round"]), st.integers(-2, 3))
def test_print_errors_cover_the_truth(seed, style, magnitude):
    values = np.random.default_rng(seed).standard_normal(200) * 10.0**magnitude
    words = [repr(round(value, 4)) if style == "round" else style.format(value) for value in values.tolist()]
    absolute, relative = errors(words)
    printed = np.array(words, float)
    assert np.all(abs(printed - values) <= (absolute + relative * abs(printed)) * (1 + 1e-6))


def test_decimal_commas_in_a_capture():
    Path("uart.log").write_text("m-results-[0,25; 0,75]\nm-results-[0,50; 0,50]\n")
    assert only_output(xcheck.import_results("uart.log")).tolist() == [[0.25, 0.75], [0.5, 0.5]]


def table(header, rows):
    return "\n".join(",".join(map(str, row)) for row in [*filter(None, [header]), *rows])


HANDMADE = {
    "percent.csv": table(["file", *BARE], ([name, *(f"{100 * v:.4f}%" for v in row)] for name, row in ROWS)),
    "foreign.csv": table(["Bild", 0, 1, 2, 3], ([name, *row] for name, row in ROWS)),
    "from-one.csv": table(["frame", 1, 2, 3, 4], ([name, *row] for name, row in ROWS)),
    "bare-long.csv": table(None, ([name, *pair] for name, row in ROWS for pair in enumerate(row))),
    "prediction.jsonl": lines({"frame": name, "prediction": row} for name, row in ROWS),
    "by-class.jsonl": lines({"frame": name, "scores": dict(zip("abcd", row))} for name, row in ROWS),
    "extras.jsonl": lines({"frame": name, "scores": row, "ok": True, "seq": 7} for name, row in ROWS),
    "named-idx.jsonl": lines({"frame": name, "outputs": {"idx": row}} for name, row in ROWS),
    "by-frame.json": json.dumps(dict(ROWS)),
    "indented.json": json.dumps(dict(ROWS), indent=2),
}


@pytest.mark.parametrize("file", HANDMADE)
def test_tables_as_scripts_and_spreadsheets_write_them(file):
    reference(VALUES)
    Path(file).write_text(HANDMADE[file])
    imported = xcheck.import_results(file, like="ref")
    assert frames(imported).names == names(6)
    np.testing.assert_allclose(only_output(imported), VALUES, atol=1e-9)


def test_best_classes_as_pairs():
    Path("top.jsonl").write_text(lines([{"frame": "a", "topk": [[3, 0.75], [1, 0.25]]}]))
    stored = frames(xcheck.import_results("top.jsonl"))
    assert (stored.classes.tolist(), stored.scores.tolist()) == ([[3, 1]], [[0.75, 0.25]])


def test_a_column_that_counts_from_one_is_no_score(cli):
    reference(VALUES)
    Path("out.csv").write_text(table(None, ([number, *row] for number, row in enumerate(VALUES, 1))))
    assert "-o first=1" in refused(cli, "out.csv", "--like", "ref")


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1.1, "fail")])
def test_a_capture_of_whole_numbers_is_good_to_half_a_unit(shift, verdict):
    reference(VALUES * 100, task="tensor")
    printed = (",".join(f"{value:.0f}" for value in row) for row in VALUES * 100 + shift)
    Path("uart.log").write_text("".join(f"out: {row}\n" for row in printed))
    imported = xcheck.import_results("uart.log", like="ref", options={"pattern": "out: (?<values>.*)"})
    assert xcheck.compare("ref", imported).verdict == verdict


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ('a,"1,234.5",3\nb,"2,234,567.5","1,003"', [[1234.5, 3], [2234567.5, 1003]]),
        ("a;1.234,5;0,25\nb;-2\xa0234,5;1,003", [[1234.5, 0.25], [-2234.5, 1.003]]),
        ("a;1'234.5;1 234.5\nb;2;3", [[1234.5, 1234.5], [2, 3]]),
    ],
)
def test_groups_of_digits_are_one_number(rows, values):
    Path("t.csv").write_text("frame,v0,v1\n".replace(",", rows[1]) + rows, "utf-8")
    assert only_output(xcheck.import_results("t.csv", task="tensor")).tolist() == values


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('a,"1,003",3\nb,2,4', "line 2 holds '1,003'"),
        ('a,"0,5",3\nb,1.003,4', "line 3 holds '1.003'"),
        ("a,1.5,3\nb,(2.5),4", "line 3 holds '(2.5)'"),
    ],
)
def test_a_cell_that_could_be_two_numbers_is_refused(cli, store, rows, cause):
    store("other", np.eye(2))
    Path("t.csv").write_text(f"frame,v0,v1\n{rows}")
    assert cause in refused(cli, "t.csv")


def test_class_ids_in_one_cell_are_no_groups_of_digits():
    Path("t.csv").write_text('frame,classes\na,"65,970,230"\nb,"1,200,300"')
    assert frames(xcheck.import_results("t.csv")).classes.tolist() == [[65, 970, 230], [1, 200, 300]]


def test_latencies_keep_their_units():
    Path("t.csv").write_text("frame,prediction,latency\na,1,12.5 ms\nb,0,500us\nc,0,2 s")
    assert list(frames(xcheck.import_results("t.csv")).latencies_ms) == [12.5, 0.5, 2000]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("summary.csv", "experiment,network,core_clock,sram_used\ndefault,resnet,500000000,50.6\n"),
        ("layers.csv", "Name,Target,Op Cycles,MAC Count\nconv,NPU,14752,442368\nrelu,NPU,0,0\n"),
        ("history.csv", "epoch,loss,accuracy\n1,2.3,0.1\n2,1.9,0.3\n"),
        ("history.jsonl", '{"epoch": 1, "loss": 2.3}\n{"epoch": 2, "loss": 1.9}\n'),
    ],
)
def test_a_table_of_something_else_needs_its_format_named(cli, store, file, content):
    store("other", np.eye(2))
    Path(file).write_text(content)
    assert "is unknown: it is a table" in refused(cli, file)
    assert xcheck.import_results(file, from_format=file.partition(".")[2]).status == "complete"


def test_coco_results_are_refused_by_name(cli):
    Path("r.json").write_text('[{"image_id": 1, "category_id": 3, "bbox": [1, 2, 3, 4], "score": 0.9}]')
    assert "COCO results" in cli("import", "r.json", status=2).err


@pytest.mark.parametrize(("shape", "count"), [((2, 6), 12), ((0, 6), 0)])
def test_trtexec_gives_the_final_shape_of_a_dynamic_output(shape, count):
    remark = f"Final shape is {shape[0]}x6 reported by the output allocator.\n"
    values = ", ".join(map(str, range(count)))
    Path("o.json").write_text(f'[{{ "name" : "dets"\n, "dimensions" : "-1x6"\n, "values" : [ {remark}{values} ]\n}}]')
    (found,) = only_output(xcheck.import_results("o.json"))
    assert np.array_equal(found, np.arange(count).reshape(shape))
