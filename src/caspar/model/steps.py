"""A step of all unknowns as one vector, whose entries are the columns of their Jacobians."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.model.axis import shape_of
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol

Columns = Mapping[Symbol, np.ndarray]


def columns_of(variables: Sequence[Symbol]) -> Columns:
    """Each variable's tangent, flat, one after another."""
    shapes: list[Any] = [shape_of(x.tangent_axes) for x in variables]
    starts = accumulate(map(math.prod, shapes), initial=0)
    return {x: start + np.arange(math.prod(shape)).reshape(shape) for x, start, shape in zip(variables, starts, shapes)}


def parts_by_symbol(step: Expr, columns: Columns) -> dict[Symbol, Expr]:
    return {x: step[own.flat[0] : own.flat[-1] + 1].reshape(own.shape) for x, own in columns.items() if own.size}


def moved_by(step: Expr, columns: Columns) -> dict[Expr, Expr]:
    """Each variable after its part of a small step."""
    return {x: x.manifold.nudge(x, own) if x.manifold else x + own for x, own in parts_by_symbol(step, columns).items()}


def name_of(column: int, columns: Columns) -> str:
    x, own = next((x, own) for x, own in columns.items() if own.size and own.flat[-1] >= column)
    return f"{x.name}{[int(i) for i in np.unravel_index(column - own.flat[0], own.shape)] or ''}"
