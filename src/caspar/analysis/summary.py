"""A solution's values with their standard errors, intervals and correlations."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from caspar.analysis.chi_squared import Squares
from caspar.analysis.covariance import Covariance, LocalCovariance
from caspar.analysis.gauge import free_directions, null_directions
from caspar.analysis.linearised import Linearised
from caspar.analysis.rank import stacked
from caspar.analysis.sandwich import row_factors
from caspar.analysis.tables import markdown
from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError, unknown_name
from caspar.model.calculus import symbol_on_manifold
from caspar.model.expr import Expr
from caspar.model.steps import name_of

#: A summary has at most so many rows. Of more unknowns than that, it takes the first few of each symbol.
MOST_ROWS, FEW = 1000, 12
#: It prints so many rows, and so many of the correlations that are at least so strong.
SHOWN_ROWS, SHOWN_PAIRS, STRONG = 60, 10, 0.7
#: A quantity moves along a free direction if this much is left of the terms of its slope.
MOVED = 1e-5


class Estimate(NamedTuple):
    name: str
    value: float
    error: float
    lower: float
    upper: float
    note: str


class Summary(Sequence[Estimate]):
    """A row for each entry. `summary["x[2]"]` or `summary[2]` has its `value`, `error`, `lower`, `upper` and `note`.

    `names`, `values`, `errors`, `intervals`, `covariance` and `correlation` have them all, and `correlations` lists
    the strong ones. `variance` is what the covariance was scaled by, and `freedom` that estimate's degrees of freedom.
    """

    def __init__(
        self, rows: list[Estimate], covariance: np.ndarray, level: float, noise: Noise, notes: list[str]
    ) -> None:
        self._rows, self.covariance, self.level, self.notes = rows, covariance, level, notes
        self.variance, self.freedom, self.names = noise.variance, noise.freedom, [row.name for row in rows]
        numbers = np.array([row[1:5] for row in rows]).reshape(-1, 4)
        self.values, self.errors, self.intervals = numbers[:, 0], numbers[:, 1], numbers[:, 2:]
        with np.errstate(all="ignore"):
            self.correlation = (covariance / self.errors / self.errors[:, None]).clip(-1, 1)
        pairs = np.argwhere(np.triu(abs(self.correlation) >= STRONG, 1))
        found = [(self.names[i], self.names[j], float(self.correlation[i, j])) for i, j in pairs]
        self.correlations = sorted(found, key=lambda pair: -abs(pair[2]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._rows[key]
        if self.names.count(key) > 1:
            raise ModelError(f"Several rows are named {key!r}: pick one by its number")
        if key not in self.names:
            raise unknown_name("row", key, self.names)
        return self._rows[self.names.index(key)]

    def _parts(self) -> Iterator[str | list[list[str]]]:
        """Paragraphs, and tables that start with their headers."""
        rows = [["name", "value", "standard error", f"{100 * self.level:g}% interval", "note"]]
        rows += map(_cells, self._rows[:SHOWN_ROWS])
        yield rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]
        if len(self) > SHOWN_ROWS:
            yield f"{len(self) - SHOWN_ROWS:,} more rows are in `names`, `values` and `errors`."
        if pairs := [[_printable(a), _printable(b), f"{r:+.4f}"] for a, b, r in self.correlations[:SHOWN_PAIRS]]:
            yield [["name", "with", "correlation"], *pairs]
        if len(self.correlations) > SHOWN_PAIRS:
            yield f"{len(self.correlations) - SHOWN_PAIRS:,} more strong pairs are in `correlations`."
        yield from map(_printable, self.notes)

    def __repr__(self) -> str:
        return "\n\n".join(part if isinstance(part, str) else markdown(part[0], part[1:]) for part in self._parts())

    def _repr_html_(self) -> str:
        def tagged(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(text)}</{tag}>"

        def table(rows: list[list[str]]) -> str:
            lines = ("".join(tagged("td" if k else "th", cell) for cell in row) for k, row in enumerate(rows))
            return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

        body = "".join(tagged("p", part) if isinstance(part, str) else table(part) for part in self._parts())
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cells(row: Estimate) -> list[str]:
    """Numbers have the digits that their error leaves them, and two more."""
    if not 0 < row.error < math.inf:
        return [_printable(row.name), f"{row.value:.6g}", f"{row.error:g}", "", row.note]

    def rounded(x: float) -> str:
        digits = math.floor(math.log10(max(abs(x), row.error))) - math.floor(math.log10(row.error)) + 3
        return f"{x:#.{min(digits, 15)}g}".rstrip(".")

    interval = f"{rounded(row.lower)} to {rounded(row.upper)}"
    return [_printable(row.name), rounded(row.value), rounded(row.error), interval, row.note]


class Noise(NamedTuple):
    variance: float
    #: Infinite, if the variance was not estimated.
    freedom: float
    note: str


class Gauged(Linearised):
    """With one more entry held for each free direction, which changes no variance that is finite."""

    def __init__(self, local: Linearised, directions: np.ndarray) -> None:
        super().__init__(local.model, local.values)
        self._held = np.isin(np.arange(self.n), linalg.qr(directions, pivoting=True, mode="r")[1][: len(directions)])

    def fixed(self) -> np.ndarray:
        return super().fixed() | self._held


def summarise(
    local: Linearised,
    source: Covariance,
    asked: Sequence[tuple[str, Expr]],
    level: float,
    absolute: bool,
    errordef: float | None,
) -> Summary:
    if not 0 < level < 1:
        raise ModelError(f"`level` must be between 0 and 1, such as 0.95; got {level!r}")
    if errordef is not None and not 0 < errordef < math.inf:
        raise ModelError(f"`errordef` must be positive: 1 for χ², or 0.5 for a log-likelihood; got {errordef!r}")
    notes: list[str] = []
    names, values, columns, slopes = _asked(local, asked) if asked else _unknowns(local, notes)
    try:
        covariance, model, undetermined = _covariance(local, source, slopes, notes)
        covariance, noise = _scaled(covariance, model, slopes, local.problem, absolute, errordef)
        free = np.isin(np.arange(local.n), model.free)
    except _Ambiguous as question:
        raise ModelError(question.message) from None
    except ModelError as refusal:
        covariance, undetermined = np.full((len(names),) * 2, np.nan), np.zeros(len(names), bool)
        noise, free = Noise(1.0, math.inf, f"{refusal.message}."), np.ones(local.n, bool)
    covariance[undetermined] = covariance[:, undetermined] = np.nan
    covariance[undetermined, undetermined] = np.inf
    errors, tail = np.sqrt(covariance.diagonal()), (1 + level) / 2
    quantile = special.stdtrit(noise.freedom, tail) if 0 < noise.freedom < math.inf else special.ndtri(tail)

    (_, lower, upper), fixed, tangent, rows = local.bounds(), local.fixed(), local.points() > 0, []
    for name, value, error, j, vague in zip(names, values, errors.tolist(), columns, undetermined):
        low, high = (lower[j], upper[j]) if j >= 0 else (-math.inf, math.inf)
        ends = value - quantile * error, value + quantile * error
        held = j >= 0 and not free[j]
        nearest = "lower" if value - low < high - value else "upper"
        remarks = {
            "fixed": held and fixed[j],
            "not determined": vague,
            f"at its {nearest} bound": held and min(value - low, high - value) <= 1e-6 * (1 + abs(value)),
            "held": error == 0 and noise.variance > 0,
            "a bound cuts the interval": ends[0] < low or ends[1] > high,
            "a step in the tangent space": j >= 0 and tangent[j],
        }
        note = next((text for text, due in remarks.items() if due), "")
        rows.append(Estimate(name, float(value), error, float(max(ends[0], low)), float(min(ends[1], high)), note))
    return Summary(rows, covariance, level, noise, [noise.note, *notes])


#: Names, values, the column of each that is an unknown or else -1, and their derivatives by all columns.
Quantities = tuple[list[str], np.ndarray, np.ndarray, Any]


def _of_columns(local: Linearised, columns: np.ndarray) -> Quantities:
    points = local.points()
    names = [name_of(j, local.columns) for j in columns]
    names = [f"δ{name}" if points[j] else name for name, j in zip(names, columns)]
    values = np.where(points, 0, local.bounds()[0])[columns]
    return names, values, columns, sparse.eye_array(local.n, format="csr")[columns]


def _unknowns(local: Linearised, notes: list[str]) -> Quantities:
    if local.n <= MOST_ROWS:
        return _of_columns(local, np.arange(local.n))
    columns = np.concatenate([own.flat[:FEW] for own in local.columns.values()])[:MOST_ROWS]
    notes.append(f"These are {len(columns):,} of {local.n:,} unknowns. Ask for others, as in result.summary(x[50:60]).")
    return _of_columns(local, columns)


def _asked(local: Linearised, asked: Sequence[tuple[str, Expr]]) -> Quantities:
    names, values, columns, slopes = zip(*(_quantity(local, name, e) for name, e in asked))
    if sum(map(len, names)) > MOST_ROWS:
        raise _too_many(sum(map(len, names)))
    return (
        [x for own in names for x in own],
        np.concatenate(values),
        np.concatenate(columns),
        sparse.vstack(slopes, "csr"),
    )


def _quantity(local: Linearised, name: str, e: Expr) -> Quantities:
    columns = local.columns_picked(e)
    value = np.asarray(value_of(e, local.values), float) if columns is None else columns
    if value.size > MOST_ROWS:
        raise _too_many(value.size)
    if columns is None:
        found: Quantities = [], value.ravel(), np.full(value.size, -1), local.jacobian([e])
    else:
        found = _of_columns(local, columns.ravel())
    if name or not found[0]:
        label = "δ" * (columns is not None and symbol_on_manifold(e) is not None) + (name or str(e))
        found[0][:] = [f"{label}{list(index) or ''}" for index in np.ndindex(value.shape)]
    return found


def _too_many(count: int) -> ModelError:
    return ModelError(f"A summary may have at most {MOST_ROWS:,} rows, and this has {count:,}. Ask for parts")


def _covariance(local: Linearised, source: Covariance, slopes: Any, notes: list[str]) -> tuple[Any, Any, Any]:
    """The matrix, its quadratic model, and which quantities move along a free direction."""
    try:
        return *source.of(slopes), np.zeros(slopes.shape[0], bool)
    except ModelError as refusal:
        try:
            moving = LocalCovariance(local, source.multipliers).models[0].free
        except ModelError:
            raise refusal from None
        free, hessian = free_directions(local, ~np.isin(np.arange(local.n), moving)), local.curvature()[1]
        if not free and hessian is not None:  # the cost's slope may be rounding error, whose direction means nothing
            free = null_directions(local, stacked(hessian, local.rows[1][1:])[:, moving], moving)
        if not free:
            raise
    notes.append(f"{free}. Hold such entries with fixed=..., or add data or a prior.")
    covariance = LocalCovariance(Gauged(local, free.vectors), source.multipliers)
    moved = abs(slopes @ free.vectors.T) > MOVED * (abs(slopes) @ abs(free.vectors.T))
    return covariance.of(slopes), covariance.models[0], moved.any(axis=1)


class _Ambiguous(ModelError):
    pass


def _errordef(squares: Squares) -> float:
    if squares.errordef is None:
        raise _Ambiguous(
            "The cost's weights do not show whether it is χ², as Sum(r**2 / s**2) is, or χ²/2, as Sum(r**2 / (2 * "
            "s**2)) is. Pass errordef=1 for χ², or errordef=0.5 for χ²/2, or write it as least_squares(r / s)"
        )
    return squares.errordef


def _known(errordef: float) -> Noise:
    reading = {1: "χ²", 0.5: "a negative log-likelihood, such as χ²/2"}.get(errordef, f"χ² times {errordef:g}")
    return Noise(2.0 * errordef, math.inf, f"Errors take the noise as known, and the cost for {reading}.")


def _scaled(
    covariance: np.ndarray, model: Any, slopes: Any, problem: Any, absolute: bool, errordef: float | None
) -> tuple[np.ndarray, Noise]:
    """From the inverse of the cost's curvature."""
    squares, losses, residuals = Squares(problem), model.local.losses, model.local.residuals
    if problem.sign < 0 or residuals is None:
        noise = _known(errordef or (_errordef(squares) if problem.sign > 0 and squares.is_quadratic_form else 0.5))
        return covariance * noise.variance, noise
    values, jacobian = residuals  # the cost is half their squares
    used = values != 0  # a row of no weight is no observation, but an outlier is
    used[~used] = abs(jacobian[np.flatnonzero(~used)]).sum(axis=1) > 0
    used |= losses is not None and losses[0] == 0
    if absolute or errordef:
        noise = _known(errordef or _errordef(squares))
    elif (freedom := int(used.sum()) - model.freedom) <= 0:
        note = "No residual is spare to estimate the noise. If it is 1, pass absolute_sigma=True."
        return np.where(covariance != 0, np.copysign(np.inf, covariance), 0), Noise(math.inf, 0, note)
    else:
        variance = float(values @ values) / freedom
        size = f"variance, {variance / 2 / (squares.errordef or 1):.4g}" if losses is None else "spread"
        note = f"Errors are scaled by the residuals' {size}, with {freedom:,} degrees of freedom."
        noise = Noise(variance, freedom, f"{note} If residuals are divided by their noise, pass absolute_sigma=True.")
    if losses is None or not losses[2, used].any():
        return covariance * noise.variance, noise
    known = noise.variance if noise.freedom == math.inf else None
    outer, inner = row_factors(values, losses, used, model.freedom, known)
    note = f"{noise.note} They allow for the loss by Huber's sandwich estimate."
    return model.sandwich(slopes, outer, inner), Noise(float(np.mean((inner / outer**2)[used])), noise.freedom, note)
