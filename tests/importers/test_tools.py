import base64
import json
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.importers.stored import frames, only_output, probabilities, reference, refused


def test_onnx_test_data_against_a_run(shared):
    folder = shared / "models/mnist"
    ran = xcheck.run(folder / "model.onnx", data=folder, task="tensor")
    for like in (ran, None):
        imported = xcheck.import_results(folder, like=like, task="tensor")
        assert imported.outputs == ran.outputs
        assert xcheck.compare(ran, imported, atol=1e-3).verdict == "pass"


def test_polygraphy_against_a_run(shared):
    results = shared / "results/polygraphy"
    listed = [str(shared / "inputs/cifar10/images" / name) for name in (results / "frames.txt").read_text().split()]
    Path("frames.txt").write_text("\n".join(listed))
    ran = xcheck.run(shared / "models/resnet8/float.onnx", data="frames.txt", preprocess="raw")
    imported = xcheck.import_results(results / "resnet8_float.outputs.json", like=ran)
    np.testing.assert_allclose(only_output(imported), only_output(ran), atol=1e-4)
    assert imported.latency_ms.p50 > 0


def test_an_older_polygraphy_file(shared):
    imported = xcheck.import_results(shared / "results/polygraphy/2023-output.json")
    assert frames(imported).outputs["A-V-14-ArgMax"].tolist() == [[8, 8, 0, 8]]
    assert imported.latency_ms.p50 == pytest.approx(7.6358, abs=1e-3)


def saved_outputs(*runners):
    np.save("one.npy", np.float32([[0.25, 0.75]]))
    array = {"array": base64.b64encode(Path("one.npy").read_bytes()).decode()}
    lst = [[name, [{"outputs": {"y": {"values": values or array}}}] * count] for name, count, values in runners]
    Path("saved.json").write_text(json.dumps({"lst": lst, "polygraphy_class": "RunResults"}))


def test_one_of_several_runners_must_be_chosen(cli):
    saved_outputs(("trt-runner", 1, None), ("onnxrt-runner", 2, None))
    assert "0 (trt-runner), 1 (onnxrt-runner)" in refused(cli, "saved.json")
    assert [xcheck.import_results("saved.json", options={"runner": r}).frames for r in (0, "onnxrt")] == [1, 2]


def test_torch_tensors_are_pickles(cli):
    saved_outputs(("pytorch", 1, {"tensor": "gAI="}))
    assert "pickle" in refused(cli, "saved.json")


def export_output(path, values):
    printed = ", ".join(f"{value:g}" for value in values)
    Path(path).write_text(
        f'[\n  {{ "name" : "probs"\n  , "dimensions" : "1x4"\n  , "values" : [ {printed} ]\n  }}\n]\n'
    )


def test_trtexec_outputs(cli):
    values = probabilities(11)
    reference(values)
    Path("trt").mkdir()
    for number, row in enumerate(values):
        export_output(f"trt/out{number}.json", row)
    imported = xcheck.import_results("trt", like="ref")
    np.testing.assert_allclose(only_output(imported), values, rtol=5e-6)
    assert imported.outputs[0].relative_print_error == pytest.approx(5e-6)
    export_output("one.json", [np.nan, np.inf, 0.5, 0])
    np.testing.assert_array_equal(only_output(xcheck.import_results("one.json")), [[np.nan, np.inf, 0.5, 0]])
    Path("trt/out3.json").write_text(Path("trt/out3.json").read_text()[:-20])
    assert "out3.json is truncated" in refused(cli, "trt")


def test_a_published_ck_experiment(shared):
    imported = xcheck.import_results(shared / "results/ck/tensorflow", tags="mine")
    assert frames(imported).classes.tolist() == [[65], [795]]
    assert imported.accuracy.top1 == 0.5
    assert {"mine", "tensorflow-1.7", "hikey-960"} <= set(imported.tags)


def ck_point(run, uid="0123456789abcdef"):
    Path("ck").mkdir(exist_ok=True)
    Path("ck/pipeline.json").write_text('{"tags": "image-classification,tflite"}')
    Path(f"ck/ckp-{uid}.features.json").write_text("{}")
    Path(f"ck/ckp-{uid}.0001.json").write_text(json.dumps({"characteristics_list": [{"run": run}]}))


def test_ck_topn_is_matched_on_the_stem():
    values = probabilities(3, 10)
    reference(values)
    topn = [[{"index": int(i), "prob": float(row[i])} for i in np.argsort(-row)[:5]] for row in values]
    ck_point({"frame_predictions": {f"{n}.rgb8": {"topn": best} for n, best in enumerate(topn)}})
    imported = xcheck.import_results("ck", like="ref")
    assert imported.tags == ("image-classification", "tflite")
    assert xcheck.compare("ref", imported).verdict == "pass"


def test_ck_dictionary_and_several_points(cli):
    ck_point({"frame_predictions": {"a.JPEG": {"class_topmost": 3, "class_correct": 3}, "b.JPEG": {}}})
    assert "no prediction for 1 frame" in cli("import", "ck").err
    ck_point({"mlperf_log": {"accuracy": [{"qsl_idx": 0, "data": "07000000"}]}}, uid="ffff")
    assert "-o point" in refused(cli, "ck")
    assert frames(xcheck.import_results("ck", options={"point": "ff"})).classes.tolist() == [[7]]


def test_ck_detections():
    box = {"bbox": [1, 2, 3, 4], "prob": 0.5, "class": "17 cat"}
    ck_point({"frame_predictions": {"a": {"detections": [box]}, "b": {"detections": []}}})
    imported = xcheck.import_results("ck")
    assert imported.task == "detection"
    assert [rows.tolist() for rows in frames(imported).outputs["detections"]] == [[[1, 2, 3, 4, 0.5, 17]], []]


def test_a_batch_in_one_inference_becomes_the_references_frames():
    reference(values := probabilities())
    arrays = []
    for batch in (values[:4], values[4:5], values[5:]):
        np.save("batch.npy", batch)
        arrays.append({"array": base64.b64encode(Path("batch.npy").read_bytes()).decode()})
    Path("saved.json").write_text(json.dumps({"lst": [["trt", [{"outputs": {"y": {"values": a}}} for a in arrays]]]}))
    Path("trt.json").write_text(json.dumps([{"name": "y", "dimensions": "6x4", "values": values.ravel().tolist()}]))
    for file in ("saved.json", "trt.json"):
        np.testing.assert_array_equal(only_output(xcheck.import_results(file, like="ref")), values)
