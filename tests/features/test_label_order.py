"""Numbered frames take `file label` lines by position only where that is declared or evident."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import xcheck

TRUTH = np.repeat(np.arange(10), 40)
SCORES = np.eye(10, dtype=np.float32)[TRUTH]
SHUFFLED = np.random.default_rng(0).permutation(TRUTH)


def write_labels(labels, name="photo{}.jpg", step=7):
    Path("labels.txt").write_text("".join(f"{name.format(n * step)} {label}\n" for n, label in enumerate(labels)))


@pytest.fixture(params=["run", "import"])
def record(request):
    np.save("x.npy", SCORES)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 10]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")
    if request.param == "run":
        return lambda labels="labels.txt", **settings: xcheck.run("m.onnx", "x.npy", labels=labels, **settings)
    return lambda labels="labels.txt", **settings: xcheck.import_results("x.npy", labels=labels, **settings)


def test_outputs_that_match_far_beyond_chance_show_the_order(record):
    write_labels(np.where(np.arange(400) % 2, TRUTH, SHUFFLED))
    assert record().accuracy.top1 == pytest.approx(0.5 + np.mean((TRUTH == SHUFFLED)[::2]) / 2)


@pytest.mark.parametrize("labels", [SHUFFLED, np.where(TRUTH < 2, 1 - TRUTH, TRUTH)], ids=["shuffled", "by class"])
def test_another_order_is_refused_and_leaves_nothing(record, labels):
    write_labels(labels)
    with pytest.raises(xcheck.InputError, match="Nothing shows that both are in the same order"):
        record()
    assert not len(xcheck.list())


def test_names_that_count_the_rows_show_the_order(record):
    write_labels(SHUFFLED, "val2017_{:05}.jpg", step=1)
    assert record().accuracy.top1 == np.mean(TRUTH == SHUFFLED)


def test_labels_without_names_and_a_reference_declare_the_order(record):
    write_labels(SHUFFLED)
    np.savetxt("bare.txt", SHUFFLED, "%d")
    reference = record("bare.txt")
    assert reference.accuracy.top1 == record(like=reference).accuracy.top1 == np.mean(TRUTH == SHUFFLED)


def test_an_option_declares_the_order(store):
    write_labels(SHUFFLED)
    imported = store("x", SCORES, labels="labels.txt", options={"order": "labels"})
    assert imported.accuracy.top1 == np.mean(TRUTH == SHUFFLED)


def test_vendors_outputs_show_their_order_even_when_defective(shared):
    for file in sorted((shared / "results/ports").glob("*.npy")):
        listed = file.with_name(f"{file.name.partition('-')[0]}.txt")
        scores, offset = np.load(file), int(listed.stem == "mobilenet")
        truth = np.loadtxt(listed, int, usecols=1)[: len(scores)]
        imported = xcheck.import_results(file, labels=listed, class_offset=offset)
        assert imported.accuracy.top1 == pytest.approx(np.mean(scores.argmax(1) - offset == truth))


@pytest.mark.parametrize("spell", [str, lambda path: f"../lists/../img/{path.name}"])
def test_a_list_labels_files_outside_its_folder(models, drawings, spell):
    Path("img").mkdir()
    Path("lists").mkdir()
    for number, file in enumerate(sorted(drawings.rglob("*.png"))[:2]):
        Path(f"img/{number}.png").write_bytes(file.read_bytes())
    Path("lists/val.txt").write_text("".join(f"{spell(file)} 0\n" for file in Path.cwd().glob("img/*")))
    assert xcheck.run(models["float.onnx"], "lists/val.txt", preprocess="unit").tally.labeled == 2
