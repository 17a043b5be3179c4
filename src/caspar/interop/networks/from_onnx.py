"""An ONNX graph, on a batch of one. Its initialisers are the weights."""

from __future__ import annotations

import importlib.util
import inspect
import math
from functools import partial
from typing import Any, NamedTuple

from caspar.compiler.lower.values import values_of
from caspar.errors import FormatError, ModelError
from caspar.interop.networks.layers import Weight, agree, samples
from caspar.interop.networks.onnx_operators import INTEGERS, OLDEST_OPSET, operator_for
from caspar.model.elementwise import ceil, floor, where
from caspar.model.expr import Expr, asexpr
from caspar.outputs import FileName

_STANDARD = ("", "ai.onnx")


class _Node(NamedTuple):
    name: str
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"the node {self.name or self.output!r} is a {self.kind}"


class OnnxGraph:
    def __init__(self, path: FileName, weight: Weight) -> None:
        if not importlib.util.find_spec("onnx"):
            cause = "it is no file of PyTorch, and ONNX needs the package onnx. Install Caspar with its extra `onnx`"
            raise FormatError(path, None, cause)
        import onnx

        self._refusal = partial(FormatError, path, None)

        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return onnx.numpy_helper.to_array(value)
            return value.decode() if isinstance(value, bytes) else value

        def node(x: Any) -> _Node:
            attributes = {a.name: plain(onnx.helper.get_attribute_value(a)) for a in x.attribute}
            kind = x.op_type if x.domain in _STANDARD else f"{x.domain}.{x.op_type}"
            return _Node(x.name, kind, list(x.input), x.output[0], attributes)

        try:
            model = onnx.shape_inference.infer_shapes(onnx.load(path))
            graph = model.graph
            stored, self._nodes = {x.name: plain(x) for x in graph.initializer}, list(map(node, graph.node))
        except Exception as error:  # protobuf's kinds, and onnx's own
            cause = f"this is no ONNX model, and no file of torch.export or TorchScript: {error}"
            raise self._refusal(getattr(error, "strerror", None) or cause) from None
        inputs = [x for x in graph.input if x.name not in stored]
        if len(inputs) != 1 or len(graph.output) != 1:
            raise self._refusal(f"one input and one output are needed; it has {len(inputs)} and {len(graph.output)}")
        self._opset = next((x.version for x in model.opset_import if x.domain in _STANDARD), 0)
        self._input, self._output, declared = inputs[0].name, graph.output[0].name, inputs[0].type.tensor_type
        self._check(graph, {"", self._input, *stored})
        self._stored = {name: weight(name, x) if x.dtype.kind == "f" and x.ndim else x for name, x in stored.items()}
        types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
        self._integers = {name for name, kind in types.items() if kind in INTEGERS}
        #: The input's, with -1 for a size that is open.
        self._shape = [x.dim_value or -1 for x in declared.shape.dim] if declared.HasField("shape") else [-1, -1]

    def _check(self, graph: Any, known: set[str]) -> None:
        """Each node must fit its operator, and read only first outputs."""
        for node, source in zip(self._nodes, graph.node):
            if (function := operator_for(node.kind, self._opset)) is None:
                raise self._refusal(f"{node}, which NNModel does not support")
            try:
                inspect.signature(function).bind(*node.inputs, **node.attributes)
            except TypeError as error:
                raise self._refusal(
                    f"{node} with inputs or attributes that NNModel does not support: {error}"
                ) from None
            if node.kind == "BatchNormalization" and any(source.output[1:]):
                raise self._refusal(f"{node} in training mode. Export the network in evaluation mode")
            if missing := set(node.inputs) - known:
                raise self._refusal(f"{node} of {min(missing)!r}, which is no weight and no earlier first output")
            known.add(node.output)
        if self._output not in known:
            raise self._refusal(f"the output {self._output!r} is no node's first output")
        if self._opset < OLDEST_OPSET:
            raise self._refusal(f"its opset is {self._opset}. Convert it to {OLDEST_OPSET} or later")

    def __call__(self, x: Expr) -> Expr:
        shape, n = self._shape, x.shape[0]
        if len(shape) > 1 and (-1 in shape or math.prod(shape) != n):
            if shape[0] > 1 and self.mixes_rows(n):
                raise ModelError(f"The network mixes the rows of its input of shape {shape}. Give it all as one vector")
            shape = [1, *shape[1:]]
        return self._of(x, shape)

    def mixes_rows(self, n: int) -> bool:
        if len(self._shape) < 2 or self._shape[0] == 1 or (-1 not in self._shape and math.prod(self._shape) == n):
            return False
        rows, own = asexpr(samples(max(self._shape[0], 2), n)), self._shape[1:]
        try:
            whole, first = values_of([self._of(rows, [len(rows), *own]), self._of(rows[0], [1, *own])], {})
        except FormatError:  # it takes one size of batch only
            return False
        return not agree(whole[: len(first)], first) or len(whole) != len(rows) * len(first)

    def _of(self, x: Expr, shape: list[int]) -> Expr:
        known = abs(math.prod(shape))
        if shape.count(-1) > 1 or (x.size % known if -1 in shape else x.size != known):
            raise ModelError(
                f"The network's input has the shape {self._shape}, which {x.size} numbers do not determine"
            )
        values = {"": None, self._input: x.reshape(shape), **self._stored}
        for node in self._nodes:
            function: Any = operator_for(node.kind, self._opset)
            try:
                y = function(*(values[name] for name in node.inputs), **node.attributes)
            except ModelError as error:
                raise self._refusal(f"{node}: {error.message}") from None
            fractional = node.output in self._integers and node.kind in ("Cast", "Div", "Pow", "Gemm")
            values[node.output] = where(y < 0, ceil(y), floor(y)) if fractional else y
        return asexpr(values[self._output]).ravel()
