"""Differential equations as constraints between the states of a trajectory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from caspar.errors import ModelError, unknown_name
from caspar.model.expr import Expr, asexpr
from caspar.model.vectorize import vmap


def FiniteDifference(f: Callable[..., Any], states: Any, controls: Any, dt: Any, scheme: str = "rk4") -> Expr:
    """The equalities that make states[k + 1] one step of dx/dt = f(x, u) from states[k], with u = controls[k].

    `dt` is one step, or one for each; it may be unknown. With `controls=None`, f takes x alone. The
    scheme "trapezoid" also takes N + 1 controls, one for each state.
    """
    x, h = asexpr(states), asexpr(dt)
    u = None if controls is None else asexpr(controls)
    if scheme not in _SLOPES:
        raise unknown_name("scheme", scheme, _SLOPES)
    at_states = u is not None and u.shape[:1] == x.shape[:1] and scheme == "trapezoid"
    if not x.ndim or len(x) < 2 or (u is not None and not at_states and u.shape[:1] != (len(x) - 1,)):
        shapes = [e.shape for e in (x, u) if e is not None]
        raise ModelError(
            f"FiniteDifference needs N + 1 states and N controls; got shapes {shapes}. "
            'To hold each control over its step pass controls[:-1], or for one at each state use scheme="trapezoid"'
        )

    def step(now: Expr, then: Expr, first: Expr | None, last: Expr | None, h: Expr) -> Expr:
        def rate(state: Expr) -> Expr:
            control = last if at_states and state is then else first
            value = asexpr(f(state) if control is None else f(state, control))
            if value.shape != now.shape:
                raise ModelError(f"The dynamics must return the state's shape {now.shape}; got {value.shape}")
            return value

        return now + h * _SLOPES[scheme](rate, now, then, h)

    first, last = (u[:-1], u[1:]) if at_states and u is not None else (u, None)
    rows = (0, 0, *(None if e is None else 0 for e in (first, last)), 0 if h.ndim else None)
    return x[1:] == vmap(step, rows)(x[:-1], x[1:], first, last, h)


def _runge_kutta(rate: Callable[[Expr], Expr], now: Expr, _: Expr, h: Expr) -> Expr:
    k1 = rate(now)
    k2 = rate(now + h / 2 * k1)
    k3 = rate(now + h / 2 * k2)
    return (k1 + 2 * k2 + 2 * k3 + rate(now + h * k3)) / 6


#: The mean slope over a step, from (rate, state now, next state, step).
_SLOPES: dict[str, Callable[..., Expr]] = {
    "euler": lambda rate, now, then, h: rate(now),
    "backward-euler": lambda rate, now, then, h: rate(then),
    "midpoint": lambda rate, now, then, h: rate(now + h / 2 * rate(now)),
    "trapezoid": lambda rate, now, then, h: (rate(now) + rate(then)) / 2,
    "rk4": _runge_kutta,
}
