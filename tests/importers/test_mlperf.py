import json
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.importers.stored import frames, only_output, probabilities, reference, refused

LOG = "mlperf_log_accuracy.json"


def write_log(entries, **layout):
    items = [
        {"seq_id": n, "qsl_idx": int(i), "data": np.asarray(v).tobytes().hex().upper()}
        for n, (i, v) in enumerate(entries)
    ]
    Path(LOG).write_text(json.dumps(items, **layout))


@pytest.mark.slow
def test_the_published_table(shared):
    labels = shared / "inputs/labels/imagenet_val_map.txt"
    table = {"tflite": (35_838, 0), "armnn": (35_838, 0), "qualcomm": (35_219, 5_549), "nvidia": (35_407, 10_152)}
    for name, (correct, differing) in table.items():
        imported = xcheck.import_results(shared / "results/mlperf" / name, labels=labels, name=name)
        assert (imported.frames, imported.tally.top1_hits) == (50_000, correct)
        assert xcheck.compare("tflite", name).frames["top1"] == differing


def test_a_sampled_log_holds_each_sample_once(shared):
    imported = xcheck.import_results(shared / "results/mlperf/audit-sampled" / LOG)
    assert (imported.frames, imported.provenance.details["entries"]) == (862, 1_792)


@pytest.mark.parametrize("kind", ["empty", "truncated"])
def test_logs_without_results_are_refused(cli, shared, kind):
    assert f"is {kind}" in refused(cli, shared / "results/mlperf" / kind / LOG)


def test_detections_become_rows_of_boxes(shared):
    path = shared / "results/mlperf/detection" / LOG
    entry, imported = json.loads(path.read_text())[0], xcheck.import_results(path)
    _, top, left, bottom, right, score, category = np.frombuffer(bytes.fromhex(entry["data"]), "<f4").reshape(-1, 7).T
    batch = frames(imported)
    assert imported.task == "detection"
    boxes = batch.outputs["detections"][batch.names.index(str(entry["qsl_idx"]))]
    np.testing.assert_array_equal(boxes, np.stack([left, top, right, bottom, score, category], axis=1))


@pytest.mark.parametrize("width", [4, 300])
@pytest.mark.parametrize("layout", [{}, {"indent": 2, "sort_keys": True}])
def test_shuffled_vectors_are_put_in_order(width, layout):
    values = probabilities(9, width)
    write_log([(index, values[index]) for index in (4, 8, 0, 2, 4, 1, 3, 7, 6, 5)], **layout)
    np.testing.assert_array_equal(only_output(xcheck.import_results(LOG)), values)


def test_two_integers_are_an_id_and_junk_unless_told(cli):
    write_log([(0, np.int32([7, -559038737])), (1, np.int32([3, 12345678])), (0, np.int32([7, 99]))])
    assert "junk" in cli("import", LOG, "--name", "ids").err
    assert frames("ids").classes.tolist() == [[7], [3]]
    cli("import", LOG, "--name", "pairs", "-o", "dtype=int32", "-o", "payload=vector", "-o", "repeats=first")
    assert only_output("pairs").tolist() == [[7, -559038737], [3, 12345678]]


@pytest.mark.parametrize(
    "payloads", [np.float64([3, 9]), np.int8([[-128, 5, 90, 3], [1, 2, 3, 4]]), np.float32([[3, -1, 2]])]
)
def test_an_ambiguous_dtype_is_asked_for(cli, payloads):
    write_log(enumerate(payloads))
    assert "-o dtype" in refused(cli, LOG)


def test_the_reference_gives_dtype_and_quantization():
    values = np.int8([[-128, 127], [100, -100]])
    reference(values, scale=1 / 256, zero_point=-128)
    write_log(enumerate(values))
    assert xcheck.compare("ref", xcheck.import_results(LOG, like="ref")).verdict == "pass"


def test_repeats_that_disagree(cli):
    write_log([(0, np.int32(5)), (17, np.int32(6)), (17, np.int32(8))])
    assert "disagree: qsl_idx 17" in refused(cli, LOG)
    assert frames(xcheck.import_results(LOG, options={"repeats": "first"})).classes.tolist() == [[5], [6]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-2000], "truncated"),
        (lambda text: text[:-1], "truncated"),
        (lambda text: text[:-11] + text[-3:], "qsl_idx 2 has a payload of the wrong length"),
        (lambda text: text[:-5] + "ZZ" + text[-3:], "qsl_idx 2 is not whole bytes of hex"),
        (lambda text: text.replace('"qsl_idx": 1', '"qsl_idx": -1'), "lacks a qsl_idx"),
    ],
)
def test_damaged_logs_of_long_vectors(cli, damage, cause):
    write_log(enumerate(probabilities(3, 300)))
    Path(LOG).write_text(damage(Path(LOG).read_text()))
    assert cause in refused(cli, LOG, "-o", "dtype=float32")


def test_a_sampled_log_as_the_reference():
    write_log([(40, np.int32(5)), (7, np.int32(6))])
    assert frames(xcheck.import_results(LOG, like=xcheck.import_results(LOG))).names == ["7", "40"]


@pytest.mark.parametrize(("dtype", "junk"), [("float32", 4), ("int32", 8), ("int64", 3)])
def test_an_id_before_junk_of_any_length(cli, dtype, junk):
    reference(values := probabilities(6, 10))
    random, best = np.random.default_rng(0), values.argmax(axis=1)
    write_log((n, np.frombuffer(best[n].astype(dtype).tobytes() + random.bytes(junk), np.uint8)) for n in range(6))
    assert f"{junk} bytes of junk" in cli("import", LOG, "--like", "ref", "-o", f"dtype={dtype}", "--name", "b").err
    assert frames("b").classes[:, 0].tolist() == best.tolist()


@pytest.mark.parametrize(("stored", "given"), [("float32", "int32"), ("int32", "float32")])
def test_ids_read_as_the_wrong_type_are_refused(cli, stored, given):
    write_log(enumerate(np.arange(6, dtype=stored)))
    assert f"Use -o dtype={stored}" in refused(cli, LOG, "-o", f"dtype={given}")


def test_an_empty_log_under_any_name(cli):
    Path("log.json").write_text("[\n]\n")
    assert "is empty" in refused(cli, "log.json")
