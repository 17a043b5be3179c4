"""What all the groups share: wrapping, leading axes, checks of what users give, and unknowns that stay on the group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from caspar.errors import ModelError, ModelIndexError, SymbolicValueError
from caspar.model.elementwise import sqrt, where
from caspar.model.expr import Constant, Expr, Wrapper, asexpr, is_symbolic, real_array, spelled
from caspar.model.geometry.vectors import pack, sized, squared_norm, unpack, unrolled, vector
from caspar.model.symbols import Manifold, Named, Symbol

#: A quaternion whose length is this near to 1 is as good as normalising it again would make it.
UNIT_LENGTH = 4 * np.finfo(np.float64).eps


class Group(Wrapper):
    """An element of a Lie group, or an array of them. `data` holds the stored numbers along its last axis."""

    size: ClassVar[int]  # of the stored numbers
    dof: ClassVar[int]  # of a tangent
    dimension: ClassVar[int]  # of a point
    _identity: ClassVar[tuple[float, ...]]
    _quaternion_at: ClassVar[slice | None] = None
    _scale_at: ClassVar[int | None] = None

    __array_ufunc__ = None  # NumPy must not take a group for a sequence of numbers

    def __init__(self, data: Any) -> None:
        """Wrap stored numbers: an array, whose quaternions are normalised, or an expression."""
        e = sized(asexpr(data), self.size, f"The stored numbers of {type(self).__name__}")
        if isinstance(e, Constant) and not is_symbolic(data):
            value = self._project(e.value, e.name)
            e = e if value is e.value else Constant(value, data)
        self.data = e

    @classmethod
    def identity(cls, shape: int | tuple[int, ...] = ()) -> Self:
        """The identity, or an array of them."""
        leading = shape if isinstance(shape, tuple) else (shape,)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in leading):
            raise ModelError(f"The shape of {cls.__name__}.identity must be whole numbers; got {shape!r}")
        return cls(np.tile(cls._identity, (*leading, 1)))

    @classmethod
    def symbol(cls, name: str, shape: Any = None, *, value: Any = None, fixed: Any = None) -> Self:
        """Unknowns that stay on the group, moving by x @ exp(δ). `fixed` broadcasts to the shape of δ.

        `shape` counts the elements, if `value` does not. With (None,), each solve's start counts them.
        """
        manifold = manifold_of(cls)  # type: ignore[arg-type]
        if shape is not None:
            shape = (*shape, cls.size) if isinstance(shape, Iterable) else (shape, cls.size)
            symbol = Symbol(name, shape, value=value, fixed=fixed, manifold=manifold)
            if value is None and None not in shape:
                symbol.value = np.broadcast_to(cls._identity, shape)
            return cls(symbol)
        value = cls._identity if value is None else value.numbers() if isinstance(value, Wrapper) else value
        shape = real_array(value, f"The value of {name!r}").shape
        if cls.size == 1 and not shape:
            shape = (1,)
        if shape[-1:] != (cls.size,):
            raise ModelError(
                f"The value of the {cls.__name__} {name!r} must have shape ({cls.size},) or (n, {cls.size}); "
                f"got {shape}"
            )
        return cls(Symbol(name, shape, value=value, fixed=fixed, manifold=manifold))

    @classmethod
    def exp(cls, tangent: Any) -> Self:
        """The group's exponential. A tangent lists translation, then rotation, then log-scale."""
        tangent = vector(tangent, cls.dof, f"A tangent of {cls.__name__}")
        return cls._exp(unrolled(tangent))._spelled(f"{cls.__name__}.exp", tangent)

    def log(self) -> Expr:
        """The tangent whose exponential this is, with the shortest angle."""
        return spelled(self._log(), f"{type(self).__name__}.log", self.data)

    def inverse(self) -> Self:
        """The element that undoes this one."""
        return self._inverse()._spelled(f"{type(self).__name__}.inverse", self.data)

    def matrix(self) -> Expr:
        """The matrix that acts on points: homogeneous, where there is a translation."""
        return spelled(self._matrix(), f"{type(self).__name__}.matrix", self.data)

    @overload
    def __matmul__(self, other: Self) -> Self: ...
    @overload
    def __matmul__(self, other: Expr | ArrayLike) -> Expr: ...
    def __matmul__(self, other: Any) -> Self | Expr:
        """The product with another element, which acts first, or the image of points along the last axis."""
        name = type(self).__name__
        if not isinstance(other, Group):
            point = vector(other, self.dimension, f"A point for {name}")
            return spelled(self._act(unrolled(point)), "matmul", self.data, point)
        if other.size != self.size:
            raise ModelError(f"Cannot compose {name} with {type(other).__name__}: convert one, as with from_parts")
        return self._compose(other)._spelled("matmul", self.data, other.data)  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The leading axes; () for one element."""
        return self.data.shape[:-1]

    @property
    def value(self) -> np.ndarray:
        """The stored numbers of a constant, parameter or symbol. Assign to change those of the last two."""
        return self.numbers()

    @value.setter
    def value(self, value: Any) -> None:
        if not isinstance(self.data, Named):
            raise ModelError("Only a whole symbol or parameter can be given a value")
        self.data.value = value

    def like(self, data: Expr) -> Self:
        return type(self)(data)

    def __len__(self) -> int:
        if not self.shape:
            raise SymbolicValueError(f"One {type(self).__name__} has no len(); its stored numbers are in .data")
        return len(self.data)

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        items = key if isinstance(key, tuple) else (key,)
        if not self.shape and any(item is not None and item is not Ellipsis for item in items):
            raise ModelIndexError(f"One {type(self).__name__} has no axis to index; its stored numbers are in .data")
        return self.like(self.data[(*items, slice(None))])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"

    def _spelled(self, name: str, *args: Expr) -> Self:
        """This element, just made, which is to print as the call that made it."""
        self.data = spelled(self.data, name, *args)
        return self

    # What each group defines, for arguments that have been checked.

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        raise NotImplementedError

    def _log(self) -> Expr:
        raise NotImplementedError

    def _inverse(self) -> Self:
        raise NotImplementedError

    def _matrix(self) -> Expr:
        raise NotImplementedError

    def _compose(self, other: Self) -> Self:
        raise NotImplementedError

    def _act(self, point: Expr) -> Expr:
        raise NotImplementedError

    @classmethod
    def _project(cls, value: np.ndarray, what: str) -> np.ndarray:
        """Stored numbers with unit quaternions; the same array if they already are."""
        if cls._scale_at is not None:
            require_positive(value[..., cls._scale_at], "scale", what)
        if cls._quaternion_at is None:
            return value
        length = np.hypot.reduce(value[..., cls._quaternion_at], axis=-1)
        if abs(length - 1).max(initial=0) <= UNIT_LENGTH:
            return value
        require_positive(length, "quaternion's length", what)
        unit = abs(length - 1) <= UNIT_LENGTH
        value = value.copy()
        value[..., cls._quaternion_at] /= np.where(unit, 1, length)[..., None]
        value.flags.writeable = False
        return value


class GroupManifold(Manifold):
    """A group as the home of a symbol."""

    def __init__(self, group: type[Group]) -> None:
        super().__init__(group.size, group.dof, self._retract)
        self.group = group

    def project(self, value: np.ndarray, name: str) -> np.ndarray:
        return self.group._project(value, repr(name))

    def _retract(self, x: Expr, step: Expr) -> Expr:
        moved, at = (self.group(x) @ self.group.exp(step)).data, self.group._quaternion_at
        if at is None:
            return moved
        # Normalise against drift, but not for a step of zero: fixed unknowns keep their bits, and derivatives, which
        # are taken there, need no square root.
        entries = unpack(moved)
        length = where(squared_norm(unrolled(step)) > 0, sqrt(squared_norm(pack(*entries[at]))), 1)
        entries[at] = [entry / length for entry in entries[at]]
        return pack(*entries)


#: One for each group, so that all its symbols share one copy of the generated code that moves them.
manifold_of = cache(GroupManifold)


def require_positive(numbers: np.ndarray, kind: str, what: str) -> None:
    bad = ~((numbers > 0) & np.isfinite(numbers))
    if bad.any():
        raise ModelError(f"A {kind} must be positive and finite; got {numbers[bad][0]} in {place(bad, what)}")


def place(bad: np.ndarray, what: str) -> str:
    """Where the first true entry of `bad` is, for a message."""
    return f"row {', '.join(map(str, np.argwhere(bad)[0]))} of {what}" if bad.ndim else what
