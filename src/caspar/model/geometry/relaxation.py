"""The three linear least-squares problems of the chordal start.

Rⱼ = Rᵢ Z is linear in the matrices' entries, so least squares gives matrices that are then rounded to rotations
(Martinec and Pajdla, 2007; Carlone, Tron, Daniilidis and Dellaert, 2015). tⱼ = tᵢ + Rᵢ z is linear too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.model.geometry.numeric import nearest_rotations

#: Weights are kept within these multiples of their median, so that the normal equations can be factorised.
LEAST_WEIGHT, GREATEST_WEIGHT = 1e-8, 1e6
#: A solve takes so many steps at most, and ends with one that is this part of the solution.
STEPS, SETTLED = 4, 1e-7
#: The α of the augmented equations, over the median weight. At 1, their pivots would be those of the normal equations.
ALPHA = 1e-2


class Links(NamedTuple):
    """The edges of a pose graph."""

    pairs: np.ndarray  # (m, 2)
    turns: np.ndarray  # (m, d, d)
    shifts: np.ndarray  # (m, d)
    turn_weights: np.ndarray  # (m, 1, 1) or (m, 3, 3)
    shift_weights: np.ndarray  # (m, d, d), in the frame that the turn leads to


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """The number of each vertex's connected component."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]


def anchored(marked: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The marked vertices, and the first of each component that has none."""
    component = components(len(marked), pairs)
    labels, firsts = np.unique(component, return_index=True)
    marked = marked.copy()
    marked[firsts[~np.isin(labels, component[marked])]] = True
    return marked


def relaxed_rotations(links: Links, rotations: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Those nearest to the matrices that minimise Σ κ ‖Rⱼᵀ − Zᵀ Rᵢᵀ‖²."""
    d = rotations.shape[1]
    weights = _isotropic(links.turn_weights)[:, None, None] * np.eye(d)
    # Loops that disagree shrink the matrices, exponentially with the distance from one that is held. Where that leaves
    # no digits, the rest of the graph is solved again from the rotations that were found.
    while not held.all():
        fit = _Fit(links.pairs, links.turns.mT, weights, held[:, None].repeat(d, axis=1))
        nearest, sizes = nearest_rotations(fit.solve(rotations.mT).mT)
        rotations = np.where(held[:, None, None], rotations, nearest)
        sound = ~held & (sizes[:, 1] > 1e-6 * sizes[:, 0] + 1e-250)
        held = held | (sound if sound.any() else True)
    return rotations


def corrected_rotations(
    links: Links, rotations: np.ndarray, translations: np.ndarray, held: np.ndarray, placed: np.ndarray
) -> np.ndarray:
    """The rotations, improved by what the translations say of them. `held` rotations and `placed` translations stay.

    Rotations alone cannot tell a drift of over half a turn around a loop from a smaller one the other way, but only one
    lets the loop close. So this adds τ ‖tⱼ − tᵢ − Rᵢ z‖² to the cost. That would shrink the matrices much further, so
    they must keep their mean size along the last rotations Y: ⟨Y, R⟩ = ⟨Y, Y⟩ in each component.
    """
    (n, d, _), (pairs, turns, shifts, *_) = rotations.shape, links
    kappa, tau = _isotropic(links.turn_weights) / 2, _isotropic(links.shift_weights)  # ‖R − I‖² ≈ 2θ²
    inner = ~held[pairs[:, 0]]
    tau /= max(1, _median((tau * np.vecdot(shifts, shifts))[inner]) / _median(kappa) / GREATEST_WEIGHT)
    unit = _median(abs(shifts[inner]).max(axis=1))  # so that the user's units choose no pivot
    shifts, translations, tau = shifts / unit, translations / unit, tau * unit * unit
    steps = np.zeros((len(pairs), d + 1, d + 1))  # [R t]ⱼ = [R t]ᵢ Z, transposed
    steps[:, :d, :d], steps[:, d, :d], steps[:, d, d] = turns.mT, shifts, 1
    weights = np.column_stack([kappa] * d + [tau])[:, None] * np.eye(d + 1)
    fit = _Fit(pairs, steps, weights, np.column_stack([held] * d + [placed]))
    shrunk = fit.solve(np.concatenate([rotations.mT, translations[:, None]], axis=1))[:, :d]
    component = components(n, pairs[~(held & placed)[pairs].any(axis=1)])
    for _ in range(2):  # more gain little
        y = rotations.mT * ~held[:, None, None]
        growth = fit.response(np.pad(y, ((0, 0), (0, 1), (0, 0))))[:, :d]
        lack, gain = (np.bincount(component, (y * x).sum(axis=(1, 2))) for x in (y - shrunk, growth))
        multipliers = np.divide(lack, gain, out=np.zeros_like(gain), where=gain > 0).clip(0)
        nearest, _ = nearest_rotations((shrunk + multipliers[component, None, None] * growth).mT)
        rotations = np.where(held[:, None, None], rotations, nearest)
    return rotations


def fitted_translations(links: Links, rotations: np.ndarray, translations: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Those that minimise Σ eᵀΩe, where e = tⱼ − tᵢ − Rᵢ z."""
    d, tails = rotations.shape[1], rotations[links.pairs[:, 0]]
    frames, same = tails @ links.turns, np.broadcast_to(np.eye(d), tails.shape)
    weights = _bounded(frames @ links.shift_weights @ frames.mT)
    fit = _Fit(links.pairs, same, weights, held[:, None].repeat(d, axis=1))
    return fit.solve(translations[..., None], tails @ links.shifts[..., None])[..., 0]


class _Fit:
    """Minimises Σ eᵀWe, where e = xⱼ − A xᵢ − b. Each xᵢ is a matrix, and `held` (n, k) marks its rows that stay."""

    def __init__(self, pairs: np.ndarray, a: np.ndarray, weights: np.ndarray, held: np.ndarray) -> None:
        from scipy.sparse import bsr_array
        from scipy.sparse.linalg import splu

        (n, k), m = held.shape, len(pairs)
        blocks = np.stack([-a, np.broadcast_to(np.eye(k), a.shape)], axis=1)
        self._jacobian, weighted = (
            bsr_array((part.reshape(-1, k, k), pairs.ravel(), 2 * np.arange(m + 1)), shape=(m * k, n * k)).tocsc()
            for part in (blocks, weights[:, None] @ blocks)
        )
        self._held, self._free = held, np.flatnonzero(~held)
        self._gradient = weighted[:, self._free].T
        normal = (self._gradient @ self._jacobian[:, self._free]).tocsc()
        #: Whether the factor is that of the augmented equations.
        self._augmented = False
        self._alpha = ALPHA * _median(abs(weights).max(axis=(1, 2)))
        try:
            self._factor = splu(normal, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        except RuntimeError:
            self._augment()

    def solve(self, x: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
        start = np.where(self._held[..., None], x, 0)
        x, settled = self._refined(start, b)
        if not settled and not self._augmented:
            self._augment()
            x, _ = self._refined(start, b)
        return x

    def _refined(self, x: np.ndarray, b: np.ndarray | None) -> tuple[np.ndarray, bool]:
        """The solution, and whether its steps settled. Those after the first win back digits that the factor lost."""
        columns = x.shape[2]
        for _ in range(STEPS):
            errors = self._jacobian @ x.reshape(-1, columns) - (0 if b is None else b.reshape(-1, columns))
            step = self._spread(self._gradient @ errors)
            x = x - step
            if abs(step).max(initial=0) <= SETTLED * abs(x).max(initial=0):
                return x, True
        return x, False

    def _augment(self) -> None:
        """Factorise [I, J; JᵀW / α, 0] with pivoting. That is slower, but does not square the condition number, which
        leaves no digits on a long chain of unequal weights."""
        from scipy.sparse import block_array, eye_array
        from scipy.sparse.linalg import splu

        jacobian = self._jacobian[:, self._free]
        blocks = [[eye_array(jacobian.shape[0]), jacobian], [self._gradient / self._alpha, None]]
        try:
            self._factor, self._augmented = splu(block_array(blocks, format="csc")), True
        except RuntimeError as error:
            raise FloatingPointError from error

    def response(self, force: np.ndarray) -> np.ndarray:
        """How the solution moves if 2⟨force, x⟩ is taken off the cost."""
        return self._spread(force.reshape(-1, force.shape[2])[self._free])

    def _spread(self, right: np.ndarray) -> np.ndarray:
        """The normal equations' solution, with zeros for the rows that are held."""
        x = np.zeros((self._held.size, right.shape[1]))
        if self._augmented:
            m = self._jacobian.shape[0]
            x[self._free] = -self._factor.solve(np.pad(right / self._alpha, ((m, 0), (0, 0))))[m:]
        else:
            x[self._free] = self._factor.solve(right)
        if not np.isfinite(x).all():
            raise FloatingPointError
        return x.reshape(*self._held.shape, -1)


def _median(sizes: np.ndarray) -> float:
    """Of those that are positive."""
    return float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 1


def _bounded(weights: np.ndarray) -> np.ndarray:
    """Definite matrices of sizes that are not too far apart. Those that are zero stay so."""
    sizes = abs(weights).max(axis=(1, 2), keepdims=True)
    median = _median(sizes)
    floor = (sizes > 0) * LEAST_WEIGHT * median * np.eye(weights.shape[1])
    return weights / np.maximum(1, sizes / median / GREATEST_WEIGHT) + floor


def _isotropic(weights: np.ndarray) -> np.ndarray:
    """The weight that gives the same mean variance in all directions."""
    values = np.linalg.eigvalsh(_bounded(weights))
    values = np.maximum(values, LEAST_WEIGHT * values[:, -1:])
    return np.where(values[:, -1] > 0, 1 / np.mean(1 / np.where(values > 0, values, 1), axis=1), 0)
