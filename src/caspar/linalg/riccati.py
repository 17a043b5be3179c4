"""The Riccati recursion (Rao, Wright and Rawlings, 1998), for stages whose sizes are known when compiling.

A stage has states s, controls u, and dependents d: the next stage's states, and then any inner unknowns. It solves

    minimise Σ ½ vᵀ H v - rᵀ v    subject to d = G w + g,    with w = (s, u) and v = (w, d).

One team goes through the stages, with a lane for each column. Entries that are zero in all stages cost nothing, so a
slack is eliminated for the price of the rows that hold it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.ir.program.language import Buffer, Procedure, Var, barrier, clear, current, serial, teams, when
from caspar.ir.scalar.node import F64, FALSE, ZERO, Node, const, finite, is_number, maximum, minimum, select, total
from caspar.ir.stages import runtime_size
from caspar.linalg.small_matrices import Ldl, lower_pairs
from caspar.linalg.sparse.team import is_simd

#: A stage's products are written out up to so many terms. Longer ones spill their registers, so they loop over rows.
MOST_TERMS = 600


@dataclass(frozen=True, eq=False)
class StageShape:
    """The sizes of every stage, and which entries can be nonzero in any. Smaller stages are padded."""

    states: int
    controls: int
    inner: int
    #: H has only the rows and columns of w, unless some entry lies outside them. None is between two next states.
    hessian: np.ndarray
    dynamics: np.ndarray

    @property
    def width(self) -> int:
        return self.states + self.controls

    @property
    def dependents(self) -> int:
        return self.states + self.inner


def _padded(n: int) -> int:
    """A row that is stored is whole registers long, as masked stores are slow."""
    return n + -n % current().lanes if is_simd() else n


@contextmanager
def _columns(lane: Node, n: int) -> Iterator[Node]:
    """A register's last lanes may read past the row, and work on numbers that nothing uses."""
    width = current().lanes
    with serial(0, -(-n // width)) if n > width else nullcontext(0) as part:
        column = lane + part * width
        with when(column < n) if _padded(n) % width else nullcontext():
            yield column


def _rows(pattern: np.ndarray, start: int, stop: int, looped: bool) -> Iterator[tuple[Any, Any]]:
    """Yields rows of a matrix, and which entries they may have."""
    if looped and start < stop:
        with serial(start, stop) as row:
            yield row, pattern[start:stop].any(axis=0)
    else:
        yield from zip(range(start, stop), pattern[start:stop])


def _upper(a: Any, b: int) -> tuple[Node, Node]:
    """One triangle of P is read, since feedback would not damp what rounding makes unsymmetric."""
    return minimum(a, b), maximum(a, b)


class _Blocks:
    """A matrix for each stage. Places are given for nodes, and for NumPy's integers alike."""

    def __init__(self, name: str, count: Node, rows: int, stride: int, margin: int = 0) -> None:
        self.rows, self.stride = rows, stride
        self.buffer = Buffer(name, F64, count * (rows * stride) + (margin + current().lanes))

    def place(self, k: Any, i: Any, j: Any) -> Any:
        return k * (self.rows * self.stride) + i * self.stride + j

    def __getitem__(self, at: tuple[Any, Any, Any]) -> Node:
        return self.buffer[self.place(*at)]

    def __setitem__(self, at: tuple[Any, Any, Any], value: Node) -> None:
        self.buffer[self.place(*at)] = value


class Riccati:
    """Fill `hessian`, `dynamics` and its transpose, and call `factorise`. Then fill `rhs`, and call `solve`.

    A stage's `rhs` is r and then g. That of the next states belongs to the next stage.
    """

    def __init__(self, shape: StageShape, count: int) -> None:
        self.shape, self.count = shape, runtime_size(count)
        ns, nu, nw, nd, side = shape.states, shape.controls, shape.width, shape.dependents, len(shape.hessian)
        stages, more, one = self.count, self.count + 1, const(1)
        self.hessian, self.rhs = _Blocks("hessian", stages, side, side), _Blocks("rhs", stages, 1, nw + 2 * nd)
        self.dynamics, self.transposed = _Blocks("dynamics", stages, nd, nw), _Blocks("transposed", stages, nw, nd)
        #: The rows of a stage's solution are d, u and the multipliers. Those of stage k are in block k + 1.
        self.solution = _Blocks("solution", more, 3, _padded(max(nd, nu)))
        #: Whether some Q_uu is not positive definite, and whether one is not finite.
        self.indefinite, self.not_finite = Var(), Var()
        # The cost to go is ½ sᵀ P s - pᵀ s, and the best control Q_uu⁻¹ q_u - K s.
        self._P, self._p = _Blocks("to_go", more, ns, _padded(ns), nd), _Blocks("to_go", more, 1, _padded(ns), nd)
        self._Q, self._q = _Blocks("stage", one, nw, _padded(nw)), _Blocks("stage", stages, 1, _padded(nw))
        self._K, self._L = _Blocks("gain", stages, nu, _padded(ns)), _Blocks("factor", stages, 1, nu * (nu + 1) // 2)
        self._t, self._W = _Blocks("scratch", one, 1, _padded(nd)), _Blocks("scratch", one, nd, _padded(nw))
        self._coupling = np.zeros((nd, nw + nd), bool) if side == nw else shape.hessian[nw:]
        in_M = self._coupling[:, nw:] | np.pad(np.ones((ns, ns), bool), (0, shape.inner))
        crossed = shape.dynamics.T @ self._coupling[:, :nw]
        self._in_Q = shape.hessian[:nw, :nw] | shape.dynamics.T @ in_M @ shape.dynamics | crossed | crossed.T
        self._looped = in_M.sum() + shape.dynamics.sum() + 2 * self._coupling[:, :nw].sum() > MOST_TERMS
        self._in_L: list[bool] = []
        self.factorise, self.solve = Procedure(self._factorise), Procedure(self._solve)

    def _factorise(self) -> None:
        clear(self.indefinite, self.not_finite)
        with teams(1, self.count) as (_, lane), serial(0, self.count) as trip:
            k = self.count - 1 - trip
            with _columns(lane, self.shape.width) as j:
                self._condense(k, j)
            barrier()
            self._eliminate_controls(k, lane)
            barrier()

    def _condense(self, k: Node, j: Node) -> None:
        """A column of Q = H_ww + H_wd G + Gᵀ W, where W = H_dw + (H_dd + P) G."""
        shape, H, G, W = self.shape, self.hessian, self.dynamics, self._W
        ns, nw, nd, coupling = shape.states, shape.width, shape.dependents, self._coupling
        rows = [int(a) for a in np.flatnonzero(shape.dynamics.any(axis=1))]
        column = {a: G[k, a, j] for a in rows}
        for start, stop in ((0, ns), (ns, nd)):
            for a, has in _rows(coupling, start, stop, self._looped):
                to_go = (self._P[k + 1, *_upper(a, b)] * column[b] for b in rows if b < ns and start == 0)
                own = (H[k, nw + a, nw + b] * column[b] for b in rows if has[nw + b])
                W[0, a, j] = _sum([*to_go, *own, H[k, nw + a, j] if has[:nw].any() else ZERO])
        products = {a: W[0, a, j] for a in rows}
        for i, has in _rows(np.c_[shape.dynamics.T, coupling[:, :nw].T], 0, nw, self._looped):
            through = (G[k, a, i] * products[a] for a in rows if has[a])
            crossed = (H[k, nw + a, i] * column[a] for a in rows if has[nd + a])
            self._Q[0, i, j] = _sum([H[k, i, j], *through, *crossed])

    def _eliminate_controls(self, k: Node, lane: Node) -> None:
        """Every lane factorises Q_uu. Then K = Q_uu⁻¹ Q_us and P = Q_ss - Q_su K."""
        ns, nu, Q, has = self.shape.states, self.shape.controls, self._Q, self._in_Q
        lower = [Q[0, ns + a, ns + b] if has[ns + a, ns + b] else ZERO for a, b in lower_pairs(nu)]
        factor = Ldl.of(lower, [FALSE] * nu)
        self._in_L = [not is_number(x, 0) for x in factor.packed]
        for place, ((a, b), entry) in enumerate(zip(lower_pairs(nu), factor.packed)):
            if self._in_L[place]:
                self._L[k, 0, place] = entry
            if a == b:
                self.indefinite.raise_to(~(entry > 0))
                self.not_finite.raise_to(~finite(entry))
        with _columns(lane, ns) as j:
            gains = factor.solve([Q[0, ns + a, j] if has[ns + a, :ns].any() else ZERO for a in range(nu)])
            for a, gain in enumerate(gains):
                self._K[k, a, j] = gain
            for i in range(ns):
                self._P[k, i, j] = Q[0, i, j] - total(Q[0, ns + a, i] * gains[a] for a in range(nu) if has[ns + a, i])

    def _solve(self) -> None:
        with teams(1, self.count) as (_, lane):
            with serial(0, self.count) as trip:
                self._backward(self.count - 1 - trip, lane)
            with serial(0, self.count) as k:
                self._forward(k, lane)
        with teams(self.count, self.count) as (k, lane), _columns(lane, self.shape.dependents) as j:
            ns, nw, v = self.shape.states, self.shape.width, self.solution
            read = np.flatnonzero(self._coupling[:, :nw].any(axis=0)).tolist()
            crossed = total(self.hessian[k, i, nw + j] * (v[k, 0, i] if i < ns else v[k + 1, 1, i - ns]) for i in read)
            v[k + 1, 2, j] = self._pull(k, j, [v[k + 1, 0, a] for a in range(self.shape.dependents)]) - crossed

    def _pull(self, k: Node, j: Node, d: list[Node]) -> Node:
        """Minus the slope of the cost by dependent j, at those values of all dependents and w = 0."""
        ns, nw = self.shape.states, self.shape.width
        to_go = self._p[k + 1, 0, j] - _sum(self._P[k + 1, a, j] * d[a] for a in range(ns))
        if not self.shape.inner:
            return to_go
        own = _sum(self.hessian[k, nw + a, nw + j] * x for a, x in enumerate(d) if self._coupling[a, nw:].any())
        return select(j < ns, to_go, self.rhs[k, 0, nw + j]) - own

    def _backward(self, k: Node, lane: Node) -> None:
        """A lane reads no p but its own, so that needs no barrier."""
        shape, q, t = self.shape, self._q, self._t
        ns, nw, nd = shape.states, shape.width, shape.dependents
        g = [self.rhs[k, 0, nw + nd + a] for a in range(nd)]
        with _columns(lane, nd) as j:
            t[0, 0, j] = self._pull(k, j, g)
        barrier()
        with _columns(lane, nw) as j:
            crossed = _sum(self.hessian[k, nw + a, j] * g[a] for a in range(nd) if self._coupling[a, :nw].any())
            through = _sum(self.dynamics[k, a, j] * t[0, 0, a] for a in range(nd) if shape.dynamics[a].any())
            q[k, 0, j] = self.rhs[k, 0, j] - crossed + through
        barrier()
        with _columns(lane, ns) as j:
            self._p[k, 0, j] = q[k, 0, j] - _sum(self._K[k, a, j] * q[k, 0, ns + a] for a in range(shape.controls))

    def _forward(self, k: Node, lane: Node) -> None:
        shape, v = self.shape, self.solution
        ns, nu, nw, nd = shape.states, shape.controls, shape.width, shape.dependents
        factor = Ldl([self._L[k, 0, place] if kept else ZERO for place, kept in enumerate(self._in_L)], nu)
        s, fed_back = [v[k, 0, i] for i in range(ns)], self._in_Q[ns:, :ns].any(axis=0)
        u = [
            free - _sum(self._K[k, a, i] * s[i] for i in range(ns) if fed_back[i])
            for a, free in enumerate(factor.solve([self._q[k, 0, ns + a] for a in range(nu)]))
        ]
        for a, control in enumerate(u):
            v[k + 1, 1, a] = control
        with _columns(lane, nd) as j:
            terms = (self.transposed[k, i, j] * x for i, x in enumerate([*s, *u]) if shape.dynamics[:, i].any())
            v[k + 1, 0, j] = self.rhs[k, 0, nw + nd + j] + _sum(terms)
        barrier()


def _sum(terms: Iterable[Node]) -> Node:
    """In two halves, as each stage waits for the one before."""
    listed = list(terms)
    return total(listed[::2]) + total(listed[1::2])
