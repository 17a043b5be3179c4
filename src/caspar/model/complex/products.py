"""The complex forms of running products, determinants and solves. Each gets the real function first."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from caspar.errors import ModelError
from caspar.model import shaping
from caspar.model.axis import SHORT
from caspar.model.complex import pairs
from caspar.model.expr import AxisLike, Expr, Formula

#: The most rows of a determinant, whose expansion has 2ⁿ minors.
MINORS = 8


def product(real: Callable[..., Expr], z: Any, axis: AxisLike = None, *, keepdims: bool = False) -> Any:
    """Halves are multiplied until one entry is left, so the code grows as log n."""
    z = pairs.as_complex(z)
    shown, over = real(z.shown, axis, keepdims=keepdims), shaping.positions(axis, z.ndim)
    for k in over:
        before = (slice(None),) * k
        if not _length(z, k):
            return pairs.Complex(1, 0, shown)
        while (n := z.shape[k]) > 1:
            halves = z[(*before, slice(n // 2))] * z[(*before, slice(n // 2, n // 2 * 2))]
            z = shaping.concatenate([halves, z[(*before, slice(-1, None))]], k) if n % 2 else halves
            z = _stored(z) if n > SHORT else z
    z = z if keepdims else z[tuple(0 if k in over else slice(None) for k in range(z.ndim))]
    return pairs.Complex(z.re, z.im, shown)


def cumprod(real: Callable[..., Expr], z: Any, axis: int | None = None) -> Any:
    """Each round doubles the number of factors that an entry has."""
    z = pairs.as_complex(z)
    shown, z = real(z.shown, axis), z.ravel() if axis is None else z
    (k,), done = shaping.positions(axis, z.ndim), 1
    before = (slice(None),) * k
    while done < _length(z, k):
        later = z[(*before, slice(done, None))] * z[(*before, slice(-done))]
        z, done = _stored(shaping.concatenate([z[(*before, slice(done))], later], k)), 2 * done
    return pairs.Complex(z.re, z.im, shown)


def _length(z: Any, k: int) -> int:
    if z.shape[k] is None:
        raise ModelError("A product of complex numbers needs an axis of known length. Write exp(Sum(log(z)))")
    return z.shape[k]


def _stored(z: Any) -> Any:
    return z.each(lambda x: Formula("buffer", [x], None, x.axes))


def linsolve(real: Callable[..., Expr], matrix: Any, b: Any) -> Any:
    """(A + iB)(x + iy) = c + id is the real system [[A, -B], [B, A]] [x, y] = [c, d]."""
    a, b = pairs.as_complex(matrix), pairs.as_complex(b)
    shown = real(a.shown, b.shown)
    (re, im), n = a.args, a.shown.shape[-1]
    if pairs.is_zero(a.im):
        return pairs.Complex(real(re, b.args[0]), real(re, b.args[1]), shown)
    block = shaping.concatenate([shaping.concatenate(row, -1) for row in ([re, -im], [im, re])], -2)
    columns = (slice(None),) * (len(b.axes) > 1)
    x = real(block, shaping.concatenate(b.args, -1 - len(columns)))
    return pairs.Complex(x[(..., slice(n), *columns)], x[(..., slice(n, None), *columns)], shown)


def det(real: Callable[..., Expr], matrix: Any) -> Any:
    a = pairs.as_complex(matrix)
    shown, n = real(a.shown), a.shown.shape[-1]
    if n > MINORS:
        raise ModelError(
            f"det of a complex matrix takes at most {MINORS} rows; got {n}. Its squared modulus is the determinant of "
            "the real matrix [[a.real, -a.imag], [a.imag, a.real]]"
        )

    @cache
    def minor(columns: tuple[int, ...]) -> Any:
        terms = (a[..., n - len(columns), j] * minor(columns[:k] + columns[k + 1 :]) for k, j in enumerate(columns))
        return sum(-term if k % 2 else term for k, term in enumerate(terms)) if columns else 1

    z = minor(tuple(range(n)))
    return pairs.Complex(z.re, z.im, shown)
