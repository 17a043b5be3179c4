"""Layers as formulas of one vector."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from caspar.errors import ModelError
from caspar.model.axis import SHORT, Axis, Role, entries
from caspar.model.elementwise import clip, erf, expm1, minimum, sqrt, tanh, where
from caspar.model.expr import Expr, Formula, apply
from caspar.model.reductions import logsumexp, softmax

#: Makes or finds the parameter for a named weight.
Weight = Callable[[str, Any], Expr]
#: A layer with up to so many weights is written out in the term that uses it. A larger one is a loop.
WRITTEN_OUT = 400


def dense(weight: Expr, x: Expr, bias: Any = None) -> Expr:
    if x.shape != weight.shape[1:]:
        raise ModelError(f"A layer of the network takes {weight.shape[1]} numbers, and gets the shape {x.shape}")
    if weight.size <= WRITTEN_OUT and max(weight.shape) <= SHORT:
        return weight @ x if bias is None else weight @ x + bias
    # Stored, an activation is worked out once, and not once for each entry of the next layer.
    rows, columns = (Axis(n, Role.ROWS) for n in weight.shape)
    product = Formula("view", [weight], ((0, 0, 1), (1, 0, 1)), (rows, columns)) * Formula("buffer", [x], None, x.axes)
    y = Formula("reduce", [product], ((1,), "add", False), (entries(len(weight)),))
    return y if bias is None else y + bias


def normalised(x: Expr, epsilon: float, mean: Any = None, variance: Any = None) -> Expr:
    """By given statistics, or by its own."""
    centred = x - (x.mean() if mean is None else mean)
    return centred / sqrt(((centred**2).mean() if variance is None else variance) + epsilon)


def _softplus(x: Expr, beta: float = 1.0, threshold: float = math.inf) -> Expr:
    return where(beta * x > threshold, x, apply("logaddexp", 0, beta * x) / beta)


def _leaky(x: Expr, negative_slope: float = 0.01) -> Expr:
    return where(x > 0, x, negative_slope * x)


def _hard(x: Expr, min_val: float = -1.0, max_val: float = 1.0) -> Expr:
    return clip(x, min_val, max_val)


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > 0, x, alpha * expm1(minimum(x, 0)))


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    step = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate == "tanh" else erf(x / math.sqrt(2))
    return x * (1 + step) / 2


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
    "softmax": lambda x: softmax(x),
    "logsoftmax": lambda x: x - logsumexp(x),
    **dict.fromkeys(("identity", "dropout", "flatten"), lambda x: x),
}
