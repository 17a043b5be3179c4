"""What a network can come from. A file is told by its content, and never by its suffix."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any, Protocol

from caspar.errors import FormatError, ModelError
from caspar.interop.networks.from_onnx import OnnxGraph
from caspar.interop.networks.from_torch_file import TorchFile
from caspar.interop.networks.layers import Weight
from caspar.interop.networks.torch_archive import ADVICE, ZIP
from caspar.model.expr import Expr

#: A pickle starts with its protocol.
_PICKLE = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


class Network(Protocol):
    def __call__(self, x: Expr) -> Expr:
        """Of one vector."""

    def mixes_rows(self, n: int) -> bool:
        """Whether its result for one vector of n numbers depends on the others in a batch."""


def is_saved(source: Any) -> bool:
    """Whether it is a file, or an object that is read by way of its file."""
    return isinstance(source, str | os.PathLike) or _saver(source) is not None


def read(source: Any, weight: Weight) -> Network:
    if isinstance(source, str | os.PathLike):
        return _from_file(source, weight)
    if saver := _saver(source):
        saver.save(source, buffer := io.BytesIO())
        return TorchFile(type(source).__name__, buffer.getvalue(), weight)
    if hasattr(source, "named_modules"):
        from caspar.interop.networks.from_module import TracedModule

        return TracedModule(source, weight)
    raise ModelError(
        f"NNModel needs a torch.nn.Module, or the path of a file of torch.export, TorchScript or ONNX; got {source!r}"
    )


def _saver(source: Any) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return torch.jit
    return torch.export if torch and isinstance(source, torch.export.ExportedProgram) else None


def _from_file(path: str | os.PathLike[str], weight: Weight) -> Network:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise FormatError(path, None, error.strerror or str(error)) from None
    if not content:
        raise FormatError(path, None, "the file is empty")
    if content.startswith(ZIP):
        return TorchFile(path, content, weight)
    if content.startswith(_PICKLE):
        raise FormatError(path, None, f"it is a pickle. Unpickling can run any code, so NNModel does not. {ADVICE}")
    return OnnxGraph(path, weight)
