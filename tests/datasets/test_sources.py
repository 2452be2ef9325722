import pickle
from pathlib import Path

import numpy as np
import pytest

from xcheck import InputError, XcheckWarning
from xcheck.datasets.sources import open_source


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_folders_are_in_code_point_order_without_stray_files():
    touch("d/b.png", "d/B.JPG", "d/a/é.webp", "d/a.npy", "d/.DS_Store", "d/._b.png", "d/Thumbs.db", "d/labels.txt")
    Path("d/a/loop").symlink_to("..")
    assert open_source("d").names == ["B.JPG", "a.npy", "a/é.webp", "b.png"]
    touch("d/c.heic")
    with pytest.warns(XcheckWarning, match="c.heic"):
        open_source("d")


def test_test_data_sets_are_in_numeric_order():
    touch(*(f"d/test_data_set_{number}/input_0.pb" for number in (10, 2)))
    assert open_source("d").names == ["test_data_set_2", "test_data_set_10"]


@pytest.mark.parametrize(
    "content",
    [
        "z.png\nsub/a b.png\n",
        '\ufeff# frames\r\n.\\z.png\r\n\r\n"sub\\a b.png"\r\n',
        "z.png 1\nsub/a b.png 0\n",
        "file;label\nz.png;1\nsub/a b.png;0\n",
    ],
)
def test_a_list_keeps_its_order(content):
    touch("d/z.png", "d/sub/a b.png")
    Path("d/list.txt").write_text(content)
    assert open_source("d/list.txt").names == ["z.png", "sub/a b.png"]


def test_a_list_can_name_several_inputs():
    touch("x0.raw", "y0.raw")
    Path("list.txt").write_text("ids:=x0.raw mask:=y0.raw\n")
    assert {key: path.name for key, path in open_source("list.txt").files(0).items()} == {
        "ids": "x0.raw",
        "mask": "y0.raw",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png\nA.png", r"line 2 .* Did you mean a.png\?"),
        ("a.png\n./a.png", "lines 1 and 2"),
        ("a.png b.png", "line 1"),
        ("", "no frames"),
    ],
)
def test_a_bad_list_names_the_line(content, message):
    touch("a.png")
    Path("list.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        open_source("list.txt")


@pytest.mark.parametrize("stored", [np.ascontiguousarray, np.asfortranarray, lambda values: values.astype(">f8")])
def test_arrays_give_a_frame_per_row(stored):
    values = np.arange(24.0).reshape(4, 2, 3)
    np.save("x.npy", stored(values))
    np.savez_compressed("x.npz", x=stored(values), y=np.arange(4))
    assert np.array_equal(open_source("x.npy").read(2).parts[0], values[2])
    parts = open_source("x.npz").read(3).parts
    assert np.array_equal(parts["x"], values[3]) and parts["y"] == 3


def test_bad_arrays_are_refused():
    np.save("objects.npy", np.array([{}], object))
    Path("pickle.npy").write_bytes(pickle.dumps([1]))
    np.save("cut.npy", np.zeros(1000))
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:500])
    np.savez("uneven.npz", x=np.zeros(2), y=np.zeros(3))
    touch("text.npz")
    causes = {
        "objects.npy": "pickled",
        "pickle.npy": "a pickle",
        "cut.npy": "cut short",
        "uneven.npz": "y has 3",
        "text.npz": "not a valid",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_source(name)


def test_a_list_may_start_its_paths_from_a_folder_above_it():
    touch("set/images/a.png", "set/images/b.png", "set/lists/val.txt")
    Path("set/lists/val.txt").write_text("images/b.png\nimages/a.png\n")
    source = open_source("set/lists/val.txt")
    assert source.names == ["images/b.png", "images/a.png"]
    assert source.read(0).parts[0].content == b"set/images/b.png"
