"""Dense routines, by the back end's library and by our own kernels, against NumPy and SciPy."""

import itertools

import numpy as np
import pytest
import scipy.linalg

from caspar.backends.cpu import Cpu
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, call
from caspar.ir.program.matrices import Geqrf, Getrf, Matrix
from caspar.ir.scalar.node import F32, F64, INT
from caspar.ir.stages import runtime_size
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.products import gemm
from caspar.linalg.dense.triangular import trsm

rng = np.random.default_rng(0)


class Bench:
    """Matrices that lie inside larger ones, by rows or by columns."""

    def __init__(self, backend):
        self.backend, self.program, self.values = backend, backend.program(), {}

    def matrix(self, array, order="C", type=F64):
        padded = np.pad(array, ((1, 2), (3, 1)), constant_values=np.nan)
        buffer = Buffer("matrix", type, padded.size)
        whole = (Matrix.by_rows if order == "C" else Matrix.by_columns)(buffer, *map(runtime_size, padded.shape))
        self.values[buffer] = padded, order
        return whole.block(1, 3, *map(runtime_size, array.shape))

    def run(self):
        self.space = Setup([]).bind(self.backend.load(self.backend.compile(self.program)), {}).space
        with self.space.memory.active():
            for buffer, (padded, order) in self.values.items():
                self.space.put(buffer, padded.ravel(order))
        self.space.run()

    def get(self, buffer):
        with self.space.memory.active():
            return self.space.get(buffer)

    def __getitem__(self, matrix):
        padded, order = self.values[matrix.buffer]
        found = self.get(matrix.buffer).reshape(padded.shape, order=order)
        assert np.isnan(found[np.isnan(padded)]).all()
        return found[1:-2, 3:-1]


def definite(n):
    root = rng.normal(size=(n, n + 5))
    return root @ root.T + np.eye(n)


@pytest.mark.parametrize("shape", [(13, 19, 7), (410, 333, 70), (90, 70, 1501), (1100, 1, 1000)])
def test_products(backend, shape):
    (m, n, k), bench, expected = shape, Bench(backend), {}
    a, b, c = rng.normal(size=(m, k)), rng.normal(size=(k, n)), rng.normal(size=(m, n))
    layouts = ["CCC", "FFC", "CFF"] if m * n * k < 10**4 or n == 1 else itertools.product("CF", repeat=3)
    with bench.program:
        for beta, orders in zip(itertools.cycle([0, 1]), layouts):
            out, left, right = map(bench.matrix, (c, a, b), orders)
            gemm(out, left, right, -1, beta)
            expected[out] = beta * c - a @ b
    bench.run()
    for out, value in expected.items():
        np.testing.assert_allclose(bench[out], value, atol=1e-11)


@pytest.mark.parametrize(("n", "k"), [(21, 30), (700, 40), (100, 3001)])
def test_symmetric_products(backend, n, k):
    a, bench, found = rng.normal(size=(k, n)), Bench(backend), []
    with bench.program:
        for (first, second), type in zip(["CF", "FF", "CC", "FC"], [F64, F64, F64, F32]):
            out, factor = bench.matrix(np.ones((n, n)), first, type), bench.matrix(a, second, type)
            gemm(out, factor.T, factor, 1, 1, lower=True)
            found.append(out)
    bench.run()
    for out in found:
        tolerance = 1e-10 if out.buffer.type == F64 else 2e-3 * k  # TF32 has three digits
        np.testing.assert_allclose(np.tril(bench[out]), np.tril(a.T @ a + 1), atol=tolerance)


@pytest.mark.parametrize(("n", "order"), [(1, "F"), (17, "F"), (333, "F"), (205, "C")])
def test_cholesky_solves_and_inverse(backend, n, order):
    a, bench, solves = definite(n), Bench(backend), []
    with bench.program:
        factor, inverse = bench.matrix(a, order), bench.matrix(a, "C")
        failed, refused = potrf(factor), potrf(bench.matrix(a - 2 * np.diag(np.arange(n) == n // 2) * a, order))
        potri(factor, inverse)
        for columns, layout in [(1, "C"), (3, "F"), (70, "C"), (70, "F")]:
            b = rng.normal(size=(n, columns))
            trsm(factor, x := bench.matrix(b, layout))
            trsm(factor.T, x, lower=False)
            solves.append((x, b))
    bench.run()
    assert (bench.space[failed], bench.space[refused]) == (0, 1)
    np.testing.assert_allclose(np.tril(bench[factor]), np.linalg.cholesky(a), atol=1e-10)
    np.testing.assert_allclose(bench[inverse], np.linalg.inv(a), atol=1e-10)
    for x, b in solves:
        np.testing.assert_allclose(bench[x], np.linalg.solve(a, b), atol=1e-10)


def test_lu_and_qr(backend):
    a, tall, bench = rng.normal(size=(301, 301)), rng.normal(size=(4100, 70)), Bench(backend)
    with bench.program:
        call(Getrf(lu := bench.matrix(a, "F"), pivots := Buffer("pivots", INT, 301)))
        trsm(lu, x := bench.matrix(np.eye(301)), unit=True)
        call(Geqrf(r := bench.matrix(tall, "F")))
    bench.run()
    expected, rows = scipy.linalg.lu_factor(a)
    np.testing.assert_allclose(bench[lu], expected, atol=1e-9)
    np.testing.assert_array_equal(bench.get(pivots), rows + 1)
    np.testing.assert_allclose(bench[x], np.linalg.inv(np.tril(expected, -1) + np.eye(301)), atol=1e-8)
    np.testing.assert_allclose(abs(np.triu(bench[r][:70])), abs(np.linalg.qr(tall, "r")), atol=1e-10)


def test_the_bits_do_not_depend_on_the_threads():
    a, found = rng.normal(size=(6000, 400)), []
    for threads in (1, 2, 5):
        bench = Bench(Cpu(threads))
        with bench.program:
            tall, square, inverse = bench.matrix(a, "F"), bench.matrix(a[:400]), bench.matrix(a[:400])
            gemm(square, tall.T, tall, lower=True)
            potrf(square)
            potri(square, inverse)
            call(Geqrf(tall))
        bench.run()
        found.append(bench[inverse].tobytes() + np.triu(bench[tall][:400]).tobytes())
    assert found[0] == found[1] == found[2]
