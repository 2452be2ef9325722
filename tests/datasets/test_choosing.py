import dataclasses
import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import xcheck
from xcheck import InputError, TensorSpec
from xcheck.datasets.choosing import choose_feeder, is_fed_otherwise_now
from xcheck.datasets.feeder import Feeder
from xcheck.datasets.preprocess import Preprocess
from xcheck.datasets.sources import open_source
from xcheck.records.experiment import InputLoss, Provenance

RAMP = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
FLOAT = TensorSpec("x", "float32", (1, 16, 16, 3))
UINT8 = TensorSpec("x", "uint8", FLOAT.shape, 1 / 128, 128)
LETTERBOX = "unit,fit=letterbox,resize=opencv-linear,pad=114,exif=apply"


def chosen(spec, preprocess=None, model="model.bin"):
    Image.fromarray(RAMP).save("f.png")
    return choose_feeder(Path(model), [spec], Preprocess.parse(preprocess), open_source("f.png"))


def fed(feeder):
    return feeder.feed(open_source("f.png").read(0))["x"][0]


@pytest.fixture
def unlabeled(drawings):
    return shutil.copytree(min(path for path in drawings.iterdir() if path.is_dir()), "unlabeled")


@pytest.mark.parametrize("model", ["float.onnx", "int8.tflite"])
def test_without_metadata_or_labels_the_presets_are_listed(models, unlabeled, model):
    with pytest.raises(InputError, match=r"--labels.*raw .*unit .*inception .*torchvision .*caffe "):
        xcheck.run(models[model], unlabeled)


def test_calibration_does_not_guess_either(models, unlabeled):
    with pytest.raises(InputError, match="does not say how it wants its images"):
        xcheck.build(models["float.onnx"], ["quantize"], data=unlabeled, cache_dir="cache")


def test_labels_choose_the_preset_and_say_so(cli, models, drawings):
    result = cli("run", models["float.onnx"], "--data", drawings, "--limit", "3", "--format", "json")
    assert result.json["provenance"]["preprocess"] == "unit"
    assert "the most accurate preset" in result.err


def test_labels_that_no_preset_matches_choose_nothing(models, drawings):
    names = open_source(drawings).names
    labels = np.random.default_rng(0).integers(0, 4, len(names))
    Path("labels.txt").write_text("".join(f"{name} {label}\n" for name, label in zip(names, labels)))
    with pytest.raises(InputError, match="No preset is clearly above chance"):
        xcheck.run(models["float.onnx"], drawings, labels="labels.txt")


@pytest.mark.parametrize(
    ("model", "data", "offset", "expected"),
    [("resnet8/float.tflite", "cifar10", 0, "raw"), ("mobilenet-v2/uint8.tflite", "imagenet", 1, "inception")],
)
def test_real_models_get_the_preset_of_their_training(shared, model, data, offset, expected):
    folder = shared / "inputs" / data
    run = xcheck.run(
        shared / "models" / model, folder / "images", labels=folder / "val_map.txt", class_offset=offset, limit=1
    )
    assert run.provenance.preprocess == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [("deeplab/float.tflite", "inception"), ("ssd/uint8.tflite", "inception"), ("yolov5n/float.onnx", LETTERBOX)],
)
def test_real_metadata(shared, model, expected):
    assert xcheck.run(shared / "models" / model, shared / "inputs/photos", limit=1).provenance.preprocess == expected


def test_ultralytics_metadata_in_both_formats_under_the_users_keys(models):
    entries = {"stride": 32, "task": "detect", "names": {0: "cat"}, "imgsz": [48, 64]}
    model = onnx.load(models["float.onnx"])
    onnx.helper.set_model_props(model, {key: str(value) for key, value in entries.items()})
    onnx.save(model, "m.onnx")
    with zipfile.ZipFile(shutil.copyfile(models["float.tflite"], "m.tflite"), "a") as archive:
        archive.writestr("metadata.json", json.dumps(entries))
    free = dataclasses.replace(FLOAT, shape=(1, 3, None, None))
    for name in ("m.onnx", "m.tflite"):
        assert chosen(FLOAT, None, name).description == LETTERBOX
        assert chosen(free, "pad=0", name).description == LETTERBOX.replace(",pad=114", "") + ",size=64x48"


def test_raw_gives_a_uint8_input_its_bytes_and_a_float_port_the_same_real_values():
    feeder = chosen(UINT8, "raw")
    assert np.array_equal(fed(feeder), RAMP)
    assert np.array_equal(fed(chosen(FLOAT, feeder.description)), (RAMP / 128) - 1)
    assert np.array_equal(fed(chosen(dataclasses.replace(UINT8, scale=0.0078431, zero_point=127), "raw")), RAMP)


def test_a_presets_mean_and_std_follow_their_colors():
    assert np.allclose(fed(chosen(FLOAT, "caffe,channels=rgb")), RAMP - [123.68, 116.779, 103.939], atol=1e-4)
    assert np.array_equal(fed(chosen(FLOAT, "torchvision,channels=bgr")), fed(chosen(FLOAT, "torchvision"))[..., ::-1])


def test_a_record_of_format_1_is_replayed_as_it_was_and_not_taken_for_todays():
    odd = TensorSpec("x", "int8", FLOAT.shape, 2.0, -1)
    for spec, preprocess in ((UINT8, "raw"), (FLOAT, "caffe,channels=rgb"), (odd, "raw")):
        old = Provenance(model="m.tflite", inputs=(spec,), preprocess=preprocess)
        today = chosen(dataclasses.replace(spec, ties="away"), preprocess)
        replayed = fed(Feeder(old.inputs_as_fed, Preprocess.parse(preprocess)))
        assert is_fed_otherwise_now(old) and not np.array_equal(replayed, fed(today))
        assert not is_fed_otherwise_now(dataclasses.replace(old, preprocess=today.description, input_loss=InputLoss(0)))
    assert np.array_equal(replayed, np.rint(RAMP / 2 - 1))
    assert not is_fed_otherwise_now(Provenance(inputs=(UINT8,), preprocess="inception"))


def test_a_hook_that_cannot_import_names_its_interpreter(models, drawings):
    Path("hook.py").write_text("import no_such_module\n")
    with pytest.raises(InputError, match=re.escape(sys.executable)):
        xcheck.run(models["float.onnx"], drawings, preprocess="hook.py:load")
