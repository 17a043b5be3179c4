"""A solve as a function of JAX, under `jit`, `vmap` and `grad`. It reads and writes XLA's own buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from caspar.api.inputs import Inputs, read_inputs
from caspar.api.layers import Differentiable
from caspar.api.sensitivity import row_count, solution_of
from caspar.api.solver import Solver
from caspar.arrays import as_stream, gpu_of, library_of, on_host
from caspar.terms.packing import join, split


def layer(solver: Solver, inputs: Any, outputs: Any, **arguments: Any) -> Callable[..., tuple[jax.Array, ...]]:
    """A function from an array for each parameter in `inputs` to a tuple with an array for each of `outputs`.

    An array with one more leading axis makes it a batch, as does `vmap`. `arguments` are x0, max_iter, tol, tol_grad
    and time_limit.
    """
    core = Differentiable(solver, inputs, outputs, arguments)
    callbacks = _Callbacks(core)

    def forward(*values: jax.Array) -> tuple[tuple[jax.Array, ...], Any]:
        count, smooth = max((len(x) for x in values if len(x) != 1), default=1), solver._origin.smooth
        width = sum(x.size for x in smooth.variables) + row_count(smooth, dict(zip(core.inputs, values)))
        shapes = [jax.ShapeDtypeStruct((count, *e.shape), values[0].dtype) for e in core.outputs]
        # The solution is kept in float64 whatever JAX allows, as pairs of integers.
        *results, state = _call(
            callbacks.forward, [*shapes, jax.ShapeDtypeStruct((count, 2 * width), np.uint32)], values
        )
        return tuple(results), (values, state)

    def backward(saved: Any, weights: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        values, state = saved
        shapes = [jax.ShapeDtypeStruct((len(state), *x.shape[1:]), x.dtype) for x in values]
        gradients = _call(callbacks.backward, shapes, [*values, *weights, state])
        return tuple(g.sum(0, keepdims=True) if len(x) == 1 else g for x, g in zip(values, gradients))

    solve = jax.custom_vjp(lambda *values: forward(*values)[0])
    solve.defvjp(forward, backward)

    @jax.jit
    def call(*arrays: Any) -> tuple[jax.Array, ...]:
        members, dtype = core.members([jnp.asarray(x) for x in arrays]), jnp.result_type(float, *arrays)
        values = (jnp.asarray(x, dtype) for x in arrays)
        results = solve(*(x if x.ndim > p.ndim else x[None] for p, x in zip(core.inputs, values)))
        return tuple(x if members else x[0] for x in results)

    return lambda *arrays: call(*map(jnp.asarray, arrays))


def _call(callback: Callable[..., None], shapes: Sequence[Any], arrays: Sequence[jax.Array]) -> Any:
    return buffer_callback(callback, tuple(shapes), vmap_method="expand_dims")(*arrays)


class _Callbacks:
    """Each array has the same number of leading axes: one for the members, after one for each `vmap`."""

    def __init__(self, core: Differentiable) -> None:
        self.core = core

    def _values(self, xp: Any, arrays: Sequence[Any], leading: tuple[int, ...]) -> list[Any]:
        return [x.reshape(x.shape[len(leading) :]) if _is_shared(x, leading) else _rows(xp, x, leading) for x in arrays]

    def forward(self, context: Any, out: Sequence[Any], *buffers: Any) -> None:
        with _opened(context, [*out, *buffers]) as (xp, arrays):
            (*results, state), leading = arrays[: len(out)], arrays[len(out) - 1].shape[:-1]
            result = self.core.forward(self._values(xp, arrays[len(out) :], leading))
            solution = solution_of(result)
            point = join(list(solution.start.values()), list(solution.start), solution.kind and solution.kind.gpu)
            for array, e in zip(results, self.core.outputs):
                _fill(xp, array, result[e])
            _fill(xp, state.view(float), xp.concatenate([_on(xp, x) for x in (point, *solution.memory.values())], -1))

    def backward(self, context: Any, out: Sequence[Any], *buffers: Any) -> None:
        core, count = self.core, len(out)
        with _opened(context, [*out, *buffers]) as (xp, arrays):
            leading = arrays[0].shape[: arrays[0].ndim - core.inputs[0].ndim]
            values = self._values(xp, arrays[count : 2 * count], leading)
            *weights, state = (_rows(xp, x, leading) for x in arrays[2 * count :])
            solver = core.solver._placed(None, None, xp is not np)
            gpu, smooth = solver._compiled.backend.gpu, solver._origin.smooth
            given = read_inputs(solver._origin.problem, None, dict(zip(core.inputs, values)), None, gpu, batch=True)
            state = _on(xp if given.kind else np, state.view(float))
            multipliers = state[:, sum(x.size for x in smooth.variables) :]
            start: dict[Any, Any] = dict(split(state, smooth.variables))
            solution = Inputs(given.parameters, start, {"multipliers": multipliers}, given.kind)
            for array, rows in zip(arrays, core.backward(solver._origin, solution, weights, [True] * count)):
                _fill(xp, array, rows)


@contextmanager
def _opened(context: Any, buffers: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """XLA's buffers as arrays of NumPy, or of CuPy on XLA's stream."""
    with library_of(gpu_of(buffers[0])) as xp, nullcontext() if xp is np else as_stream(context.stream):
        yield xp, [xp.asarray(buffer) for buffer in buffers]


def _is_shared(x: Any, leading: tuple[int, ...]) -> bool:
    return math.prod(x.shape[: len(leading)]) == 1


def _rows(xp: Any, x: Any, leading: tuple[int, ...]) -> Any:
    own = x.shape[len(leading) :]
    return xp.ascontiguousarray(xp.broadcast_to(x, (*leading, *own))).reshape(math.prod(leading), *own)


def _on(xp: Any, x: Any) -> Any:
    return xp.asarray(on_host(x) if xp is np else x)


def _fill(xp: Any, array: Any, values: Any) -> None:
    """From one problem's values, or from a row for each."""
    values = _on(xp, values)
    array[...] = values.reshape(array.shape) if values.size == array.size else values
