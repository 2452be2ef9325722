"""Tensors as C source, for a device without a file system. No text of the user's enters it unescaped."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from xcheck.records.tensors import Array, TensorSpec, format_shape

INDEX_NAME = "inputs.h"
_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bool": "uint8_t"}
_NONFINITE = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}
_PER_LINE = 16
_INCLUDES = "#include <math.h>\n#include <stddef.h>\n#include <stdint.h>\n"


def frame_header(stem: str, name: str, tensors: Sequence[Array]) -> str:
    """One frame, which a small device can include alone. `stem` is the frame's number."""
    arrays = "".join(_array(f"xcheck_input{number}_{stem}", values) for number, values in enumerate(tensors))
    return f"#pragma once\n{_INCLUDES}\n#define XCHECK_NAME_{stem} {_string(name)}\n{arrays}"


def index_header(stems: Sequence[str], specs: Sequence[TensorSpec], sizes: Mapping[str, Sequence[int]]) -> str:
    """Every frame, with tables to loop over. `sizes` holds each input's number of values in each frame."""
    lines = ["#pragma once", *(f'#include "{stem}.h"' for stem in stems), "", f"#define XCHECK_FRAMES {len(stems)}"]
    lines.append(_table("char *const", "xcheck_names", [f"XCHECK_NAME_{stem}" for stem in stems]))
    for number, spec in enumerate(specs):
        lines += [f"#define XCHECK_INPUT{number}_NAME {_string(spec.name)}", *_quantization(number, spec)]
        arrays = [f"xcheck_input{number}_{stem}" for stem in stems]
        lines.append(_table(f"{_c_type(spec.dtype)} *const", f"xcheck_input{number}", arrays))
        lines.append(_table("size_t", f"xcheck_input{number}_length", list(map(str, sizes[spec.name]))))
    return "\n".join(lines)


def _quantization(number: int, spec: TensorSpec) -> Iterator[str]:
    if spec.scale is not None:
        yield f"#define XCHECK_INPUT{number}_SCALE {float(spec.scale)!r}"
        yield f"#define XCHECK_INPUT{number}_ZERO_POINT ({spec.zero_point})"


def _c_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def _array(identifier: str, values: Array) -> str:
    form = ", as bits" if values.dtype == np.float16 else ""
    remark = f"/* {values.dtype.name} {format_shape(values.shape)}{form} */\n"
    return remark + _table(_c_type(values.dtype.name), identifier, _literals(values.reshape(-1)) or ["0"])


def _table(c_type: str, identifier: str, items: Sequence[str]) -> str:
    rows = (", ".join(items[start : start + _PER_LINE]) for start in range(0, len(items), _PER_LINE))
    return f"static const {c_type} {identifier}[{len(items)}] = {{\n  " + ",\n  ".join(rows) + "\n};\n"


def _literals(flat: Array) -> list[str]:
    if flat.dtype in (np.float16, np.bool_):
        return _literals(flat.view(f"u{flat.itemsize}"))
    if flat.dtype.kind == "f":
        # An image has few distinct values, and printing the shortest digits is the slow part.
        bits, where = np.unique(flat.view(f"u{flat.itemsize}"), return_inverse=True)
        suffix = "f" if flat.dtype == np.float32 else ""
        texts = [_NONFINITE.get(text, text + suffix) for text in map(str, bits.view(flat.dtype))]
        return [texts[index] for index in where.tolist()]
    suffix = "u" if flat.dtype == np.uint64 else ""
    return ["INT64_MIN" if value == -(2**63) else f"{value}{suffix}" for value in flat.tolist()]


def _string(text: str) -> str:
    content = text.encode("utf-8", "backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in content) + '"'
