"""Functions that an iteration defines: `root`, `odeint` and `expm`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from caspar.errors import ModelError
from caspar.model.axis import Axis, AxisKind, entries
from caspar.model.bodies import closed
from caspar.model.complex import pairs
from caspar.model.complex.lifting import or_complex
from caspar.model.expr import Array, Constant, Expr, Formula, asexpr, real_array, spelled
from caspar.model.shaping import concatenate, spread
from caspar.model.symbols import Symbol, named
from caspar.model.traversal import affected, parts_of, walk
from caspar.model.vectorize import vmap

#: Below this, rounding would pass for a step's error.
LEAST_RTOL = 1e-13
#: A looser tolerance counts as this one. The estimate of a step that is wholly wrong can be as little as 1% of it.
MOST_RTOL = 1e-3
#: Each entry has a formula for each pair of unknowns. So a loop goes over more times than this, and over a matrix that
#: has more entries and more unknowns than that.
FEW_TIMES, WRITTEN_OUT = 4, 16


class Stepping(NamedTuple):
    """The settings of `odeint`."""

    stiff: bool
    rtol: float
    #: One for all entries of the state, or one for each.
    atol: tuple[float, ...] | None
    max_steps: int


def root(f: Callable[..., Any], guess: Any, *args: Any) -> Expr:
    """The z with `f(z, *args) = 0` that damped Newton steps reach from `guess`, to the last digits.

    It is differentiated by the implicit function theorem. It is NaN if no root is found, or the Jacobian is singular.
    Where f works entry by entry, each entry has an iteration of its own.
    """
    start = asexpr(guess)
    z = _state("z", start)
    found = _solution("root", (), [z], _traced(f, "root", "f(z, *args)", z, *args), start)
    return spelled(found, "root", *_shown(f, start, *args))


def odeint(
    f: Callable[..., Any],
    y0: Any,
    times: Any,
    *args: Any,
    stiff: bool = False,
    rtol: float = 1e-8,
    atol: Any = None,
    max_steps: int = 100_000,
) -> Expr:
    """The solution of `dy/dt = f(y, t, *args)` with `y(times[0]) = y0`, with a row for each of the times.

    Steps adapt to the error of the values and of their slopes. The method is Dormand and Prince's, or Radau's if the
    problem is `stiff`. `atol` is a number or has the shape of y0; by default it follows the size of each state.
    Rows are NaN from where the solution blows up, f has a pole or is NaN, or `max_steps` have not sufficed.
    """
    start, times = asexpr(y0), _checked_times(times)
    y, t = _state("y", start), Array("t", ())
    if not isinstance(rtol, Real) or not LEAST_RTOL <= float(rtol) < 1:
        raise ModelError(f"odeint's rtol must be a number from {LEAST_RTOL} to below 1; got {rtol!r}")
    if not isinstance(max_steps, Integral) or not 0 < int(max_steps) < 2**31:
        raise ModelError(f"odeint's max_steps must be a positive whole number; got {max_steps!r}")
    rtol = min(float(rtol), MOST_RTOL)
    settings = Stepping(bool(stiff), rtol, None if atol is None else _checked_atol(atol, y), int(max_steps))
    found = _solution(
        "odeint", tuple(settings), [y, t], _traced(f, "odeint", "f(y, t, *args)", y, t, *args), start, times
    )
    return spelled(found, "odeint", *_shown(f, start, times, *args))


def _complex_expm(real: Callable[[Expr], Expr], matrix: Any) -> Any:
    """a + ib multiplies as the real matrix [[a, -b], [b, a]] does."""
    z = pairs.as_complex(matrix)
    (a, b), shown, n = z.args, real(z.shown), z.re.shape[-1]
    whole = real(concatenate([concatenate([a, -b], -1), concatenate([b, a], -1)], -2))
    return pairs.Complex(whole[..., :n, :n], whole[..., n:, :n], shown)


@or_complex(_complex_expm)
def expm(matrix: Any) -> Expr:
    """The matrix exponential, over any leading axes."""
    a = asexpr(matrix)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.shape[-1]:
        raise ModelError(f"expm needs square matrices, of shape (..., n, n) with n >= 1; got {a.shape}")
    if a.ndim > 2:
        return spelled(vmap(expm)(a), "expm", a)
    x = _state("a", a)
    wide = a.size > WRITTEN_OUT and sum(own.size for own in named([a]) if isinstance(own, Symbol)) > WRITTEN_OUT
    axes = (Axis(a.shape[0], AxisKind.ROWS),) * 2 if wide else x.axes
    return spelled(Formula("implicit", [a], closed("expm", (), [x], x)[0], axes), "expm", a)


def _state(name: str, start: Expr) -> Array:
    return Array(name, tuple(axis if axis.length is None else entries(axis.length) for axis in start.axes))


def _solution(
    kind: str, settings: tuple[Any, ...], bound: list[Array], result: Expr, start: Expr, *times: Expr
) -> Expr:
    """Entries that do not act on each other are rows of a `vmap`."""
    state, *time = bound
    order = walk([result])
    reached = affected(order, [state])
    parts = [e for e in order if e in reached and e is not state]
    arrays = list(dict.fromkeys(x for e in parts for x in e.args if x.ndim and x not in reached))
    entrywise = result.ndim and state.shape in ((), result.shape) and parts and all(e.op == "apply" for e in parts)
    if entrywise and parts_of(arrays).isdisjoint(time) and not (times and len(Stepping(*settings).atol or ()) > 1):

        def for_each(first: Expr, *items: Expr) -> Expr:
            if first.ndim:
                return vmap(for_each)(first, *items)
            new: dict[Expr, Expr] = {state: (own := _state(state.name, first)), **dict(zip(arrays, items))}
            for e in parts:
                new[e] = Formula(e.op, [new.get(x, x) for x in e.args], e.attr, ())
            return _solution(kind, settings, [own, *time], new[result], first, *times)

        found = for_each(*(spread(x, result.axes) for x in (start, *arrays)))
        return found.transpose([found.ndim - 1, *range(found.ndim - 1)]) if times else found
    if result.shape != state.shape and not {result.shape, state.shape} <= {(), (1,)}:
        raise ModelError(f"{kind}'s function must return the shape of {state.name}, {state.shape}; got {result.shape}")
    if None in state.shape or not state.size:
        raise ModelError(
            f"{kind} needs a fixed number of entries; got shape {state.shape}. For one in each row, use vmap"
        )
    body, captured = closed(kind, settings, bound, result)
    rows = (e.axes[0] if e.shape[0] and len(e) <= FEW_TIMES else Axis(e.axes[0].size, AxisKind.ROWS) for e in times)
    return Formula("implicit", [start, *times, *captured], body, (*rows, *state.axes))


def _traced(f: Callable[..., Any], name: str, form: str, *args: Any) -> Expr:
    if not callable(f):
        raise ModelError(f"The first argument of {name} is a function {form}; got {type(f).__name__}")
    try:
        names = list(inspect.signature(f).bind(*args).arguments)
    except TypeError as error:
        raise ModelError(f"{name} calls {form}, here with {len(args)} arguments: {error}") from None
    except ValueError:  # it has no signature
        names = []
    if name == "odeint" and names[1:] and names[0] in ("t", "time") and names[1] in ("y", "x", "z", "u", "state"):
        raise ModelError(f"odeint calls {form}, with the state first; this function takes ({', '.join(names)})")
    if (value := f(*args)) is None:
        raise ModelError(f"The function given to {name} returned None")
    return asexpr(value)


def _checked_times(times: Any) -> Expr:
    e = asexpr(times)
    if e.ndim != 1 or e.shape == (0,):
        raise ModelError(f"odeint's times must be a vector that begins with the time of y0; got shape {e.shape}")
    if isinstance(e, Constant):
        steps = np.diff(e.value)
        if not np.isfinite(e.value).all() or ((steps > 0).any() and (steps < 0).any()):
            raise ModelError("odeint's times must be finite, and in increasing or decreasing order")
    return e


def _checked_atol(atol: Any, y: Expr) -> tuple[float, ...]:
    values = real_array(atol, "odeint's atol")
    if values.shape not in ((), y.shape) or not (np.isfinite(values) & (values >= 0)).all():
        raise ModelError(f"odeint's atol must be a number, or an array of shape {y.shape}, and not negative")
    return tuple(values.ravel().tolist())


def _shown(f: Callable[..., Any], *args: Any) -> list[Any]:
    """The arguments of a call, as they print."""
    name = getattr(f, "__name__", "f").replace("<lambda>", "f")
    return [name, *(x if isinstance(x, Expr | int | float) else "..." for x in args)]
