"""A solve as a layer of PyTorch."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from caspar.api.layers import Differentiable
from caspar.api.sensitivity import solution_of
from caspar.api.solver import Solver


class Layer(torch.nn.Module):
    """Takes a tensor for each parameter in `inputs`, solves, and returns a tuple with a tensor for each of `outputs`.

    A tensor with one more leading axis makes it a batch. `arguments` are x0, max_iter, tol, tol_grad and time_limit.
    """

    def __init__(self, solver: Solver, inputs: Any, outputs: Any, **arguments: Any) -> None:
        super().__init__()
        self._core = Differentiable(solver, inputs, outputs, arguments)

    def forward(self, *tensors: Any) -> tuple[torch.Tensor, ...]:
        given = (x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64) for x in tensors)
        return _Solve.apply(self._core, *given)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, core: Differentiable, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = core.forward(tensors)
        ctx.core, ctx.origin, ctx.solution = core, result._origin, solution_of(result)
        ctx.save_for_backward(*tensors)  # a batch reads them in place, so PyTorch must notice if they change
        dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
        device = next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)
        dtype = dtype if dtype.is_floating_point else torch.float64
        return tuple(torch.as_tensor(result[e]).to(device, dtype) for e in core.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def like(x: torch.Tensor, rows: Any) -> torch.Tensor:
            gradient = torch.as_tensor(kind.exported(rows) if kind else rows)
            return (gradient.sum(0) if gradient.ndim > x.ndim else gradient).to(x)

        tensors, kind = ctx.saved_tensors, ctx.solution.kind
        gradients = ctx.core.backward(ctx.origin, ctx.solution, weights, ctx.needs_input_grad[1:])
        return None, *(None if rows is None else like(x, rows) for x, rows in zip(tensors, gradients))
