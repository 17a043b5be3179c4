"""`Expr`: a lazy array. Building one computes nothing; it records an operation and works out the shape."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from caspar.arrays import as_floats, as_numpy, unwrapped
from caspar.errors import ModelError, NotReal, SymbolicValueError, user_frame
from caspar.model import labels
from caspar.model.axis import Axis, broadcast, shape_of
from caspar.model.inspection import note
from caspar.model.places import here
from caspar.model.updates import in_place

MAX_DEPTH = 1_000_000
CONDITIONS = frozenset(["lt", "le", "eq", "and", "or", "not"])
#: Operations whose entries are entries of their first argument.
PICKING = frozenset(["view", "reshape", "take", "map"])
AxisLike = int | tuple[int, ...] | None


def _method(name: str) -> Callable[..., Expr]:
    def method(*args: Any, **options: Any) -> Expr:
        return from_numpy.call_as(name, from_numpy.functions()[name], args, options)

    method.__name__, method.__doc__ = name, f"As `numpy.{name}`."
    return method


class Expr:
    """An array-valued formula, with NumPy's rules for shapes, indexing and arithmetic.

    `op` says how entries come from `args`, with the details in `attr`:

    number       a Python number
    array        stored entries: a symbol, a parameter or a constant
    count        the length `attr` of an axis
    row          the row number of a `vmap` over the axis `attr`
    apply        the scalar operation `attr`, elementwise with broadcasting
    view         for each axis of the argument, (the result's axis that steps along it or None, start, step)
    shift        args[0] moved along the axis attr[0] by attr[1] · args[1]; a view of it stays within range
    reshape      the same entries in row-major order
    take         args[0] with its leading axes indexed by the other arguments; `attr` says which need checking
    concatenate  the arguments joined along the axis `attr`
    reduce       (axes, "add" or "maximum", the most entries that may be unrolled)
    scan         (axis, "add" or "mul"): running sums or products
    segment_sum  the rows of args[0] added into the rows that args[1] names
    eliminate    the matrices after Gaussian elimination with no pivoting; with a number in `attr`, a pivot below it
                 counts as 1 less, and any other as 1 more
    substitute   args[0] after forward substitution with the unit lower triangles of args[1]
    pivot_rows   the order in which partial pivoting takes the matrices' rows; pivot_columns, complete pivoting
                 their columns
    solve        args[0]⁻¹ · args[1], for large matrices; likewise their inverse and cholesky, and their logdet, whose
                 `attr` is its `factorisations.Domain`
    iterate      the first rows, then those of args[-1], which reads the earlier rows as the `states` in `attr`
    implicit     `root`, `odeint` or `expm`, as the `Body` in `attr` says: of a start, any times, and its captures
    buffer       args[0], computed once and stored; with an `attr`, it is a term of `Proximal`
    map          the argument for each value of the row number `attr`
    derivative   the argument's slopes by the `Offset` in `attr`, along new trailing axes
    """

    __slots__ = (
        "__weakref__",
        "args",
        "attr",
        "axes",
        "boolean",
        "depth",
        "free",
        "labels",
        "op",
        "spelling",
        "written",
    )
    __array_priority__ = 1000

    def __init__(self, op: str, args: Sequence[Expr], attr: Any, axes: tuple[Axis, ...]) -> None:
        self.op, self.args, self.attr, self.axes = op, tuple(args), attr, axes
        #: The call that the user wrote, as (name, arguments, options), where printing `op` would not show it.
        self.spelling: tuple[str, tuple[Any, ...], dict[str, Any]] | None = None
        #: For an elementwise operation, a call or a named array: see `places.here`.
        self.written: tuple[str, int, bool] | None = None
        self.labels: labels.Labels = ()
        #: Whether the entries are true or false, as in an array of NumPy's type bool.
        self.boolean: bool
        if op == "apply":
            self.boolean = attr in CONDITIONS or (attr == "select" and all(arg.boolean for arg in args[1:]))
        elif op in PICKING:
            self.boolean = args[0].boolean
        else:
            self.boolean = all(arg.boolean for arg in args) if op == "concatenate" else type(attr) is bool
        free: tuple[Expr, ...] = ()
        depth = 0
        for arg in args:
            if arg.depth >= depth:
                depth = arg.depth + 1
            if arg.free and arg.free is not free:
                free = tuple(dict.fromkeys(free + arg.free)) if free else arg.free
        if depth > MAX_DEPTH:
            raise ModelError(f"An expression may be nested at most {MAX_DEPTH:,} deep")
        self.depth: int = depth
        #: The row numbers of the enclosing `vmap`s on which this depends.
        self.free: tuple[Expr, ...] = (
            (self,) if op == "row" else tuple(row for row in free if row is not attr) if op == "map" else free
        )

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of each axis; None where a parameter sets it at run time."""
        return shape_of(self.axes) if self.axes else ()

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        if None in self.shape:
            raise ModelError(f"An expression of shape {self.shape} has no size until its parameters are given")
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of `numpy.asarray(e)`."""
        return np.dtype(object)

    @property
    def T(self) -> Expr:
        return shaping.transpose(self)

    @property
    def real(self) -> Expr:
        """The real part. With `imag` and `conj()`, it lets one formula serve real and complex expressions."""
        return self

    @property
    def imag(self) -> Expr:
        return shaping.spread(asexpr(0), self.axes)

    def conj(self) -> Expr:
        return self

    def __len__(self) -> int:
        if not self.axes or self.shape[0] is None:
            raise SymbolicValueError(
                f"An expression of shape {self.shape} has no len(). To go over rows, use vmap; to join entries, stack"
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Expr]:
        return object_arrays.rows(self, sys._getframe(1))

    def __getitem__(self, key: Any) -> Expr:
        return indexing.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise SymbolicValueError("An expression cannot be changed in place. Use stack, concatenate or where")

    def reshape(self, *shape: Any, **options: Any) -> Expr:
        new = shape[0] if len(shape) == 1 else shape
        return from_numpy.call(np.reshape, (self, new), options) if options else shaping.reshape(self, new)

    def transpose(self, *axes: Any) -> Expr:
        if len(axes) == 2 and shaping.positions(axes, self.ndim) == (0, 1):
            raise ModelError("transpose(0, 1) keeps the axes in NumPy, and swaps them in PyTorch. To swap, write e.T")
        return shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    ravel = flatten = _method("ravel")
    sum, mean, prod, cumsum = _method("sum"), _method("mean"), _method("prod"), _method("cumsum")
    max, min, dot = _method("max"), _method("min"), _method("dot")

    def jacobian(self, x: Any) -> Expr:
        """The derivative of each entry by each entry of x, of shape `self.shape + x.shape`."""
        from caspar.model.calculus import derivative

        return derivative(self, x, 1)

    grad = jacobian

    def hessian(self, x: Any) -> Expr:
        """Second derivatives, of shape `self.shape + x.shape + x.shape`."""
        from caspar.model.calculus import derivative

        return derivative(self, x, 2)

    def __add__(self, other: Any) -> Expr:
        return booleans.total(apply("add", self, other)) if self.boolean else apply("add", self, other)

    def __radd__(self, other: Any) -> Expr:
        return booleans.total(apply("add", other, self)) if self.boolean else apply("add", other, self)

    def __sub__(self, other: Any) -> Expr:
        return booleans.difference(apply("sub", self, other)) if self.boolean else apply("sub", self, other)

    def __rsub__(self, other: Any) -> Expr:
        return booleans.difference(apply("sub", other, self)) if self.boolean else apply("sub", other, self)

    def __mul__(self, other: Any) -> Expr:
        return booleans.apply_like("mul", self, other) if self.boolean else apply("mul", self, other)

    def __rmul__(self, other: Any) -> Expr:
        return booleans.apply_like("mul", other, self) if self.boolean else apply("mul", other, self)

    def __truediv__(self, other: Any) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Any) -> Expr:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Expr:
        return apply("floordiv", other, self)

    def __mod__(self, other: Any) -> Expr:
        return apply("mod", self, other)

    def __rmod__(self, other: Any) -> Expr:
        return apply("mod", other, self)

    def __divmod__(self, other: Any) -> tuple[Expr, Expr]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Expr, Expr]:
        return apply("floordiv", other, self), apply("mod", other, self)

    def __pow__(self, other: Any) -> Expr:
        return apply("pow", self, other)

    def __rpow__(self, other: Any) -> Expr:
        return apply("pow", other, self)

    __iadd__, __isub__, __imul__ = map(in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ipow__ = map(in_place, (operator.truediv, operator.pow))

    def __matmul__(self, other: Any) -> Expr:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Expr:
        return products.matmul(other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return booleans.apply_like("abs", self)

    def __lt__(self, other: Any) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Any) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Any) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Any) -> Expr:
        condition = apply("le", other, self)
        at_least = AtLeast(condition.op, condition.args, condition.attr, condition.axes)
        at_least.written, at_least.labels = condition.written, condition.labels
        return at_least

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else apply("eq", self, other)

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else ~apply("eq", self, other)

    __hash__ = object.__hash__

    def __and__(self, other: Any) -> Expr:
        return booleans.logical("and", self, other)

    def __or__(self, other: Any) -> Expr:
        return booleans.logical("or", self, other)

    def __xor__(self, other: Any) -> Expr:
        return booleans.bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return booleans.logical("not", self)

    def __bool__(self) -> NoReturn:
        from_numpy.refuse_poly1d()
        raise SymbolicValueError(
            "A symbolic condition is neither true nor false yet. Use caspar.where(c, a, b) for `if`, caspar.maximum "
            "and caspar.minimum for max() and min(), & | ~ for `and`, `or` and `not`, and (a <= x) & (x <= b) for "
            "a <= x <= b. To compare an array or a column that holds expressions, use caspar.asexpr(a) <= b"
        )

    def __float__(self) -> NoReturn:
        raise SymbolicValueError(
            "A symbolic expression has no number yet. Use caspar.sin, caspar.exp, caspar.sqrt and so on in place of "
            "math's functions, caspar.stack to collect entries, and caspar.evaluate(e, values) for its value"
        )

    __int__ = __floor__ = __ceil__ = __trunc__ = __float__

    def __round__(self, digits: int | None = None) -> NoReturn:
        self.__float__()

    def __contains__(self, item: Any) -> NoReturn:
        self.__bool__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return object_arrays.entries(self, dtype, sys._getframe(1))

    @property
    def __pandas_priority__(self) -> int:
        """Above pandas's own, so that it leaves operators to the expression."""
        if (caller := sys._getframe(1).f_back) and caller.f_code.co_name == "_inplace_method":
            raise SymbolicValueError("pandas cannot store an expression in place. Write `a = a + e` for `a += e`")
        return 10_000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return from_numpy.call(ufunc if method == "__call__" else getattr(ufunc, method), args, options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        return from_numpy.call(function, args, options)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from caspar.model import from_torch

        return from_torch.call(function, args, kwargs or {})

    def __repr__(self) -> str:
        from caspar.model.printing import show

        return show(self)

    def _repr_latex_(self) -> str:
        from caspar.model.latex import latex

        return f"${latex(self)}$"


class Formula(Expr):
    """The result of an operation.

    Nothing is a bare `Expr`, and no kind that has instances derives from another. Python would turn `a >= b` into
    `b <= a` if b's class derived from a's, and that changes the sign of the constraint's multiplier.
    """

    __slots__ = ()


class AtLeast(Expr):
    """`a >= b`, held as `b <= a`. The sign of a constraint's multiplier depends on which way round it was written."""

    __slots__ = ()


class Array(Expr):
    """An expression whose entries are stored."""

    __slots__ = ("name",)
    per_call: ClassVar[bool] = False

    def __init__(self, name: str, axes: tuple[Axis, ...]) -> None:
        super().__init__("array", (), None, axes)
        self.name = name

    @property
    def integer(self) -> bool:
        return False


class Constant(Array):
    """A copy of the user's numbers. Its name says where they came from.

    If they are `narrow`, float32 holds them exactly. Indices have been checked to be below their `limit`.
    """

    __slots__ = ("_value", "limit", "narrow", "variable")

    def __init__(self, value: np.ndarray, original: Any = None, narrow: bool = False, limit: int | None = None) -> None:
        frame = user_frame()
        names = [] if original is None else [name for name, x in frame.f_locals.items() if x is original]
        called = f"{names[0]!r}" if names else f"of shape {value.shape}"
        super().__init__(
            f"the array {called} used at {frame.f_code.co_filename}:{frame.f_lineno}", tuple(map(Axis, value.shape))
        )
        self._value, self.variable = value, next(filter(str.isidentifier, names), None)
        self.narrow, self.limit = narrow, limit

    @property
    def integer(self) -> bool:
        return self._value.dtype.kind == "i"

    @property
    def value(self) -> np.ndarray:
        note(self)
        return self._value


class Wrapper:
    """Something that is stored as an expression, `data`, and can stand for it: an element of a group, for one."""

    data: Expr

    def like(self, data: Expr) -> Any:
        """The same kind of thing around other numbers."""
        raise NotImplementedError

    def numbers(self) -> np.ndarray:
        """The stored numbers, where they are known without evaluating a formula."""
        value = getattr(self.data, "value", None)
        if value is None:
            raise ModelError("A value must be numbers, not a formula: use caspar.evaluate(e) to get them")
        return value


def asexpr(x: Any) -> Expr:
    """A real expression from a number, an array (copied) or a nested list. Anything complex raises `NotReal`."""
    if isinstance(x, Expr):
        return x
    if isinstance(x, (int, float)):
        return Formula("number", (), x if type(x) is bool else float(x), ())
    if isinstance(x, Wrapper):
        return x.data
    if isinstance(x, Iterator):
        x = list(x)
    what = "A formula's constant"
    if isinstance(x, np.matrix):
        raise ModelError(
            "A numpy.matrix has its own rules for *, ** and shapes, and a formula has those of an array. "
            "Convert it with numpy.asarray(m), and write @ for the matrix product"
        )
    if isinstance(x, np.ndarray) and x.ndim:
        object_arrays.check_polynomial(sys._getframe(1))
    if not is_symbolic(x):
        numbers = as_numpy(x, what)
        value = real_array(numbers, what)
        e = Constant(value, x, np.can_cast(numbers.dtype, np.float32)) if value.ndim else asexpr(float(value))
        e = ~apply("eq", e, 0) if numbers.dtype == bool else e
    elif isinstance(x, list | tuple):
        return asexpr(shaping.stack(x))
    elif (objects := unwrapped(x, what)).ndim:
        e = asexpr(shaping.stack(objects))
    else:
        return asexpr(objects.item())
    e.labels = labels.of(x)
    return e


def is_symbolic(x: Any) -> bool:
    """Whether x is or holds an expression."""
    if isinstance(x, list | tuple):
        return any(map(is_symbolic, x))
    if isinstance(x, np.ndarray):
        return x.dtype == object and any(map(is_symbolic, np.asarray(x).flat))
    if isinstance(x, Expr | Wrapper):
        return True
    return hasattr(x, "to_numpy") and str(getattr(x, "dtype", "object")) == "object" and is_symbolic(x.to_numpy())


def real_array(x: Any, what: str) -> np.ndarray:
    """A read-only float64 copy."""
    value = as_floats(x, what)
    value.setflags(write=False)
    return value


def apply(op: str, *operands: Any) -> Expr:
    """A scalar operation of `caspar.ir.scalar.ops`, elementwise."""
    args = []
    axes: tuple[Axis, ...] = ()
    differ = False
    for x in operands:  # loops write millions of these, nearly all on scalars or on equal axes
        try:
            args.append(arg := x if type(x) is Formula else asexpr(x))
        except NotReal:
            break
        if arg.axes and arg.axes != axes:
            axes, differ = arg.axes, bool(axes)
    else:
        e = Formula("apply", args, op, broadcast(*[arg.axes for arg in args]) if differ else axes)
        e.written = here()
        if axes:
            for arg in args:
                if arg.labels:
                    e.labels = labels.merged(e.labels, arg.labels)
        return e
    from caspar.model.complex.arithmetic import apply_complex

    return apply_complex(op, *operands)


def spelled(e: Expr, name: str, /, *args: Any, **options: Any) -> Expr:
    """e, which is to print as the call `name(*args, **options)`."""
    call = Formula(e.op, e.args, e.attr, e.axes) if e.args else apply("add", e, 0)  # e itself may be in use
    call.spelling, call.written, call.labels = (name, args, options), here(), e.labels
    return call


# Last, since these need `Expr` while its methods need them only when called. Those that few models
# use are imported by the methods.
from caspar.model import booleans, from_numpy, indexing, methods, object_arrays, products, shaping  # noqa: E402, F401
