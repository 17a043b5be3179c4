"""NumPy's and SciPy's functions, called on expressions."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from caspar.arrays import as_numpy
from caspar.errors import CasparError, ModelError, SymbolicValueError
from caspar.model import booleans, elementwise, products, reductions, shaping
from caspar.model.axis import Axis
from caspar.model.complex import pairs
from caspar.model.complex.lifting import bilinear, linear, of_moduli
from caspar.model.expr import AxisLike, Expr, apply, asexpr, is_symbolic

_SAME_NAME = "sin cos tan sinh cosh tanh exp expm1 log10 log1p erf sign floor ceil hypot logaddexp minimum maximum add"
_OPERATIONS = (
    {name: name for name in _SAME_NAME.split()}
    | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
    | {"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod"}
    | {"power": "pow", "float_power": "pow", "negative": "neg", "absolute": "abs", "fabs": "abs", "rint": "round"}
    | {"less": "lt", "less_equal": "le", "equal": "eq", "expit": "logistic"}
    | {f"logical_{name}": name for name in ("and", "or", "not")}
)
_LIBRARIES = ("numpy.", "scipy.", "pandas.", "torch.")
_KEEPING_BOOLEANS = ("add", "mul", "abs", "floor", "ceil", "minimum", "maximum")


def call(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The expression for `function(*args, **options)`."""
    name = _name(function)
    return call_as(name, functions().get(name) or special().get(name), args, options)


def call_as(name: str, ours: Callable[..., Any] | None, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call ours in place of another library's function, or say why it cannot be."""
    if options.get("out") is not None:
        raise SymbolicValueError(
            f"{name} cannot store an expression in an array. Write `a = a + e` for `a += e`, and leave out `out=`"
        )
    if ours is None:
        raise unsupported(name)
    if options:
        if _is_float64(options.get("dtype")):
            args = [asexpr(x) if isinstance(x, pairs.Complex) else x for x in args]  # refused, as it would be cut
            args = [x + 0 if isinstance(x, Expr) and x.boolean else x for x in args]
        options = {key: value for key, value in options.items() if not _is_idle(key, value)}
    try:
        return ours(*args, **options)
    except CasparError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        try:
            inspect.signature(ours).bind(*args, **options)
        except TypeError as misfit:
            taken = ", ".join(inspect.signature(ours).parameters)
            raise SymbolicValueError(f"{name} of an expression takes only ({taken}): {misfit}") from None
        raise ModelError(f"{name} of an expression cannot take these arguments: {error}") from error


def _is_float64(dtype: Any) -> bool:
    return isinstance(dtype, str | type | np.dtype) and np.dtype(dtype) == np.float64


def _is_idle(option: str, value: Any) -> bool:
    """Whether it changes nothing in a formula."""
    if option in ("out", "dtype"):
        return value is None or _is_float64(value)
    return option == "order" and value == "C"


def unsupported(name: str) -> SymbolicValueError:
    from caspar.model.alternatives import nearest_way

    refuse_poly1d()
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("caspar."):
        frame = frame.f_back
    if (called := library_call(frame))[0].startswith("scipy"):  # and not what that has called in its turn
        name = ".".join(called)
    nearest = nearest_way(name, [*functions(), *special()])
    return SymbolicValueError(
        f"{name} does not work on a symbolic expression. {nearest}{'Otherwise, write' if nearest else 'Write'} it with "
        "Caspar's functions (caspar.where, caspar.Sum, caspar.vmap, ...), give its C source to caspar.CustomKernel, "
        "or apply it to the numbers from caspar.evaluate(e, values)"
    )


def refuse_poly1d() -> None:
    """Its constructor looks for leading zeros."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("caspar.", "numpy.")):
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), np.poly1d):
            raise SymbolicValueError(
                "numpy.poly1d needs numbers as coefficients. For poly1d(p)(x), write polyval(p, x)"
            )
        frame = frame.f_back


def library_call(frame: FrameType | None) -> tuple[str, str]:
    """The public module and the name of the library's function that the user has called, if this frame is in one."""
    called = "", ""
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_LIBRARIES):
        path, name = module.split("."), frame.f_code.co_name
        if not called[0] or not (path[:2] == ["scipy", "_lib"] or "wrapper" in name):  # no decorator
            called = ".".join(part for part in path[:2] if part[0] != "_" and part not in ("core", "lib")), name
        frame = frame.f_back
    return called


def special() -> dict[str, Callable[..., Any]]:
    from caspar.model.special import FUNCTIONS  # late, since few models need them

    return FUNCTIONS


def _name(function: Any) -> str:
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    module = "" if isinstance(function, np.ufunc) else function.__module__
    return f"{module}.{function.__name__}".removeprefix("numpy").lstrip(".")


@of_moduli
def _norm(x: Any, ord: Any = None, axis: AxisLike = None, keepdims: bool = False) -> Expr:
    x = asexpr(x)
    of_vectors = len(shaping.positions(axis, x.ndim)) == 1
    if ord is not None and (ord == "fro") == of_vectors:
        raise SymbolicValueError(f"linalg.norm of an expression of shape {x.shape} does not support ord={ord!r}")
    return vector_norm(x, 2 if ord is None else ord, axis, keepdims)


def vector_norm(x: Expr, ord: Any, axis: AxisLike, keepdims: bool) -> Expr:
    """The norm of the entries along any number of axes, as one vector."""
    if ord in (2, "fro"):
        return reductions.norm(x, axis, keepdims=keepdims)
    if isinstance(ord, str) or ord == 0:
        raise SymbolicValueError(f"linalg.norm of an expression of shape {x.shape} does not support ord={ord!r}")
    if math.isinf(ord):
        return (reductions.amax if ord > 0 else reductions.amin)(abs(x), axis, keepdims=keepdims)
    return reductions.Sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def _variance(a: Any, axis: AxisLike = None, *, ddof: float = 0, keepdims: bool = False) -> Expr:
    a = pairs.asexpr(a)
    deviations = a - a.mean(axis, keepdims=True)
    squares = reductions.Sum((deviations if isinstance(a, Expr) else abs(deviations)) ** 2, axis, keepdims=keepdims)
    count = reductions.count(a.real, axis)
    return squares / (elementwise.maximum(count - ddof, 0) if ddof > 1 else count - ddof)


def _deviation(a: Any, axis: AxisLike = None, *, ddof: float = 0, keepdims: bool = False) -> Expr:
    return apply("root", _variance(a, axis, ddof=ddof, keepdims=keepdims))


def _at_least(ndim: int, a: Any) -> Expr:
    a = pairs.asexpr(a)
    return a[(None,) * (ndim - a.ndim)]


def _hstack(tup: Sequence[Any]) -> Expr:
    parts = [_at_least(1, part) for part in tup]
    return shaping.concatenate(parts, min(parts[0].ndim - 1, 1))


def _column_stack(tup: Sequence[Any]) -> Expr:
    return shaping.concatenate([x if x.ndim > 1 else _at_least(2, x).T for x in map(pairs.asexpr, tup)], 1)


def _squeeze(a: Expr, axis: AxisLike = None) -> Expr:
    gone = [k for k in shaping.positions(axis, a.ndim) if axis is not None or a.shape[k] == 1]
    if any(a.shape[k] != 1 for k in gone):
        raise ModelError(f"Cannot squeeze axis {axis} out of shape {a.shape}")
    return a[tuple(0 if k in gone else slice(None) for k in range(a.ndim))]


def _flip(m: Expr, axis: AxisLike = None) -> Expr:
    over = shaping.positions(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in over else 1) for k in range(m.ndim))]


def _swapaxes(a: Expr, axis1: int, axis2: int) -> Expr:
    (i,), (j,) = shaping.positions(axis1, a.ndim), shaping.positions(axis2, a.ndim)
    return a.transpose([{i: j, j: i}.get(k, k) for k in range(a.ndim)])


@linear
def _take(a: Any, indices: Any, axis: int | None = None) -> Expr:
    a = asexpr(a)
    if not is_symbolic(indices) and (indices := as_numpy(indices, "An index")).dtype == bool:
        indices = indices.astype(int)  # and no mask
    return a.ravel()[indices] if axis is None else a[(*[slice(None)] * shaping.positions(axis, a.ndim)[0], indices)]


def _picking(function: Callable[..., Any]) -> Callable[..., Expr]:
    """A function that only picks entries: NumPy works out which, from their positions."""
    return lambda a, *args, **options: a.ravel()[function(np.arange(a.size).reshape(a.shape), *args, **options)]


@linear
def _broadcast_to(array: Expr, shape: Any) -> Expr:
    shape = np.broadcast_shapes(shape)
    result = shaping.spread(asexpr(array), tuple(map(Axis, shape)))
    if result.shape != shape:
        raise ModelError(f"Cannot broadcast shape {array.shape} to {shape}")
    return booleans.like(result, array)


@bilinear
def _inner(a: Any, b: Any) -> Expr:
    a, b = asexpr(a), asexpr(b)
    return products.dot(a, _swapaxes(b, -1, -2) if a.ndim and b.ndim > 1 else b)


def _trace(a: Expr) -> Expr:
    return products.trace(a.transpose([*range(2, a.ndim), 0, 1]) if a.ndim > 2 else a)  # NumPy's is of the first axes


def _over_rows(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda array, axis=0, *, keepdims=False: function(array, axis, keepdims=keepdims)


def _late(module: str, name: str) -> Callable[..., Expr]:
    """A function that few models need, imported when it is called."""
    return lambda *args, **options: getattr(import_module(f"caspar.model.{module}"), name)(*args, **options)


def _operation(op: str) -> Callable[..., Expr]:
    return lambda *operands: (booleans.apply_like if op in _KEEPING_BOOLEANS else apply)(op, *operands)


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """Ours, by NumPy's name. Made on first use, since these modules import one another."""
    reducing: dict[str, Callable[..., Expr]] = {
        "add": reductions.Sum,
        "multiply": reductions.Product,
        "maximum": reductions.amax,
        "minimum": reductions.amin,
    }
    return {
        **{name: _operation(op) for name, op in _OPERATIONS.items()},
        **{f"{name}.reduce": _over_rows(function) for name, function in reducing.items()},
        **{f"bitwise_{op}": partial(booleans.bitwise, op) for op in ("and", "or", "xor")},
        "invert": partial(booleans.bitwise, "not"),
        "divmod": lambda a, b: divmod(asexpr(a), b),
        "log": elementwise.log,
        "sqrt": elementwise.sqrt,
        "square": lambda x: x**2,
        "reciprocal": lambda x: 1 / x,
        "positive": pairs.asexpr,
        "conjugate": lambda x: x.conj(),
        "real": lambda val: val.real,
        "imag": lambda val: val.imag,
        "angle": _late("complex.arithmetic", "angle"),
        "iscomplexobj": lambda x: isinstance(x, pairs.Complex),
        "isrealobj": lambda x: not isinstance(x, pairs.Complex),
        "exp2": lambda x: 2**x,
        "log2": lambda x: elementwise.log(x) / math.log(2),
        **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
        **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
        **dict.fromkeys(["round", "around"], lambda a, decimals=0: apply("round", a * 10.0**decimals) / 10.0**decimals),
        "greater": lambda a, b: apply("lt", b, a),
        "greater_equal": lambda a, b: apply("le", b, a),
        "not_equal": lambda a, b: ~apply("eq", a, b),
        "where": elementwise.where,
        "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: elementwise.clip(
            a, min if a_min is None else a_min, max if a_max is None else a_max
        ),
        "sinc": _late("series", "sinc"),
        "polyval": _late("series", "polyval"),
        "interp": _late("interpolation", "interp"),
        # Reductions
        "sum": reductions.Sum,
        "prod": reductions.Product,
        "mean": reductions.mean,
        "var": _variance,
        "std": _deviation,
        **dict.fromkeys(["max", "amax"], reductions.amax),
        **dict.fromkeys(["min", "amin"], reductions.amin),
        "cumsum": reductions.cumsum,
        "cumprod": reductions.cumprod,
        "diff": shaping.diff,
        # Shapes
        "shape": lambda a: a.shape,
        "ndim": lambda a: a.ndim,
        "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
        "copy": pairs.asexpr,
        "zeros_like": lambda a: booleans.like(shaping.spread(asexpr(0), a.axes), a),
        "ones_like": lambda a: booleans.like(shaping.spread(asexpr(1), a.axes), a),
        "reshape": shaping.reshape,
        "ravel": lambda a: shaping.reshape(a, -1),
        "transpose": shaping.transpose,
        "swapaxes": _swapaxes,
        "expand_dims": shaping.expand_dims,
        "squeeze": _squeeze,
        "flip": _flip,
        "broadcast_to": _broadcast_to,
        "atleast_1d": partial(_at_least, 1),
        "atleast_2d": partial(_at_least, 2),
        "take": _take,
        **{function.__name__: _picking(function) for function in (np.roll, np.tile, np.repeat, np.diagonal)},
        "stack": shaping.stack,
        "concatenate": shaping.concatenate,
        "append": lambda arr, values, axis=None: shaping.concatenate([arr, values], axis),
        "hstack": _hstack,
        "vstack": lambda tup: shaping.concatenate([_at_least(2, part) for part in tup]),
        "column_stack": _column_stack,
        # Linear algebra
        "matmul": products.matmul,
        "dot": products.dot,
        "vdot": lambda a, b: products.dot(pairs.asexpr(a).conj().ravel(), pairs.asexpr(b).ravel()),
        "inner": _inner,
        "cross": products.cross,
        "outer": products.outer,
        "diag": products.diag,
        "trace": _trace,
        "einsum": _late("contractions", "einsum"),
        "convolve": _late("contractions", "convolve"),
        "linalg.norm": _norm,
        "linalg.det": _late("linalg", "det"),
        "linalg.slogdet": _late("linalg", "slogdet"),
        "linalg.inv": _late("linalg", "inv"),
        "linalg.solve": _late("linalg", "linsolve"),
        "linalg.cholesky": _late("linalg", "cholesky"),
    }
