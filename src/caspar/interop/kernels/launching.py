"""`@kernel` and `launch`: a translation for each kind of arguments, and their arrays bound in place."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from caspar.backends.choose import backend_for, gpu_type
from caspar.backends.device import Device
from caspar.backends.exchange import address_of, library_of
from caspar.backends.workspace import Workspace
from caspar.errors import ModelError, ModelIndexError, naming_shortages
from caspar.execution.data import Data
from caspar.interop.kernels.arguments import Arguments
from caspar.interop.kernels.formulas import formula, has_expressions
from caspar.interop.kernels.printing import Log
from caspar.interop.kernels.statements import Translator
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import ArrayView, Record, frozen, type_of
from caspar.ir.program.language import Buffer, Program, Var, parallel, teams, when
from caspar.ir.scalar.integers import product, unflatten
from caspar.ir.scalar.node import BOOL, INT, TRUE, Node, building, cast, const, leaf

#: A thread with loops is taken to do so many trips, in judging whether a CPU's threads pay.
TRIPS = 200
#: So many translations of one kernel are kept.
KEPT = 32


class KernelFunction:
    """A function that `launch` runs once for each thread. Another kernel can call it, and so can a model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise ModelError(f"A kernel must be a Python function; got {function!r}")
        functools.update_wrapper(self, function)
        self._function, self._lock, self._translations = function, threading.Lock(), dict[Any, _Translation]()

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if has_expressions([*args, *keywords.values()]):
            return formula(self._function, args, keywords)
        return self._function(*args, **keywords)


def kernel(function: Callable[..., Any]) -> KernelFunction:
    """A decorator for a Python function of one thread, which `launch` compiles and runs."""
    return KernelFunction(function)


@naming_shortages
def launch(
    kernel: KernelFunction,
    dim: int | Sequence[int],
    *args: Any,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    target: str = "auto",
    device: int | str | None = None,
) -> None:
    """Run a kernel for each index below `dim`, and wait for it. Its arguments are `args`, `inputs` and `outputs`.

    Arrays are changed in place. `auto` takes the GPU on which they lie, and else the CPU.
    """
    _launch(kernel, dim, [*args, *inputs, *outputs], target, device, None)


@naming_shortages
def launch_tiled(
    kernel: KernelFunction,
    dim: int | Sequence[int],
    *args: Any,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    block_dim: int = 128,
    target: str = "auto",
    device: int | str | None = None,
) -> None:
    """As `launch`, for a kernel with tiles. On a GPU, each index has a block of `block_dim` threads to work on them."""
    if not hasattr(block_dim, "__index__") or not 1 <= block_dim <= 1024:
        raise ModelError(f"block_dim must be a whole number from 1 to 1024; got {block_dim!r}")
    _launch(kernel, dim, [*args, *inputs, *outputs], target, device, -(-int(block_dim) // 32) * 32)


def _launch(kernel: KernelFunction, dim: Any, args: list[Any], target: str, device: Any, block: int | None) -> None:
    if not isinstance(kernel, KernelFunction):
        raise ModelError(f"launch needs a function that is decorated with @kernel; got {kernel!r}")
    sizes = tuple(dim) if isinstance(dim, Sequence) else (dim,)
    if not sizes or not all(hasattr(n, "__index__") and 0 <= n < 2**63 for n in sizes):
        raise ModelError(f"dim must be a whole number that is not negative, or a tuple of them; got {dim!r}")
    given = Arguments(kernel._function, args)
    target = gpu_type().name if target == "auto" and given.gpu is not None else target
    device = (given.gpu or 0) if device is None else device
    key = target, device, len(sizes), isinstance(dim, Sequence), block, given.form
    with kernel._lock:
        translation = kernel._translations.pop(key, None)
        if translation is None or translation.outdated(given):
            backend = backend_for(target, device, {"block_size": block}, False)
            translation = _Translation(kernel._function, backend, given, *key[2:5])
        kernel._translations = dict([*kernel._translations.items(), (key, translation)][-KEPT:])
        translation.run(given, [int(n) for n in sizes])


class _Translation:
    @building()
    def __init__(
        self, function: Any, backend: Device, given: Arguments, rank: int, as_tuple: bool, block: int | None
    ) -> None:
        self.backend, self._block, guesses, before = backend, block, dict[Any, Any](), None
        while guesses != before:
            before = dict(guesses)
            self._stage(function, given, rank, as_tuple, guesses)
        self._module = backend.load(backend.compile(self._program))
        self._bound: tuple[Any, Workspace] | None = None
        #: For each of the model's arrays that it reads: its latest value, and that on the device.
        self._tables: dict[Any, tuple[Any, Any]] = {}

    def _stage(self, function: Any, given: Arguments, rank: int, as_tuple: bool, guesses: dict[Any, Any]) -> None:
        width = self._block if self._block and self.backend.wide_teams else 1
        with Program(width if width > 1 else self.backend.lanes) as self._program:
            self._sizes, self._fault = [leaf(INT, None, "size") for _ in range(rank)], Var()
            self._scalars: list[list[Var]] = []
            self._shapes = [
                [leaf(INT, None, "size") if n is None else const(n) for n in x.form[1]] for x in given.arrays
            ]
            self._buffers = [Buffer("array", type_of(x.stored) or BOOL, dtype=x.stored) for x in given.arrays]
            self._halves, self._rows = [x.dtype == np.float16 for x in given.arrays], leaf(INT, None, "size")
            with (teams if width > 1 else parallel)(product(self._sizes), self._rows) as item:
                position, lane = item if isinstance(item, tuple) else (item, const(0))
                index = unflatten(position, self._sizes)
                thread = Thread(
                    index if as_tuple else index[0], guesses, self._lengths(given), bool(self._block), width, lane
                )
                self._thread, thread.log, thread.loops = thread, Log(position), thread.tiled
                if Translator(thread, function).run([self._argument(form) for form in given.trees], {}) is not None:
                    place = function.__code__.co_filename, function.__code__.co_firstlineno
                    raise ModelError("A kernel returns nothing: it writes to its arrays", place)
                for fault in (thread.tile_fault, thread.fault):
                    with when(fault > 0):
                        self._fault.set(fault)

    def _lengths(self, given: Arguments) -> dict[Node, int]:
        return {node: n for nodes, x in zip(self._shapes, given.arrays) for node, n in zip(nodes, x.shape)}

    def _argument(self, tree: Any) -> Any:
        match tree:
            case ("array", number, name):
                shape = tuple(self._shapes[number])
                return ArrayView(name, self._buffers[number], shape, const(0), TRUE, self._halves[number])
            case ("struct", ndim, fields):
                return Record(None, {name: self._argument(field) for name, field in fields}, ndim)
            case ("record", cls, fields):
                return Record(cls, {name: self._argument(field) for name, field in fields})
            case ("tuple", items):
                return tuple(map(self._argument, items))
            case ("number", kind):
                halves = [Var(INT), Var(INT)] if kind == INT else [Var()]  # a variable has 53 bits
                self._scalars.append(halves)
                return halves[0] * 2**32 + halves[1] if kind == INT else cast(halves[0], kind)
        return tree[1]

    def outdated(self, given: Arguments) -> bool:
        """Whether a constant or a helper has changed, or a length that the code holds."""
        if (fixed := self._thread.fixed_lengths) and not fixed.items() <= self._lengths(given).items():
            return True
        return not all(_same(frozen(read()), value) for read, value in self._thread.constants)

    def run(self, given: Arguments, sizes: list[int]) -> None:
        backend, written = self.backend, [buffer in self._module.code.written for buffer in self._buffers]
        backend.check()
        with given.placed(backend.gpu, written) as arrays:
            arrays += map(self._table, self._thread.tables)
            backend.await_caller()
            space = self._workspace(arrays, given, sizes)
            for halves, value in zip(self._scalars, given.numbers):
                for variable, part in zip(halves, divmod(int(value), 2**32) if len(halves) > 1 else [value]):
                    space[variable] = part
            space[self._fault] = 0
            self._thread.log.clear(space)
            space.run()
        self._thread.log.write(space)
        if number := int(space[self._fault]):
            kind, text, file, line = self._thread.errors[number - 1]
            if kind in (IndexError, ValueError):
                raise (ModelIndexError if kind is IndexError else ModelError)(text, (file, line))
            raise kind(f"{text} ({file}:{line})")

    def _table(self, array: Any) -> Any:
        """Its values never change in place, so one that is here already is not copied again."""
        if (value := array.value) is None:
            raise ModelError(f"The kernel reads {array.name!r}, which has no value")
        if array not in self._tables or self._tables[array][0] is not value:
            with library_of(self.backend.gpu) as xp:
                self._tables[array] = value, xp.ascontiguousarray(xp.asarray(value), float).reshape(-1)
        return self._tables[array][1]

    def _workspace(self, arrays: list[Any], given: Arguments, sizes: list[int]) -> Workspace:
        """On a GPU, the last one is used again if the addresses are the same. It keeps none of the caller's arrays."""
        key = sizes, [x.shape for x in given.arrays], self.backend.gpu is not None and [address_of(x) for x in arrays]
        if self._bound and self._bound[0] == key:
            return self._bound[1]
        values = dict(zip(self._sizes, sizes))
        values[self._rows] = min(math.prod(sizes) * (TRIPS if self._thread.loops else 1) * (self._block or 1), 2**40)
        values |= self._lengths(given)
        space = Workspace(self._module.code, self.backend.memory(), Data(values).size)
        space.arrays |= zip([*self._buffers, *self._thread.tables.values()], arrays)
        with space.memory.active():
            space.link(self._module)
        if self.backend.gpu is not None:
            space.arrays = {x: space.arrays[x] for x in (self._program.state, *self._thread.log.buffers)}
            self._bound = key, space
        return space


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return repr(a) == repr(b) if isinstance(a, int | float | str) else a is b or (callable(a) and a == b)
