"""The zip archives that PyTorch writes, read as data.

PyTorch's own loaders run parts of a file: `torch.export.load` its pickles and its expressions for sizes, and
`torch.jit.load` its `__setstate__`. So neither is used. Here each name that a pickle may hold has a stand-in, and
nothing is imported.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

ZIP = b"PK\x03\x04"
ADVICE = "Save the network by torch.export.save(torch.export.export(module.eval(), (x,)), path), or pass the module"
#: NumPy's types, by the names of PyTorch's storages. A bfloat16 is the upper half of a float32.
TYPES = {
    "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8", "Half": "<f2", "Float": "<f4",
    "Double": "<f8", "Bool": "?", "BFloat16": "<u2",
}  # fmt: skip


class Refused(Exception):
    """Why a file is not read. It becomes a `FormatError` where the file's name is known."""


class Instance:
    """An object of TorchScript: the name of its class, and its attributes."""

    kind: str
    attributes: Any

    def __setstate__(self, attributes: Any) -> None:
        self.attributes = attributes


def tensor(storage: tuple[bytes, str], offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """NumPy checks that it lies within the data."""
    data, kind = storage
    size = np.dtype(TYPES[kind]).itemsize
    array = np.ndarray(tuple(shape), TYPES[kind], data, offset * size, [size * step for step in strides])
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if kind == "BFloat16" else array


class Archive:
    def __init__(self, content: bytes) -> None:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                # A file that is cut short may still end in an archive that it holds.
                if min(part.header_offset for part in archive.infolist()):
                    raise zipfile.BadZipFile("its table of contents is missing")
                files = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
        except Exception as error:  # zipfile's kinds, and those of each decompressor
            raise Refused(f"this zip archive is truncated or damaged: {error}") from None
        in_one_folder = len({name.partition("/")[0] for name in files}) == 1
        self.files = {name.split("/", 1)[-1] if in_one_folder else name: data for name, data in files.items()}
        if self.files.get("byteorder", b"little") != b"little":
            raise Refused("its numbers are big-endian. Save it again on a little-endian machine")
        #: Even those that are not needed, so that an archive with a foreign object is refused wherever that is.
        self.pickles = {
            name: self.unpickled(name) for name, data in self.files.items() if data and name.endswith(("pkl", ".pt"))
        }

    def __getitem__(self, name: str) -> bytes:
        if name not in self.files:
            raise Refused(f"the archive lacks its part {name}")
        return self.files[name]

    def unpickled(self, name: str) -> Any:
        if self[name].startswith(ZIP):
            return Archive(self[name]).pickles["data.pkl"]
        return _Unpickler(self, name).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: Archive, name: str) -> None:
        super().__init__(io.BytesIO(archive[name]))
        self._archive, self._name = archive, name

    def persistent_load(self, key: Any) -> tuple[bytes, str]:
        return self._archive[f"{self._name.removesuffix('.pkl')}/{key[2]}"], key[1]

    def find_class(self, module: str, name: str) -> Any:
        """Each stand-in is new or immutable, since a pickle can set attributes on it."""
        if module.partition(".")[0] == "__torch__":
            return type(name, (Instance,), {"kind": f"{module}.{name}"})
        match module, name:
            case "torch", _ if name.removesuffix("Storage") in TYPES:
                return name.removesuffix("Storage")
            case "torch", "Tensor":
                return None
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, gradient, hooks: tensor(storage, offset, shape, strides)
            case "torch._tensor", "_rebuild_from_type_v2":  # a tensor with notes on it, such as its dynamic axes
                return lambda rebuild, kind, arguments, notes: rebuild(*arguments)
            case (
                ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
                | ("torch.jit._pickle", "build_intlist" | "build_doublelist" | "build_boollist" | "build_tensorlist")
                | ("torch.jit._pickle", "restore_type_tag")
                | ("torch", "device")
                | ("__builtin__", "set")
            ):
                return lambda value, *notes: value
        raise Refused(
            f"its part {self._name} is a pickle of {module}.{name}, as when torch.save is given a whole module. "
            f"Unpickling can run any code, so NNModel reads only tensors. {ADVICE}"
        )
