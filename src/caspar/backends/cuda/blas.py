"""The matrix statements, by cuBLAS and cuSOLVER. Each is captured as a graph, to be a node of the program's."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from caspar.backends.cuda.driver import INSTALL, ok, start
from caspar.backends.exchange import address_of
from caspar.errors import DeviceError
from caspar.ir.program.matrices import Gemm, Geqrf, Getrf, Matrix, Potrf, Potri, Trsm
from caspar.ir.scalar.node import F64

if TYPE_CHECKING:
    from caspar.backends.workspace import Workspace
    from caspar.ir.program.statements import Routine

#: cuBLAS would otherwise allocate, which a conditional node may not.
WORKSPACE_BYTES = 32 << 20
DEFAULT_MATH, TF32_MATH = 0, 3


class _Libraries:
    """One GPU's handles. Graphs take turns on it, so all can share the workspace."""

    def __init__(self) -> None:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            paths = {name: load_nvidia_dynamic_lib(name).abs_path for name in ("cublas", "cusolver")}
        except DynamicLibNotFoundError:
            raise DeviceError(f"Large matrices need cuBLAS and cuSOLVER. {INSTALL}") from None
        self._libraries = {name: ctypes.CDLL(path) for name, path in paths.items()}
        self._handles = {name: c_void_p() for name in paths}
        cu = start()
        self.stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        for name, function in (("cublas", "cublas{}_v2"), ("cusolver", "cusolverDn{}")):
            _check(create := function.format("Create"), self._libraries[name][create](byref(self._handles[name])))
            self(function.format("SetStream"), c_void_p(int(self.stream)))
        self("cublasSetWorkspace_v2", c_void_p(int(ok(cu.cuMemAlloc(WORKSPACE_BYTES)))), c_size_t(WORKSPACE_BYTES))

    def __call__(self, function: str, *arguments: Any) -> None:
        name = "cublas" if function.startswith("cublas") else "cusolver"
        _check(function, self._libraries[name][function](self._handles[name], *arguments))


def _check(function: str, status: int) -> None:
    if status:
        raise DeviceError(f"{function} failed with status {status}")


@functools.cache
def _libraries(gpu: int) -> _Libraries:
    return _Libraries()


class _View(NamedTuple):
    """As the libraries take a matrix: by columns, or else as the transpose of one that is."""

    address: c_void_p
    rows: int
    columns: int
    leading: int
    by_rows: bool

    @property
    def T(self) -> _View:
        return self._replace(rows=self.columns, columns=self.rows, by_rows=not self.by_rows)

    @property
    def place(self) -> tuple[c_void_p, int]:
        return self.address, self.leading


class Captures:
    """Graphs for the routines of one workspace. They must not be made while another graph runs."""

    def __init__(self, gpu: int, space: Workspace, tensor_cores: bool) -> None:
        self._gpu, self._space, self._tensor_cores = gpu, space, tensor_cores
        self._graphs: dict[Routine, Any] = {}
        #: It must live as long as the graphs' copies do.
        self.scratch: dict[Routine, Any] = {}

    def graph(self, routine: Routine) -> Any:
        if routine not in self._graphs:
            cu, stream = start(), _libraries(self._gpu).stream
            self._issue(routine)  # the libraries set themselves up on a first call, which cannot be captured
            ok(cu.cuStreamSynchronize(stream))
            ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._issue(routine)
            finally:
                self._graphs[routine] = ok(cu.cuStreamEndCapture(stream))
        return self._graphs[routine]

    def close(self) -> None:
        for graph in self._graphs.values():
            start().cuGraphDestroy(graph)

    def _view(self, x: Matrix) -> _View:
        (first, rows, columns, down, across), array = map(self._space.size, x.numbers), self._space.arrays[x.buffer]
        by_rows = down != 1 or (columns > 1 and across < rows)
        leading = max(down, columns, 1) if by_rows else max(across, rows, 1)
        return _View(c_void_p(address_of(array) + first * array.itemsize), rows, columns, leading, by_rows)

    def _issue(self, s: Routine) -> None:
        out, arrays = self._view(s.arguments[0]), self._space.arrays
        m, n = out.rows, out.columns
        match s:
            case Gemm():
                self._multiply(s, out, self._view(s.a), self._view(s.b))
            case Trsm():
                self._solve(out, self._view(s.t), s.lower, s.unit)
            case Potri():
                self._solve(out, self._view(s.factor), True, False)
                self._solve(out, self._view(s.factor).T, False, False)
            case Potrf():
                work, length, _ = self._work(s, int(out.by_rows), n, *out.place)
                self._call(s, int(out.by_rows), n, *out.place, work, length, c_void_p(address_of(arrays[s.info])))
            case Getrf():
                work, _, spare = self._work(s, m, n, *out.place)
                self._call(s, m, n, *out.place, work, c_void_p(address_of(arrays[s.pivots])), spare)
            case Geqrf():
                work, length, spare = self._work(s, m, n, *out.place, spare=n + 1)
                self._call(s, m, n, *out.place, c_void_p(spare.value + 8), work, length, spare)

    def _call(self, s: Routine, *arguments: Any, suffix: str = "") -> None:
        _libraries(self._gpu)(f"cusolverDnD{s.name}{suffix}", *arguments)

    def _work(self, s: Routine, *arguments: Any, spare: int = 1) -> tuple[c_void_p, int, Any]:
        """A workspace, its length, and the address of some `spare` entries for results that nothing reads."""
        self._call(s, *arguments, byref(length := c_int()), suffix="_bufferSize")
        if s not in self.scratch:
            self.scratch[s] = self._space.memory.zeros(length.value + spare, np.float64)
            ok(start().cuCtxSynchronize())
        address = address_of(self.scratch[s])
        return c_void_p(address), length.value, c_void_p(address + 8 * length.value)

    def _multiply(self, s: Gemm, out: _View, a: _View, b: _View) -> None:
        """Tensor cores take float64 unasked, as they round no differently."""
        call, double = _libraries(self._gpu), s.out.buffer.type == F64
        alpha, beta = (byref((c_double if double else c_float)(x)) for x in (s.alpha, s.beta))
        symmetric = s.lower and double and a.address.value == b.address.value and a[1:] == b.T[1:]
        upper = int(out.by_rows)
        if out.by_rows:
            out, a, b = out.T, b.T, a.T
        call("cublasSetMathMode", TF32_MATH if self._tensor_cores and not double else DEFAULT_MATH)
        if symmetric:
            call("cublasDsyrk_v2", upper, int(a.by_rows), out.rows, a.columns, alpha, *a.place, beta, *out.place)
        else:
            shapes = int(a.by_rows), int(b.by_rows), out.rows, out.columns, a.columns
            call(f"cublas{'D' if double else 'S'}gemm_v2", *shapes, alpha, *a.place, *b.place, beta, *out.place)

    def _solve(self, out: _View, t: _View, lower: bool, unit: bool) -> None:
        call, upper = _libraries(self._gpu), int(lower == t.by_rows)
        if out.columns == 1:
            stride = out.leading if out.by_rows else 1
            call("cublasDtrsv_v2", upper, int(t.by_rows), int(unit), out.rows, *t.place, out.address, stride)
        else:
            shape = (out.columns, out.rows) if out.by_rows else (out.rows, out.columns)
            kinds = int(out.by_rows), upper, int(out.by_rows != t.by_rows), int(unit)
            call("cublasDtrsm_v2", *kinds, *shape, byref(c_double(1)), *t.place, *out.place)
