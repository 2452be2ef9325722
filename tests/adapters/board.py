"""Plays a vendor's program: MODEL INPUT_LIST OUTPUT_DIR, as qnn-net-run takes and leaves its files."""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def main(model, input_list, output_dir):
    interpreter = Interpreter(model)
    interpreter.allocate_tensors()
    source, sink = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    lines = [line for line in Path(input_list).read_text().splitlines() if not line.startswith("#")]
    for number, line in enumerate(lines):
        interpreter.set_tensor(source["index"], np.fromfile(line, source["dtype"]).reshape(source["shape"]))
        interpreter.invoke()
        folder = Path(output_dir, f"Result_{number}")
        folder.mkdir(parents=True)
        interpreter.get_tensor(sink["index"]).tofile(folder / f"{sink['name']}.raw")


if __name__ == "__main__":
    main(*sys.argv[1:])
