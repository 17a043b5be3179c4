"""A module of PyTorch, traced by `torch.fx`. It is taken as in evaluation mode, and on a batch of one."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from caspar.errors import CasparError, ModelError
from caspar.model.expr import Expr
from caspar.networks.layers import ACTIVATIONS, Weight, dense, normalised


def _key(name: str) -> str:
    return name.lower().replace("_", "")


class TracedModule:
    def __init__(self, module: Any, weight: Weight) -> None:
        self._root, self._weight = torch.nn.Sequential(module), weight
        try:
            self._nodes = list(torch.fx.Tracer().trace(self._root).nodes)
        except Exception as error:  # whatever the module's own code raises
            raise ModelError(f"{type(module).__name__} cannot be traced by torch.fx: {error}") from None
        for node in self._nodes:
            if node.op == "call_module":
                kind = type(self._root.get_submodule(node.target)).__name__
                if _key(kind) not in (*ACTIVATIONS, "linear", "layernorm", "batchnorm1d"):
                    raise ModelError(f"The layer {node.target[2:]!r} is a {kind}, which NNModel does not support")
        for name, value in module.state_dict().items():
            if value.is_floating_point():
                weight(name, value)

    def __call__(self, x: Expr) -> Expr:
        values: dict[Any, Any] = {}
        for node in self._nodes:
            args, settings = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                if not isinstance(args[0], Expr):
                    raise ModelError("NNModel needs a module that returns one tensor")
                return args[0][0]
            values[node] = x[None] if node.op == "placeholder" else self._value(node, args, dict(settings))
        raise AssertionError("a graph ends with its output")

    def _stored(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        value = getattr(self._root.get_submodule(owner), name, None)
        return None if value is None else self._weight(path.removeprefix("0."), value)

    def _value(self, node: Any, args: Any, settings: dict[str, Any]) -> Any:
        if node.op == "get_attr":
            return self._stored(node.target)
        if node.op == "call_module":
            return self._layer(node.target, args[0][0])[None]
        name = node.target if node.op == "call_method" else node.target.__name__
        try:
            if name == "linear":
                return dense(args[1], args[0][0], *args[2:], **settings)[None]
            if _key(name) in ACTIVATIONS:
                known = list(inspect.signature(activation := ACTIVATIONS[_key(name)]).parameters)
                return activation(*args[: len(known)], **{k: x for k, x in settings.items() if k in known})
            if node.op == "call_method":
                return (
                    args[0].reshape(*args[1:])
                    if name in ("view", "reshape")
                    else getattr(torch, name)(*args, **settings)
                )
            return node.target(*args, **settings)
        except (CasparError, AttributeError, TypeError) as error:
            raise ModelError(f"The network uses {name}, which NNModel does not support here: {error}") from None

    def _layer(self, path: str, x: Expr) -> Expr:
        layer = self._root.get_submodule(path)
        if (kind := _key(type(layer).__name__)) in ACTIVATIONS:
            names = list(inspect.signature(ACTIVATIONS[kind]).parameters)[1:]
            return ACTIVATIONS[kind](x, *(getattr(layer, name) for name in names))
        weight, bias, *statistics = (
            self._stored(f"{path}.{x}") for x in ("weight", "bias", "running_mean", "running_var")
        )
        if kind == "linear":
            return dense(weight, x, bias)
        if kind == "batchnorm1d" and statistics[0] is None:
            raise ModelError(f"The layer {path[2:]!r} is a BatchNorm1d with no running statistics, so it mixes rows")
        y = normalised(x, layer.eps, *statistics)
        return y * (1 if weight is None else weight) + (0 if bias is None else bias)
