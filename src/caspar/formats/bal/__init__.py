"""Bundle Adjustment in the Large (Agarwal, Snavely, Seitz and Szeliski, 2010).

A file is numbers in any line layout: the counts of cameras, points and observations; for each observation a camera's
index, a point's index and a pixel; nine numbers for each camera; three for each point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Step
from caspar.compiler.lower.values import evaluate
from caspar.errors import FormatError
from caspar.formats import figures
from caspar.formats.files import FileName, write_chunks
from caspar.formats.numbers import Numbers
from caspar.model.expr import Expr
from caspar.model.geometry import SO3
from caspar.model.losses import least_squares
from caspar.model.symbols import Symbol
from caspar.model.vectorize import vmap

MOST_ROWS = 2**31 - 1
LINES_AT_ONCE = 2**15


def reprojection(camera: Expr, point: Expr, pixel: Expr) -> Expr:
    """A camera is a rotation vector, a translation, a focal length and two radial coefficients. It looks along -z."""
    local = SO3.exp(camera[:3]) @ point + camera[3:6]
    p = -local[:2] / local[2]
    n = p @ p
    return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel


@dataclass(eq=False)
class Bal:
    """A bundle adjustment: its `problem`, the expression `errors` (n, 2), and what they are made of."""

    cameras: Symbol  # (c, 9)
    points: Symbol  # (p, 3)
    camera_index: np.ndarray  # (n,)
    point_index: np.ndarray  # (n,)
    pixels: np.ndarray  # (n, 2)
    loss: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        self.errors = vmap(reprojection)(self.cameras[self.camera_index], self.points[self.point_index], self.pixels)
        self.problem = Problem(least_squares(self.errors, self.loss))

    def __str__(self) -> str:
        return f"{len(self.cameras):,} cameras, {len(self.points):,} points, {len(self.pixels):,} observations"

    def write(self, path: FileName, result: Step) -> None:
        """The same observations in the same order, with the result's cameras and points. Every bit reads back."""
        cameras, points = (x.checked(result[x.name]) for x in (self.cameras, self.points))
        text = chain(
            [f"{len(cameras)} {len(points)} {len(self.pixels)}\n"],
            _lines(self.camera_index, self.point_index, *self.pixels.T),
            _lines(cameras.ravel()),
            _lines(points.ravel()),
        )
        write_chunks(path, text)

    def plot(self, result: Step, path: FileName | None = None) -> Any:
        """The points, the cameras and the errors, before and after."""
        centre = vmap(lambda camera: -(SO3.exp(-camera[:3]) @ camera[3:6]))(self.cameras)
        points, centres, errors = ([evaluate(e), result[e]] for e in (self.points, centre, self.errors))
        return figures.scene(points, centres, errors, path)


def _lines(*columns: np.ndarray) -> Iterator[str]:
    for start in range(0, len(columns[0]), LINES_AT_ONCE):
        words = [map(repr, column[start : start + LINES_AT_ONCE].tolist()) for column in columns]
        yield "\n".join(map(" ".join, zip(*words))) + "\n"


def read(path: FileName, chunks: Iterable[str], max_bytes: float, loss: Any = None) -> Bal:
    numbers = Numbers(path, chunks)
    if numbers.at_end():
        raise FormatError(path, 1, "the file is empty")
    c, p, n = (_count(numbers, what) for what in ("cameras", "points", "observations"))
    observations = _observations(numbers, n, {"camera": c, "point": p})
    cameras, points = _symbol(numbers, "cameras", c, 9), _symbol(numbers, "points", p, 3)
    if not numbers.at_end():
        next(numbers.take(1, "the rest"))
        raise numbers.refusal(0, f"is more than the header's {c:,} cameras, {p:,} points and {n:,} observations need")
    return Bal(cameras, points, *observations, loss)


def _count(numbers: Numbers, what: str) -> int:
    _, (count,) = next(numbers.take(1, f"the count of {what}"))
    if count > MOST_ROWS:
        raise numbers.refusal(0, f"{what} are more than the limit of {MOST_ROWS:,}")
    if count < 1 or count % 1:
        raise numbers.refusal(0, f"is no count of {what}: a BAL file starts with three positive whole numbers")
    return int(count)


def _observations(numbers: Numbers, count: int, sizes: dict[str, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cameras, points, pixels = bytearray(), bytearray(), bytearray()  # these grow in place, as the data arrives
    names, limits = list(sizes), np.array(list(sizes.values()))
    for before, piece in numbers.take(4 * count, f"{count:,} observations"):
        column = np.arange(before, before + len(piece)) & 3
        is_index = column < 2
        bad = is_index & ((piece < 0) | (piece >= limits[column & 1]) | (piece != np.floor(piece)))
        if bad.any():
            place = int(bad.argmax())
            name, row = names[column[place]], (before + place) // 4 + 1
            where = f"in observation {row:,} of the header's {count:,}"
            raise numbers.refusal(place, f"is not a {name} index from 0 to {sizes[name] - 1}, {where}")
        cameras += piece[column == 0].astype(np.int32).data
        points += piece[column == 1].astype(np.int32).data
        pixels += piece[~is_index].data
    return np.frombuffer(cameras, np.int32), np.frombuffer(points, np.int32), np.frombuffer(pixels).reshape(count, 2)


def _symbol(numbers: Numbers, name: str, rows: int, width: int) -> Symbol:
    pieces = [piece for _, piece in numbers.take(rows * width, f"{rows:,} {name}")]
    return Symbol(name, value=np.concatenate(pieces).reshape(rows, width))
