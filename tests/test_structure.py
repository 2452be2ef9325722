"""What keeps a new runtime to one file, and a new task to one folder."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import xcheck
from xcheck.tasks import TASKS

PACKAGE = Path(xcheck.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Each vendor's words, and the files beside those named after it that are its own.
VENDORS = {
    "xcore": ("xcore|xmos", []),
    "tvm": ("tvm", []),
    "executorch": (r"executorch|etdump|\.pte", ["formats/etdump.py"]),
    "openvino": ("openvino", ["__init__.py"]),  # which switches its telemetry off
    "armnn": ("arm ?nn", []),
    "qnn": ("qnn", ["importers/folder.py"]),
    "trtexec": ("trtexec", []),
}


def code_words(tree):
    """Names, imports and strings without spaces. Prose may mention anything."""
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "module", "value"):
            word = getattr(node, field, None)
            if isinstance(word, str) and " " not in word:
                yield word


def files_naming(pattern):
    naming = re.compile(pattern, re.IGNORECASE)
    return {name for name, tree in SOURCES.items() if any(map(naming.search, code_words(tree)))}


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_vendor_is_named_only_in_its_own_files(vendor):
    pattern, own = VENDORS[vendor]
    found = files_naming(pattern)
    assert found
    assert {name for name in found if vendor not in name} <= set(own)


def test_the_default_runtimes_are_named_in_one_shared_place():
    shared = {name for name in files_naming("onnxruntime|litert") if not re.match("adapters|stages|importers", name)}
    # The others import the package, or a toolchain.
    assert {name for name in shared if {"onnxruntime", "litert"} & set(strings(SOURCES[name]))} == {
        "formats/model_files.py"
    }


def strings(tree):
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_a_task_is_named_only_under_tasks():
    # There, the words are another format's keys.
    foreign = {("formats/kinds.py", "segmentation"), ("importers/polygraphy.py", "tensor")}
    found = set()
    for name, tree in SOURCES.items():
        for node in ast.walk(tree):
            if decides_or_sets_task(node) and not name.startswith("tasks/"):
                found |= {(name, word) for word in strings(node) if word in TASKS}
        if not name.startswith("tasks/"):  # only "tensor" is also a plain word, in keys and tables
            found |= {(name, word) for word in strings(tree) if word in TASKS and word != "tensor"}
    assert found <= foreign


def decides_or_sets_task(node):
    if isinstance(node, ast.Assign):
        return any("task" in ast.unparse(target).lower() for target in node.targets)
    return isinstance(node, ast.Compare) or (isinstance(node, ast.keyword) and node.arg == "task")


def test_no_two_classes_share_a_name():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
