"""Layers as formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.model.axis import SHORT, Axis, AxisKind, entries
from caspar.model.elementwise import clip, erf, expm1, minimum, sqrt, tanh, where
from caspar.model.expr import Expr, Formula, apply, asexpr
from caspar.model.reductions import logsumexp, mean, softmax
from caspar.model.shaping import positions

#: Makes or finds the parameter for a named weight.
Weight = Callable[[str, Any], Expr]
#: A layer with up to so many weights is written out in the term that uses it. A larger one is a loop.
WRITTEN_OUT = 400


def _dense(weight: Expr, x: Expr) -> Expr:
    if x.shape != weight.shape[1:]:
        raise ModelError(f"A layer of the network takes {weight.shape[1]} numbers, and gets the shape {x.shape}")
    if weight.size <= WRITTEN_OUT and max(weight.shape) <= SHORT:
        return weight @ x
    # Stored, an activation is worked out once, and not once for each entry of the next layer.
    rows, columns = (Axis(n, AxisKind.ROWS) for n in weight.shape)
    product = Formula("view", [weight], ((0, 0, 1), (1, 0, 1)), (rows, columns)) * Formula("buffer", [x], None, x.axes)
    return Formula("reduce", [product], ((1,), "add", False), (entries(len(weight)),))


def linear(x: Any, weight: Any, bias: Any = None) -> Expr:
    """x·weightᵀ + bias, for any number of rows."""
    x, weight = asexpr(x), asexpr(weight)
    one_row = weight.ndim == 2 and x.size == x.shape[-1]
    y = _dense(weight, x.ravel()).reshape(*x.shape[:-1], -1) if one_row else x @ weight.T
    return y if bias is None else y + bias


def matmul(a: Any, other: Any) -> Expr:
    """A product with a matrix is a linear layer."""
    return linear(a, other.T) if other.ndim == 2 else asexpr(a) @ other


def layer_norm(x: Any, first: int, scale: Any, bias: Any, epsilon: float) -> Expr:
    """Over the axes from `first` on."""
    axes = tuple(range(positions(first, x.ndim)[0], x.ndim))
    centred = x - mean(x, axes, keepdims=True)
    return _scaled(centred, mean(centred**2, axes, keepdims=True) + epsilon, scale, bias)


def batch_norm(x: Any, scale: Any, bias: Any, centre: Any, variance: Any, epsilon: float) -> Expr:
    """By given statistics, for the channels along axis 1."""
    scale, bias, centre, variance = (
        v if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in (scale, bias, centre, variance)
    )
    return _scaled(x - centre, variance + epsilon, scale, bias)


def _scaled(centred: Expr, variance: Any, scale: Any, bias: Any) -> Expr:
    return centred / sqrt(variance) * (1 if scale is None else scale) + (0 if bias is None else bias)


def agree(a: Any, b: Any) -> bool:
    """Whether two results of a network are the same numbers, where the second is finite."""
    a, b = np.ravel(a).astype(float), np.ravel(b).astype(float)
    finite = np.isfinite(b)
    return a.size == b.size and np.allclose(a[finite], b[finite], 1e-6, 1e-6 * abs(b[finite]).max(initial=1e-6))


def samples(rows: int, n: int) -> np.ndarray:
    """Inputs to try a network on."""
    return np.random.default_rng(0).normal(size=(rows, n))


def _softplus(x: Expr, beta: float = 1.0, threshold: float = math.inf) -> Expr:
    return where(beta * x > threshold, x, apply("logaddexp", 0, beta * x) / beta)


def _leaky(x: Expr, negative_slope: float = 0.01) -> Expr:
    return where(x > 0, x, negative_slope * x)


def _hard(x: Expr, min_val: float = -1.0, max_val: float = 1.0) -> Expr:
    return clip(x, min_val, max_val)


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > 0, x, alpha * expm1(minimum(x, 0)))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate not in ("none", "tanh"):
        raise unknown_name("approximation of GELU", approximate, ("none", "tanh"))
    step = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else erf(x / math.sqrt(2))
    return x * (1 + step) / 2


def _axis(x: Expr, dim: int | None) -> int:
    """PyTorch's choice for a softmax that names none."""
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def _softmax(x: Expr, dim: int | None = None) -> Expr:
    return softmax(x, _axis(x, dim))


def _log_softmax(x: Expr, dim: int | None = None) -> Expr:
    return x - logsumexp(x, _axis(x, dim), keepdims=True)


#: By PyTorch's names, in lower case and with no underscore, and with its names for their settings.
ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "relu": lambda x: where(x > 0, x, 0),
    "leakyrelu": _leaky,
    "relu6": lambda x: clip(x, 0, 6),
    "hardtanh": _hard,
    "tanh": lambda x: tanh(x),
    "sigmoid": lambda x: apply("logistic", x),
    "logsigmoid": lambda x: -_softplus(-x),
    "silu": lambda x: x * apply("logistic", x),
    "mish": lambda x: x * tanh(_softplus(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": _softplus,
    "elu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "gelu": _gelu,
    "softmax": _softmax,
    "logsoftmax": _log_softmax,
}
