"""The named arrays of a model: unknowns and parameters."""

from __future__ import annotations

import itertools
import operator
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.arrays import as_numpy
from caspar.copies import copied
from caspar.errors import ModelError, unknown_name
from caspar.ir.scalar.node import INT, leaf
from caspar.model.axis import SHORT, Axis, AxisKind, entries, flattened, shape_of
from caspar.model.expr import Array, Expr, Wrapper, asexpr, is_symbolic, real_array
from caspar.model.inspection import note
from caspar.model.places import here
from caspar.model.traversal import parts_of, replace
from caspar.model.vectorize import vmap

FLOAT64 = np.dtype(float)
#: Serials give the order of creation. They start apart in each process, so that they also tell an array's copies.
_serials, _unnamed = itertools.count(time.time_ns()), itertools.count()


class Manifold:
    """A set whose points are stored as `size` numbers and move in `dof` directions.

    `retract(x, delta)` is a formula for the point reached from x by the step delta, with `retract(x, 0) = x`.
    """

    def __init__(self, size: int, dof: int, retract: Callable[[Expr, Expr], Any]) -> None:
        if not 0 < dof <= size:
            raise ModelError(f"A manifold needs 0 < dof <= size; got size {size} and dof {dof}")
        self.size, self.dof, self.retract = size, dof, retract
        #: The shape of one point. A symbol may also hold it flat.
        self.shape: tuple[int, ...] = (size,)

    def project(self, value: np.ndarray, name: str) -> np.ndarray:
        """A start for the symbol `name`, put on the manifold if it is near. Subclasses know how; this leaves it."""
        return value

    def move(self, x: Expr, step: Expr) -> Expr:
        """`retract`, over any leading axes."""
        if x.ndim > 1:
            return vmap(self.move)(x, step)
        moved = asexpr(self.retract(x, step))
        if moved.shape != (self.size,):
            raise ModelError(f"retract must return {self.size} numbers; it returned shape {moved.shape}")
        return moved

    def nudge(self, x: Expr, step: Expr) -> Expr:
        """`move`, for derivatives at a step of zero. A subclass may give a cheaper formula, equal to second order."""
        return self.move(x, step)

    def traced(self) -> Retraction:
        """`retract` as a formula, which can be stored where a Python function cannot."""
        x, step = Parameter("x", self.size), Parameter("delta", self.dof)
        return self.retract if isinstance(self.retract, Retraction) else Retraction(x, step, self.move(x, step))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"retract": self.traced()} if type(self) is Manifold else {})


@dataclass(eq=False)
class Retraction:
    x: Expr
    step: Expr
    moved: Expr

    def __call__(self, x: Expr, step: Expr) -> Expr:
        return replace([self.moved], {self.x: x, self.step: step})[0]


class Named(Array):
    """An array that the user names and gives values to."""

    __slots__ = ("_value", "ndim", "serial", "shape")  # a solve reads them often
    per_call = True

    def __init__(self, name: str, shape: Any, value: Any) -> None:
        if not isinstance(name, str):
            raise ModelError(f"The first argument of {type(self).__name__} is its name; got {name!r}")
        if shape is None:
            shape = () if value is None else as_numpy(value, f"The value of {name!r}").shape
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        super().__init__(name, tuple(self._axis(name, sizes, k) for k in range(len(sizes))))
        self.shape, self.ndim = shape_of(self.axes), len(sizes)  # type: ignore[misc]
        self.serial, self.written = next(_serials), here()
        self._value: np.ndarray | None = None

    def _axis(self, name: str, sizes: tuple[Any, ...], k: int) -> Axis:
        if sizes[k] is None and k == 0:
            return Axis(leaf(INT, self, "size"))
        if not hasattr(sizes[k], "__index__") or sizes[k] < 0:
            raise ModelError(
                f"The shape of {name!r} must be whole numbers (the first may be None); got {sizes}. "
                "To give it a value, write value=..."
            )
        size = operator.index(sizes[k])
        return Axis(size) if k == 0 and len(sizes) > 1 else entries(size)

    def stands_for(self, other: Any) -> bool:
        """Whether the two are one array, or copies of one, as pickling makes."""
        return isinstance(other, Named) and other.serial == self.serial and other.name == self.name

    @property
    def value(self) -> Any:
        """A read-only array, or None. Assign to change it."""
        note(self)
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = None if value is None else self.checked(value)

    def checked(self, value: Any) -> np.ndarray:
        """A private copy of a value for this array, or an error. A single number fills it."""
        if type(value) is np.ndarray and value.shape == self.shape and value.dtype is FLOAT64:
            (array := copied(value)).setflags(write=False)
            return array
        array = real_array(value.numbers() if isinstance(value, Wrapper) else value, f"The value of {self.name!r}")
        if array.ndim == 0 and None not in self.shape:
            return np.broadcast_to(array, self.shape)
        if array.shape == (0,) and self.shape[:1] == (None,):
            return array.reshape(0, *self.shape[1:])
        if not self.fits(array.shape):
            raise ModelError(f"{self.name!r} has shape {self.shape}, but its value has shape {array.shape}")
        return array

    def fits(self, shape: tuple[int, ...]) -> bool:
        own = self.shape
        return shape == own or (len(shape) == len(own) and all(n in (None, got) for n, got in zip(own, shape)))


class Parameter(Named):
    """Data that can change between solves with no recompiling. A leading size of None lets the row count change."""

    __slots__ = ()

    def __init__(self, name: str, shape: Any = None, *, value: Any = None) -> None:
        super().__init__(name, shape, value)
        self.value = value


class Symbol(Named):
    """An array of unknowns. `value` is the start; `lower`, `upper` and `fixed` broadcast to the shape.

    Those three may hold parameters. With a leading size of None, each solve's start gives the number of rows.
    """

    __slots__ = ("fixed", "lower", "manifold", "upper")

    def __init__(
        self,
        name: str,
        shape: Any = None,
        *,
        value: Any = None,
        lower: Any = None,
        upper: Any = None,
        fixed: Any = None,
        manifold: Manifold | None = None,
    ) -> None:
        super().__init__(name, manifold.shape if manifold and shape is None and value is None else shape, value)
        self.manifold = manifold
        if manifold and self.shape[-self.point_ndim :] not in (manifold.shape, (manifold.size,)):
            whole = f"last axes of {manifold.shape} or " if len(manifold.shape) > 1 else ""
            raise ModelError(
                f"{name!r} needs {whole}a last axis of {manifold.size} for its manifold; got shape {self.shape}"
            )
        if manifold and len(manifold.shape) > 1 and manifold.size > SHORT:  # so that formulas on it loop, not unroll
            point = tuple(Axis(size, AxisKind.ROWS) if size > 1 else entries(1) for size in manifold.shape)
            self.axes = (*self.axes[: -self.point_ndim], *(point if self.point_ndim > 1 else [flattened(point)]))
        if manifold and (lower is not None or upper is not None):
            raise ModelError(f"{name!r} lies on a manifold, so it cannot have bounds")
        self.value = value
        self.lower, self.upper = self._bound(lower, "lower"), self._bound(upper, "upper")
        self.fixed = None if fixed is None else self._held(fixed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Symbol.__slots__ and hasattr(self, name):  # compiled solvers would not see the change
            raise ModelError(
                f"`{name}` of {self.name!r} is set when the Symbol is made. For bounds that change, pass Parameters"
            )
        super().__setattr__(name, value)

    @classmethod
    def vector(cls, name: str | int, n: int | None = None, **options: Any) -> Symbol:
        """n unknowns. `vector(n)` makes up a name."""
        if not isinstance(name, str):
            return cls(f"x{next(_unnamed)}", name, **options)
        return cls(name, n, **options)

    @classmethod
    def matrix(cls, name: str, rows: int, columns: int, **options: Any) -> Symbol:
        """A matrix of unknowns."""
        return cls(name, (rows, columns), **options)

    @property
    def point_ndim(self) -> int:
        """How many of the last axes hold one point of the manifold."""
        shape = self.manifold.shape if self.manifold else ()
        return len(shape) if self.shape[self.ndim - len(shape) :] == shape else 1

    @property
    def tangent_axes(self) -> tuple[Axis, ...]:
        return (*self.axes[: -self.point_ndim], entries(self.manifold.dof)) if self.manifold else self.axes

    def checked(self, value: Any) -> np.ndarray:
        array = Named.checked(self, value)
        return self.manifold.project(array, self.name) if self.manifold else array

    def _spread(self, array: np.ndarray, what: str) -> np.ndarray:
        shape = shape_of(self.tangent_axes)
        try:
            return np.broadcast_to(array, [1 if n is None else n for n in shape])
        except ValueError:
            advice = ". To give each row its own, pass a Parameter whose first size is None" * (None in shape)
            raise ModelError(
                f"`{what}` of {self.name!r} has shape {array.shape}, which does not fit {shape}{advice}"
            ) from None

    def _held(self, fixed: Any) -> Any:
        """A mask, or a formula of parameters."""
        if is_symbolic(fixed):
            return self._bound(fixed, "fixed")
        return self._spread(self.as_mask(real_array(fixed, f"`fixed` of {self.name!r}")), "fixed")

    def as_mask(self, fixed: Any) -> np.ndarray:
        if ((mask := np.not_equal(fixed, 0)) != fixed).any():
            raise ModelError(f"`fixed` of {self.name!r} must be booleans, one for each entry, not a list of indices")
        return mask

    def _bound(self, bound: Any, what: str) -> Expr | None:
        if bound is None:
            return None
        e = asexpr(bound)
        if any(isinstance(x, Symbol) for x in named([e])):
            raise ModelError(f"`{what}` of {self.name!r} may hold numbers and parameters, but no Symbol")
        if e.shape == self.shape[:1] == (None,):  # one for each row
            e = e[(..., *[None] * (len(self.tangent_axes) - 1))]
        self._spread(np.broadcast_to(False, [1 if n is None else n for n in e.shape]), what)
        return e


class Auxiliary(Symbol):
    """Unknowns that a constraint brings along. They come after the user's, who need neither list nor start them."""

    __slots__ = ()


class Offset(Array):
    """A step of zero, added to something in order to differentiate by it."""

    __slots__ = ()


def named(roots: Iterable[Expr]) -> list[Named]:
    """The symbols and parameters under some expressions, in order of creation."""
    return sorted((e for e in parts_of(roots) if isinstance(e, Named)), key=lambda e: e.serial)


def assign(given: Mapping[Any, Any] | None, known: Iterable[Named], what: str) -> dict[Named, np.ndarray]:
    """Checked values from a user's dictionary."""
    return {array: array.checked(value) for array, value in keyed(given, list(known), what)}


def keyed(given: Mapping[Any, Any] | None, known: Collection[Named], what: str) -> list[tuple[Named, Any]]:
    """The entries of a user's dictionary, whose keys are arrays or their names."""
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise ModelError(f"`{what}` must be a dictionary from symbols, parameters or their names to values")
    return [(find(key, known, what), value) for key, value in given.items()]


def find(key: Any, known: Collection[Named], what: str) -> Named:
    key = key.data if isinstance(key, Wrapper) else key
    for x in known if isinstance(key, Named) else ():
        if x is key:
            return x
    matches = [x for x in known if (x.name == key if isinstance(key, str) else x is key)]
    matches = matches or [x for x in known if x.stands_for(key)]
    if len(matches) > 1:
        raise ModelError(f"Several arrays are named {key!r}: use the object itself as the key in `{what}`")
    if not matches:
        raise unknown_name(f"key in `{what}`:", key, [x.name for x in known])
    return matches[0]


def in_terms_of(e: Expr, known: Collection[Named]) -> Expr:
    """e, with each array that is a copy of a known one replaced by that."""
    if e in known:
        return e
    return replace([e], {x: own for x in named([e]) if x not in known for own in known if own.stands_for(x)})[0]
