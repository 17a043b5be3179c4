"""A file of `torch.export` or TorchScript, on one vector. Reading it needs no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from caspar.compiler.lower.values import value_of
from caspar.errors import CasparError, FormatError, ModelError
from caspar.interop.networks.aten_operators import Tensor
from caspar.interop.networks.from_export import ExportedGraph, is_exported
from caspar.interop.networks.from_script import Script, is_script
from caspar.interop.networks.layers import Weight, agree, samples
from caspar.interop.networks.torch_archive import ADVICE, Archive, Refused
from caspar.model.expr import Expr, asexpr
from caspar.outputs import FileName


class TorchFile:
    def __init__(self, path: FileName, content: bytes, weight: Weight) -> None:
        self._path = path
        with self._reading():
            self._program = _program(Archive(content))
            self._weights = {name: weight(name, x) for name, x in self._program.weights.items() if x.dtype.kind == "f"}
        #: For each length of vector, the size of the batch that it fills, or 0 if it is no row of a batch.
        self._rows: dict[int, int] = {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CasparError:
            raise
        except Refused as error:
            raise FormatError(self._path, None, str(error)) from None
        except Exception as error:  # whatever a malformed pickle, graph or source leads to
            cause = f"it is damaged, or in a form that NNModel does not know ({type(error).__name__}: {error})"
            raise FormatError(self._path, None, cause) from None

    def __call__(self, x: Expr) -> Expr:
        if (n := x.size) not in self._rows:
            self._rows[n] = self._batch_for(n)
        if not (rows := self._rows[n]):
            return self._of(x.reshape(self._program.shape or n))
        y = self._of_rows(x[None] if rows == 1 else x + np.zeros((rows, 1)))
        return y[0] if y.shape[:1] == (rows,) else y

    def mixes_rows(self, n: int) -> bool:
        shape = self._program.shape or [-1, -1]
        if not _is_row(shape, n) or shape[0] == 1:
            return False
        # The batch keeps its size, which the file may have fixed.
        rows = samples(max(shape[0], 2), n)
        whole, last = self._tried(rows), self._tried(rows[[-1] * len(rows)])
        if whole is None or last is None:
            return False
        return whole.shape[:1] != (len(rows),) or not agree(whole[-1], last[0])

    def _batch_for(self, n: int) -> int:
        shape, x = self._program.shape, samples(1, n)
        if shape is None:  # a vector is a batch of one, unless the module is written for vectors
            with suppress(CasparError):
                self._of(asexpr(x[0]))
                return int((y := self._tried(x)) is not None and y.shape[:1] == (1,) and not self.mixes_rows(n))
            return 1
        if not _is_row(shape, n):
            if shape != [-1] and (-1 in shape or math.prod(shape) != n):
                raise ModelError(f"The network's input has the shape {shape}, which {n} numbers do not determine")
            return 0
        if shape[0] > 1 and self.mixes_rows(n):
            raise ModelError(f"The network mixes the rows of its input of shape {shape}. Give it all as one vector")
        if shape[0] <= 1:
            return 1
        one, whole = self._tried(x), self._tried(x[[0] * shape[0]])
        same = one is not None and whole is not None and one.shape == whole[:1].shape and agree(one, whole[0])
        return 1 if same else shape[0]

    def _tried(self, rows: np.ndarray) -> np.ndarray | None:
        """The result, if the network takes this batch."""
        try:
            return np.asarray(value_of(self._of_rows(asexpr(rows)), {}))
        except CasparError:
            return None

    def _of_rows(self, rows: Expr) -> Expr:
        return self._of(rows.reshape(len(rows), *(self._program.shape or [-1, -1])[1:]))

    def _of(self, x: Expr) -> Expr:
        weights = {name: Tensor(value, varies=True, kept=True) for name, value in self._weights.items()}
        with self._reading():
            if not isinstance(y := self._program.run(Tensor(x, varies=True), weights), Tensor):
                raise Refused("NNModel needs a network that returns one tensor")
            return asexpr(y.value)


def _is_row(shape: list[int], n: int) -> bool:
    """Whether n numbers fill one row of a batch of this shape."""
    own, known = shape[1:], abs(math.prod(shape[1:]))
    return bool(own) and own.count(-1) <= 1 and (n % known == 0 if -1 in own else n == known)


def _program(archive: Archive) -> ExportedGraph | Script:
    if is_exported(archive):
        return ExportedGraph(archive)
    if is_script(archive):
        return Script(archive)
    if "data.pkl" in archive.files:
        raise Refused(f"it is a file of torch.save, with weights and no network. Load them into their module. {ADVICE}")
    raise Refused("this zip archive is a file of neither torch.export nor TorchScript")
