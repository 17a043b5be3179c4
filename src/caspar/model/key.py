"""A digest of a problem's structure, which is the same in every process and for any data of the same shapes.

It says which constants are equal. It leaves out their values, the places in the source, and how formulas print.
The values that a compilation turned out to depend on are its *guards*, and have a digest of their own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.ir.scalar.node import Node
from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis
from caspar.model.bodies import Body
from caspar.model.constraints import Bound, Constraint, Formulation
from caspar.model.duplicates import EqualConstants
from caspar.model.expr import Array, Constant, Expr
from caspar.model.symbols import Manifold, Named, Parameter, Symbol
from caspar.model.traversal import walk
from caspar.threads import on_all_cores

_PLAIN = (type(None), bool, int, float, str)
#: An array is hashed in pieces of this size, which threads can share.
HASHED_BYTES = 1 << 20


class ModelKey:
    """`objects` lists the parts of the problem, in an order that equal digests share."""

    def __init__(
        self, problem: Formulation, settings: Any, places: bool = False, open_numbers: Container[Expr] = frozenset()
    ) -> None:
        """`settings` may hold formulas too. With `places`, it also matters where each operation was written.

        The values of the `open_numbers` are left out, as those of constants are.
        """
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._table: list[Any] = []
        self._open_axes: dict[int, int] = {}
        self._places, self._constants, self._open = places, EqualConstants(), open_numbers
        parts = problem.formulas, problem.variables, problem.constraints, problem.bounds, problem.sign, settings
        described = self._describe(parts)
        created = sorted((x for x in self.objects if isinstance(x, Named)), key=lambda x: x.serial)
        self._enter(problem, (described, self._describe(created)))
        self.digest = hashlib.sha256(repr(self._table).encode()).hexdigest()

    def guards(self, noted: Iterable[Sequence[Any]]) -> set[int]:
        """The numbers among `objects` of the arrays whose values matter, from what `inspected` has noted.

        An array that the compiler made has its numbers from others that it has read. If it was merged with one of the
        model's, that one's values matter. That two of the model's are equal is in the digest.
        """
        known = ([self._numbers[id(x)] for x in arrays if id(x) in self._numbers] for arrays in noted)
        return {own[0] for own in known if len(own) == 1}

    def digest_of(self, guards: Iterable[int]) -> str:
        return repr([(k, _digest(self.objects[k].value)) for k in sorted(guards)])

    def _open_axis(self, array: Named) -> int:
        """Tells arrays of one name apart."""
        return self._open_axes.setdefault(id(array), len(self._open_axes))

    def _enter(self, x: Any, description: Any) -> None:
        self._numbers[id(x)] = len(self.objects)
        self.objects.append(x)
        self._table.append(description)

    def _describe(self, x: Any) -> Any:
        """Plain values, in which a list of one number refers to an earlier object."""
        if type(x) in _PLAIN:
            return x
        if isinstance(x, tuple | list):
            return tuple(map(self._describe, x))
        if id(x) not in self._numbers:
            if isinstance(x, Expr):
                self._enter_formula(x)
            else:
                self._enter(x, self._describe(self._fields(x)))
        return [self._numbers[id(x)]]

    def _enter_formula(self, root: Expr) -> None:
        numbers = self._numbers
        for e in postorder([root], lambda e: () if id(e) in numbers else e.args):
            if id(e) not in numbers:
                own = None if e in self._open else self._describe(self._fields(e) if isinstance(e, Array) else e.attr)
                arguments, axes = [numbers[id(arg)] for arg in e.args], e.axes and self._describe(e.axes)
                self._enter(e, (type(e).__name__, e.op, own, arguments, axes, self._places and e.written))

    def _fields(self, x: Any) -> Any:
        match x:
            case Axis():
                return x.size, int(x.role), x.parts, x.factors
            case Symbol():
                return x.name, x.lower, x.upper, x.fixed if isinstance(x.fixed, Expr) else _digest(x.fixed), x.manifold
            case Constant():
                return x.integer, x.narrow, x.limit, None if (first := self._constants.first_like(x)) is x else first
            case Array():
                return x.name
            case Node():  # a size, which may be that of the array whose axis it is
                return x.op, x.args, (x.value.name, self._open_axis(x.value)) if isinstance(x.value, Named) else x.value
            case Constraint():
                return x.condition, x.gap
            case Bound():
                return x.constraint.condition, x.symbol, _digest(x.entries), x.limit, x.side
            case Manifold():
                return x.size, x.dof, x.shape, _traced(x)
            case Body():
                return x.kind, x.settings, x.bound, x.formals, x.result
            case Mapping():
                return sorted(x.items())
            case np.generic():
                return x.item()
            case str():  # perhaps the name of a custom operation
                return "".join(x), x.kernel.definition if hasattr(x, "kernel") else None
            case int():
                return int(x)
        raise TypeError(f"A key cannot describe {type(x).__name__}")


def _traced(manifold: Manifold) -> Any:
    """Its class, if that is ours. Otherwise its formulas, with their data, which each call of them makes anew."""
    kinds = type(manifold), getattr(manifold, "group", type(manifold))
    if kinds[0] is not Manifold and all(kind.__module__.startswith("caspar.model.") for kind in kinds):
        return [kind.__name__ for kind in kinds]
    x, step = Parameter("x", manifold.size), Parameter("step", manifold.dof)
    formulas = [manifold.move(x, step), manifold.nudge(x, step)]
    return formulas, [_digest(e.value) for e in walk(formulas) if isinstance(e, Constant)]


def _digest(array: np.ndarray | None) -> str | None:
    if array is None:
        return None
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    starts = range(0, len(content), HASHED_BYTES)

    def hashes(span: slice) -> bytes:
        return b"".join(hashlib.sha256(content[k : k + HASHED_BYTES].data).digest() for k in starts[span])

    return f"{array.shape}{b''.join(on_all_cores(hashes, len(starts), len(content))).hex()}"
