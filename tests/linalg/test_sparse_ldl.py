from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from caspar import system, threads
from caspar.backends.cpu import Cpu, native, toolchain
from caspar.backends.numpy import Interpreter
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Var
from caspar.ir.scalar.node import F64
from caspar.ir.stages import runtime_size
from caspar.linalg.sparse import analysis, fronts, ordering, plan, pre_elimination, setup, tables
from caspar.linalg.sparse.block import Block
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.ldl import SparseLdl
from caspar.linalg.sparse.minimum_degree import minimum_degree
from caspar.linalg.sparse.setup import Pattern


class Factorisation:
    """A program that factorises one pattern, and solves with it."""

    def __init__(self, backend, pattern, looks=None, block=None):
        steps = Setup([])
        with backend.program() as program:
            sizes = runtime_size(pattern.size), runtime_size(len(pattern.rows))
            dense = None
            if block is not None:
                stored, size = Buffer("block", F64, given=True), runtime_size(len(block))
                steps.step(lambda bound: bound.space.put(stored, block))
                dense = Block(runtime_size(pattern.dense.start), size, lambda i, k: stored[i * size + k])
            ldl = self.ldl = SparseLdl(*sizes, steps, lambda bound: pattern, [], dense=dense)
            self.results = [Var(), Var(), Var()]
            if looks:
                left = Var()
                left.set(looks)
                ldl.interrupted = lambda: left.set(left - 1) or left <= 0
            ldl.factor()
            self.tolerance = Var()
            ldl.tolerance.set(self.tolerance)
            ldl.solve()
            for result, value in zip(self.results, (ldl.positive, ldl.negative, ldl.residual)):
                result.set(value)
        self.source = lambda: backend.source(program)
        self.space = steps.bind(backend.load(backend.compile(program)), {}).space

    def solve(self, entries, rhs):
        with self.space.memory.active():
            self.space.put(self.ldl.entries, np.asarray(entries, float))
            self.space.put(self.ldl.rhs, np.asarray(rhs, float))
            self.space.run()
            self.positive, self.negative, self.residual = (self.space[result] for result in self.results)
            assert np.array_equal(self.space.get(self.ldl.rhs), rhs)
            return self.space.get(self.ldl.solution)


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


def graph_of(pattern):
    return Graph.of(pattern.rows, pattern.columns, np.arange(pattern.size))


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


def trajectory(stages):
    """Stages of four states and two controls, tied by equalities with no regularisation."""
    rng = np.random.default_rng(0)
    dynamics = sp.kron(sp.eye(stages, stages + 1), 0.3 * rng.normal(size=(4, 6)))
    jacobian = dynamics + sp.kron(sp.eye(stages, stages + 1, 1), sp.eye(4, 6))
    hessian = sp.kron(sp.eye(stages + 1), np.eye(6) + 0.2)
    matrix = sp.bmat([[hessian, jacobian.T], [jacobian, None]], "csr")
    matrix.eliminate_zeros()
    return matrix, np.r_[np.ones(hessian.shape[0]), -np.ones(4 * stages)]


MATRICES = {
    "one": lambda: (sp.csr_matrix([[2.0]]), np.ones(1)),
    "diagonal": lambda: (sp.diags([1.0, -2.0, 3.0]).tocsr(), np.array([1, -1, 1])),
    "tiny": lambda: kkt(2, 1, 0.5),
    "dense": lambda: kkt(30, 13, 1.0),
    "sparse": lambda: kkt(120, 70, 0.02),
    "grid": lambda: grid(12, 3),
    "trajectory": lambda: trajectory(20),
    "separate parts": lambda: (sp.kron(sp.eye(9), grid(2)[0], "csr"), np.ones(36)),
    "zero pivots": lambda: (-kkt(150, 120, 0.02, dual=0.0)[0][::-1, ::-1], np.r_[np.ones(120), -np.ones(150)]),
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


def test_a_dense_block_is_added_to_the_entries(backend):
    (matrix, signs), root = kkt(120, 70, 0.02), np.random.default_rng(0).normal(size=(45, 45))
    pattern, entries = split(matrix, signs)
    ldl, whole = Factorisation(backend, pattern._replace(dense=range(13, 58)), block=root @ root.T), matrix.toarray()
    whole[13:58, 13:58] += root @ root.T
    ldl.space[ldl.tolerance] = np.inf  # so that refinement mends nothing
    np.testing.assert_allclose(ldl.solve(entries, signs), np.linalg.solve(whole, signs), rtol=1e-8)
    assert (ldl.positive, ldl.negative) == (120, 70)


def test_the_inertia_is_that_of_the_matrix_and_not_of_the_signs(backend):
    matrix, signs = kkt(20, 8, 0.2)
    matrix = (matrix - 2 * sp.diags((signs > 0) * 1.0)).tocsr()
    pattern, entries = split(matrix, signs)
    ldl, eigenvalues = Factorisation(backend, pattern), np.linalg.eigvalsh(matrix.toarray())
    ldl.solve(entries, signs)
    assert (ldl.positive, ldl.negative) == ((eigenvalues > 0).sum(), (eigenvalues < 0).sum()) != (20, 8)


def test_nan_is_no_pivot_and_leaves_no_trace(backend):
    matrix, signs = kkt(40, 15, 0.05)
    pattern, entries = split(matrix, signs)
    ldl = Factorisation(backend, pattern)
    before = ldl.solve(entries, signs)
    ldl.solve(np.r_[np.nan, entries[1:]], signs)
    assert ldl.positive + ldl.negative < 55 and not ldl.residual < 1
    assert np.array_equal(ldl.solve(entries, signs), before)
    assert not ldl.solve(entries, 0 * signs).any() and ldl.residual == 0


def test_a_singular_matrix_shows_in_the_residual(backend):
    pattern, entries = split(sp.csr_matrix([[1.0, 1, 1], [1, 0, 0], [1, 0, 0]]), np.array([1, -1, -1]))
    ldl = Factorisation(backend, pattern)
    ldl.solve(entries, [1, 2, 2])
    assert ldl.residual < 1e-12 and (ldl.positive, ldl.negative) == (1, 2)
    ldl.solve(entries, [1, 2, 3])
    assert ldl.residual > 0.01


def test_the_code_is_the_same_for_every_matrix():
    first, second = (Factorisation(Cpu(), split(*MATRICES[name]())[0]) for name in ("tiny", "grid"))
    assert first.source() == second.source()


def test_the_bits_do_not_depend_on_how_the_work_is_shared(monkeypatch):
    matrix, signs = grid(16, 3)
    pattern, entries = split(matrix, signs)
    alone = Factorisation(Cpu(1), pattern).solve(entries, signs)
    monkeypatch.setattr(plan, "THREADS", plan.THREADS._replace(grain=1.0, large=1.0))
    monkeypatch.setattr(plan, "BLOCK", (2, 2))
    factor, _, _ = plan.plans(analysis.analyse(*pattern[:3], None, plan.THREADS), plan.THREADS)
    assert factor.teams > 1 and (factor.jobs[:, 2] >= 0).any()
    assert np.array_equal(Factorisation(Cpu(3), pattern).solve(entries, signs), alone)


@pytest.mark.parametrize("matrix", [grid(20, 3), kkt(300, 200, 0.01, dual=0.0)])
def test_teams_that_wait_for_one_another_find_the_bits_of_those_that_go_level_by_level(backend, monkeypatch, matrix):
    if not backend.waits:
        pytest.skip("its teams cannot wait")
    monkeypatch.setattr(plan, "LONG", 1e6)  # so that tasks span launches
    (pattern, entries), signs = split(*matrix), matrix[1]
    waiting = Factorisation(backend, pattern)
    monkeypatch.setattr(backend, "waits", False)
    by_levels = Factorisation(backend, pattern)
    for scale in (1, 3):
        found = waiting.solve(scale * entries, signs)
        np.testing.assert_allclose(scale * matrix[0] @ found, signs)
        assert np.array_equal(found, by_levels.solve(scale * entries, signs))


def test_the_tables_do_not_depend_on_the_threads_that_find_them(monkeypatch):
    def tables_of(cores):
        monkeypatch.setattr(system, "cores", lambda: cores)
        monkeypatch.setattr(threads, "LEAST_BYTES", 1000)
        monkeypatch.setattr(setup, "SHARED_ENTRIES", 0 if cores > 1 else np.inf)
        arrays = Factorisation(Interpreter(), pattern).space.arrays
        return [array for buffer, array in arrays.items() if buffer.given]

    pattern, _ = split(*grid(30, 2))
    assert all(map(np.array_equal, tables_of(1), tables_of(3)))


def test_one_thread_can_be_interrupted_in_the_middle_of_a_front(monkeypatch):
    monkeypatch.setattr(plan, "LONG", 1e5)
    monkeypatch.setattr(tables, "BRIEF", 1e5)
    matrix, signs = kkt(250, 50, 1.0)
    pattern, entries = split(matrix, signs)
    ldl = Factorisation(Cpu(1), pattern, looks=4)
    assert not ldl.solve(entries, signs).any() and (ldl.positive, ldl.negative, ldl.residual) == (0, 0, np.inf)
    np.testing.assert_allclose(matrix @ Factorisation(Cpu(1), pattern, looks=999).solve(entries, signs), signs)


@pytest.mark.parametrize("name", ["sparse", "grid", "zero pivots"])
def test_four_lanes(monkeypatch, name):
    monkeypatch.setattr(toolchain, "simd_lanes", lambda: 4)
    matrix, signs = MATRICES[name]()
    pattern, entries = split(matrix, signs)
    np.testing.assert_allclose(matrix @ Factorisation(Cpu(), pattern).solve(entries, signs), signs)


@pytest.mark.parametrize("method", [minimum_degree, ordering.nested_dissection])
@pytest.mark.parametrize("matrix", [grid(9, 2), arrow(300), kkt(200, 100, 0.005), kkt(150, 50, 0.1)])
@pytest.mark.lowest
def test_fronts_hold_every_entry_of_the_factor(method, matrix):
    pattern, _ = split(*matrix)
    vertex = graph_of(pattern).supervariables()
    graph = Graph.of(pattern.rows, pattern.columns, vertex)
    found = fronts.find_fronts(graph, vertex, ordering.ordered(graph, method))
    filled, held = matrix[0].toarray()[np.ix_(found.order, found.order)] != 0, np.zeros(matrix[0].shape, bool)
    for k in range(pattern.size):
        filled[k:, k:] |= np.outer(filled[k:, k], filled[k:, k])
    for front, (start, stop) in enumerate(pairwise(found.starts)):
        held[np.r_[start:stop, np.split(found.border_rows, found.border_starts[1:])[front]], start:stop] = True
    assert sorted(found.order) == list(range(pattern.size))
    assert not (np.tril(filled) & ~held).any()


@pytest.mark.parametrize("matrix", [grid(40), grid(15, 3), kkt(600, 300, 0.003)])
def test_minimum_degree_fills_about_as_little_as_superlu(matrix):
    order = np.argsort(minimum_degree(graph_of(split(*matrix)[0])))
    ours = splu(matrix[0][order][:, order].tocsc(), "NATURAL", 0, options={"SymmetricMode": True})
    theirs = splu(matrix[0].tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    assert ours.L.nnz < 1.1 * theirs.L.nnz


@pytest.mark.parametrize("compiler", [None, ["false"]])
def test_the_analysis_is_the_same_with_no_compiler_that_works(compiler, monkeypatch):
    def tables_of(name):
        factorisation = Factorisation(Interpreter(), split(*MATRICES[name]())[0])
        return [array.tolist() for buffer, array in factorisation.space.arrays.items() if buffer.given]

    names = "sparse", "grid", "trajectory", "arrow"
    monkeypatch.setattr(native, "FEW", 0)
    monkeypatch.setattr(pre_elimination, "LARGE", 0)
    in_c = [tables_of(name) for name in names]
    assert native._libraries["caspar.linalg.sparse"]
    monkeypatch.setattr(native, "_libraries", {})
    monkeypatch.setattr(toolchain, "find_compiler", lambda: compiler)
    assert [tables_of(name) for name in names] == in_c
    assert native._libraries == {"caspar.linalg.sparse": None}


@pytest.mark.parametrize("matrix", [trajectory(500), arrow(20_000)])
def test_a_long_chain_gets_a_low_tree_on_a_gpu(matrix):
    pattern, _ = split(*matrix)
    assert plan.depth(analysis.analyse(*pattern[:3], None, plan.WARPS), plan.WARPS) < 20


@pytest.mark.lowest
def test_the_rows_of_a_regression_share_fronts():
    rows, data = 400, np.random.default_rng(0).normal(size=(400, 20))
    matrix = sp.bmat([[sp.eye(20), data.T], [data, -sp.eye(rows)]], "csr")
    pattern, entries = split(matrix, np.r_[np.ones(20), -np.ones(rows)])
    assert len(analysis.analyse(pattern.size, pattern.rows, pattern.columns, None, plan.THREADS).parent) < rows / 8
    rhs = np.arange(420.0)
    np.testing.assert_allclose(matrix @ Factorisation(Cpu(), pattern).solve(entries, rhs), rhs, atol=1e-9)


def test_a_network_is_ordered_by_its_core():
    """A flow on each edge of a grid, with an equation that ties it to the potentials at its ends."""
    line, eye = sp.diags([1.0, -1.0], [0, 1], (39, 40)), sp.eye(40)
    edges = sp.vstack([sp.kron(line, eye), sp.kron(eye, line)])
    jacobian = sp.hstack([edges, sp.eye(edges.shape[0])])
    hessian = sp.block_diag([grid(40)[0], sp.eye(edges.shape[0], format="csr")])
    matrix = sp.bmat([[hessian, jacobian.T], [jacobian, None]], "csr")
    matrix.eliminate_zeros()
    signs = np.r_[np.ones(jacobian.shape[1]), -np.ones(jacobian.shape[0])]
    pattern, entries = split(matrix, signs)
    _, core, _ = pre_elimination.pre_eliminated(graph_of(pattern))
    assert core.size <= 1600
    np.testing.assert_allclose(matrix @ Factorisation(Cpu(), pattern).solve(entries, signs), signs)
