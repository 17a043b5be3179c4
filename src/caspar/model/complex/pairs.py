"""`Complex`: a real and an imaginary part, which act together as an `Expr` does."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from caspar.arrays import unwrapped
from caspar.errors import NotReal, SymbolicValueError
from caspar.model import expr, labels, object_arrays, shaping
from caspar.model.axis import Axis
from caspar.model.complex import boxing
from caspar.model.expr import Array, Constant, Expr, Wrapper, apply, is_symbolic, real_array, spelled
from caspar.model.traversal import shallow_state

#: The deepest formula that is kept for printing, since pickle recurses through it.
SHOWN_DEPTH = 64
#: What needs only `axes`, or an operation that has a complex form.
_AS_EXPR = """shape ndim size dtype T reshape transpose ravel flatten sum mean prod cumsum max min dot __len__
    __setitem__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__
    __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __rmod__ __pow__ __rpow__ __matmul__ __rmatmul__ __neg__ __pos__
    __iadd__ __isub__ __imul__ __itruediv__ __ipow__
    __bool__ __float__ __int__ __contains__ __array_priority__ __pandas_priority__ __array_ufunc__ __array_function__"""


class Complex(Wrapper):
    """`re + 1j * im`. Each part broadcasts to the shape, and one that is known to vanish is the number 0.

    `shown` is the formula as the user wrote it. It has the right axes and prints well, and is never evaluated.
    """

    __slots__ = ("origin",)  # for `boxing`, and apart from what is pickled
    boolean = False

    def __init__(self, re: Any, im: Any, shown: Expr | None = None) -> None:
        self.re, self.im = (x + 0 if x.boolean else x for x in map(expr.asexpr, (re, im)))
        self.shown = self.re + Array("1j", ()) * self.im if shown is None else shown
        if self.shown.depth > SHOWN_DEPTH:
            self.shown = _leaf("...", self.axes, self.shown.labels)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.shown.axes

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise NotReal(
            "This expression is complex, and a real one is needed here. Take its .real, .imag, abs() or "
            "numpy.angle(); for a cost, least_squares(z) sums the squared moduli"
        )

    @cached_property
    def args(self) -> tuple[Expr, ...]:
        """Both parts, in the full shape."""
        return tuple(x if x.shape == self.shown.shape else shaping.spread(x, self.axes) for x in (self.re, self.im))

    @cached_property
    def real(self) -> Expr:
        return self._part(self.args[0], "real")

    @cached_property
    def imag(self) -> Expr:
        return self._part(self.args[1], "imag")

    def _part(self, e: Expr, name: str) -> Expr:
        return e if e.op != "apply" else spelled(e, name, self.shown)

    def conj(self) -> Complex:
        return Complex(self.re, self.im if is_zero(self.im) else -self.im).called("conj", self)

    def called(self, name: str, *args: Any) -> Complex:
        """The same value, which is to print as the call `name(*args)`."""
        return spelled_as(self, name, *args)

    def each(self, linear: Callable[[Expr], Expr]) -> Complex:
        """A real linear map of this, which is the map of each part."""
        re, im = (x if is_zero(x) else linear(whole) for x, whole in zip((self.re, self.im), self.args))
        return Complex(re, im, linear(self.shown))

    def jacobian(self, x: Any) -> Complex:
        """The derivative by a real x."""
        return Complex(*(part.jacobian(x) for part in self.args)).called("jacobian", self, expr.asexpr(x))

    grad = jacobian

    def hessian(self, x: Any) -> Complex:
        return Complex(*(part.hessian(x) for part in self.args)).called("hessian", self, expr.asexpr(x))

    def __getitem__(self, key: Any) -> Complex:
        return self.each(lambda x: x[key])

    def __iter__(self) -> Iterator[Complex]:
        return (self[k] for k in range(len(self.shown)))

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if object_arrays.in_sparse_product(sys._getframe(1)):
            return object_arrays.box(self)
        raise SymbolicValueError(boxing.ADVICE)

    def __repr__(self) -> str:
        return repr(self.shown)

    def _repr_latex_(self) -> str:
        return self.shown._repr_latex_()

    def __getstate__(self) -> dict[str, Any]:
        return shallow_state(vars(self), [self.re, self.im])


for _name in _AS_EXPR.split():
    setattr(Complex, _name, vars(Expr)[_name])


def asexpr(x: Any) -> Any:
    """An expression from a number, an array (copied) or a nested list of numbers and expressions, real or complex."""
    if isinstance(x, Complex):
        return x
    if isinstance(x, complex):
        return _number(x)
    x = list(x) if isinstance(x, Iterator) else x
    try:
        return expr.asexpr(x)
    except NotReal:
        pass
    if isinstance(x, list | tuple) and is_symbolic(x):
        return shaping.stack(x)
    array = unwrapped(x, "A formula's constant")
    if is_symbolic(array):
        return shaping.stack(array) if array.ndim else asexpr(array.item())
    array = array.astype(complex)
    if not array.ndim:
        return _number(array.item())
    parts = [Constant(real_array(part, "A formula's constant"), x) for part in (array.real, array.imag)]
    shown = _leaf(parts[0].variable or f"<complex array of shape {array.shape}>", parts[0].axes, labels.of(x))
    for part, name in zip(parts, ("real", "imag")):
        part.labels, part.variable = shown.labels, part.variable and f"{part.variable}.{name}"
    return Complex(parts[0] if array.real.any() else 0, parts[1] if array.imag.any() else 0, shown)


def as_complex(x: Any) -> Complex:
    x = asexpr(x)
    return x if isinstance(x, Complex) else Complex(x, 0, x)


def spelled_as(x: Any, name: str, *args: Any) -> Any:
    """As `spelled`, where the result and the arguments may be complex."""
    shown = [arg.shown if isinstance(arg, Complex) else arg for arg in args]
    return Complex(x.re, x.im, spelled(x.shown, name, *shown)) if isinstance(x, Complex) else spelled(x, name, *shown)


def is_zero(e: Expr) -> bool:
    return e.op == "number" and e.attr == 0


def _number(z: complex) -> Complex:
    return Complex(z.real, z.imag, Array(repr(complex(z.real + 0, z.imag)), ()))


def _leaf(name: str, axes: tuple[Axis, ...], own_labels: labels.Labels) -> Expr:
    leaf = Array(name, axes)
    leaf.labels = own_labels
    return leaf


def packed(x: Any) -> Expr:
    """A real expression as it is, and a complex one with its parts along a new last axis."""
    return shaping.stack(x.args, -1) if isinstance(x, Complex) else x


def unpacked(x: Any, value: Any) -> Any:
    """The value of x, from that of `packed(x)`."""
    if not isinstance(x, Complex):
        return value
    return value.copy().view(np.result_type(value.dtype, np.complex64))[..., 0][()]
