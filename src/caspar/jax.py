"""A solve as a function of JAX, under `jit`, `vmap` and `grad`. It reads and writes XLA's own buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from caspar.api.solver import Solver
from caspar.arrays import gpu_of
from caspar.backends.exchange import library_of, on_stream
from caspar.interop.layers import Differentiable, no_such_derivative, on

Arrays = tuple[jax.Array, ...]
#: The state is kept in float64 whatever JAX allows, as pairs of integers of a type that nothing else here has.
_HALF = np.uint32


def layer(solver: Solver, inputs: Any, outputs: Any, **arguments: Any) -> Callable[..., Arrays]:
    """A function from an array for each parameter in `inputs` to a tuple with an array for each of `outputs`.

    An array with one more leading axis makes it a batch, as does `vmap`. `arguments` are x0, max_iter, tol, tol_grad
    and time_limit. A call takes its own `x0`, and with `return_status` adds a last array, with places in `Status`.
    """
    core = Differentiable(solver, inputs, outputs, arguments)
    count = len(core.inputs)

    def forward(places: Sequence[int], warns: bool, *arrays: jax.Array) -> tuple[Arrays, Any]:
        *shapes, leading, (*_, width) = core.result_shapes([x.shape for x in arrays])
        types = [*((shape, arrays[0].dtype) for shape in shapes), (leading, np.int32), ((*leading, 2 * width), _HALF)]
        *results, state = _call(lambda *own: core.forward(own, places, warns), types, arrays)
        return tuple(results), (arrays[:count], state)

    def pullback(state: Any, *arrays: Any) -> list[Any]:
        return core.backward(arrays[:count], arrays[count:], state, [True] * count)

    def backward(places: Sequence[int], warns: bool, saved: Any, weights: Arrays) -> tuple[jax.Array | None, ...]:
        values, state = saved
        gradients = _call(pullback, [(x.shape, x.dtype) for x in values], [state, *values, *weights[:-1]])
        return *gradients, *[None] * len(places)

    solve = jax.custom_vjp(lambda places, warns, *arrays: forward(places, warns, *arrays)[0], nondiff_argnums=(0, 1))
    solve.defvjp(forward, backward)

    @partial(jax.jit, static_argnums=(0, 1))
    def run(places: Sequence[int], return_status: bool, *arrays: jax.Array) -> Arrays:
        varying, dtype = core.varying([x.shape for x in arrays], places), jnp.result_type(float, *arrays[:count])
        values = [x.astype(dtype) for x in arrays[:count]] + [x.astype(float) for x in arrays[count:]]
        results = solve(places, not return_status, *(x if varies else x[None] for x, varies in zip(values, varying)))
        return tuple(x if any(varying) else x[0] for x in (results if return_status else results[:-1]))

    def call(*arrays: Any, x0: Any = None, return_status: bool = False) -> Arrays:
        places, starts = core.starts(x0)
        return run(tuple(places), return_status, *map(jnp.asarray, (*arrays, *starts)))

    return call


def _call(function: Callable[..., list[Any]], types: Sequence[Any], arrays: Sequence[jax.Array]) -> Any:
    """`function` of XLA's buffers, as arrays of NumPy or of CuPy on XLA's stream. A vmap is one more leading axis."""

    def callback(context: Any, out: Sequence[Any], *given: Any) -> None:
        with library_of(gpu_of(out[0])) as xp, nullcontext() if xp is np else on_stream(context.stream):
            views = [x.view(float) if x.dtype == _HALF else x for x in map(xp.asarray, (*out, *given))]
            for view, result in zip(views, function(*views[len(out) :])):
                view[...] = on(xp, result)

    def refuse(*_: Any) -> NoReturn:
        raise no_such_derivative()

    shapes = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)
    called = jax.custom_jvp(buffer_callback(callback, shapes, vmap_method="expand_dims"))
    called.defjvp(refuse)
    return called(*arrays)
