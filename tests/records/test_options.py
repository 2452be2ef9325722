import pytest

from xcheck import InputError, Option
from xcheck.records.options import parse_options

DECLARED = (
    Option("byte-order", "", choices=("little", "big")),
    Option("scale", "", float, 1.0),
    Option("session.*", ""),
)


def test_keys_and_values_as_people_type_them():
    given = {"ByteOrder": "BIG", "scale": "1/4", "session.Key": 1}
    assert parse_options(DECLARED, given, "") == {"byte-order": "big", "scale": 0.25, "session.Key": "1"}


@pytest.mark.parametrize(
    ("given", "message"),
    [({"scael": 1}, "Did you mean scale"), ({"scale": "1/0"}, "finite number"), ({"scale": "nan"}, "finite number")],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(InputError, match=message):
        parse_options(DECLARED, given, "The importer raw")
