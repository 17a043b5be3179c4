"""The container: a ZIP file with `solver.json` and arrays in NumPy's format."""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from caspar.errors import FormatError
from caspar.outputs import FileName, file_aside

FORMAT, INDEX = "caspar-solver", "solver.json"
#: Python writes the first, which older releases read too. C++ writes the second.
VERSIONS = 1, 2
MAX_BYTES = 16 * 2**30
_DTYPES = ("<f8", "<i4", "<i8", "|b1")


def write(path: FileName, index: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    with file_aside(path) as aside, zipfile.ZipFile(aside, "w") as archive:
        text = json.dumps({"format": FORMAT, "version": VERSIONS[0]} | index, allow_nan=False, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(INDEX), text, zipfile.ZIP_DEFLATED)
        for k, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{k}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)


def read(path: FileName, max_bytes: float) -> tuple[dict[str, Any], list[np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise FormatError(path, None, f"its contents pass the limit of {max_bytes:,.0f} bytes (max_bytes)")
            index = json.loads(archive.read(INDEX).decode(errors="replace"))  # a C++ string may hold any bytes
            if index["format"] != FORMAT:
                raise ValueError("another program wrote it")
            if index["version"] not in VERSIONS:
                raise FormatError(path, None, f"it has format version {index['version']!r}, and needs a newer Caspar")
            return index, [_array(archive.read(f"{k}.npy")) for k in range(len(archive.namelist()) - 1)]
    except FormatError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy each have their own kinds
        cause = getattr(error, "strerror", None) or f"this is no saved solver, or it is cut short or damaged ({error})"
        raise FormatError(path, None, cause) from None


def _array(content: bytes) -> np.ndarray:
    """The header's shape is checked against the bytes that are there, and nothing is allocated for it."""
    np.lib.format.read_magic(stream := io.BytesIO(content))
    shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
    if by_columns or dtype.str not in _DTYPES or math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array does not fit its header")
    return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape)
