"""From a caller's `x0`, `params` and `warm_start` to checked arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.api.result import Step
from caspar.arrays import gpu_of, on_host
from caspar.backends.exchange import Kind, imported
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.packing import split
from caspar.model.constraints import Formulation
from caspar.model.expr import Wrapper, real_array
from caspar.model.symbols import Named, Symbol, keyed


def read_inputs(problem: Formulation, x0: Any, params: Any, warm_start: Any, gpu: int | None, batch: bool) -> Inputs:
    """Each unknown is from `x0`, else from the earlier result, else its own value, else zero."""
    if warm_start is not None and not isinstance(warm_start, Step):
        raise ModelError("`warm_start` must be the result of an earlier solve. For plain numbers, use x0")
    reader, variables = Reader(gpu, batch), problem.variables
    parameters = {x: reader.value(x, value) for x, value in keyed(params, problem.parameters, "params")}
    for x in problem.parameters:
        if x not in parameters:
            parameters[x] = Data({}).stored(x)
    given = keyed(x0, variables, "x0") if x0 is None or isinstance(x0, Mapping) else reader.split(x0, variables)
    start = {x: reader.value(x, value) for x, value in given}
    memory = {}
    if warm_start is not None:
        start = reader.earlier(warm_start, variables) | start
        memory = {name: reader.here(value) for name, value in warm_start._memory.items()}
    for x in variables:
        if x not in start:
            start[x] = x.checked(0) if x.value is None else x.value
    return Inputs(parameters, start, memory, reader.kind)


def on_a_gpu(*arguments: Any) -> bool:
    """Whether a caller's `x0`, `params` or `warm_start` holds an array on a GPU."""
    arrays = (x for given in arguments for x in (given.values() if isinstance(given, Mapping) else [given]))
    return any(x._kind if isinstance(x, Step) else gpu_of(x) is not None for x in arrays)


class Reader:
    """Arrays on the solver's GPU stay there, and all others are copied to the host."""

    def __init__(self, gpu: int | None, batch: bool) -> None:
        self.gpu, self.batch = gpu, batch
        self.kind: Kind | None = None

    def here(self, value: Any) -> Any:
        return value if type(value) is np.ndarray or gpu_of(value) == self.gpu else on_host(value)

    def _array(self, value: Any, what: str) -> Any:
        """A copy, since the caller may change its own while a result or a solver still needs it."""
        array = imported(value, self.gpu, copy=True)
        if array is None:
            return real_array(value.numbers() if isinstance(value, Wrapper) else value, what)
        self.kind = self.kind or Kind.of(value)
        return array

    def value(self, x: Named, value: Any) -> Any:
        if self.gpu is None and not self.batch:
            return x.checked(value)
        array = self._array(value, f"The value of {x.name!r}")
        varies = self.batch and array.ndim == x.ndim + 1
        if not x.fits(array.shape[varies:]):
            if varies:
                raise ModelError(f"{x.name!r} has shape {x.shape}, but each row of its value has {array.shape[1:]}")
            return x.checked(array)
        if isinstance(x, Symbol) and x.manifold:
            return x.manifold.project(on_host(array), x.name)
        return array

    def split(self, x0: Any, variables: Sequence[Symbol]) -> list[tuple[Named, Any]]:
        flat, sizes, first = self._array(x0, "x0"), [x.size for x in variables], variables[0]
        if len(variables) == 1 and flat.shape != (1,) and first.shape in (flat.shape, flat.shape[self.batch :]):
            return [(first, flat)]
        rows = flat.shape[:1] if self.batch and flat.ndim == 2 else ()
        if (flat.shape or (1,)) != (*rows, sum(sizes)):
            listed = ", ".join(f"{x.size} for {x.name!r}" for x in variables[:10])
            each = ", or a row of them for each member" if self.batch else ""
            raise ModelError(
                f"x0 must be a flat array of {sum(sizes)} numbers ({listed}){each}; got shape {flat.shape}"
            )
        return list(split(flat.reshape(*rows, sum(sizes)), variables))

    def earlier(self, result: Step, variables: Sequence[Symbol]) -> dict[Named, Any]:
        values = result._values
        found = {x: values[x] for x in variables if x in values}
        found = found or {x: values[twin] for x in variables for twin in values if twin.stands_for(x)}
        if not found:
            raise ModelError("`warm_start` is the result of a problem with other unknowns")
        if not self.batch and any(value.ndim > x.ndim for x, value in found.items()):
            raise ModelError("`warm_start` is the result of a batch. Use solve_batch, or pass result.member(k)")
        if result._kind and result._kind.gpu == self.gpu:
            self.kind = self.kind or result._kind
        declared = {x: then for twin, then in (result._declared or {}).items() for x in found if twin.stands_for(x)}
        return {x: self.here(_renewed(x, value, declared[x]) if x in declared else value) for x, value in found.items()}


def _renewed(x: Any, earlier: Any, then: np.ndarray | None) -> Any:
    """An earlier point, but for fixed entries that the symbol has been given new values for since."""
    if x.value is None or x.value is then:
        return earlier
    new = x.value != (0 if then is None else then)
    if x.manifold:
        new = new.any(tuple(range(-x.point_ndim, 0)), keepdims=True)
    fixed = x.fixed.any(-1).reshape(new.shape) if x.manifold else x.fixed
    return np.where(fixed & new, x.value, on_host(earlier))
