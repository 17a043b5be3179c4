"""From a caller's `x0`, `params` and `warm_start` to checked arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.api.result import Result, Step
from caspar.api.warm_start import WarmStart
from caspar.arrays import gpu_of, on_host
from caspar.backends.exchange import Kind, imported
from caspar.compiler.bounds import fixed_mask
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.execution.inputs import Inputs
from caspar.execution.packing import split
from caspar.model.constraints import Formulation
from caspar.model.expr import Wrapper, real_array
from caspar.model.symbols import Auxiliary, Named, Symbol, keyed


def read_inputs(
    problem: Formulation,
    x0: Any,
    params: Any,
    warm_start: Any,
    gpu: int | None,
    batch: bool,
    reader: Reader | None = None,
) -> Inputs:
    """Each unknown is from `x0`, else from the earlier result, else its own value, else zero."""
    reader, variables = reader or Reader(gpu, batch), problem.variables
    parameters, known = {}, problem.parameter_of
    plain = type(params) is dict and params.keys() <= known.keys()
    for key, value in params.items() if plain else keyed(params, problem.parameters, "params"):
        x = known[key]
        parameters[x] = reader.value(x, value)
    if len(parameters) < len(problem.parameters):
        for x in problem.parameters:
            if x not in parameters:
                parameters[x] = Data({}).stored(x) if x._value is None else x._value
    start: Any
    start, memory = ({}, {}) if warm_start is None else reader.earlier(warm_start, problem, parameters)
    if x0 is not None and type(x0) is not np.ndarray and isinstance(x0, Mapping):
        start = start | {x: reader.value(x, value) for x, value in keyed(x0, variables, "x0")}
    elif x0 is not None:
        start = dict(reader.split(x0, variables))
    if type(start) is dict and len(start) < len(variables):
        start = {x: start[x] if x in start else _no_start(x) if x._value is None else x._value for x in variables}
    return Inputs(parameters, start, memory, reader.kind)


def _no_start(x: Symbol) -> np.ndarray:
    if None in x.shape:
        raise ModelError(f"{x.name!r} has no start, which is also to give its number of rows. Pass one in x0")
    return x.checked(0)


def on_a_gpu(*arguments: Any) -> bool:
    """Whether a caller's `x0`, `params` or `warm_start` holds an array on a GPU."""
    arrays = (x for given in arguments for x in (given.values() if isinstance(given, Mapping) else [given]))
    return any(x._kind if isinstance(x, Step | WarmStart) else gpu_of(x) is not None for x in arrays)


class Reader:
    """Arrays on the solver's GPU stay there, and all others are copied to the host."""

    def __init__(self, gpu: int | None, batch: bool) -> None:
        self.gpu, self.batch = gpu, batch
        self.kind: Kind | None = None

    def here(self, value: Any) -> Any:
        return value if type(value) is np.ndarray or gpu_of(value) == self.gpu else on_host(value)

    def _array(self, value: Any, what: str) -> Any:
        """A copy, since the caller may change its own while a result or a solver still needs it."""
        array = None if self.gpu is None else imported(value, self.gpu, copy=True)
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

    def split(self, x0: Any, variables: Sequence[Symbol]) -> Iterator[tuple[Named, Any]]:
        flat, first = self._array(x0, "x0"), variables[0]
        if any(None in x.shape for x in variables):
            yield first, self.value(first, _as_rows(flat, variables))
            return
        if isinstance(variables[-1], Auxiliary) and flat.shape[-1:] != (sum(x.size for x in variables),):
            variables = [x for x in variables if not isinstance(x, Auxiliary)]
        if len(variables) == 1 and flat.shape != (1,) and first.shape in (flat.shape, flat.shape[self.batch :]):
            parts: Any = [(first, flat)]
        else:
            rows, sizes = flat.shape[:1] if self.batch and flat.ndim == 2 else (), [x.size for x in variables]
            if (flat.shape or (1,)) != (*rows, sum(sizes)):
                listed = ", ".join(f"{x.size} for {x.name!r}" for x in variables[:10])
                each = ", or a row of them for each member" if self.batch else ""
                raise ModelError(
                    f"x0 must be a flat array of {sum(sizes)} numbers ({listed}){each}; got shape {flat.shape}"
                )
            parts = split(flat.reshape(*rows, sum(sizes)), variables).items()
        for x, part in parts:
            yield x, x.manifold.project(on_host(part), x.name) if x.manifold else part

    def earlier(
        self, result: Any, problem: Formulation, parameters: Mapping[Any, Any]
    ) -> tuple[Mapping[Any, Any], Mapping[str, Any]]:
        """Its point, and its memory."""
        shifted = type(result) is WarmStart
        source = result._source if shifted else result
        if (
            type(source) is Result
            and source._info.problem is problem
            and not (self.batch or source._declared or source._kind)
        ):
            return (result._point, result._memory) if shifted else (source._raw.point, source._raw.memory)
        result = result._moved() if shifted else result
        if not isinstance(result, Step):
            raise ModelError("`warm_start` must be the result of an earlier solve. For plain numbers, use x0")
        values, variables = result._values, problem.variables
        found: dict[Any, Any] = {x: values[x] for x in variables if x in values}
        found = found or {x: values[twin] for x in variables for twin in values if twin.stands_for(x)}
        if not found:
            raise ModelError("`warm_start` is the result of a problem with other unknowns")
        if not self.batch and hasattr(result, "member"):
            raise ModelError("`warm_start` is the result of a batch. Use solve_batch, or pass result.member(k)")
        if result._declared:
            for twin, then in result._declared.items():
                found |= {
                    x: _renewed(x, found[x], then, parameters)
                    for x in ([twin] if twin in found else found)
                    if twin.stands_for(x)
                }
        if not result._kind:
            return found, result._raw.memory
        self.kind = self.kind or (result._kind if result._kind.gpu == self.gpu else None)
        return {x: self.here(v) for x, v in found.items()}, {k: self.here(v) for k, v in result._raw.memory.items()}


def _as_rows(x0: Any, variables: Sequence[Symbol]) -> Any:
    """The start of the only unknown, which grows."""
    if len(variables) > 1:
        raise ModelError("x0 must be a dictionary, as the sizes of unknowns that grow do not follow from one array")
    row = variables[0].shape[1:]
    return x0.reshape(-1, *row) if x0.ndim == 1 and not len(x0) % math.prod(row) else x0


def _renewed(x: Any, earlier: Any, then: np.ndarray | None, parameters: Mapping[Any, Any]) -> Any:
    """An earlier point, but for fixed entries that the symbol has been given new values for since."""
    if x.value is None or x.value is then:
        return earlier
    if any(np.shape(other)[-x.ndim :] != x.value.shape for other in (earlier, then) if x.ndim and other is not None):
        return earlier  # it has grown
    new = x.value != (0 if then is None else then)
    if x.manifold:
        new = new.any(tuple(range(-x.point_ndim, 0)), keepdims=True)
    fixed = fixed_mask(x, {**parameters, x: x.value})
    fixed = fixed.any(-1).reshape(new.shape) if x.manifold else fixed
    return np.where(fixed & new, x.value, on_host(earlier))
