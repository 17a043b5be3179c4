"""Decorators that give a function of real arrays its complex form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from caspar.errors import NotReal
from caspar.model.complex import pairs

F = TypeVar("F", bound=Callable[..., Any])


def or_complex(form: Callable[..., Any]) -> Callable[[F], F]:
    """Where the function meets something complex, `form(function, *its arguments)` takes over."""

    def decorate(function: F) -> F:
        @wraps(function)
        def either(*args: Any, **options: Any) -> Any:
            if args and hasattr(args[0], "__next__"):  # it may be read twice
                args = (list(args[0]), *args[1:])
            try:
                return function(*args, **options)
            except NotReal:
                if any(hasattr(x, "__next__") for x in (*args, *options.values())):
                    raise
            given = inspect.signature(function).bind(*args, **options) if options else None
            return form(function, *given.args, **given.kwargs) if given else form(function, *args)

        return cast(F, either)

    return decorate


def _linear(function: Callable[..., Any], z: Any, *args: Any, **options: Any) -> Any:
    return pairs.as_complex(z).each(lambda x: function(x, *args, **options))


def _joining(function: Callable[..., Any], items: Iterable[Any], *args: Any, **options: Any) -> Any:
    zs = [pairs.as_complex(item) for item in items]
    re, im, shown = (function(parts, *args, **options) for parts in zip(*((*z.args, z.shown) for z in zs)))
    return pairs.Complex(re, im, shown)


def _bilinear(function: Callable[..., Any], first: Any, second: Any, *args: Any, **options: Any) -> Any:
    (a, b, left), (c, d, right) = _parts(first), _parts(second)
    shown = function(left, right, *args, **options)
    ac, bd, ad, bc = (
        None if x is None or y is None else function(x, y, *args, **options)
        for x, y in ((a, c), (b, d), (a, d), (b, c))
    )
    return pairs.Complex(_total(ac, None if bd is None else -bd), _total(ad, bc), shown)


def _parts(x: Any) -> tuple[Any, Any, Any]:
    """The real and imaginary parts, or None for one that vanishes, and what to print."""
    if hasattr(x, "tocoo"):
        return x.real, x.imag if x.dtype.kind == "c" else None, x.real
    z = pairs.as_complex(x)
    return None if pairs.is_zero(z.re) else z.args[0], None if pairs.is_zero(z.im) else z.args[1], z.shown


def _total(a: Any, b: Any) -> Any:
    return (0 if b is None else b) if a is None else a if b is None else a + b


def _of_moduli(function: Callable[..., Any], z: Any, *args: Any, **options: Any) -> Any:
    return function(abs(pairs.as_complex(z)), *args, **options)


#: For a function that is linear in its first argument, in a list of arrays, or in each of its first two arguments;
#: and for one that depends only on the moduli of its first.
linear, joining, bilinear, of_moduli = map(or_complex, (_linear, _joining, _bilinear, _of_moduli))
