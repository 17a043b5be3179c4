"""Which bounds and rows are active, on the host. `solvers.sensitivity.active_set` explains the method and the names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

#: A diagonal this far from 1 leaves no doubt, and one this far counts as infinite or zero.
PLAIN, RIGID = 1e4, 1e10
SETTLED, OVERSHOT, STEPS = 0.01, 0.03, 20


@np.errstate(all="ignore")
def is_stiff(
    matrix: Callable[[], Any], n: int, a: np.ndarray, b: np.ndarray, sign: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether b/a tends to infinity: for the first n that is an active bound, and for the rest a row that is not.

    And whether that is left in doubt, as a and b tend to zero together.

    `matrix` makes the KKT matrix without that diagonal. All are scaled so that its rows are of order one.
    """
    diagonal, doubtful = np.where(b > 0, np.where(a > 0, b / a, np.inf), 0), np.zeros(len(a), bool)
    if not ((diagonal > 1 / PLAIN) & (diagonal < PLAIN)).any():
        return diagonal > 1, doubtful
    kkt, block, is_open = matrix(), np.where(np.arange(len(a)) < n, 1, -1), (diagonal > 0) & (diagonal < np.inf)
    kept_a, kept_b, stiff = a, b, diagonal > 1
    for _ in range(STEPS):
        diagonal = np.where(is_open, kept_b / kept_a, diagonal)
        fall = np.where(is_open, sign * (b - (kept_a - a) * diagonal), 0)
        whole = kkt + sparse.diags_array(block * diagonal.clip(1 / RIGID, RIGID**3))
        try:
            factors = splu(whole.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        except RuntimeError:  # singular, which the caller finds and explains
            break
        ratio = (a + sign * factors.solve(-block * fall)) / kept_a
        a, b, stiff = kept_a * ratio, kept_b * (1 - ratio), np.where(is_open, ratio < 0.5, stiff)
        if not (doubtful := is_open & (np.minimum(abs(ratio), abs(1 - ratio)) > SETTLED)).any():
            break
        kept_a, kept_b = (
            x * np.where(doubtful, np.maximum(r, np.minimum(-r, OVERSHOT)), 1)
            for x, r in ((kept_a, ratio), (kept_b, 1 - ratio))
        )
    return stiff, doubtful
