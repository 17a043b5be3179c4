"""A solve as a layer of PyTorch.

Each pass is a custom operator, which `torch.compile` keeps whole, inside a `Function`, which `torch.func` can
transform. An operator takes no objects, so it finds its layer by a key.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from caspar.api.solver import Solver
from caspar.arrays import as_floats
from caspar.backends.choose import BACK_ENDS
from caspar.errors import CasparError
from caspar.interop.layers import Differentiable, no_such_derivative

_CORES: weakref.WeakValueDictionary[str, Differentiable] = weakref.WeakValueDictionary()


class Layer(torch.nn.Module):
    """Takes a tensor for each parameter in `inputs`, solves, and returns a tuple with a tensor for each of `outputs`.

    A tensor with one more leading axis makes it a batch. `arguments` are x0, max_iter, tol, tol_grad and time_limit.
    """

    def __init__(self, solver: Solver, inputs: Any, outputs: Any, **arguments: Any) -> None:
        super().__init__()
        self._core = Differentiable(solver, inputs, outputs, arguments)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        self._key = uuid.uuid4().hex  # compiled graphs are cached between processes, so no counter will do
        _CORES[self._key] = self._core

    def forward(self, *tensors: Any, x0: Any = None, return_status: bool = False) -> tuple[Tensor, ...]:
        """`x0` is this call's start. `return_status` adds a last tensor, with places in `Status`: 0 is converged."""
        places, starts = self._core.starts(x0)
        given = [_tensor(x) for x in (*tensors, *starts)]
        return _call(self._key, tuple(places), return_status, *given)


def _tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return torch.tensor(x, dtype=torch.float64) if isinstance(x, (int, float)) else _copied(x)


@torch.compiler.disable
def _copied(x: Any) -> Tensor:
    return torch.tensor(as_floats(x, "A layer's input"))


@torch.compiler.allow_in_graph
def _call(key: str, places: tuple[int, ...], return_status: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    core = _CORES[key]
    varying = core.varying([x.shape for x in tensors], places)
    rows = [x if varies else x[None] for x, varies in zip(tensors, varying)]
    inputs, starts = rows[: len(core.inputs)], [x.detach() for x in rows[len(core.inputs) :]]
    *outputs, status, _ = _Solve.apply((key, places, not return_status), *inputs, *starts)
    return tuple(x if any(varying) else x.squeeze(0) for x in (*outputs, *[status] * return_status))


class _ReverseOnce(torch.autograd.Function):
    @classmethod
    def vmap(cls, info: Any, axes: Any, settings: Any, *tensors: Tensor) -> tuple[Any, int]:
        """It is one more leading axis."""
        rows = (x[None] if k is None else x.movedim(k, 0) for x, k in zip(tensors, axes[1:]))
        return cls.apply(settings, *rows), 0

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise no_such_derivative()


class _Solve(_ReverseOnce):
    @staticmethod
    def forward(settings: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_solve(list(tensors), *settings))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        (ctx.key, *_), *tensors = arguments
        ctx.core = _CORES[ctx.key]
        ctx.snapshots = tuple(ctx.core.recent)
        ctx.mark_non_differentiable(*results[-2:])
        ctx.save_for_backward(*tensors[: len(ctx.core.inputs)], results[-1])

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1 : 1 + len(ctx.core.inputs)]
        try:
            gradients = iter(_Pullback.apply((ctx.key, wanted), *ctx.saved_tensors, *weights[:-2]))
        except RuntimeError as error:
            if "Batching rule not implemented" not in str(error):
                raise
            raise CasparError(
                "vectorize=True and is_grads_batched=True use PyTorch's old vmap, which a layer cannot join. Use "
                "torch.func.jacrev, or torch.func.vmap over torch.func.vjp"
            ) from None
        return tuple(next(gradients) if want else None for want in ctx.needs_input_grad)


class _Pullback(_ReverseOnce):
    """It takes the inputs, so that every second derivative comes through here and none is taken for zero."""

    @staticmethod
    def forward(settings: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_pullback(list(tensors), *settings))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> NoReturn:
        raise no_such_derivative()


def _result_types(core: Differentiable, tensors: Sequence[Tensor]) -> list[tuple[torch.device, torch.dtype]]:
    inputs = tensors[: len(core.inputs)]
    dtype = reduce(torch.promote_types, (x.dtype for x in inputs))
    device = next((x.device for x in inputs if x.device.type != "cpu"), inputs[0].device)
    outputs = [(device, dtype if dtype.is_floating_point else torch.float64)] * len(core.outputs)
    state = device if device.type in BACK_ENDS else torch.device("cpu")  # others may lack float64
    return [*outputs, (device, torch.int64), (state, torch.float64)]


@torch.library.custom_op(
    "caspar::solve", mutates_args=(), schema="(Tensor[] tensors, str key, int[] places, bool warns) -> Tensor[]"
)
def _solve(tensors: list[Tensor], key: str, places: list[int], warns: bool) -> list[Tensor]:
    """From the inputs and the starts, to the outputs, the status and the state."""
    results = zip(_CORES[key].forward(tensors, places, warns), _result_types(_CORES[key], tensors))
    return [torch.from_dlpack(x).to(*kind).contiguous() for x, kind in results]


@_solve.register_fake
def _(tensors: list[Tensor], key: str, places: list[int], warns: bool) -> list[Tensor]:
    results = zip(_CORES[key].result_shapes([x.shape for x in tensors]), _result_types(_CORES[key], tensors))
    return [torch.empty(shape, device=device, dtype=dtype) for shape, (device, dtype) in results]


@torch.library.custom_op(
    "caspar::pullback", mutates_args=(), schema="(Tensor[] tensors, str key, bool[] wanted) -> Tensor[]"
)
def _pullback(tensors: list[Tensor], key: str, wanted: list[bool]) -> list[Tensor]:
    """From the inputs, the state and the weights, to the gradients that are wanted."""
    inputs, (state, *weights) = tensors[: len(wanted)], tensors[len(wanted) :]
    gradients = _CORES[key].backward(inputs, weights, state, wanted)
    return [torch.from_dlpack(gradient).to(x) for gradient, x in zip(gradients, compress(inputs, wanted))]


@_pullback.register_fake
def _(tensors: list[Tensor], key: str, wanted: list[bool]) -> list[Tensor]:
    shapes = _CORES[key].gradient_shapes([x.shape for x in tensors])
    return [x.new_empty(shape) for x, shape in compress(zip(tensors, shapes), wanted)]
