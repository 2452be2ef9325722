import io

import numpy as np
import pytest

from xcheck import InputError
from xcheck.formats.arrays import NPY_MAGIC, parse_npy, parse_npz


@pytest.mark.parametrize("shape", [(10**30, 0), (True, 2), (1,) * 70])
def test_a_shape_that_numpy_cannot_hold_is_refused(shape):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    with pytest.raises(InputError, match="its shape is impossible"):
        parse_npy(NPY_MAGIC + b"\1\0" + len(header).to_bytes(2, "little") + header + bytes(8), "x.npy")


@pytest.mark.parametrize("method", [12, 14, 99], ids=["bzip2", "lzma", "unknown"])
def test_an_archive_that_misnames_its_compression_is_refused(method):
    np.savez(file := io.BytesIO(), a=np.arange(9999))
    content = bytearray(file.getvalue())
    content[content.rindex(b"PK\1\2") + 10] = method
    with pytest.raises(InputError, match="is not a valid"):
        parse_npz(bytes(content), "x.npz")
