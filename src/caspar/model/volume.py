"""`Volume`: a sparse grid in three dimensions.

Cells lie in bricks of 4³. A stencil touches at most 2³ bricks, and one look-up in a perfect hash table (Lefebvre and
Hoppe, "Perfect spatial hashing", 2006) gives them all. So sampling has no loop, and is a formula like any other.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.model.elementwise import floor, where
from caspar.model.expr import Expr, Formula, asexpr, real_array, spelled
from caspar.model.interpolation import METHODS, catmull_rom
from caspar.model.lookup import blended
from caspar.model.symbols import Parameter

BRICK, REACH = 4, 2**31
#: A hash is a sum of products of 15-bit numbers and 30-bit fractions. It is exact in float64, so every target agrees.
DIGIT, FRACTION, MULTIPLIERS = 2**15, 2**30, 2**22
_CORNERS = np.array([*itertools.product((0, 1), repeat=3)])


class Volume:
    """`values` at the integer `cells`, of shape (n, 3), and `background` at all others. A value may be an array.

    `capacity` is the most cells that it may ever have, and by default n.
    """

    def __init__(self, cells: Any, values: Any, *, background: Any = 0, capacity: int | None = None) -> None:
        self._rest = real_array(values, "A volume's values").shape[1:]
        self._background = real_array(background, "A volume's background")
        if self._background.shape not in ((), self._rest):
            raise ModelError(f"The background has shape {self._background.shape}, and each value {self._rest}")
        if not np.isfinite(self._background).all():
            raise ModelError(
                "A volume's background must be finite, as it is blended with the cells beside it. "
                "For a distance field, take the greatest distance that it holds"
            )
        if capacity is not None and (not hasattr(capacity, "__index__") or capacity < 0):
            raise ModelError(f"A volume's capacity must be a whole number of cells; got {capacity!r}")
        self.capacity = len(np.atleast_1d(real_array(cells, "A volume's cells"))) if capacity is None else int(capacity)
        self._hash = Parameter("a volume's hash", 14)
        self._multipliers, self._slots = (
            Parameter("a volume's buckets", (None,)),
            Parameter("a volume's slots", (None, 11)),
        )
        self._values = Parameter("a volume's values", (None, *self._rest))
        self.rebuild(cells, values)

    def rebuild(self, cells: Any, values: Any) -> None:
        """Replace all cells. Kernels and solvers that sample it take the new ones, and compile nothing."""
        cells, values = self._checked(cells, values)
        bricks, brick_of = _unique_rows(cells // BRICK)
        places = (brick_of + 1) * BRICK**3 + (cells % BRICK) @ [BRICK**2, BRICK, 1]  # brick 0 is all background
        if len(np.unique(places)) < len(places):
            order = np.argsort(places, kind="stable")
            raise ModelError(f"The cell {cells[order[np.argmin(np.diff(places[order]))]].tolist()} is given twice")
        stored = np.full(((len(bricks) + 1) * BRICK**3, *self._rest), self._background)
        stored[places] = values

        keys, key_of = _unique_rows((bricks[:, None] - _CORNERS).reshape(-1, 3))
        factors, multipliers, size, slot_of = _perfect_hash(keys.astype(float))
        slots = np.zeros((size, 11))  # a key, and where each of its eight bricks starts
        slots[slot_of, :3] = keys
        slots[slot_of[key_of].reshape(-1, 8), np.arange(3, 11)] = np.arange(1, len(bricks) + 1)[:, None] * BRICK**3
        self._hash.value, self._multipliers.value = [*factors, len(multipliers), size], multipliers
        self._slots.value, self._values.value = slots, stored

    def _checked(self, cells: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
        cells, values = real_array(cells, "A volume's cells"), real_array(values, "A volume's values")
        if not cells.size and not values.size:
            cells, values = cells.reshape(0, 3), values.reshape(0, *self._rest)
        if cells.shape[1:] != (3,) or values.shape != (len(cells), *self._rest):
            wanted = ", ".join(map(str, ["n", *self._rest]))
            raise ModelError(
                f"A volume needs cells of shape (n, 3) and values of ({wanted}); got {cells.shape} and {values.shape}"
            )
        if not (sound := (cells == np.floor(cells)) & (abs(cells) < REACH - BRICK)).all():
            raise ModelError(
                f"A volume's cells must be whole numbers within ±2³¹; got {cells[~sound.all(1)][0].tolist()}"
            )
        if len(cells) > self.capacity:
            raise ModelError(
                f"{len(cells):,} cells pass the volume's capacity of {self.capacity:,}. Make one with more"
            )
        return cells.astype(np.int64), values

    def sample(self, point: Any, method: str = "linear") -> Expr:
        """The value at points of shape (..., 3), in units of cells. "cubic" is Catmull and Rom's spline."""
        point = asexpr(point)
        if method not in METHODS:
            raise unknown_name("method", method, METHODS)
        if point.shape[-1:] != (3,):
            raise ModelError(f"A volume is sampled at points with a last axis of 3; got shape {point.shape}")
        before, in_float64 = int(method == "cubic"), floor(1 / (self._hash[12] + 1))  # that is zero
        key, stencils = [], list[Any]()
        for axis, x in enumerate(point[..., k] for k in range(3)):
            first = where(abs(x) < REACH, floor(x), 2 * REACH) + in_float64 - before
            t = where(abs(x) >= REACH, 0, x - floor(x))
            key.append(floor(first / BRICK))
            offset, weights = first - BRICK * key[-1], catmull_rom(t) if before else [1 - t, t]
            stencils.append([(_place(offset, k, 2 - axis), weight) for k, weight in enumerate(weights)])
        h = [self._hash[k] for k in range(14)]
        bucket, fraction = _hashed(key, h[:12], h[12], floor)
        slot = _slot(fraction, _take(self._multipliers, bucket), h[13], floor)
        found = [_take(self._slots, slot, asexpr(k)) == key[k] for k in range(3)]
        is_found = found[0] & found[1] & found[2]

        def value(*places: tuple[Any, Any]) -> Expr:
            corner, cell = (asexpr(sum(parts)) for parts in zip(*places))
            return _take(self._values, where(is_found, _take(self._slots, slot, 3 + corner), 0) + cell)

        terms = [value(*(place for place, _ in corner)) for corner in itertools.product(*stencils)]
        return spelled(blended(terms, stencils, len(self._rest)), "Volume.sample", point)


def _place(offset: Expr, step: int, power: int) -> tuple[Any, Any]:
    """What one axis adds to the number of the brick among the eight, and to that of the cell within it."""
    if not step:
        return 0, offset * BRICK**power
    over = offset >= BRICK - step
    return where(over, 2**power, 0), offset * BRICK**power + where(
        over, (step - BRICK) * BRICK**power, step * BRICK**power
    )


def _take(table: Expr, *indices: Expr) -> Expr:
    """They are always in range."""
    return Formula("take", [table, *indices], (None,) * len(indices), (*indices[0].axes, *table.axes[len(indices) :]))


def _hashed(key: Any, factors: Any, buckets: Any, floor: Any) -> tuple[Any, Any]:
    """A bucket, and a fraction. Like `_slot`, it serves numbers and expressions."""
    digits = [digit for x in key for high in [floor(x / DIGIT)] for digit in (high, x - DIGIT * high)]
    first, second = (sum(digit * factors[at + k] for k, digit in enumerate(digits)) for at in (0, 6))
    return floor((first - floor(first)) * buckets), second - floor(second)


def _slot(fraction: Any, multiplier: Any, size: Any, floor: Any) -> Any:
    product = fraction * multiplier
    return floor((product - floor(product)) * size)


def _perfect_hash(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
    """The factors, each bucket's multiplier, the number of slots, and each key's. The fullest buckets choose first."""
    rng, buckets = np.random.default_rng(0), 1 << max(len(keys) // 2, 1).bit_length()
    size = 1 << (len(keys) * 5 // 4).bit_length()
    while True:
        factors = rng.integers(1, FRACTION, 12) / FRACTION
        bucket, fraction = _hashed(keys.T, factors, buckets, np.floor)
        bucket, multipliers, slots, taken = (
            bucket.astype(int),
            np.zeros(buckets),
            np.zeros(len(keys), int),
            np.zeros(size, bool),
        )
        fullness = np.bincount(bucket, minlength=buckets)[bucket]
        waiting = np.zeros(0, int)
        for count in np.unique(fullness)[::-1]:
            waiting = np.flatnonzero(fullness == count)
            for _ in range(300):
                multipliers[bucket[waiting]] = rng.integers(1, MULTIPLIERS, len(waiting))
                slots[waiting] = tried = _slot(fraction[waiting], multipliers[bucket[waiting]], size, np.floor).astype(
                    int
                )
                _, inverse, claims = np.unique(tried, return_inverse=True, return_counts=True)
                failed = np.isin(bucket[waiting], bucket[waiting[taken[tried] | (claims[inverse] > 1)]])
                taken[tried[~failed]] = True
                if not len(waiting := waiting[failed]):
                    break
            if len(waiting):
                break
        if not len(waiting):
            return factors, multipliers, size, slots


def _unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And the number of each row among them. It is many times quicker than `unique` along an axis."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    numbers = np.empty(len(rows), int)
    numbers[order] = is_new.cumsum() - 1
    return rows[order[is_new]], numbers
