import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from xcheck import InputError, TensorSpec
from xcheck.datasets.feeder import Feeder, load_preprocess
from xcheck.datasets.preprocess import Preprocess
from xcheck.datasets.sources import File, Frame, open_source
from xcheck.records.experiment import InputLoss

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
NHWC, NCHW = TensorSpec("x", "float32", (1, 6, 8, 3)), TensorSpec("x", "float32", (None, 3, 6, 8))


def feed(part, spec=NHWC, preprocess=None):
    return Feeder((spec,), Preprocess.parse(preprocess)).feed(Frame("f", b"", {0: part}))["x"]


def saved(image, suffix=".png", **options):
    content = io.BytesIO()
    image.save(content, Image.registered_extensions()[suffix], **options)
    return File(Path(f"f{suffix}"), content.getvalue())


PNG = saved(Image.fromarray(PIXELS))


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        ("raw", PIXELS),
        ("unit,channels=bgr", PIXELS[..., ::-1] / 255),
        ("inception", PIXELS / 127.5 - 1),
        ("torchvision", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("caffe", PIXELS[..., ::-1] - [103.939, 116.779, 123.68]),
        ("Raw, mean=1,2,3, std=2", (PIXELS - np.array([1, 2, 3])) / 2),
    ],
)
def test_presets_in_both_layouts_from_files_and_arrays(preprocess, expected):
    for part in (PNG, PIXELS, PIXELS.astype(np.float32)):
        assert np.allclose(feed(part, NHWC, preprocess)[0], expected, atol=1e-4)
        assert np.allclose(feed(part, NCHW, preprocess)[0], expected.transpose(2, 0, 1), atol=1e-4)
    assert Preprocess.parse(str(Preprocess.parse(preprocess))) == Preprocess.parse(preprocess)


@pytest.mark.parametrize(
    "file",
    [
        saved(Image.new("L", (8, 6), 200), ".bmp"),
        saved(Image.new("RGBA", (8, 6), (200, 200, 200, 9))),
        saved(Image.new("RGB", (8, 6), (200,) * 3).quantize(), transparency=0),
        saved(Image.new("CMYK", (8, 6), (55, 55, 55, 0)), ".jpg", quality=100),
        saved(Image.new("I;16", (8, 6), 200 * 257)),
        saved(Image.new("RGB", (8, 6), (200,) * 3), ".webp", lossless=True),
    ],
    ids=["gray", "alpha", "palette", "cmyk", "16-bit", "webp"],
)
def test_every_image_mode_becomes_rgb(file):
    assert np.array_equal(feed(file, NHWC, "raw"), np.full((1, 6, 8, 3), 200))


def test_exif_is_applied_only_on_request():
    exif = Image.Exif()
    exif[274] = 3
    file = saved(Image.fromarray(PIXELS), exif=exif)
    assert np.array_equal(feed(file, NHWC, "raw")[0], PIXELS)
    assert np.array_equal(feed(file, NHWC, "raw,exif=apply")[0], PIXELS[::-1, ::-1])


def test_fits():
    def fitted(height, width, keys):
        return feed(PNG, TensorSpec("x", "uint8", (1, height, width, 3)), f"raw,{keys}")[0]

    assert np.array_equal(fitted(6, 6, "fit=crop"), PIXELS[:, 1:7])
    assert np.array_equal(fitted(3, 3, "crop=0.5"), PIXELS[1:4, 2:5])
    assert np.array_equal(fitted(12, 8, "fit=stretch,resize=nearest"), PIXELS.repeat(2, axis=0))
    assert np.array_equal(
        fitted(8, 8, "fit=letterbox,pad=114"), np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    )


def test_a_quantized_input_is_rounded_and_saturated():
    spec = TensorSpec("x", "int8", (1, 3), scale=0.5, zero_point=10)
    assert feed(np.array([0.8, -1000, 1000]), spec).tolist() == [[12, -128, 127]]
    assert feed(np.array([1, 2, 3], np.int8), spec).tolist() == [[1, 2, 3]]


def test_a_tensor_is_transposed_only_when_declared():
    with pytest.raises(InputError, match="layout=nhwc"):
        feed(PIXELS, NCHW)
    raw = File(Path("f.raw"), PIXELS.tobytes())
    for part in (PIXELS, raw):
        assert np.array_equal(feed(part, NCHW, "layout=nhwc,dtype=uint8")[0], PIXELS.transpose(2, 0, 1))


def test_a_raw_file_of_another_type_is_not_read_as_several_rows():
    with pytest.raises(InputError, match="fits float32"):
        feed(File(Path("f.bin"), bytes(40)), TensorSpec("x", "int8", (None, 10), scale=1.0))


def test_several_inputs_are_bound_by_name():
    feeder = Feeder((TensorSpec("ids", "int64", (None, None)), TensorSpec("gain", "float32", ())), Preprocess())
    feeds = feeder.feed(Frame("f", b"", {"gain": np.array(2.0), "ids": np.array([5, 6], np.int32)}))
    assert (feeds["ids"].tolist(), feeds["ids"].dtype, feeds["gain"].shape) == ([[5, 6]], np.int64, ())
    with pytest.raises(InputError, match="Did you mean idz"):
        feeder.feed(Frame("f", b"", {"gain": np.array(2.0), "idz": np.array([5])}))
    with pytest.raises(InputError, match="holds values"):
        feeder.feed(Frame("f", b"", {"gain": np.array(2.0), "ids": np.array([5.5])}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("incepton", "Did you mean inception"),
        ("raw,corp=1", "Did you mean crop"),
        ("raw,crop=87.5", "at most 1"),
        ("raw,std=0", "zeros"),
        ("raw,bgr", "KEY=VALUE"),
    ],
)
def test_bad_preprocessing_is_named(text, message):
    with pytest.raises(InputError, match=message):
        Preprocess.parse(text)


RAMP = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
SIGNED = TensorSpec("x", "int8", (1, 16, 16, 3), scale=1 / 128)
BYTES = TensorSpec("x", "int8", (1, 16, 16, 3), scale=1.0, zero_point=-128)


@pytest.mark.parametrize(
    ("spec", "preset", "values", "expected"),
    [
        (BYTES, "raw", RAMP / 1, InputLoss(0, 256)),
        (BYTES, "unit", RAMP / 255, InputLoss(0, 2)),
        (SIGNED, "raw", RAMP / 1, InputLoss(254 / 256, 2)),
        (TensorSpec("x", "float32", (1, 16, 16, 3)), "raw", RAMP / 1, None),
    ],
)
def test_the_loss_at_an_integer_input_is_measured_for_images_tensors_and_hooks(spec, preset, values, expected):
    Image.fromarray(RAMP).save("f.png")
    np.save("f.npy", values[None])
    for data, preprocess in (("f.png", preset), ("f.npy", None), ("f.png", lambda path: values)):
        assert Feeder((spec,), load_preprocess(preprocess)).loss(open_source(data), [0]) == expected


def test_data_of_few_levels_or_of_the_inputs_own_type_loses_nothing():
    np.save("mask.npy", (RAMP[None] > 9) / 2)
    np.save("steps.npy", RAMP[None].view(np.int8))
    feeder = Feeder((SIGNED,), Preprocess())
    assert feeder.loss(open_source("mask.npy"), [0]) == InputLoss(0, 256)
    assert feeder.loss(open_source("steps.npy"), [0]) == InputLoss(0, None)
