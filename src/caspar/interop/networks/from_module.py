"""A module of PyTorch in evaluation mode, traced by `torch.fx`. Its formula is checked against the module itself."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from caspar.arrays import on_host
from caspar.compiler.lower.values import value_of
from caspar.errors import CasparError, ModelError
from caspar.interop.networks.layers import ACTIVATIONS, Weight, agree, batch_norm, layer_norm, linear, samples
from caspar.model.expr import Expr, asexpr

_LAYERS = (*ACTIVATIONS, "linear", "layernorm", "batchnorm1d", "flatten", "identity", "dropout")


def _key(name: str) -> str:
    return name.lower().replace("_", "")


@contextmanager
def _evaluation_mode(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Runs a module on the host and in float64, and leaves it as it is."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(x: Any) -> Any:
            return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype) if torch.is_tensor(x) else x

        args, kwargs = torch.utils._pytree.tree_map(wide, (args, kwargs or {}))
        return function(*args, **kwargs)


class TracedModule:
    def __init__(self, module: Any, weight: Weight) -> None:
        self._root, self._weight, tracer = torch.nn.Sequential(module), weight, torch.fx.Tracer()
        tracer.proxy_buffer_attributes = True  # or what is computed from a buffer would miss its new values
        try:
            with _evaluation_mode(module):
                self._nodes = list(tracer.trace(self._root).nodes)
        except Exception as error:  # whatever the module's own code raises
            raise ModelError(f"{type(module).__name__} cannot be traced by torch.fx: {error}") from None
        for node in self._nodes:
            if node.op == "call_module":
                _check_layer(node.target[2:], self._root.get_submodule(node.target))
        #: Each weight's parameter, by its path from the root.
        self._used: dict[str, Any] = {}
        #: For each length of vector that has been checked, whether it is taken as a batch of one.
        self._batched: dict[int, bool] = {}
        for name, value in module.state_dict().items():
            if value.is_floating_point():
                weight(name, value)

    def __call__(self, x: Expr) -> Expr:
        if (n := x.shape[0]) not in self._batched:
            self._batched[n] = self._checked(n)
        return self._formula(x, self._batched[n])

    def mixes_rows(self, n: int) -> bool:
        rows = samples(2, n)
        both, *each = map(self._run, (rows, rows[:1], rows[1:]))
        if both is None or each[0] is None or both.size != 2 * each[0].size:
            return False
        return not agree(both, each)

    def _run(self, x: np.ndarray) -> np.ndarray | None:
        """The module's own result, if it takes this shape."""
        try:
            with _evaluation_mode(self._root), torch.no_grad(), torch.random.fork_rng([]), _InFloat64():
                return self._root(torch.tensor(x)).numpy()
        except Exception:  # whatever the module's own code raises
            return None

    def _checked(self, n: int) -> bool:
        """Whether a vector is to be a batch of one: so it is, unless the module is written for vectors."""
        (x,) = samples(1, n)
        as_row, as_vector = self._run(x[None]), self._run(x)
        batched = as_vector is None or (as_row is not None and as_row.shape[:1] == (1,) and not self.mixes_rows(n))
        formula, theirs = self._formula(asexpr(x), batched), as_row if batched else as_vector
        if theirs is None:
            raise ModelError(f"The module fails on a vector of {n} numbers, and on a batch of one such")
        weights = {p: p.checked(attrgetter(path)(self._root)) for path, p in self._used.items()}
        if not agree(value_of(formula, weights), theirs):
            raise ModelError(
                "The module gives other values than its trace by torch.fx. Its forward must use no random numbers, "
                "keep no state, and change no tensor in place that it reads again under another name"
            )
        return batched

    def _formula(self, x: Expr, batched: bool) -> Expr:
        values: dict[Any, Any] = {}
        for node in self._nodes:
            args, settings = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                if not isinstance(args[0], Expr):
                    raise ModelError("NNModel needs a module that returns one tensor")
                return args[0][0] if batched and args[0].shape[:1] == (1,) else args[0]
            if node.op == "placeholder":
                values[node] = x[None] if batched else x
            else:
                values[node] = y = self._value(node, args, dict(settings))
                if self._is_in_place(node):
                    values |= {earlier: y for earlier, value in values.items() if value is args[0]}
        raise AssertionError("a graph ends with its output")

    def _is_in_place(self, node: Any) -> bool:
        if node.op == "call_module":
            return getattr(self._root.get_submodule(node.target), "inplace", False)
        name = getattr(node.target, "__name__", node.target)
        return node.kwargs.get("inplace", False) or (name.endswith("_") and _key(name) in ACTIVATIONS)

    def _stored(self, path: str) -> Any:
        value = attrgetter(path)(self._root)
        if value is None or not path.startswith("0."):  # the root holds the constants that forward makes
            return on_host(value)
        return self._used.setdefault(path, self._weight(path[2:], value))

    def _value(self, node: Any, args: Any, settings: dict[str, Any]) -> Any:
        if node.op == "get_attr":
            return self._stored(node.target)
        if node.op == "call_module":
            return self._layer(node.target, *args, **settings)
        name = node.target if node.op == "call_method" else node.target.__name__
        try:
            if name == "linear":
                return linear(*args, **settings)
            if name == "dropout":
                return _dropout(*args, **settings)
            if _key(name) in ACTIVATIONS:
                idle = [k for k, value in settings.items() if k in ("inplace", "_stacklevel") or value is None]
                return ACTIVATIONS[_key(name)](*args, **{k: x for k, x in settings.items() if k not in idle})
            if node.op == "call_method" and name in ("view", "reshape"):
                return args[0].reshape(*args[1:])
            return (getattr(torch, name) if node.op == "call_method" else node.target)(*args, **settings)
        except (CasparError, AttributeError, TypeError) as error:
            raise ModelError(f"The network uses {name}, which NNModel does not support here: {error}") from None

    def _layer(self, path: str, input: Expr) -> Expr:
        def stored(*names: str) -> list[Any]:
            return [self._stored(f"{path}.{name}") for name in names]

        layer, x = self._root.get_submodule(path), input
        match kind := _key(type(layer).__name__):
            case "identity" | "dropout":
                return x
            case "flatten":
                return torch.flatten(x, layer.start_dim, layer.end_dim)
            case "linear":
                return linear(x, *stored("weight", "bias"))
            case "layernorm":
                scale, bias = stored("weight", "bias")
                return layer_norm(x, -len(layer.normalized_shape), scale, bias, layer.eps)
            case "batchnorm1d":
                scale, bias, mean, variance = stored("weight", "bias", "running_mean", "running_var")
                return batch_norm(x, scale, bias, mean, variance, layer.eps)
        names = list(inspect.signature(ACTIVATIONS[kind]).parameters)[1:]
        return ACTIVATIONS[kind](x, *(getattr(layer, name) for name in names))


def _check_layer(name: str, layer: Any) -> None:
    """The tracer does not look inside PyTorch's own layers, so each must be just what its class says."""
    kind, everywhere = type(layer).__name__, torch.nn.modules.module
    if _key(kind) not in _LAYERS:
        raise ModelError(f"The layer {name!r} is a {kind}, which NNModel does not support")
    if type(layer) is not getattr(torch.nn, kind, None) or "forward" in vars(layer):
        raise ModelError(f"The layer {name!r} has another forward than torch.nn.{kind}. Use that class, or a subclass")
    hooks = layer._forward_hooks, layer._forward_pre_hooks
    if any((*hooks, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks)):
        raise ModelError(f"The layer {name!r} has a forward hook, as weight_norm and pruning add. Remove it first")
    if kind == "BatchNorm1d" and layer.running_mean is None:
        raise ModelError(f"The layer {name!r} is a BatchNorm1d with no running statistics, so it mixes rows")


def _dropout(input: Expr, p: float = 0.5, training: bool = True, inplace: bool = False) -> Expr:
    if training and p:
        raise ModelError("it drops entries even in evaluation mode. Pass training=self.training")
    return input
