from pathlib import Path

import pytest

from xcheck import InputError, XcheckWarning
from xcheck.datasets.classes import align_class_names, labels_from_folders, read_class_names
from xcheck.datasets.labels import LabelFile

FRAMES = ["a b.jpg", "sub/café.png", "z.JPG"]
CLASSES = ["n01440764 tench, Tinca tinca", "great white shark", "Crane", "crane, derrick", "heron, derrick"]


def labels(content, frames=FRAMES):
    Path("labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    file = LabelFile.read(Path("labels.txt"))
    return file.resolve(file.match(frames, "photos"), CLASSES, 5)


CLEAN = "a b.jpg 0\nsub/café.png 1\nz.JPG 2\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("\n", "\r"),
        "\n# a comment\n./a b.jpg   0  \n\nsub\\cafe\u0301.png\t1\nphotos/z.JPG 2",
        "file label\n" + CLEAN,
        "\f\n" + CLEAN.upper() + "#gone.jpg 3\n",
        "0 a b.jpg\n1 sub/café.png\n2 z.JPG\n",
        "file,x,y,label\na b.jpg,4,3,0\ncafé.png,4,2,1\nz.JPG,1,1,2\n",
        "a b.jpg,12,0\ncafé.png,12,1\nz.JPG,12,2\n",
        'sep=;\nMy labels;;\n;;\nLabel;Notes;File name\n0;"x;y";"a b.jpg"\n1,0;;sub/café.png\n2;;z.JPG\n;;\n',
        ",image,class_id\n0,a b.jpg,0\n1,sub/café.png,1.0\n2,z.JPG,2\n",
        "picture,kind\na b.jpg,n01440764\nsub/café.png,Great_White_Shark\nz.JPG,Crane\n",
        "a b.jpg tench, Tinca tinca\nsub/café.png great white shark\nz.JPG Crane\n",
        "id,label\na b,0\ncafé,1\nz,2\n",
        "0\n1\n2\n",
        "label\ntench\ngreat white shark\nCrane\n",
    ],
)
def test_labels_as_people_save_them(content):
    assert labels(content) == dict(zip(FRAMES, range(3)))


def test_rows_of_an_array_are_named_by_number():
    assert labels("1 great white shark\n0 4\n", frames=["0", "1"]) == {"0": 4, "1": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b.jpg 0\nz.JPEG 1", r"line 2 names z.JPEG, which is not in photos. Did you mean z.JPG\?"),
        ("z.JPG 0\nz.JPG 1", "two labels, on lines 1 and 2"),
        ("z.JPG 5", "from 0 to 4"),
        ("z.JPG derrick", r"fits the classes \[3, 4\]"),
        ("z.JPG shark", "not one of the classes"),
        ("0\n1\n", "2 labels without file names"),
        ("\n", "no labels"),
        (b"\x89PNG\0\0\0\x01", "not a text file"),
    ],
)
def test_bad_labels_name_the_line(content, message):
    with pytest.raises(InputError, match=message):
        labels(content)


@pytest.mark.parametrize(
    "content",
    [
        "cat\ndog\n",
        "\ufeffcat\r\n\r\ndog",
        "0 cat\n1 dog",
        "id,name\n1,dog\n0,cat",
        'Class\n"cat"\n"dog"',
        "1: cat\n2: dog",
    ],
)
def test_class_names_as_people_save_them(content):
    Path("classes.txt").write_text(content)
    assert align_class_names(read_class_names(Path("classes.txt")), 2, 0, "") == ("cat", "dog")


def test_class_names_may_include_the_background():
    assert align_class_names(["none", "a", "b"], 3, 1, "") == align_class_names(["a", "b"], 3, 1, "") == ("a", "b")
    with pytest.raises(InputError, match="--class-offset 1"):
        align_class_names(["a", "b"], 3, 0, "")


def test_folders_are_labels_only_where_they_must_be_classes():
    frames = ["dog/1.jpg", "cat/1.jpg"]
    assert labels_from_folders(frames, (), 2) == (dict(zip(frames, (1, 0))), ("cat", "dog"))
    assert labels_from_folders(frames, ("dog", "emu", "cat"), 3)[0] == dict(zip(frames, (0, 2)))
    assert labels_from_folders(["10/a.jpg", "2/a.jpg"], (), 12)[0] == {"10/a.jpg": 10, "2/a.jpg": 2}
    assert labels_from_folders(frames, (), 1000) is None


def test_a_label_column_that_is_in_doubt_is_never_chosen_silently():
    rows = "a b.jpg,0,1\ncafé.png,1,1\nz.JPG,2,1\n"
    with pytest.raises(InputError, match="Head that column `label`"):
        labels("Datei,Klasse,Geprüft\n" + rows)
    with pytest.warns(XcheckWarning, match="column 2 is taken as the label"):
        assert list(labels(rows).values()) == [0, 1, 2]


def test_fewer_rows_than_files_take_no_labels():
    with pytest.raises(InputError, match="which is not in photos"):
        labels(CLEAN, ["0", "1"])


def test_labels_as_json():
    Path("labels.json").write_text('{"z.JPG": 2, "a b.jpg": "tench"}')
    file = LabelFile.read(Path("labels.json"))
    assert file.resolve(file.match(FRAMES, "photos"), CLASSES, 5) == {"z.JPG": 2, "a b.jpg": 0}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("c.json", '["cat", "big dog"]'),
        ("c.json", '{"id2label": {"1": "big dog", "0": "cat"}}'),
        ("c.json", '{"big dog": 1, "cat": 0}'),
        ("c.txt", "{0: 'cat',\n 1: 'big dog'}"),
        ("c.txt", "# my classes\n'cat',\n'big dog'"),
        ("c.csv", "My classes\nName,Images,Index\ncat,30,0.0\nbig dog,12,1.0"),
        ("c.csv", "name,id\nbig dog,1\ncat,0"),
        ("c.csv", '"class_id";"class_name"\n"0";"cat"\n"1";"big dog"'),
    ],
)
def test_class_names_as_training_scripts_save_them(file, content):
    Path(file).write_text(content)
    assert read_class_names(Path(file)) == ["cat", "big dog"]


LABEL_MAP = """# {id: 9}
item { name: "/m/01" id: 1 display_name: "caf\\303\\251" keypoints { id: 0 label: "nose" } }
item {
  id: 3
  name: 'big dog'
}
"""


@pytest.mark.parametrize(
    ("file", "content", "names"),
    [
        ("d.yaml", "path: ../d\nnames:\n  1: no  # a sign\n  0: bolt\n  2: 007\n", ["bolt", "no", "007"]),
        ("d.yml", "nc: 2\nnames: ['bolt',\n  'big, dog']\ndownload: |\n  import os\n", ["bolt", "big, dog"]),
        ("d.txt", "train: images\nnames:\n- bolt\n- nut\n", ["bolt", "nut"]),
        ("d.yaml", "names: {0: person}", ["person"]),
        ("m.pbtxt", LABEL_MAP, ["background", "café", "2", "big dog"]),
        ("m.txt", LABEL_MAP, ["background", "café", "2", "big dog"]),
        ("c.txt", '["cat", "dog"]', ["cat", "dog"]),
        ("c.csv", 'index,mid,display_name\n0,/m/09,Speech\n1,/m/0y,"Child, kid"', ["Speech", "Child, kid"]),
        ("vocabulary.txt", "<unk>\n<s>\n</s>\n[PAD]\n=\n{", ["<unk>", "<s>", "</s>", "[PAD]", "=", "{"]),
    ],
)
def test_class_names_as_projects_keep_them(file, content, names):
    Path(file).write_text(content)
    assert read_class_names(Path(file)) == names


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("c.txt", "0 a\n1 b\n9999999 c\n", "numbers a class 9,999,999"),
        ("c.json", '{"0": "a", "99999999999": "b"}', "numbers a class 99,999,999,999"),
        ("c.pbtxt", "item { id: 2000000000 name: 'a' }", "numbers a class 2,000,000,000"),
        ("c.pbtxt", "item { id: 1 name: 'a' } item { id: 1 name: 'b' }", "both a and b"),
        ("c.pbtxt", "item { id: 1 name: 'a'", "not a valid label map"),
        ("c.pbtxt", "node { name: 'a' }", "no label map"),
        ("c.yaml", "names: [a, b", "not valid YAML"),
        ("c.yaml", "epochs: 100\nbatch: 16", "YAML of another kind"),
        ("c.csv", "network,clock,sram,dram\nresnet,500,1.5,0.2", "a table of numbers"),
        ("c.txt", "0.0312\n-1.2500", "a table of numbers"),
        ("c.txt", "Op      Target   Unit\n----------------\nConv    NPU      us", "a report"),
        ("c.txt", "a.jpg 0\nb.jpg 0", "a list of files"),
    ],
)
def test_bad_class_files_name_the_cause(file, content, message):
    Path(file).write_text(content)
    with pytest.raises(InputError, match=message):
        read_class_names(Path(file))
