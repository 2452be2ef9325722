"""The files in which detection projects keep their class names: Ultralytics' YAML, and label_map.pbtxt."""

from pathlib import Path
from typing import Any

from xcheck.formats.text import read_text
from xcheck.records.errors import InputError

_MOST_BYTES = 4 * 2**20  # both parsers are slow, and 21,000 names take less than 1 MB


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, since a class may be called `no`, `null` or `007`."""
    import yaml

    try:
        return yaml.load(read_text(path, _MOST_BYTES), yaml.BaseLoader)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be read. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {' '.join(str(error).split())}. Fix that line.") from None


def read_label_map(path: Path) -> dict[int, str]:
    """Names by id, from a StringIntLabelMap of TensorFlow's Object Detection API."""
    from google.protobuf import text_format

    label_map = _empty_label_map()
    try:
        text_format.Parse(read_text(path, _MOST_BYTES), label_map, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise InputError(f"{path} is not a valid label map: {str(error)[:200]}. Fix that line.") from None
    if not label_map.item:
        raise InputError(f"{path} is protobuf text, but no label map. It needs an `item {{ id name }}` per class.")
    names: dict[int, str] = {}
    for number, item in enumerate(label_map.item, 1):
        name = item.display_name or item.name
        if not name or not item.HasField("id") or item.id < 0:
            raise InputError(f"Item {number} of {path} lacks a name, or an id from 0 up. Give it both.")
        if names.setdefault(item.id, name) != name:
            raise InputError(f"{path} gives the id {item.id} to both {names[item.id]} and {name}. Keep one.")
    return names


def _empty_label_map() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    item = file.message_type.add(name="Item")
    item.field.add(name="name", number=1, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL)
    item.field.add(name="id", number=2, type=field.TYPE_INT32, label=field.LABEL_OPTIONAL)
    item.field.add(name="display_name", number=3, type=field.TYPE_STRING, label=field.LABEL_OPTIONAL)
    items = file.message_type.add(name="LabelMap")
    items.field.add(name="item", number=1, type=field.TYPE_MESSAGE, type_name="Item", label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["LabelMap"]()
