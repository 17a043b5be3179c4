"""An ONNX graph, on a batch of one. Its initialisers are the weights."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.errors import CasparError, FormatError
from caspar.model import elementwise, shaping
from caspar.model.expr import Expr, asexpr
from caspar.networks.layers import ACTIVATIONS, Weight, dense, normalised
from caspar.outputs import FileName


def _product(a: Any, b: Any) -> Expr:
    a, b = asexpr(a), asexpr(b)
    return dense(b.T, a.ravel()).reshape(*a.shape[:-1], -1) if b.ndim == 2 and a.size == a.shape[-1] else a @ b


def _gemm(a: Any, b: Any, c: Any = 0, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Expr:
    return alpha * _product(a.T if transA else a, b.T if transB else b) + beta * c


def _activation(name: str, **names: str) -> Callable[..., Expr]:
    """`names` gives PyTorch's name for each of ONNX's settings that counts."""
    return lambda x, *_, **settings: ACTIVATIONS[name](x, **{names[k]: v for k, v in settings.items() if k in names})


_PLAIN = "Relu Tanh Sigmoid Softplus Softsign Selu Mish Softmax LogSoftmax Identity Dropout"
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _activation(name.lower()) for name in _PLAIN.split()},
    **{
        name: getattr(elementwise, name.lower()) for name in ("Erf", "Exp", "Log", "Sqrt", "Abs", "Sin", "Cos", "Where")
    },
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Pow", "Neg")},
    **{"Div": operator.truediv, "Greater": operator.gt, "Less": operator.lt, "MatMul": _product, "Gemm": _gemm},
    "LeakyRelu": _activation("leakyrelu", alpha="negative_slope"),
    "Elu": _activation("elu", alpha="alpha"),
    "Gelu": _activation("gelu", approximate="approximate"),
    "Clip": lambda x, min=None, max=None: elementwise.clip(x, min, max),
    "Constant": lambda **settings: np.asarray(*settings.values()),
    "Cast": lambda x, **_: x,
    "Flatten": lambda x, axis=1: x.reshape(int(np.prod(x.shape[:axis])), -1),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[k] for k, n in enumerate(shape.tolist())]),
    "Transpose": lambda x, perm=None: shaping.transpose(x, perm),
    "Concat": lambda *parts, axis: shaping.concatenate(parts, axis),
    "LayerNormalization": lambda x, scale, bias=0, *, epsilon=1e-5, **_: normalised(x, epsilon) * scale + bias,
    "BatchNormalization": lambda x, scale, bias, *known, epsilon=1e-5, **_: (
        normalised(x, epsilon, *known) * scale + bias
    ),
}


class OnnxGraph:
    def __init__(self, path: FileName, weight: Weight) -> None:
        if not importlib.util.find_spec("onnx"):
            raise CasparError("Reading ONNX needs the package onnx. Install Caspar with its extra `onnx`")
        import onnx

        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return onnx.numpy_helper.to_array(value)
            return value.decode() if isinstance(value, bytes) else value

        try:
            graph = onnx.load(path).graph
            stored = {x.name: plain(x) for x in graph.initializer}
        except Exception as error:  # protobuf's kinds, and onnx's own
            raise FormatError(
                path, None, getattr(error, "strerror", None) or f"this is no ONNX model: {error}"
            ) from None
        inputs = [x for x in graph.input if x.name not in stored]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise FormatError(
                path, None, f"one input and one output are needed; it has {len(inputs)} and {len(graph.output)}"
            )
        for node in graph.node:
            if node.op_type not in _OPERATORS or node.domain not in ("", "ai.onnx"):
                raise FormatError(
                    path, None, f"the node {node.name!r} is a {node.op_type}, which NNModel does not support"
                )
        self._stored = {name: weight(name, x) if x.dtype.kind == "f" and x.ndim else x for name, x in stored.items()}
        self._nodes = [
            (
                x.op_type,
                list(x.input),
                x.output[0],
                {a.name: plain(onnx.helper.get_attribute_value(a)) for a in x.attribute},
            )
            for x in graph.node
        ]
        self._input, self._output = inputs[0].name, graph.output[0].name
        self._batched = len(inputs[0].type.tensor_type.shape.dim) != 1

    def __call__(self, x: Expr) -> Expr:
        values = {"": None, self._input: x[None] if self._batched else x, **self._stored}
        for kind, inputs, output, settings in self._nodes:
            values[output] = _OPERATORS[kind](*(values[name] for name in inputs), **settings)
        return asexpr(values[self._output]).ravel()
