"""The covariance under a robust loss is H⁻¹ B H⁻¹, with H = E[ψ']·JᵀJ and B = E[ψ²]·JᵀJ for the pull ψ = ρ'·r.

See Huber, Robust Statistics (1981), section 7.6.
"""

from __future__ import annotations

import numpy as np

from caspar.errors import ModelError

#: So many residuals have means of their own. Fewer share those of the others.
ENOUGH = 30
#: With less than this share of rows within its scale, a loss needs so many there for each unknown. The fit itself
#: puts one there for each, which feigns curvature.
NARROW, SUPPORT = 1 / 3, 15


def row_factors(
    values: np.ndarray, losses: np.ndarray, used: np.ndarray, unknowns: int, variance: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """What each residual's part of JᵀWJ is multiplied by in H, and in B. `variance` is the noise's, if it is known.

    The `values` are √ρ'·r. The rows of `losses` are ρ', ψ', and a number for each loss, which is 0 for none.
    """
    weight, bend, kind = losses
    count, pulls = used.sum(), weight * values**2
    if variance is None:
        pulls *= count / (count - unknowns)
    else:  # Stein's E[r·g] = σ²·E[g'], for g = ρ'⁴·r, puts in the known noise as far as the loss leaves rows alone
        known = variance * weight**3 * (4 * bend - 3 * weight) - weight**2 * pulls
        pulls += known * np.where(kind > 0, weight[used & (kind > 0)].mean() ** 4, 1)

    def means(rows: np.ndarray) -> tuple[float, float]:
        w, slope, pull = weight[rows].mean(), bend[rows].mean(), pulls[rows].mean()
        within = np.mean(weight[rows] ** 2) / (weight[rows].max() ** 2 or 1)
        if not (slope > 0 and pull >= 0 and within >= min(NARROW, SUPPORT * unknowns / count)):
            raise ModelError(
                "There are no errors, as too few residuals lie within the loss's scale to show the cost's curvature. "
                "Raise the scale, or solve resampled data as a batch"
            )
        correction = 1 + unknowns / count * bend[rows].var() / slope**2
        return slope / w, correction**2 * pull / w

    factors, plain = np.empty((2, len(values))), kind == 0
    factors.T[:] = means(used & ~plain)
    factors.T[plain] = 1, factors[1, 0] / factors[0, 0] ** 2 if variance is None else variance
    kinds, sizes = np.unique(kind[used], return_counts=True)
    for own in kinds[sizes >= ENOUGH]:
        factors.T[kind == own] = means(used & (kind == own))
    return factors[0], factors[1]
