"""`function`: expressions compiled into a callable."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.api.arguments import Reader
from caspar.api.settings import precision
from caspar.backends.choose import backend_for
from caspar.backends.exchange import library_of
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.lower.lowering import Lowering
from caspar.compiler.lower.values import unpack
from caspar.errors import ModelError, naming_shortages
from caspar.execution.data import Data
from caspar.execution.setup import Setup
from caspar.ir.scalar.node import building
from caspar.ir.stages import finish, stages
from caspar.model.complex import pairs
from caspar.model.expr import Expr, Wrapper, asexpr
from caspar.model.shaping import spread
from caspar.model.symbols import Named, Parameter, keyed, named
from caspar.model.traversal import replace

#: From this many rows on, `auto` prefers a GPU. Below it, the copies cost more than the work.
GPU_ROWS = 20_000_000


class Function:
    """Call it with a value for each input, in order or by name. An input that is left out uses its own value."""

    @naming_shortages
    def __init__(
        self,
        inputs: list[Named],
        outputs: list[Expr],
        written: list[Any],
        single: bool,
        updates: dict[Parameter, Expr],
        target: str,
        device: int | str,
        dtype: Any,
    ) -> None:
        self.inputs, self._single, self._updated = inputs, single, list(updates)
        self._written = written
        self._results, real = [*outputs, *updates.values()], precision(dtype)
        self._arrays = named(self._results)
        for x in set(self._arrays) - set(inputs):
            if x.value is None and not isinstance(x, Parameter):
                raise ModelError(f"{x.name!r} is not among the function's inputs, and has no value")
        with building():
            lowering = Lowering()
            (stage,) = finish([lowering.stage(self._results)])
            rows = (math.prod(x.index.value or 1 for x in rule.loops) for s in stages([stage]) for rule in s.rules)
            self._backend = backend_for(target, device, {}, sum(rows) >= GPU_ROWS)
            self._setup = Setup(lowering.equal_sizes)
            with self._backend.program() as self._program:
                (self._out,) = Stages(self._setup, real).run([stage], {})
            self._module = self._backend.load(self._backend.compile(self._program))
        self.target, self._lock = self._backend.name, threading.Lock()

    def _value(self, reader: Reader, x: Named, value: Any) -> Any:
        """An array that only goes into a buffer needs no copy on the way. A new view of it is always loaded."""
        plain = type(value) is np.ndarray and value.dtype == np.float64 and value.ndim > 0 and x.fits(value.shape)
        if plain and x not in self._setup.host_needs and not getattr(x, "manifold", None):
            return value.view()
        return reader.value(x, value)

    @naming_shortages
    def __call__(self, *args: Any, **by_name: Any) -> Any:
        if len(args) > len(self.inputs):
            raise ModelError(f"The function takes {len(self.inputs)} inputs, and was given {len(args)}")
        self._backend.check()
        reader, given = Reader(self._backend.gpu, batch=False), keyed(by_name, self.inputs[len(args) :], "the call")
        data = Data({x: self._value(reader, x, value) for x, value in [*zip(self.inputs, args), *given]})
        with self._lock:
            self._backend.await_caller()
            values = {x: data.stored(x) for x in self._arrays}
            bound = self._setup.bind(self._module, values)
            bound.space.run()
            with bound.space.memory.active():
                flat = (bound.space.copy if reader.kind else bound.space.get)(self._out)
            self._backend.finish()
            with library_of(reader.kind and reader.kind.gpu):
                results = unpack(flat, self._results, bound.data)
                count = len(self._written)
                results[:count] = map(pairs.unpacked, self._written, results[:count])
            for parameter, value in zip(self._updated, results[count:]):
                parameter.value = value
        results = [reader.kind.exported(x) if reader.kind else x for x in results[:count]]
        return results[0] if self._single else results


def function(
    inputs: Any,
    outputs: Any,
    *,
    updates: Mapping[Parameter, Any] | None = None,
    givens: Mapping[Any, Any] | None = None,
    target: str = "auto",
    device: int | str = 0,
    dtype: Any = "float64",
) -> Function:
    """Compile one expression, or a list of them, as a function of some symbols and parameters.

    `updates` maps a Parameter to its value after each call. `givens` substitutes before compiling.
    """
    arguments = [asexpr(x) for x in ([inputs] if isinstance(inputs, Expr | Wrapper) else inputs)]
    arrays = [x for x in arguments if isinstance(x, Named)]
    if len(set(arrays)) < len(arguments):
        raise ModelError("A function's inputs must be whole Symbols or Parameters, each listed once")
    changes = dict(updates or {})
    if not all(isinstance(x, Parameter) for x in changes):
        raise ModelError("The keys of `updates` must be Parameters")
    single = not isinstance(outputs, Sequence)
    written = [pairs.asexpr(e) for e in ([outputs] if single else outputs)]
    results = [pairs.packed(e) for e in written]
    count = len(results)
    results += [_fitted(new, old, "update") for old, new in changes.items()]
    results = replace(results, {asexpr(x): _fitted(new, asexpr(x), "given") for x, new in dict(givens or {}).items()})
    return Function(
        arrays, results[:count], written, single, dict(zip(changes, results[count:])), target, device, dtype
    )


def _fitted(new: Any, old: Expr, what: str) -> Expr:
    e = asexpr(new)
    if e.ndim == 0 and old.ndim:
        return spread(e, old.axes)
    if e.ndim != old.ndim or any(None not in (a, b) and a != b for a, b in zip(e.shape, old.shape)):
        raise ModelError(f"The {what} for {old} has shape {e.shape}, and needs shape {old.shape}")
    return e
