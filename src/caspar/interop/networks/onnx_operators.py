"""ONNX's operators. A function's positional arguments are a node's inputs, and its keywords are the attributes.

A node must fit its function's signature, and none takes other keywords. So an attribute is either read or refused.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.interop.networks.layers import ACTIVATIONS, batch_norm, layer_norm, matmul
from caspar.model import elementwise, shaping
from caspar.model.expr import Expr, asexpr
from caspar.model.symbols import named

Operator = Callable[..., Any]

#: Before this opset, operators neither broadcast nor default to inference.
OLDEST_OPSET = 7
#: Numbers of `TensorProto.DataType`.
FLOAT, INT32, INT64, BOOL, DOUBLE = 1, 6, 7, 9, 11
INTEGERS = (2, 3, 4, 5, INT32, INT64, 12, 13)


def _only(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ModelError(f"{name} is {value}, and only {' or '.join(map(str, supported))} is supported")


def _constant(x: Any, what: str) -> np.ndarray:
    if named([asexpr(x)]):
        raise ModelError(f"its {what} is not a constant")
    return np.asarray(value_of(x, {}) if isinstance(x, Expr) else x)


def _unary(function: Operator) -> Operator:
    return lambda x, /: function(asexpr(x))


def _binary(function: Operator) -> Operator:
    return lambda a, b, /: function(asexpr(a), b)


def _gemm(
    a: Any, b: Any, c: Any = None, /, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Expr:
    return alpha * matmul(a.T if transA else a, b.T if transB else b) + (0 if c is None else beta * c)


def _selu(x: Any, /, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Expr:
    return gamma * ACTIVATIONS["elu"](x, alpha)


def _cast(x: Any, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """`saturate` and `round_mode` concern floats of 8 bits. The graph truncates whatever is an integer."""
    if to not in (FLOAT, DOUBLE, INT32, INT64, BOOL):
        raise ModelError(f"to is {to}, and only float, double, int32, int64 and bool are supported")
    return asexpr(x) * 1.0 != 0 if to == BOOL else asexpr(x) * 1.0


def _literal(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> np.ndarray:
    return np.asarray(next(x for x in (value, value_float, value_floats, value_int, value_ints) if x is not None))


def _dropout(x: Any, ratio: Any = None, training_mode: Any = None, /, *, seed: int = 0) -> Any:
    """Outside training, nothing is dropped."""
    _only("training_mode", training_mode is not None and bool(_constant(training_mode, "training_mode")), False)
    return x


def _flatten(x: Any, /, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _reshape(x: Any, shape: Any, /, *, allowzero: int = 0) -> Expr:
    sizes = _constant(shape, "shape").astype(int).tolist()
    return shaping.reshape(x, [n if n or allowzero else x.shape[k] for k, n in enumerate(sizes)])


def _layer_norm(
    x: Any, scale: Any, bias: Any = None, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = FLOAT
) -> Expr:
    _only("stash_type", stash_type, FLOAT, DOUBLE)
    return layer_norm(x, axis, scale, bias, epsilon)


def _batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Expr:
    """`momentum` concerns training."""
    _only("training_mode", training_mode, 0)
    _only("spatial", spatial, 1)
    return batch_norm(x, scale, bias, mean, variance, epsilon)


def _along_one_axis(name: str) -> Operator:
    return lambda x, /, *, axis=-1: ACTIVATIONS[name](x, axis)


def _from_an_axis_on(name: str) -> Operator:
    return lambda x, /, *, axis=1: ACTIVATIONS[name](_flatten(x, axis=axis), 1).reshape(x.shape)


_OPERATORS: dict[str, Operator] = {
    **{x: _unary(ACTIVATIONS[x.lower()]) for x in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Mish")},
    **{x: _unary(getattr(elementwise, x.lower())) for x in ("Erf", "Exp", "Log", "Sqrt", "Abs", "Sin", "Cos")},
    **{x: _binary(getattr(operator, x.lower())) for x in ("Add", "Sub", "Mul", "Pow")},
    **{x: _along_one_axis(x.lower()) for x in ("Softmax", "LogSoftmax")},
    "Neg": _unary(operator.neg),
    "Div": _binary(operator.truediv),
    "Greater": _binary(operator.gt),
    "Less": _binary(operator.lt),
    "Where": lambda condition, a, b, /: elementwise.where(condition, a, b),
    "MatMul": _binary(matmul),
    "Gemm": _gemm,
    "LeakyRelu": lambda x, /, *, alpha=0.01: ACTIVATIONS["leakyrelu"](x, alpha),
    "Elu": lambda x, /, *, alpha=1.0: ACTIVATIONS["elu"](x, alpha),
    "Selu": _selu,
    "Gelu": lambda x, /, *, approximate="none": ACTIVATIONS["gelu"](x, approximate),
    "Clip": lambda x, min=None, max=None, /: elementwise.clip(x, min, max),
    "Identity": lambda x, /: x,
    "Dropout": _dropout,
    "Constant": _literal,
    "Cast": _cast,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Transpose": lambda x, /, *, perm=None: shaping.transpose(x, perm),
    "Concat": lambda *parts, axis: shaping.concatenate(parts, axis),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
}
#: The opset that changed an operator, and what it was before.
_EARLIER: dict[str, tuple[int, Operator]] = {
    **{x: (13, _from_an_axis_on(x.lower())) for x in ("Softmax", "LogSoftmax")},
    "Clip": (11, lambda x, /, *, min=None, max=None: elementwise.clip(x, min, max)),
    "Dropout": (12, lambda x, /, *, ratio=0.5: x),
}


def operator_for(kind: str, opset: int) -> Operator | None:
    return _EARLIER[kind][1] if kind in _EARLIER and opset < _EARLIER[kind][0] else _OPERATORS.get(kind)
