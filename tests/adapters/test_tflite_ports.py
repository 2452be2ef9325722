import contextlib
import random
from pathlib import Path

import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.adapters.support import chain_tflite
from xcheck.adapters.tflite_ports import distinct_names, read_ports
from xcheck.records.errors import InputError


def test_ports_are_what_the_interpreter_reports(shared):
    paths = [path for path in shared.glob("models/*/*.tflite") if path.parent.name != "edgetpu"]
    assert len(paths) > 8
    for path in paths:
        interpreter = Interpreter(str(path))
        for specs, details in zip(
            read_ports(path), (interpreter.get_input_details(), interpreter.get_output_details())
        ):
            found = [(s.name, s.dtype, [size or -1 for size in s.shape], (s.scale or 0, s.zero_point)) for s in specs]
            assert found == [
                (d["name"], d["dtype"].__name__, list(d["shape_signature"]), d["quantization"]) for d in details
            ]


def test_empty_and_shared_names_give_way_to_positions():
    assert distinct_names(["a", "", "b", "b"], "output") == ["a", "output_1", "output_2", "output_3"]


def test_damage_gives_an_input_error_or_ports():
    whole, generator, path = chain_tflite("NEG").read_bytes(), random.Random(0), Path("damaged.tflite")
    for _ in range(400):
        content = bytearray(whole)
        for _ in range(3):
            content[generator.randrange(len(content))] = generator.choice([0, 127, 255, generator.randrange(256)])
        path.write_bytes(content)
        with contextlib.suppress(InputError):
            read_ports(path)
    for kept in (0, 7, 40):
        path.write_bytes(whole[:kept])
        with pytest.raises(InputError, match="not a whole TFLite model"):
            read_ports(path)
