"""Sums of products: `einsum` and `convolve`."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from caspar.errors import ModelError, unknown_name
from caspar.ir.scalar.node import minimum, node_of
from caspar.model import booleans
from caspar.model.axis import UNIT, Axis, as_size
from caspar.model.complex import pairs
from caspar.model.complex.lifting import bilinear, linear
from caspar.model.expr import PICKING, Expr, Formula, asexpr, spelled
from caspar.model.reductions import Sum
from caspar.model.shaping import concatenate

MODES = ("full", "same", "valid")
#: The length taken for an axis that a parameter sets, in choosing the order of products.
ASSUMED_ROWS = 10_000
#: The most times that a convolution computes an entry of a formula again. Past it, the entries are stored.
RECOMPUTED = 8


class Factor(NamedTuple):
    """An operand, with a letter for each axis. The axes under `...` have numbers, counted from the last."""

    e: Any
    indices: list[str]


def einsum(*operands: Any, optimize: Any = None) -> Expr:
    """NumPy's. Factors are always contracted in pairs, the cheapest first."""
    subscripts, *given = operands if isinstance(operands[0], str) else _from_lists(operands)
    arrays = [pairs.asexpr(x) for x in given]
    factors, output = _parsed(subscripts, arrays)
    sizes = _sizes(factors, subscripts)

    def kept(*chosen: int) -> list[str]:
        others = {i for k, factor in enumerate(factors) if k not in chosen for i in factor.indices}
        own = dict.fromkeys(i for k in chosen for i in factors[k].indices)
        return [*(i for i in output if i in own), *(i for i in own if i in others and i not in output)]

    def cost(pair: tuple[int, int]) -> list[int]:
        both = {i for k in pair for i in factors[k].indices}
        return [math.prod(sizes[i] for i in indices) for indices in (both, kept(*pair))]

    factors = [_contracted([factor], kept(k)) for k, factor in enumerate(factors)]
    while len(factors) > 1:
        pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        product = _contracted([factors[k] for k in pair], kept(*pair))
        factors = [product, *(factor for k, factor in enumerate(factors) if k not in pair)]
    return pairs.spelled_as(booleans.like(factors[0].e, *arrays), "einsum", repr(subscripts), *arrays)


def _from_lists(operands: Sequence[Any]) -> list[Any]:
    """`einsum(a, [0, 1], b, [1, 2], [0, 2])`, in the usual form."""
    letters = dict[Any, str](enumerate(sorted(string.ascii_letters))) | {...: "..."}

    def word(indices: Sequence[Any]) -> str:
        return "".join(letters.get(i, "?") for i in indices)

    output = f"->{word(operands[-1])}" if len(operands) % 2 else ""
    return [",".join(map(word, operands[1::2])) + output, *operands[:-1:2]]


def _parsed(subscripts: str, arrays: Sequence[Any]) -> tuple[list[Factor], list[str]]:
    def wrong(fault: str) -> ModelError:
        return ModelError(f"einsum({subscripts!r}) of shapes {', '.join(str(x.shape) for x in arrays)}: {fault}")

    def indices(word: str, spare: int) -> list[str]:
        if not (found := re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", word)):
            raise wrong(f"{word!r} must be letters, with at most one '...'")
        return [*found[1], *map(str, range(spare if found[2] else 0, 0, -1)), *found[3]]

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(words := left.split(",")) != len(arrays):
        raise wrong("each operand needs its own subscripts")
    factors = [Factor(x, indices(word, x.ndim - len(word.replace("...", "")))) for x, word in zip(arrays, words)]
    if any(x.ndim != len(own) for x, own in factors):
        raise wrong("each axis needs one subscript")
    counts = Counter(i for factor in factors for i in factor.indices)
    spare, once = sum(map(str.isdigit, counts)), sorted(i for i in counts if counts[i] == 1 and i.isalpha())
    output = indices(right if arrow else "".join(["...", *once]), spare)
    if len(set(output)) < len(output) or not set(output) <= set(counts) or sum(map(str.isdigit, output)) < spare:
        raise wrong("the output may name each of the operands' subscripts once, and needs '...' if they use it")
    return factors, output


def _sizes(factors: Sequence[Factor], subscripts: str) -> dict[str, int]:
    lengths: dict[str, set[int]] = {}
    for e, indices in factors:
        for i, n in zip(indices, e.shape):
            lengths.setdefault(i, set()).update([] if n is None else [n])
            if len(lengths[i] - {1}) > 1 or e.axes[indices.index(i)].length != n or (not n and indices.count(i) > 1):
                shapes = ", ".join(str(factor.e.shape) for factor in factors)
                raise ModelError(f"einsum({subscripts!r}) of shapes {shapes}: axes with one subscript must match")
    return {i: max(found, default=ASSUMED_ROWS) for i, found in lengths.items()}


def _contracted(factors: Sequence[Factor], kept: list[str]) -> Factor:
    summed = list(dict.fromkeys(i for factor in factors for i in factor.indices if i not in kept))
    first, *others = (_arranged(e, indices, kept + summed) for e, indices in factors)
    product = math.prod(others, start=first)
    return Factor(Sum(product, tuple(range(len(kept), product.ndim))) if summed else product, kept)


@linear
def _arranged(e: Any, indices: list[str], order: list[str]) -> Expr:
    """With an axis for each index of `order`. An index that is repeated gives a diagonal."""
    e = asexpr(e)
    axes = tuple(e.axes[indices.index(i)] if i in indices else UNIT for i in order)
    return e if indices == order else Formula("view", [e], tuple((order.index(i), 0, 1) for i in indices), axes)


@bilinear
def convolve(a: Any, v: Any, mode: str = "full") -> Expr:
    """NumPy's: each entry is a sum over the shorter operand."""
    if mode not in MODES:
        raise unknown_name("mode", mode, MODES)
    given = [x if x.ndim else x[None] for x in map(asexpr, (a, v))]
    if any(x.ndim > 1 or x.shape == (0,) for x in given):
        raise ModelError(f"convolve needs two vectors that are not empty; got {given[0].shape} and {given[1].shape}")
    kernel, signal = sorted(given, key=lambda x: x.shape[0] or math.inf)
    m, n = (node_of(x.axes[0].size) for x in (kernel, signal))
    least = minimum(m, n)
    cut = {"full": 0 * least, "same": least - 1, "valid": 2 * (least - 1)}[mode]  # from both ends together
    start, count = cut // 2, m + n - 1 - cut
    if (kernel.shape[0] or math.inf) > RECOMPUTED:
        kernel, signal = _stored(kernel), _stored(signal)
    zeros = Formula("view", [asexpr(0)], (), (Axis(as_size(m - 1)),))
    padded = concatenate([zeros, signal, zeros])
    # Copies of a vector, laid end to end and cut into rows that are one longer, start one further on in each row.
    length = node_of(padded.axes[0].size)
    copies = Formula("view", [padded], ((1, 0, 1),), (Axis(as_size(length + 1)), Axis(as_size(length))))
    skewed = Formula("reshape", [copies], None, copies.axes[::-1])
    windows = Formula("view", [skewed], ((1, 0, 1), (0, as_size(start), 1)), (Axis(as_size(count)), Axis(as_size(m))))
    return spelled(booleans.like(Sum(windows * kernel[::-1], 1), *given), "convolve", *given, mode=repr(mode))


def _stored(e: Expr) -> Expr:
    source = e
    while source.op in PICKING:
        source = source.args[0]
    return Formula("buffer", [e], None, e.axes) if source.args else e
