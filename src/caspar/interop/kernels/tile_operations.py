"""Loading, storing, adding up and multiplying tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import add, and_
from typing import Any

import numpy as np

from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.tiles import Index, Shape, Stored, Tile, TileKind, as_tile, entrywise
from caspar.interop.kernels.values import ArrayView, Record, Unsupported, Vector, describe, whole
from caspar.interop.kernels.vectors import each, need_array, shape_of
from caspar.ir.program.language import Local, barrier, serial, when
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import DTYPES, F32, INT, TRUE, Node, const, minimum, select
from caspar.linalg.dense.tiles import accumulate

#: The most rows and columns of a product that a thread adds up at once, in its registers.
REGISTERS = 8, 8
#: Where one thread has the whole tile: the rows and the terms that it takes in each pass along the columns.
PASS = 2, 4


def load(thread: Thread, array: Any, shape: Any, offset: Any = 0) -> Any:
    """What lies outside the array is zero."""
    if not thread.tiled:
        raise Unsupported("A kernel with tiles must be run by launch_tiled")
    lengths = tuple(thread.length(n, "The shape of a tile") for n in (shape if isinstance(shape, tuple) else [shape]))
    if min(lengths, default=0) < 1:
        raise Unsupported(f"A tile cannot have the shape {lengths}")
    if isinstance(array, Record):
        return array.each(lambda field: load(thread, field, lengths, offset), len(lengths))
    view = need_array(array)
    whole_axes = shape_of(thread, replace(view, shape=view.shape[len(lengths) :]))
    first, type = _corner(view, lengths + whole_axes, offset), F32 if view.half else view.buffer.type
    tile = Stored(thread, TileKind(lengths + whole_axes, type), thread.key(), is_variable=False)
    for place_of in _ways(view, first, tile.shape):
        with tile.layout.own() as (index, place):
            tile.own[place] = select((source := place_of(index)).valid, source.load(), 0)
    tile.publish()
    return tile


def store(thread: Thread, array: Any, tile: Any, offset: Any = 0) -> None:
    """What falls outside the array is left out. A number is a tile with one entry."""
    if isinstance(array, Record):
        for field, value in array.pairs(tile):
            store(thread, field, value, offset)
        return
    view, tile = need_array(array), as_tile(thread, tile)
    tile = tile if isinstance(tile, Tile) else as_tile(thread, (tile,))
    leading = (const(0),) * (len(view.shape) - len(tile.shape))
    first = _corner(view, (1,) * len(leading) + tile.shape, offset)
    tile = tile.kept()
    with thread.writing():
        for place_of in _ways(view, first, (1,) * len(leading) + tile.shape):
            with tile.layout.own() as (index, place):
                place_of(leading + index).store(tile.entry(index, place))


def _corner(view: ArrayView, shape: Shape, offset: Any) -> list[Node]:
    given = [whole(x, "An offset") for x in (offset if isinstance(offset, tuple) else [offset])]
    if len(shape) != len(view.shape) or len(given) > len(shape):
        raise Unsupported(f"{view.name!r} has {len(view.shape)} axes, fewer than the tile or its offset")
    return given + [const(0)] * (len(shape) - len(given))


def _ways(view: ArrayView, first: list[Node], shape: Shape) -> Iterator[Callable[[Index], ArrayView]]:
    """Two branches, each with where an entry lies: for a tile that is wholly inside, and with a test of each entry."""

    def is_inside(index: Iterable[Any]) -> Node:
        tests = ((start + i >= 0) & (start + i < length) for start, i, length in zip(first, index, view.shape))
        return reduce(and_, tests, view.valid)

    def place(tested: bool, index: Index) -> ArrayView:
        return replace(view.inside(*map(add, first, index)), valid=is_inside(index) if tested else TRUE)

    fits = ((start >= 0) & (start <= length - n) for start, n, length in zip(first, shape, view.shape))
    wholly = reduce(and_, fits, view.valid)
    with when(wholly):
        yield partial(place, False)
    with when(~wholly):
        yield partial(place, True)


def total(thread: Thread, tile: Any, axis: Any = None) -> Any:
    """Of all entries, a number. Of structs, the sum of each field."""
    if isinstance(tile, Record) and axis is None:
        return tile.each(lambda field: _over_leading(thread, _need_tile(field), tile.ndim), 0)
    tile = _need_tile(tile)
    rank = len(tile.shape)
    if axis is not None and not -rank <= (axis := thread.length(axis, "An axis")) < rank:
        raise Unsupported(f"A tile of shape {tile.shape} has no axis {axis}")
    if axis is None or rank == 1:
        return _over_leading(thread, tile, rank)
    axis, terms = axis % rank, tile.kept()

    def entry(index: Index, _: Node | None) -> Node:
        so_far = Local(max(terms.kind.type, INT))
        with serial(0, terms.shape[axis]) as k:
            so_far.set(so_far + terms.entry((*index[:axis], k, *index[axis:]), None))
        return so_far.node()

    return Tile(thread, tile.shape[:axis] + tile.shape[axis + 1 :], entry).kept()


def _over_leading(thread: Thread, tile: Tile, count: int) -> Any:
    rest, type = tile.shape[count:], max(tile.kind.type, INT)
    sums = [Local(type) for _ in range(math.prod(rest))]
    with tile.layout.own() as (index, place):
        value, which = tile.entry(index, place), flatten(index[count:], rest)
        for k, so_far in enumerate(sums):
            so_far.set(so_far + select(which.eq(k), value, 0))
    return Vector.of(each(lambda k: _over_block(thread, sums[k].node()), np.arange(len(sums)).reshape(rest)))


def _over_block(thread: Thread, value: Node) -> Node:
    """By halves, in an order that the size of the block alone sets."""
    if (left := thread.width) == 1:
        return value
    parts = thread.array(value.type, left, DTYPES[value.type], shared=True)
    barrier()
    parts[thread.lane] = value
    while left > 1:
        barrier()
        with when(thread.lane < left // 2):
            parts[thread.lane] = parts[thread.lane] + parts[thread.lane + (left + 1) // 2]
        left = (left + 1) // 2
    barrier()
    return parts[0]


def product(thread: Thread, a: Any, b: Any, start: Any = 0) -> Tile:
    """start + a @ b"""
    a, b = _need_tile(a).kept(), _need_tile(b).kept()
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise Unsupported(f"Tiles of shapes {a.shape} and {b.shape} do not fit a matrix product")
    shape = a.shape[0], b.shape[1]
    if (first := entrywise(thread, lambda x, _: x, start, Tile(thread, shape, lambda *_: const(0)))).shape != shape:
        raise Unsupported(f"A tile of shape {first.shape} cannot be added to a product of shape {shape}")
    type = max(a.kind.type, b.kind.type, first.kind.type, INT)
    result = Stored(thread, TileKind(shape, type), thread.key(), is_variable=False)
    with result.layout.own() as (index, place):
        result.own[place] = first.entry(index, place)
    (_add_in_registers if thread.width > 1 else _add_along_rows)(result, a, b)
    result.publish()
    return result


def _add_in_registers(result: Stored, a: Tile, b: Tile) -> None:
    """Each thread has a register tile of its own rows and columns."""
    layout, shape, type = result.layout, result.shape, result.kind.type
    height, width = (_greatest_divisor(n, most) for n, most in zip((layout.rows, layout.columns), REGISTERS))
    with serial(0, layout.rows // height) as band, serial(0, layout.columns // width) as panel:
        rows, columns = [band * height + i for i in range(height)], [panel * width + j for j in range(width)]
        sums = [[Local(type, result.own[i * layout.columns + j]) for j in columns] for i in rows]

        def lines(axis: int, own: list[Node]) -> list[Node]:
            """Padding repeats the last line, and nothing reads its sums."""
            found = (layout.line(axis, k) for k in own)
            return [line if inside is TRUE else minimum(line, shape[axis] - 1) for line, inside in found]

        accumulate(
            sums,
            0,
            a.shape[1],
            lambda k: [a.entry((i, k), None) for i in lines(0, rows)],
            lambda k: [b.entry((k, j), None) for j in lines(1, columns)],
        )
        for i, row in zip(rows, sums):
            for j, so_far in zip(columns, row):
                result.own[i * layout.columns + j] = so_far


def _add_along_rows(result: Stored, a: Tile, b: Tile) -> None:
    """The columns are the innermost loop, which a C compiler makes SIMD."""
    (m, n), depth = result.shape, a.shape[1]
    height, terms = (_greatest_divisor(count, most) for count, most in zip((m, depth), PASS))
    with serial(0, m // height) as band, serial(0, depth // terms) as part:
        rows, inner = [band * height + i for i in range(height)], [part * terms + k for k in range(terms)]
        left = [[a.entry((i, k), None) for k in inner] for i in rows]
        with serial(0, n) as j:
            right = [b.entry((k, j), None) for k in inner]
            for i, factors in zip(rows, left):
                result.own[i * n + j] = sum((x * y for x, y in zip(factors, right)), result.own[i * n + j])


def _greatest_divisor(n: int, most: int) -> int:
    return max(k for k in range(1, most + 1) if not n % k)


def _need_tile(x: Any) -> Tile:
    if not isinstance(x, Tile):
        raise Unsupported(f"A tile is needed here, not {describe(x)}")
    return x
