import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.importers.stored import frames, names, only_output, probabilities, reference, refused


def write(files):
    for name, values in files.items():
        path = Path("out", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        {".npy": np.save, ".txt": np.savetxt}.get(path.suffix, lambda p, v: p.write_bytes(v.tobytes()))(path, values)


def results(**outputs):
    write({f"Result_{n}/{name}.raw": row for name, rows in outputs.items() for n, row in enumerate(rows)})


def passes(*arguments, **options):
    return xcheck.compare("ref", xcheck.import_results(*arguments, like="ref", options=options)).verdict == "pass"


def test_result_folders_in_numeric_order_under_sanitized_names():
    scores, boxes = probabilities(12), [np.float32(np.arange(4 * (n % 3)).reshape(-1, 4)) for n in range(12)]
    reference({"/head/Softmax": scores, "boxes:0": boxes})
    results(_head_Softmax=scores, boxes_0=boxes)
    batch = frames(xcheck.import_results("out", like="ref"))
    assert batch.names == names(12)
    np.testing.assert_array_equal(batch.outputs["/head/Softmax"], scores)
    assert [values.shape for values in batch.outputs["boxes:0"]] == [values.shape for values in boxes]


def test_a_dump_of_every_layer_imports_whole():
    results(conv1=np.ones((2, 30), "f4"), probs=probabilities(2))
    imported = xcheck.import_results("out")
    assert imported.task == "tensor"
    assert [(spec.name, spec.shape) for spec in imported.outputs] == [("conv1", (30,)), ("probs", (4,))]
    assert [spec.name for spec in xcheck.import_results("out", options={"outputs": "probs"}).outputs] == ["probs"]


def test_a_gap_is_refused_unless_allowed(cli):
    results(y=probabilities())
    shutil.rmtree("out/Result_3")
    assert "lacks Result_3" in refused(cli, "out")
    assert frames(xcheck.import_results("out", options={"gaps": "allow"})).names == ["0", "1", "2", "4", "5"]


@pytest.mark.parametrize("like", [(), ("--like", "ref")])
@pytest.mark.parametrize("length", [0, 12, 15, 20])
def test_a_file_of_the_wrong_length_is_named(cli, like, length):
    reference(probabilities())
    results(y=probabilities())
    Path("out/Result_4/y.raw").write_bytes(bytes(length))
    message = refused(cli, "out", *like)
    assert "Result_4/y.raw" in message and "wrong length" in message


def test_native_and_dequantized_files_of_a_quantized_reference():
    quantized = np.int8(probabilities() * 255 - 128)
    reference(quantized, scale=1 / 256, zero_point=-128)
    results(probs=np.float32((quantized + 128.0) / 256))
    assert passes("out")
    shutil.rmtree("out")
    results(probs_native=quantized)
    assert passes("out")


def test_integers_of_another_dtype_need_a_scale(cli):
    reference(probabilities())
    write({f"{n}.bin": row for n, row in enumerate((probabilities() * 10_000 + 5).astype(">u2"))})
    assert "float16 or int16" in refused(cli, "out", "--like", "ref")
    assert "-o scale" in refused(cli, "out", "--like", "ref", "-o", "dtype=uint16")
    assert passes("out", dtype="uint16", scale=1e-4, zero_point=5, byte_order="big")


def test_options_per_output():
    values = np.arange(12, dtype=np.float32).reshape(2, 6)
    reference({"a": values, "b": values})
    results(a=np.int8(values * 2), other=(values.view("u4") >> 16).astype("u2"))
    assert passes("out", **{"dtype.a": "int8", "scale.a": 0.5, "name.other": "b", "dtype.b": "bfloat16"})


@pytest.mark.parametrize("suffix", ["raw", "npy"])
@pytest.mark.parametrize("layout", ["nhwc", "2,0,1", "0,3,1,2"])
def test_channel_last_files_are_transposed_only_when_declared(suffix, layout):
    maps = np.random.default_rng(0).random((3, 2, 4, 5), np.float32)
    reference(maps)
    write({f"{n}.{suffix}": one.transpose(1, 2, 0)[None] for n, one in enumerate(maps)})
    assert not passes("out")
    assert passes("out", layout=layout)


@pytest.mark.parametrize("stored", ["own", "float32"])
@pytest.mark.parametrize("dtype", ["float16", "int64", "bool"])
def test_the_dtype_is_told_by_each_frames_own_length(dtype, stored):
    rows = [np.arange(4 * length).reshape(length, 4).astype(dtype) for length in (2, 4, 6)]
    reference({"y": rows})
    results(y=rows if stored == "own" else [row.astype(stored) for row in rows])
    assert passes("out")


def test_flat_files_take_each_frames_own_shape():
    maps = [np.ones((2, 3), "f4"), np.zeros((3, 2), "f4")]
    reference({"y": maps})
    results(y=maps)
    assert passes("out")


@pytest.mark.parametrize(
    "spelling", ["img/{}.jpg.raw", "img/{}.npy", "{}.jpg.txt", "out_{}.raw", "v2_{:04d}.bin", "img/{}_out.raw"]
)
def test_files_find_their_frames(spelling):
    reference(probabilities(12))
    write({spelling.format(n): row for n, row in enumerate(probabilities(12))} | {".DS_Store": np.zeros(3)})
    assert passes("out")


def test_numbers_from_one_are_taken_only_when_certain(cli):
    reference(probabilities())
    write({f"out{n + 1}.raw": row for n, row in enumerate(probabilities())})
    assert passes("out")
    Path("out/out6.raw").unlink()
    assert "first=1" in refused(cli, "out", "--like", "ref")


def test_one_raw_file_of_all_frames():
    reference(probabilities())
    probabilities().tofile("all.bin")
    assert passes("all.bin")


def test_an_archive_per_frame_whose_shapes_vary():
    Path("out").mkdir()
    for number in range(3):
        np.savez(f"out/{number}.npz", boxes=np.ones((number + 2, 4)), count=np.int32([number]))
    shapes = {spec.name: spec.shape for spec in xcheck.import_results("out").outputs}
    assert shapes == {"boxes": (None, 4), "count": (1,)}


def test_an_archive_of_several_outputs(cli):
    outputs = {"a": probabilities(), "b": np.arange(36.0).reshape(6, 2, 3)}
    reference(outputs)
    np.savez("all.npz", b=outputs["b"].reshape(6, 6), a=outputs["a"][:, None])
    assert passes("all.npz")
    np.savez("uneven.npz", a=np.ones(3), b=np.ones(4))
    assert "differ in their number of frames" in refused(cli, "uneven.npz")


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_class_ids_take_no_offset_from_the_reference(dtype):
    values = probabilities()
    reference(values, class_offset=1)
    np.save("ids.npy", (values.argmax(1) - 1).astype(dtype))
    assert passes("ids.npy")


def test_lists_of_classes_and_scores():
    values = probabilities(6, 20)
    reference(values)
    best = np.argsort(-values)[:, :5]
    np.save("best.npy", best)
    np.savez("best.npz", classes=best, scores=np.take_along_axis(values, best, 1))
    for file in ("best.npy", "best.npz"):
        np.testing.assert_array_equal(frames(xcheck.import_results(file, like="ref")).classes, best)


@pytest.mark.parametrize("file", ["results.pkl", "results.npy", "results.bin", "results"])
def test_a_pickle_is_refused_by_name(cli, file):
    Path(file).write_bytes(pickle.dumps({"a": np.ones(3)}))
    assert f"{file} is a pickle" in refused(cli, file)


def test_help_lists_formats_and_their_options(cli):
    text = cli("import", "--help").out
    assert all(word in text for word in ("mlperf", "-o repeats", "-o pattern", "-o byte-order", "etdump"))


def test_attach_is_only_for_profiles(cli, store):
    store("a", probabilities())
    assert "--attach is for profiles" in refused(cli, "a.npy", "--attach", "a")
    np.testing.assert_array_equal(only_output("a"), probabilities())


@pytest.mark.parametrize("suffix", ["txt", "npy"])
def test_a_short_array_or_text_file_is_named(cli, suffix):
    reference(probabilities())
    write({f"{n}.{suffix}": row[: 3 if n == 2 else 4] for n, row in enumerate(probabilities())})
    assert f"2.{suffix} holds 3 values" in refused(cli, "out", "--like", "ref")


def test_four_bytes_are_a_class_id_only_if_they_hold_one(cli):
    reference(probabilities())
    results(y=np.int32(probabilities().argmax(1)))
    assert passes("out")
    results(y=np.uint8(probabilities() * 255))
    assert "int8 or uint8" in refused(cli, "out", "--like", "ref")


@pytest.mark.parametrize("pattern", ["{}/prob.raw", "out_{}.f32", "result-{}-final.txt"])
def test_files_that_add_words_to_their_frames_names_are_not_paired_by_number(pattern):
    values, stems = probabilities(11), sorted(f"s{number}" for number in range(11))
    with xcheck.record("ref") as recorder:
        for stem, row in zip(stems, values):
            recorder.log(f"{stem}.jpg", row)
    write({pattern.format(stem): row for stem, row in zip(stems, values)})
    assert passes("out")


@pytest.mark.parametrize("pattern", ["{frame}_{output}.raw", "{frame}/{output}.raw", "{output}/{frame}.npy"])
def test_a_file_per_frame_and_output(cli, pattern):
    outputs = {"scores": probabilities(), "top_scores": probabilities()[::-1]}
    reference(outputs)
    files = {pattern.format(frame=n, output=name): rows[n] for name, rows in outputs.items() for n in range(6)}
    write(files)
    assert passes("out")
    Path("out", list(files)[-1]).unlink()
    assert "lacks the file of top_scores" in refused(cli, "out", "--like", "ref")


def test_an_archive_with_an_array_per_frame():
    reference(values := probabilities())
    np.savez("out.npz", **dict(zip(names(6)[::-1], values[::-1])))
    assert passes("out.npz")


def test_scores_of_another_width_and_labels_of_other_frames_are_reported(cli):
    reference(probabilities())
    write({f"{n}.npy": row for n, row in enumerate(probabilities(width=7))})
    assert "gives 7 scores per frame, and ref has 4" in cli("import", "out", "--from", "npy", "--like", "ref").err
    Path("labels.txt").write_text("a.jpg 1\nb.jpg 2\n")
    assert "names none of the frames" in refused(cli, "out", "--like", "ref", "--labels", "labels.txt")


def test_a_flat_array_takes_the_references_shape_with_a_warning(cli):
    reference(probabilities(6, 6).reshape(6, 2, 3))
    np.save("flat.npy", probabilities(6, 6))
    assert "takes the reference's shape, 2x3" in cli("import", "flat.npy", "--like", "ref").err


def test_frames_without_boxes_are_results(store):
    assert store("none", np.zeros((5, 0, 6), np.float32), task="detection").frames == 5


def test_a_path_in_the_home_of_no_user_does_not_exist(cli):
    assert "does not exist" in cli("import", "~no-such-user/out.npy", status=2).err
