"""PyTorch's operators, as its files name them. Each function has the arguments of its operator, in their order.

A call must fit its function's signature. So an argument is either read or refused.
"""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.interop.networks.layers import ACTIVATIONS, batch_norm, layer_norm, linear, matmul
from caspar.interop.networks.torch_archive import Refused
from caspar.model import from_torch
from caspar.model.elementwise import ceil, floor, where
from caspar.model.expr import Expr, asexpr
from caspar.model.shaping import positions

Operator = Callable[..., Any]

#: Numbers of `c10::ScalarType`.
LONG, FLOAT, DOUBLE = 4, 6, 7
_EVALUATION = "Call module.eval() before you export or trace it"


class Tensor:
    """A value that an operator may change in place. It `varies` if it depends on the input or on a weight."""

    def __init__(self, value: Any, varies: bool = False, kept: bool = False) -> None:
        self._value, self.varies = value, varies
        #: Whether it outlives the call, as a weight does.
        self.kept = kept
        #: The tensors that may share its memory.
        self.views = [self]

    @property
    def value(self) -> Any:
        if self._value is None:
            raise Refused("it changes a tensor in place, and reads another view of it. Write that step out of place")
        return self._value

    def overwrite(self, new: Tensor) -> Tensor:
        if any(view.kept for view in self.views):
            raise Refused(f"it changes a weight or a buffer in place, so it keeps a state. {_EVALUATION}")
        for view in self.views:
            view._value = None
        self._value, self.varies = new.value, new.varies
        return self


def number(x: Any) -> Any:
    """For a branch or a size."""
    if isinstance(x, Tensor) and x.varies:
        raise Refused("a branch or a size depends on the values of a tensor. Use torch.where")
    return _constant(x.value).item() if isinstance(x, Tensor) else x


def _constant(x: Any) -> np.ndarray:
    return np.asarray(value_of(x, {}) if isinstance(x, Expr) else x)


def _only(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise Refused(f"{name} is {value}, and only {' or '.join(map(str, supported))} is supported")


def _cast(x: Any, dtype: Any) -> Any:
    if dtype is None or (dtype == LONG and isinstance(x, np.ndarray) and x.dtype.kind == "i"):
        return x
    if dtype not in (FLOAT, DOUBLE):
        raise Refused("its dtype is neither float32 nor float64")
    return asexpr(x) * 1.0


def _to(
    x: Any,
    *options: Any,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: Any = None,
    copy: Any = None,
    memory_format: Any = None,
) -> Any:
    """Only the dtype matters to a formula. It comes first, or after the device."""
    if options and isinstance(options[0], Expr | np.ndarray):
        return _type_as(x, options[0])
    return _cast(x, next((option for option in options[:2] if type(option) is int), dtype))


def _type_as(x: Any, other: Any) -> Any:
    return _cast(x, DOUBLE if isinstance(other, Expr) or other.dtype.kind == "f" else LONG)


def _filled(
    size: Any,
    fill_value: Any,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    requires_grad: Any = None,
    memory_format: Any = None,
) -> Any:
    return _cast(np.full(size, fill_value), dtype)


def _with_dtype(function: Operator) -> Operator:
    return lambda x, *args, dtype=None, **options: function(_cast(x, dtype), *args, **options)


def _dropout(x: Any, p: float, train: bool) -> Any:
    if train and p:
        raise Refused(f"it drops entries, as in training. {_EVALUATION}")
    return x


def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Expr:
    if training:
        raise Refused(f"it takes the statistics of the batch, as in training. {_EVALUATION}")
    return batch_norm(asexpr(x), weight, bias, running_mean, running_var, eps)


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> Expr:
    if x.shape[-len(normalized_shape) :] != tuple(normalized_shape):
        raise ModelError(f"A layer of the network takes the shape {tuple(normalized_shape)}, and gets {x.shape}")
    return layer_norm(asexpr(x), -len(normalized_shape), weight, bias, eps)


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    _only("input_scale", input_scale, 1)
    return scale * ACTIVATIONS["elu"](x, alpha)


def _divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> Expr:
    _only("rounding_mode", rounding_mode, None, "floor", "trunc")
    y = asexpr(a) / other
    return y if rounding_mode is None else floor(y) if rounding_mode == "floor" else where(y < 0, ceil(y), floor(y))


def _along(x: Any, dim: int, index: Any) -> Any:
    return x[(slice(None),) * positions(dim, x.ndim)[0] + (index,)]


def _slice(x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return _along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


def _split(x: Any, split_size: Any, dim: int = 0) -> list[Any]:
    n = x.shape[dim]
    ends = [*range(0, n, split_size), n] if isinstance(split_size, int) else [0, *itertools.accumulate(split_size)]
    return [_slice(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _whole(index: Any) -> np.ndarray:
    if not isinstance(index, np.ndarray):
        raise Refused("its indices are not stored in the file")
    return index


def _expand(x: Any, size: Any, *, implicit: bool = False) -> Any:
    return np.broadcast_to(x, [x.shape[k - len(size)] if n == -1 else n for k, n in enumerate(size)])


#: What these give may share its memory with their first argument.
_VIEWS: dict[str, Operator] = {
    **dict.fromkeys(["alias", "detach", "lift_fresh", "cpu"], lambda x: x),
    **dict.fromkeys(["dropout", "alpha_dropout", "feature_dropout"], _dropout),
    **dict.fromkeys(["view", "_unsafe_view"], lambda x, size: x.reshape(tuple(size))),
    "contiguous": lambda x, *, memory_format=None: x,
    "to": _to,
    "type_as": _type_as,
    "view_as": lambda x, other: x.reshape(other.shape),
    "expand": _expand,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "numpy_T": lambda x: x.T,
    "slice": _slice,
    "select": _along,
    "split": _split,
    "split_with_sizes": lambda x, split_sizes, dim=0: _split(x, split_sizes, dim),
    "chunk": lambda x, chunks, dim=0: _split(x, -(-x.shape[dim] // chunks), dim),
    "unbind": lambda x, dim=0: [_along(x, dim, k) for k in range(x.shape[dim])],
}
_FORMULAS: dict[str, Operator] = {
    **{x: ACTIVATIONS[x] for x in ("relu", "relu6", "hardtanh", "sigmoid", "silu", "mish", "selu", "gelu")},
    **{x: ACTIVATIONS[x.replace("_", "")] for x in ("leaky_relu", "log_sigmoid")},
    "elu": _elu,
    "softplus": lambda x, beta=1, threshold=20: ACTIVATIONS["softplus"](x, beta, threshold),
    "softmax": lambda x, dim, dtype=None: ACTIVATIONS["softmax"](_cast(x, dtype), dim),
    "log_softmax": lambda x, dim, dtype=None: ACTIVATIONS["logsoftmax"](_cast(x, dtype), dim),
    "_softmax": lambda x, dim, half_to_float: ACTIVATIONS["softmax"](x, dim),
    "_log_softmax": lambda x, dim, half_to_float: ACTIVATIONS["logsoftmax"](x, dim),
    "linear": linear,
    "matmul": matmul,
    "mm": matmul,
    "addmm": lambda x, mat1, mat2, *, beta=1, alpha=1: beta * x + alpha * matmul(mat1, mat2),
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    # Of these two, the other results are for training.
    "native_layer_norm": lambda *args, **options: [_layer_norm(*args, **options)],
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, running_mean, running_var, momentum, eps: [
        _batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)
    ],
    "add": lambda x, other, alpha=1: from_torch.functions()["add"](x, other, alpha=alpha),
    "sub": lambda x, other, alpha=1: from_torch.functions()["sub"](x, other, alpha=alpha),
    "rsub": lambda x, other, alpha=1: from_torch.functions()["sub"](other, x, alpha=alpha),
    "div": _divide,
    "index": lambda x, indices: x[tuple(slice(None) if k is None else _whole(k) for k in indices)],
    "index_select": lambda x, dim, index: _along(x, dim, _whole(index)),
    **dict.fromkeys(["clone", "lift_fresh_copy"], lambda x, *, memory_format=None: x),
    "_to_copy": _to,
    "full": _filled,
    "zeros": lambda size, **options: _filled(size, 0.0, **options),
    "ones": lambda size, **options: _filled(size, 1.0, **options),
    "full_like": lambda x, fill_value, **options: _filled(x.shape, fill_value, **options),
    "zeros_like": lambda x, **options: _filled(x.shape, 0.0, **options),
    "ones_like": lambda x, **options: _filled(x.shape, 1.0, **options),
    **dict.fromkeys(["tensor", "scalar_tensor"], lambda s, **options: _filled(np.shape(s), s, **options)),
    "NumToTensor": lambda x: np.asarray(x),  # which has no signature of its own before NumPy 2.4
    "item": lambda x: x.reshape(()),
}
#: Operators with the arguments of the functions that users call.
_PLAIN_VIEWS = ["t", "transpose", "permute", "reshape", "flatten", "squeeze", "unsqueeze"]
_PLAIN = """
    sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp expm1 log log2 log10 log1p sqrt rsqrt square
    reciprocal erf abs sign floor ceil neg mul floor_divide remainder pow atan2 hypot logaddexp minimum maximum lt le gt
    ge eq ne logical_and logical_or logical_not where clamp clip clamp_min clamp_max amax amin var std logsumexp cat
    concat concatenate stack flip max min norm
"""
#: These give no tensor.
_QUERIES: dict[str, Operator] = {
    **dict.fromkeys(["size", "sym_size"], lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim]),
    **dict.fromkeys(["numel", "sym_numel"], lambda x: x.size),
    "dim": lambda x: x.ndim,
    "dtype": lambda x: DOUBLE if isinstance(x, Expr) or x.dtype.kind == "f" else LONG,
    "device": lambda x: "cpu",
    "_assert_tensor_metadata": lambda a, size=None, stride=None, dtype=None, *, device=None, layout=None: None,
}
#: On sizes and settings.
_ON_NUMBERS: dict[str, Operator] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "neg", "floordiv", "truediv", "mod")},
    **{x: getattr(operator, x) for x in ("lt", "le", "gt", "ge", "eq", "ne")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "max": max,
    "min": min,
    "pow": math.pow,
    "sqrt": math.sqrt,
    "log": math.log,
    "exp": math.exp,
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
}


@cache
def _operators() -> dict[str, Operator]:
    plain = from_torch.functions()
    reductions = {name: _with_dtype(plain[name]) for name in ("sum", "mean", "prod", "cumsum", "linalg.vector_norm")}
    borrowed = {name: plain[name] for name in (*_PLAIN.split(), *_PLAIN_VIEWS)} | reductions
    return {name.replace(".", "_"): f for name, f in borrowed.items()} | _VIEWS | _FORMULAS | _QUERIES


def check(name: str) -> None:
    """A final underscore means in place."""
    if name.removesuffix("_") not in _operators() and name not in _ON_NUMBERS:
        raise Refused(f"the network uses the operator {name}, which NNModel does not support")


def _tensors(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list | tuple):
        for item in x:
            yield from _tensors(item)


def _values(x: Any) -> Any:
    return x.value if isinstance(x, Tensor) else list(map(_values, x)) if isinstance(x, list | tuple) else x


def call(name: str, args: list[Any], options: dict[str, Any]) -> Any:
    check(name)
    operands, kind = list(_tensors([args, list(options.values())])), name.removesuffix("_")
    on_numbers = name in _ON_NUMBERS and (
        not operands or (name in ("add", "slice") and isinstance(args[0], list | tuple))
    )
    try:
        if on_numbers:
            return _ON_NUMBERS[name](*(list(x) if isinstance(x, tuple) else x for x in args), **options)
        function = _operators()[kind]
        bound = inspect.signature(function).bind(*_values(args), **{k: _values(x) for k, x in options.items()})
        y = function(*bound.args, **bound.kwargs)
    except Refused as error:
        raise Refused(f"the network uses {name}, and {error}") from None
    except TypeError as error:
        raise Refused(f"the network uses {name} with arguments that NNModel does not support: {error}") from None
    except (ValueError, IndexError) as error:
        raise ModelError(f"The network fails at {name}: {getattr(error, 'message', error)}") from None
    if kind in _QUERIES:
        return y
    results = [Tensor(part, any(x.varies for x in operands)) for part in (y if isinstance(y, list) else [y])]
    if kind in _VIEWS or kind in _PLAIN_VIEWS:
        if name in ("detach_", "dropout_"):
            return args[0]
        for result in results:
            result.views = args[0].views
            result.views.append(result)
    if name != kind:
        return args[0].overwrite(Tensor(y, results[0].varies))
    return results if isinstance(y, list) else results[0]
