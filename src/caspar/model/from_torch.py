"""PyTorch's functions, called on expressions: NumPy's table under other names. This never imports PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from caspar.arrays import as_numpy
from caspar.errors import SymbolicValueError
from caspar.model import booleans, from_numpy, reductions, shaping
from caspar.model.expr import AxisLike, Expr, asexpr

Function = Callable[..., Any]

# Functions with the same meaning in both libraries, as "PyTorch's name:NumPy's" where the names differ.
_UNARY = """
    sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh asin:arcsin acos:arccos atan:arctan
    asinh:arcsinh acosh:arccosh atanh:arctanh exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal erf expit
    sigmoid:expit abs:absolute absolute sign floor ceil neg:negative negative positive deg2rad rad2deg logical_not
    clone:copy zeros_like ones_like ravel numel:size t:transpose diag trace det:linalg.det
    linalg.det inverse:linalg.inv linalg.inv linalg.cholesky hstack vstack column_stack
"""
_BINARY = """
    mul:multiply multiply div:divide divide true_divide:divide floor_divide floordiv:floor_divide remainder
    mod:remainder pow:power float_power atan2:arctan2 arctan2 hypot logaddexp minimum maximum lt:less less
    le:less_equal less_equal gt:greater greater ge:greater_equal greater_equal eq:equal ne:not_equal not_equal
    logical_and logical_or bitwise_and bitwise_or and:bitwise_and or:bitwise_or matmul linalg.matmul:matmul mm:matmul
    bmm:matmul mv:matmul dot inner outer linalg.cross:cross take xlogy xlog1py
"""
_SPECIAL = """
    erfc erfcx ndtr log_ndtr logit lgamma:gammaln gammaln digamma psi i0 i1 i0e i1e bessel_j0:j0 bessel_j1:j1
    modified_bessel_i0:i0 modified_bessel_i1:i1 entr log_sigmoid:log_expit
"""
#: Options that change nothing in a formula.
_IDLE = ("inplace", "_stacklevel")


def call(function: Function, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The expression for `function(*args, **options)`."""
    name = function.__name__.removeprefix("__").removesuffix("__").removeprefix("special_")
    name = name.replace("linalg_", "linalg.")
    if function is sys.modules["torch"].Tensor.where and len(args) > 1:  # unlike the function, it has the input first
        args = (args[1], args[0], *args[2:])
    options = {
        {"axis": "dim", "keepdims": "keepdim"}.get(key, key): _argument(value)
        for key, value in options.items()
        if key not in _IDLE and value is not None
    }
    return from_numpy.call_as(f"torch.{name}", functions().get(name), [*map(_argument, args)], options)


def _argument(x: Any) -> Any:
    torch = sys.modules["torch"]
    return as_numpy(x, "A tensor") if torch.is_tensor(x) else float if x is torch.float64 else x


def _pairs(names: str) -> list[tuple[str, Function]]:
    ours = from_numpy.functions() | from_numpy.special()
    return [(pair.split(":")[0], ours[pair.split(":")[-1]]) for pair in names.split()]


def _unary(ours: Function) -> Function:
    return lambda input: ours(input)


def _binary(ours: Function) -> Function:
    return lambda input, other: ours(input, other)


def _axes(dim: Any) -> AxisLike:
    """To PyTorch, an empty list means every axis."""
    return tuple(dim) or None if isinstance(dim, Sequence) else dim


def _reduction(ours: Function) -> Function:
    return lambda input, dim=None, keepdim=False: ours(input, _axes(dim), keepdims=keepdim)


def _spread(ours: Function) -> Function:
    """Unlike NumPy's, PyTorch's variance is unbiased by default."""

    def function(
        input: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return ours(input, _axes(dim), ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)

    return function


def _extreme(name: str) -> Function:
    def function(input: Any, other: Any = None, *, dim: Any = None, keepdim: bool = False) -> Expr:
        if dim is not None or isinstance(other, int):
            raise SymbolicValueError(f"torch.{name} along an axis also gives indices. Use torch.a{name}")
        ours = from_numpy.functions()
        return ours[name](input) if other is None else ours[f"{name}imum"](input, other)

    return function


def _add(input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    a, b = asexpr(input), asexpr(other)
    return booleans.like(a + (b if alpha == 1 else alpha * b), a, b)


def _each(ours: Function) -> Function:
    return lambda tensors: tuple(map(ours, tensors)) if isinstance(tensors, Sequence) else ours(tensors)


def _flatten(input: Expr, start_dim: int = 0, end_dim: int = -1) -> Expr:
    (first,), (last,) = (shaping.positions(dim, max(input.ndim, 1)) for dim in (start_dim, end_dim))
    return input.reshape((*input.shape[:first], -1, *input.shape[last + 1 :]))


def _squeeze(input: Expr, dim: Any = None) -> Expr:
    ones = tuple(k for k in shaping.positions(dim, input.ndim) if input.shape[k] == 1)
    return from_numpy.functions()["squeeze"](input, ones)


def _cross(input: Any, other: Any, dim: int | None = None) -> Expr:
    """By default along the first axis of three entries."""
    swap, a = from_numpy.functions()["swapaxes"], asexpr(input)
    dim = (*a.shape, 3).index(3) if dim is None else dim
    return swap(from_numpy.functions()["cross"](swap(a, dim, -1), swap(asexpr(other), dim, -1)), dim, -1)


def _solve(A: Any, B: Any) -> Expr:
    """B is also vectors if there is one for each matrix."""
    a, b, solve = asexpr(A), asexpr(B), from_numpy.functions()["linalg.solve"]
    return solve(a, b[..., None])[..., 0] if b.shape == a.shape[:-1] else solve(a, b)


@cache
def functions() -> dict[str, Function]:
    """Ours, by PyTorch's name and with its arguments."""
    np, norm = from_numpy.functions(), from_numpy.vector_norm
    return {
        **{name: _unary(ours) for name, ours in _pairs(_UNARY + _SPECIAL)},
        **{name: _binary(ours) for name, ours in _pairs(_BINARY)},
        "add": _add,
        **dict.fromkeys(
            ["sub", "subtract"],
            lambda input, other, *, alpha=1: np["subtract"](input, other if alpha == 1 else alpha * asexpr(other)),
        ),
        "rsqrt": lambda input: 1 / np["sqrt"](input),
        "round": lambda input, *, decimals=0: np["round"](input, decimals),
        "where": lambda condition, input, other: np["where"](condition, input, other),
        **dict.fromkeys(["clamp", "clip"], lambda input, min=None, max=None: np["clip"](input, min, max)),
        "clamp_min": lambda input, min: np["maximum"](input, min),
        "clamp_max": lambda input, max: np["minimum"](input, max),
        # Layers
        "relu": lambda input: np["where"](input <= 0, 0, input),
        "leaky_relu": lambda input, negative_slope=0.01: np["where"](input <= 0, negative_slope * input, input),
        "softplus": lambda input, beta=1.0, threshold=20.0: np["where"](
            beta * input > threshold, input, np["logaddexp"](beta * input, 0) / beta
        ),
        "softmax": lambda input, dim: reductions.softmax(input, dim),
        "log_softmax": lambda input, dim: input - reductions.logsumexp(input, dim, keepdims=True),
        "linear": lambda input, weight, bias=None: input @ asexpr(weight).T + (0 if bias is None else bias),
        # Reductions
        **{name: _reduction(ours) for name, ours in _pairs("sum prod mean amax amin")},
        **{name: _spread(ours) for name, ours in _pairs("var std")},
        **{name: _extreme(name) for name in ("max", "min")},
        "logsumexp": _reduction(reductions.logsumexp),
        "cumsum": lambda input, dim: np["cumsum"](input, dim),
        "cumprod": lambda input, dim: np["cumprod"](input, dim),
        "diff": lambda input, n=1, dim=-1: np["diff"](input, n, dim),
        # Shapes
        **{name: _each(ours) for name, ours in _pairs("atleast_1d atleast_2d")},
        "stack": lambda tensors, dim=0: np["stack"](tensors, dim),
        **dict.fromkeys(["cat", "concat", "concatenate"], lambda tensors, dim=0: np["concatenate"](tensors, dim)),
        "reshape": lambda input, shape: np["reshape"](input, shape),
        "broadcast_to": lambda input, size: np["broadcast_to"](input, size),
        **dict.fromkeys(["transpose", "swapaxes"], lambda input, dim0, dim1: np["swapaxes"](input, dim0, dim1)),
        "permute": lambda input, dims: np["transpose"](input, dims),
        "unsqueeze": lambda input, dim: np["expand_dims"](input, dim),
        "squeeze": _squeeze,
        "flatten": _flatten,
        "flip": lambda input, dims: np["flip"](input, tuple(dims)),
        "roll": lambda input, shifts, dims=None: np["roll"](input, shifts, dims),
        "tile": lambda input, dims: np["tile"](input, dims),
        "repeat_interleave": lambda input, repeats, dim=None: np["repeat"](input, repeats, dim),
        "index_select": lambda input, dim, index: np["take"](input, index, dim),
        "diagonal": lambda input, offset=0, dim1=0, dim2=1: np["diagonal"](input, offset, dim1, dim2),
        # Linear algebra
        "cross": _cross,
        "norm": lambda input, p=2, dim=None, keepdim=False: norm(input, p, _axes(dim), keepdim),
        "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, _axes(dim), keepdim),
        "linalg.norm": lambda A, ord=None, dim=None, keepdim=False: np["linalg.norm"](A, ord, _axes(dim), keepdim),
        "linalg.solve": _solve,
        "logdet": lambda input: np["log"](np["linalg.det"](input)),
    }
