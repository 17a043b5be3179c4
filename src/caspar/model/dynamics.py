"""Differential equations as constraints between the states of a trajectory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.model.collocation import POINTS, Collocation
from caspar.model.expr import Expr, asexpr
from caspar.model.shaping import concatenate
from caspar.model.symbols import Auxiliary
from caspar.model.vectorize import vmap


def FiniteDifference(
    f: Callable[..., Any],
    states: Any,
    controls: Any,
    dt: Any,
    scheme: str = "rk4",
    degree: int = 3,
    *,
    algebraic: Any = None,
    time: Any = None,
    data: Any = None,
) -> Expr:
    """The equalities that make states[k + 1] one step of dx/dt = f(x, u) from states[k], with u = controls[k].

    `dt` is one step, or one for each; it may be unknown. "radau" and "gauss" collocate at `degree` points of each step.
    `time` is that of the first state, or of each. `data` has a row for each step. With `algebraic` states z, a row for
    the end of each step, f returns dx/dt and what must be zero. f takes (x, u, z, t, row of data), without any that
    is None. The scheme "trapezoid" also takes N + 1 controls or rows of data, one for each state.
    """
    x, h = asexpr(states), asexpr(dt)
    u, z, rows = (None if e is None else asexpr(e) for e in (controls, algebraic, data))
    _check(x, u, z, rows, h, scheme, degree)
    n, collocation = len(x) - 1, Collocation(scheme, degree) if scheme in POINTS else None
    steps = {"now": x[:-1], "then": x[1:], "h": h, "t": None if time is None else _times(time, h, n)}
    for name, e in (("u", u), ("data", rows)):
        steps[name], steps[f"next {name}"] = (e[:-1], e[1:]) if e is not None and len(e) > n else (e, e)
    if collocation:
        steps |= {"z": z, "dx": Auxiliary("inner states", (n, degree, *x.shape[1:]))}
        if z is not None and collocation.inner:
            steps["dz"] = Auxiliary("inner algebraic states", (n, collocation.inner, *z.shape[1:]))
    given = {name: e for name, e in steps.items() if e is not None}

    def step(*row: Expr) -> Expr:
        own = dict(zip(given, row))
        now, then, h = own["now"], own["then"], own["h"]

        def rate(state: Expr, fraction: float, z: Expr | None = None) -> Any:
            u, data = (own.get(f"next {name}" if fraction == 1 else name) for name in ("u", "data"))
            t = own["t"] + fraction * h if "t" in own else None
            value = f(*(e for e in (state, u, z, t, data) if e is not None))
            return _shaped(value, now, "state") if z is None else _shaped_pair(value, now, z)

        if collocation:
            return collocation.residuals(rate, now, then, h, own["dx"], own.get("z"), own.get("dz"))
        return now + h * _SLOPES[scheme](rate, now, then, h)

    stepped = vmap(step, [0 if e.ndim else None for e in given.values()])(*given.values())
    return stepped == 0 if collocation else x[1:] == stepped


def _check(x: Expr, u: Expr | None, z: Expr | None, data: Expr | None, h: Expr, scheme: str, degree: Any) -> None:
    if scheme not in (schemes := [*_SLOPES, *POINTS]):
        raise unknown_name("scheme", scheme, schemes)
    n = len(x) - 1 if x.ndim else 0
    counts = [(n,), (n + 1,)] if scheme == "trapezoid" else [(n,)]
    if n < 1 or (u is not None and u.shape[:1] not in counts):
        shapes = [e.shape for e in (x, u) if e is not None]
        raise ModelError(
            f"FiniteDifference needs N + 1 states and N controls; got shapes {shapes}. "
            'To hold each control over its step pass controls[:-1], or for one at each state use scheme="trapezoid"'
        )
    for name, e, allowed in (("data", data, counts), ("algebraic", z, [(n,)]), ("dt", h, [(), (n,)])):
        if e is not None and e.shape[:1] not in allowed:
            raise ModelError(f"`{name}` needs a row for each of the {n} steps; got shape {e.shape}")
    if scheme not in POINTS and (z is not None or degree != 3):
        raise ModelError(f'`{"degree" if z is None else "algebraic"}` needs scheme="radau" or "gauss", not "{scheme}"')


def _times(time: Any, h: Expr, n: int) -> Expr:
    """When each step begins."""
    t = asexpr(time)
    if t.boolean or t.shape not in ((), (n,), (n + 1,)):
        raise ModelError(f"`time` must be that of the first state, or of each of the {n + 1}; got {time!r}")
    if t.ndim:
        return t[:n]
    return t + (concatenate([np.zeros(1), h[:-1].cumsum()]) if h.ndim else np.arange(float(n)) * h)


def _shaped(value: Any, like: Expr, what: str) -> Expr:
    if (e := asexpr(value)).shape != like.shape:
        raise ModelError(f"The dynamics must return the {what}'s shape {like.shape}; got {e.shape}")
    return e


def _shaped_pair(value: Any, x: Expr, z: Expr) -> tuple[Expr, Expr]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ModelError("With algebraic states, the dynamics must return a pair: dx/dt, and what must be zero")
    return _shaped(value[0], x, "state"), _shaped(value[1], z, "algebraic state")


def _runge_kutta(rate: Callable[[Expr, float], Expr], now: Expr, _: Expr, h: Expr) -> Expr:
    k1 = rate(now, 0)
    k2 = rate(now + h / 2 * k1, 0.5)
    k3 = rate(now + h / 2 * k2, 0.5)
    return (k1 + 2 * k2 + 2 * k3 + rate(now + h * k3, 1)) / 6


#: The mean slope over a step, from (rate at a state and a fraction of the step, state now, next state, step).
_SLOPES: dict[str, Callable[..., Expr]] = {
    "euler": lambda rate, now, then, h: rate(now, 0),
    "backward-euler": lambda rate, now, then, h: rate(then, 1),
    "midpoint": lambda rate, now, then, h: rate(now + h / 2 * rate(now, 0), 0.5),
    "trapezoid": lambda rate, now, then, h: (rate(now, 0) + rate(then, 1)) / 2,
    "rk4": _runge_kutta,
}
