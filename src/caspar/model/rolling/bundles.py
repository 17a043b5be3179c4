"""Many symbols or parameters of one shape as the rows of one array, so that a loop can step through them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from caspar.model.axis import Axis
from caspar.model.expr import Array, Expr
from caspar.model.symbols import Named

#: Fewer than this many of a kind are left as they were written.
FEWEST = 8


class Bundle(Array):
    """Its rows are the values of `members`."""

    __slots__ = ("manifold", "members")

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(f"{members[0].name} to {members[-1].name}", (Axis(len(members)), *members[0].axes))
        self.members, self.manifold = tuple(members), getattr(members[0], "manifold", None)


Homes: TypeAlias = dict[Expr, tuple[Bundle, int]]


def bundled(arrays: Iterable[Named]) -> Homes:
    """The bundle and the row of each array that is one of many."""
    kinds: dict[Any, list[Named]] = {}
    for x in arrays:
        if None not in x.shape:
            kinds.setdefault((type(x), x.shape, getattr(x, "manifold", None)), []).append(x)
    bundles = [Bundle(members) for members in kinds.values() if len(members) >= FEWEST]
    return {x: (bundle, row) for bundle in bundles for row, x in enumerate(bundle.members)}
