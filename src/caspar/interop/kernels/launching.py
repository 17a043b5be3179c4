"""`@kernel` and `launch`: a translation for each kind of arguments, and their arrays bound in place."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from caspar.backends.choose import backend_for, gpu_type
from caspar.backends.device import Device
from caspar.backends.exchange import address_of
from caspar.backends.workspace import Workspace
from caspar.errors import ModelError, ModelIndexError, naming_shortages
from caspar.execution.data import Data
from caspar.interop.kernels.arguments import Arguments
from caspar.interop.kernels.expressions import Record, Thread, frozen
from caspar.interop.kernels.statements import Translator
from caspar.interop.kernels.values import ArrayView, type_of
from caspar.ir.program.language import Buffer, Local, Program, Var, parallel, when
from caspar.ir.scalar.integers import product, unflatten
from caspar.ir.scalar.node import BOOL, INT, TRUE, building, cast, const, leaf

#: A thread with loops is taken to do so many trips, in judging whether a CPU's threads pay.
TRIPS = 200
#: So many translations of one kernel are kept.
KEPT = 32


class KernelFunction:
    """A function that `launch` runs once for each thread. Called from another kernel, it is a helper."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise ModelError(f"A kernel must be a Python function; got {function!r}")
        functools.update_wrapper(self, function)
        self._function, self._lock, self._translations = function, threading.Lock(), dict[Any, _Translation]()

    def __call__(self, *args: Any, **keywords: Any) -> Any:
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
    if not isinstance(kernel, KernelFunction):
        raise ModelError(f"launch needs a function that is decorated with @kernel; got {kernel!r}")
    sizes = tuple(dim) if isinstance(dim, Sequence) else (dim,)
    if not sizes or not all(hasattr(n, "__index__") and 0 <= n < 2**63 for n in sizes):
        raise ModelError(f"dim must be a whole number that is not negative, or a tuple of them; got {dim!r}")
    given = Arguments(kernel._function, [*args, *inputs, *outputs])
    target = gpu_type().name if target == "auto" and given.gpu is not None else target
    device = (given.gpu or 0) if device is None else device
    key = target, device, len(sizes), isinstance(dim, Sequence), given.form
    with kernel._lock:
        translation = kernel._translations.pop(key, None)
        if translation is None or translation.outdated():
            translation = _Translation(kernel._function, backend_for(target, device, {}, False), given, *key[2:4])
        kernel._translations = dict([*kernel._translations.items(), (key, translation)][-KEPT:])
        translation.run(given, [int(n) for n in sizes])


class _Translation:
    @building()
    def __init__(self, function: Any, backend: Device, given: Arguments, rank: int, as_tuple: bool) -> None:
        self.backend, kinds, guessed = backend, dict[Any, Any](), None
        while kinds != guessed:
            guessed = dict(kinds)
            self._stage(function, given, rank, as_tuple, kinds)
        self._module = backend.load(backend.compile(self._program))
        self._bound: tuple[Any, Workspace] | None = None

    def _stage(self, function: Any, given: Arguments, rank: int, as_tuple: bool, kinds: dict[Any, Any]) -> None:
        with Program(self.backend.lanes) as self._program:
            self._sizes, self._fault = [leaf(INT, None, "size") for _ in range(rank)], Var()
            self._scalars: list[list[Var]] = []
            self._shapes = [
                [leaf(INT, None, "size") if n is None else const(n) for n in x.form[1]] for x in given.arrays
            ]
            self._buffers = [Buffer("array", type_of(x.dtype) or BOOL, dtype=x.dtype) for x in given.arrays]
            self._rows = leaf(INT, None, "size")
            with parallel(product(self._sizes), self._rows) as position:
                index = unflatten(position, self._sizes)
                thread = self._thread = Thread(index if as_tuple else index[0], Local(INT), kinds)
                if Translator(thread, function).run([self._argument(form) for form in given.trees], {}) is not None:
                    place = function.__code__.co_filename, function.__code__.co_firstlineno
                    raise ModelError("A kernel returns nothing: it writes to its arrays", place)
                with when(thread.fault > 0):
                    self._fault.set(thread.fault)

    def _argument(self, tree: Any) -> Any:
        match tree:
            case ("array", number, name):
                return ArrayView(name, self._buffers[number], tuple(self._shapes[number]), const(0), TRUE)
            case ("record", cls, fields):
                return Record(cls, {name: self._argument(field) for name, field in fields})
            case ("tuple", items):
                return tuple(map(self._argument, items))
            case ("number", kind):
                halves = [Var(INT), Var(INT)] if kind == INT else [Var()]  # a variable has 53 bits
                self._scalars.append(halves)
                return halves[0] * 2**32 + halves[1] if kind == INT else cast(halves[0], kind)
        return tree[1]

    def outdated(self) -> bool:
        """Whether a constant or a helper has changed."""
        return not all(_same(frozen(read()), value) for read, value in self._thread.constants)

    def run(self, given: Arguments, sizes: list[int]) -> None:
        backend, written = self.backend, [buffer in self._module.code.written for buffer in self._buffers]
        backend.check()
        with given.placed(backend.gpu, written) as arrays:
            backend.await_caller()
            space = self._workspace(arrays, [x.shape for x in given.arrays], sizes)
            for halves, value in zip(self._scalars, given.numbers):
                for variable, part in zip(halves, divmod(int(value), 2**32) if len(halves) > 1 else [value]):
                    space[variable] = part
            space[self._fault] = 0
            space.run()
        if number := int(space[self._fault]):
            kind, text, file, line = self._thread.errors[number - 1]
            if kind in (IndexError, ValueError):
                raise (ModelIndexError if kind is IndexError else ModelError)(text, (file, line))
            raise kind(f"{text} ({file}:{line})")

    def _workspace(self, arrays: list[Any], shapes: list[Any], sizes: list[int]) -> Workspace:
        """On a GPU, the last one is used again if the addresses are the same. It keeps none of the caller's arrays."""
        key = sizes, shapes, self.backend.gpu is not None and [address_of(x) for x in arrays]
        if self._bound and self._bound[0] == key:
            return self._bound[1]
        values = dict(zip(self._sizes, sizes))
        values[self._rows] = min(math.prod(sizes) * (TRIPS if self._thread.loops else 1), 2**40)
        values |= {node: n for nodes, shape in zip(self._shapes, shapes) for node, n in zip(nodes, shape)}
        space = Workspace(self._module.code, self.backend.memory(), Data(values).size)
        space.arrays |= zip(self._buffers, arrays)
        with space.memory.active():
            space.link(self._module)
        if self.backend.gpu is not None:
            space.arrays = {self._program.state: space.arrays[self._program.state]}
            self._bound = key, space
        return space


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return repr(a) == repr(b) if isinstance(a, int | float | str) else a is b or (callable(a) and a == b)
