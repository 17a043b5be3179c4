"""A record of a function's elementwise operations, which costs about as much as one call of it on numbers.

Every fit calls its function anew, so nothing that it reads can be stale. Its numbers and arrays are kept apart from its
operations: calls that record the same operations share a solver, whatever their data and its length.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from caspar.model.expr import Expr

_REAL = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])
_ARRAY, _FLOAT64 = np.ndarray, np.dtype(float)
_POWERS = (operator.pow, np.power, np.float_power)
_ELEMENTWISE = frozenset([np.where, np.clip, np.sinc, np.real, np.imag, np.angle])


class NotElementwise(Exception):
    """The function does what a tape cannot record."""


class Tape:
    """A step is an operation and its arguments. The first steps are the unknowns.

    Of the arguments, k is a step, (k,) is an array, None is the next of the numbers, and text is an exponent.
    """

    __slots__ = ("_index", "arrays", "numbers", "steps", "updates")

    def __init__(self, count: int) -> None:
        self.steps: list[Any] = [None] * count
        #: The steps that changed an array in place.
        self.updates: list[int] = []
        self.numbers: list[float] = []
        #: They are copied as they are met, since the function may go on to change them.
        self.arrays: list[bytes] = []
        self._index: Any = None

    def record(self, op: Any, *operands: Any) -> Taped:
        step: list[Any] = [op]
        shape, steps, numbers = (), self.steps, []
        for x in operands:
            kind = type(x)
            if not (kind is Taped or (x.dtype is _FLOAT64 and x.ndim if kind is _ARRAY else kind in _REAL)):
                kind = type(x := self._converted(x))
            if kind is Taped:
                if x.tape is not self:
                    raise NotElementwise
                step.append(x.step)
            elif kind is _ARRAY:
                if (content := x.tobytes()) not in self.arrays:
                    self.arrays.append(content)
                step.append((self.arrays.index(content),))
            elif len(step) == 2 and op in _POWERS and abs(x) <= 16 and 2 * x % 1 == 0:  # these have quicker code
                step.append(str(float(x)))
                continue
            else:
                numbers.append(x)
                step.append(None)
                continue
            if x.shape != shape and x.shape:
                if shape:
                    raise NotElementwise
                shape = x.shape
        self.numbers += numbers
        steps.append(tuple(step))
        return Taped(self, len(steps) - 1, shape)

    def _converted(self, x: Any) -> Any:
        if type(x).__name__ == "Series":  # pandas would align columns whose labels differ
            self._index = x.index if self._index is None else self._index
            x = x.to_numpy() if isinstance(x.dtype, np.dtype) and x.index.equals(self._index) else None
        if not (type(x) is np.ndarray or isinstance(x, np.generic | complex | bool)):
            raise NotElementwise
        if (kind := (x := np.asarray(x)).dtype.kind) not in "fiubc":
            raise NotElementwise
        if kind == "c":
            return self.record(_complex, x.real, x.imag)
        return self.record(_truth, x.astype(float)) if kind == "b" else x.astype(float)[()]


def _complex(real: Any, imaginary: Any) -> Any:
    return real + 1j * imaginary


def _truth(x: Any) -> Any:
    return x != 0


def replay(steps: Sequence[Any], unknowns: Expr, numbers: Expr, arrays: Sequence[Expr]) -> list[Any]:
    """The formula of each step."""
    values, remaining = list[Any](unknowns), iter(numbers)

    def argument(x: Any) -> Any:
        if x is None:
            return next(remaining)
        return values[x] if type(x) is int else float(x) if type(x) is str else arrays[x[0]]

    for op, *arguments in steps[len(values) :]:
        values.append(op(*map(argument, arguments)))
    return values


def _unary(op: Any) -> Callable[..., Taped]:
    def unary(a: Taped) -> Taped:
        (steps := a.tape.steps).append((op, a.step))
        return Taped(a.tape, len(steps) - 1, a.shape)

    return unary


def _both(op: Any) -> tuple[Callable[..., Taped], Callable[..., Taped]]:
    """An operator and its reflection. The commonest operands take a short cut, as a small fit's time is mostly here."""

    def forward(a: Taped, b: Any) -> Taped:
        if type(b) is not Taped or b.tape is not a.tape or (a.shape and b.shape and a.shape != b.shape):
            return a.tape.record(op, a, b)
        (steps := a.tape.steps).append((op, a.step, b.step))
        return Taped(a.tape, len(steps) - 1, a.shape or b.shape)

    return forward, lambda b, a: b.tape.record(op, a, b)


def _in_place(op: Any) -> Callable[..., Taped]:
    """As in NumPy, an array changes under all of its names, such as a helper's caller has, and a number does not."""

    def update(a: Taped, b: Any) -> Taped:
        result = a.tape.record(op, a, b)
        if not a.shape:
            return result
        a.step = result.step
        a.tape.updates.append(a.step)
        return a

    return update


class Taped:
    """A number, or an array with an entry for each row, that depends on the unknowns."""

    __slots__ = ("shape", "step", "tape")
    __array_priority__, __pandas_priority__ = 1000, 10_000

    def __init__(self, tape: Tape, step: int, shape: tuple[int, ...]) -> None:
        self.tape, self.step, self.shape = tape, step, shape

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __pow__, __rpow__ = _both(operator.pow)
    __mod__, __rmod__ = _both(operator.mod)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __iadd__, __isub__, __imul__ = map(_in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ipow__ = map(_in_place, (operator.truediv, operator.pow))
    __lt__, __le__, __gt__, __ge__ = (_both(op)[0] for op in (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _both(operator.eq)[0], _both(operator.ne)[0]  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, abs, operator.invert))
    conj = conjugate = _unary(np.conjugate)
    real, imag = property(_unary(np.real)), property(_unary(np.imag))

    def ravel(self) -> Taped:
        return Taped(self.tape, self.step, (int(np.prod(self.shape)),)) if self.shape else self.__bool__()

    flatten = ravel

    def __bool__(self) -> NoReturn:
        raise NotElementwise

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Taped:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1:
            raise NotElementwise
        if options and (len(options) > 1 or options.get("out", [None])[0] is not operands[0]):  # all but `a += e`
            raise NotElementwise
        if options:
            self.tape.updates.append((result := self.tape.record(ufunc, *operands)).step)
            return result
        if len(operands) > 1:
            return self.tape.record(ufunc, *operands)
        (steps := self.tape.steps).append((ufunc, self.step))
        return Taped(self.tape, len(steps) - 1, self.shape)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Taped:
        if options or not (function in _ELEMENTWISE or function is np.ravel):
            raise NotElementwise
        return self.ravel() if function is np.ravel else self.tape.record(function, *operands)


class Unknowns(tuple[Taped, ...]):
    """The vector of unknowns, for a function that only takes it apart."""

    __slots__ = ()
    __array_ufunc__ = None
    shape, size = property(lambda self: (len(self),)), property(len)
    __add__ = __mul__ = __rmul__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = None  # type: ignore[assignment]

    def __array_function__(self, *call: Any) -> NoReturn:
        raise NotElementwise

    def __getitem__(self, key: Any) -> Any:
        entries = tuple.__getitem__(self, key)
        return Unknowns(entries) if type(key) is slice else entries
