import numpy as np
import pytest
import scipy.sparse as sp

from caspar.backends import choose
from caspar.backends.cpu import Cpu
from caspar.linear.sparse import Pattern, SparseLdl
from caspar.program.language import Program, Var
from caspar.terms.setup import Setup
from caspar.terms.stage import runtime_size


class Factorisation:
    """A program that factorises one pattern, and solves with it."""

    def __init__(self, backend, pattern):
        setup = Setup([])
        with Program(backend.lanes) as program:
            sizes = runtime_size(pattern.size), runtime_size(len(pattern.rows))
            ldl = self.ldl = SparseLdl(*sizes, setup, lambda bound: pattern, [])
            self.results = [Var(), Var(), Var()]
            ldl.factor()
            ldl.solve()
            for result, value in zip(self.results, (ldl.positive, ldl.negative, ldl.residual)):
                result.set(value)
        self.executable = backend.compile(program)
        self.space = setup.bind(program, self.executable, backend, {}).space

    def solve(self, entries, rhs):
        with self.space.memory.active():
            self.space.put(self.ldl.entries, np.asarray(entries, float))
            self.space.put(self.ldl.rhs, np.asarray(rhs, float))
            self.space.run()
            self.positive, self.negative, self.residual = (self.space[result] for result in self.results)
            assert np.array_equal(self.space.get(self.ldl.rhs), rhs)
            return self.space.get(self.ldl.solution)


@pytest.fixture
def backend(target):
    if target == "cuda":
        from caspar.backends.cuda import Cuda

        return Cuda()
    return Cpu() if target == "cpu" else choose.Interpreter()


def split(matrix, signs):
    """A pattern and its entries: both triangles mixed, shuffled, with some entries in two parts."""
    rng, lower, diagonal = np.random.default_rng(0), sp.tril(matrix, -1, "coo"), np.arange(len(signs))
    rows, columns = np.r_[lower.row, diagonal], np.r_[lower.col, diagonal]
    entries, twice = np.r_[lower.data, matrix.diagonal()], np.flatnonzero(rng.random(len(rows)) < 0.1)
    entries[twice] /= 2
    picked = rng.permutation(np.r_[np.arange(len(rows)), twice])
    flip = rng.random(len(picked)) < 0.5
    rows, columns = np.where(flip, columns[picked], rows[picked]), np.where(flip, rows[picked], columns[picked])
    return Pattern(len(signs), rows, columns, signs), entries[picked]


def kkt(n, m, density, dual=1e-3):
    rng = np.random.default_rng(n)
    root = sp.random(n, n, density, random_state=rng)
    jacobian = sp.random(m, n, density, random_state=rng) + sp.eye(m, n)
    matrix = sp.bmat([[root @ root.T + sp.eye(n), jacobian.T], [jacobian, -dual * sp.eye(m)]], "csr")
    return matrix, np.r_[np.ones(n), -np.ones(m)]


def grid(side, block=1):
    line = sp.diags([-1.0, 2.1, -1.0], [-1, 0, 1], (side, side))
    return sp.kron(sp.kronsum(line, line), np.eye(block) + 0.1, "csr"), np.ones(side * side * block)


def arrow(n):
    matrix = sp.diags([-1.0, 3.0, -1.0], [-1, 0, 1], (n, n), "lil")
    matrix[0, :] = matrix[:, 0] = 1.0
    matrix[0, 0] = -1.0
    return matrix.tocsr(), np.r_[-1, np.ones(n - 1)]


MATRICES = {
    "one": lambda: (sp.csr_matrix([[2.0]]), np.ones(1)),
    "diagonal": lambda: (sp.diags([1.0, -2.0, 3.0]).tocsr(), np.array([1, -1, 1])),
    "tiny": lambda: kkt(2, 1, 0.5),
    "dense": lambda: kkt(30, 13, 1.0),
    "sparse": lambda: kkt(120, 70, 0.02),
    "zero block": lambda: kkt(60, 30, 0.03, dual=0.0),
    "grid": lambda: grid(12, 3),
    "arrow": lambda: arrow(400),
}


@pytest.mark.parametrize("name", MATRICES)
def test_solves_and_counts_the_inertia(backend, name):
    matrix, signs = MATRICES[name]()
    pattern, entries = split(matrix, signs)
    ldl, rhs = Factorisation(backend, pattern), np.cos(np.arange(len(signs)))
    np.testing.assert_allclose(ldl.solve(entries, rhs), np.linalg.solve(matrix.toarray(), rhs), rtol=1e-8, atol=1e-9)
    assert (ldl.positive, ldl.negative) == ((signs > 0).sum(), (signs < 0).sum())
    assert ldl.residual < 1e-11
