import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xcheck.formats import json_stream
from xcheck.formats.json_stream import CutJsonError, JsonReader, array_items
from xcheck.records.errors import InputError

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def items(text, **settings):
    reader = JsonReader(io.StringIO(text), "x.json", **settings)
    found = [reader.value() for _ in reader.items()]
    reader.finish()
    return found


@given(st.lists(VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]))
def test_items_do_not_depend_on_where_blocks_end(values, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_BLOCK", block)
        assert items(json.dumps(values, indent=indent)) == values


def test_every_prefix_is_reported_as_cut():
    text = json.dumps([{"a": [1.5e-7, "x\u00e9", True]}, None, -12])
    for length in range(len(text)):
        with pytest.raises(CutJsonError, match="truncated"):
            items(text[:length])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[1,\n{"a" 2}, "long enough to be no cut"]', "line 2"),
        ("[1] [2]", "follows the end"),
        ("[" * 100_000, "nested too deeply"),
        ("[" + "1" * 5000 + "]", "too many digits"),
        ('["' + "x" * 20_000 + '"]', "longer than the limit"),
    ],
    ids=range(5),
)
def test_bad_documents_name_their_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        items(text, max_item=10_000)


def test_an_array_inside_an_object_in_utf16(tmp_path):
    (tmp_path / "x.json").write_text(json.dumps({"a": [0], "events": [1, 2], "z": 3}), encoding="utf-16")
    assert list(array_items(tmp_path / "x.json", key="events")) == [1, 2]


def test_nesting_is_limited():
    assert len(list(items("[" + "[" * 64 + "]" * 64 + "]"))) == 1
    with pytest.raises(InputError, match="nested too deeply"):
        list(items("[" + "[" * 65 + "]" * 65 + "]"))
