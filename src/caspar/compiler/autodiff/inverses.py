"""How the squares of derivatives pass through the solve of an implicit stage. These are estimates, in O(n²)."""

from __future__ import annotations

from caspar.ir.factorisations import Job
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import Node, select, sqrt
from caspar.ir.stages import Loop, Rule, Source, Stage, runtime_size

#: So many vectors of irregular signs are solved for. Their entries have this mean square.
SAMPLES, MEAN_SQUARE = 8, 7 / 12


def through_inverse(stage: Stage, squares: Source, adjoint: bool) -> Stage:
    """(M∘M)·squares, where M is the inverse that the stage's tangent applies, or its adjoint.

    For a solve, M∘M·u is the mean of (M·(z∘√u))² over signs z, and `squares` is taken as u times a row of weights.
    For a Cholesky factor, M is taken as its diagonal.
    """
    assert stage.operation and stage.operand is not None
    operation = stage.operation.derivative(adjoint)
    n, count = operation.of.n, operation.of.count
    if operation.job is Job.PERTURB:
        loops = _loops(count, n, n)
        m, i, j = (loop.index for loop in loops)
        at, pivot = (m * n + i) * n + j, stage.operand.value.read((m * n + j) * n + j)
        return _summed(stage.size, loops, at, select(j <= i, squares.read(at) / pivot**2, 0.0))
    known = isinstance(stage.size.value, int)
    width = stage.size.value // (count * n) if known else stage.size // (count * n)
    loops, sampled = _loops(count, n, width), _loops(count, n, SAMPLES)
    m, i, c = (loop.index for loop in loops)
    at = (m * n + i) * width + c
    weights = _summed(runtime_size(count * width), loops, m * width + c, squares.read(at))
    weight = weights.read(m * width + c)
    shares = _summed(runtime_size(count * n), loops, m * n + i, select(weight > 0, squares.read(at) / weight, 0.0))
    columns = _summed(runtime_size(count), (loops[0], loops[2]), m, select(weight > 0, 1.0, 0.0))
    p, k, s = (loop.index for loop in sampled)
    place = (p * n + k) * SAMPLES + s
    probes = _summed(runtime_size(count * n * SAMPLES), sampled, place, irregular(k, s) * sqrt(shares.read(p * n + k)))
    probes.operation, probes.operand = operation, stage.operand
    gains = _summed(shares.size, sampled, p * n + k, probes.read(place) ** 2 / (SAMPLES * MEAN_SQUARE))
    return _summed(stage.size, loops, at, select(weight.eq(0), 0.0, gains.read(m * n + i) * weight / columns.read(m)))


def curvature_of_factor(stage: Stage, adjoint: Stage) -> Rule:
    """A Cholesky factor's own second derivative by each entry of its matrix, given the cost's first ones."""
    assert stage.operation
    n = stage.operation.of.n
    loops = _loops(stage.operation.of.count, n, n)
    m, i, j = (loop.index for loop in loops)
    at, left, right = ((m * n + p) * n + q for p, q in ((i, j), (i, i), (j, j)))
    slope = abs(adjoint.read(at)) + sqrt(abs(adjoint.read(left) * adjoint.read(right)))
    return Rule.of(loops, [(at, select((j <= i) & (slope > 0), slope / (stage.read(left) * stage.read(right)), 0.0))])


def _loops(*sizes: int | Node) -> tuple[Loop, ...]:
    return tuple(map(Loop.over, sizes))


def _summed(size: Node, loops: tuple[Loop, ...], index: Node, value: Node) -> Stage:
    return Stage(size, [Rule.of(loops, [(index, value)])])
