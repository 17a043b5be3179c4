"""Pose graphs in g2o's format (Kümmerle, Grisetti, Strasdat, Konolige and Burgard, 2011).

A vertex is an id and a pose. An edge is two ids i and j, a measurement Z of Xᵢ⁻¹ Xⱼ, and the upper triangle of its
information Ω by rows, translation first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Step
from caspar.compiler.lower.values import evaluate
from caspar.formats import figures
from caspar.formats.files import FileName, write_chunks
from caspar.formats.g2o.records import TAGS, PoseGroup, TagTable, tables
from caspar.formats.g2o.start import anchored, completed
from caspar.model.elementwise import where
from caspar.model.expr import Expr
from caspar.model.geometry import SE2, SE3
from caspar.model.losses import least_squares
from caspar.model.shaping import concatenate, stack
from caspar.model.vectorize import vmap

#: How far below zero rounding to five or six digits can put an eigenvalue of a matrix with a unit diagonal.
ROUNDING = 1e-4


def _g2o_error(delta: SE2 | SE3) -> Expr:
    """The translation, then the angle or the quaternion's vector part, which is about half of it."""
    if isinstance(delta, SE2):
        return concatenate([delta.translation, delta.rotation.log()])
    q = delta.rotation.data
    return concatenate([delta.translation, where(q[3] < 0, -1, 1) * q[:3]])


#: The error that Ω weighs, from Z⁻¹ Xᵢ⁻¹ Xⱼ.
WEIGHTS: dict[str, Callable[[Any], Expr]] = {"gtsam": lambda delta: delta.log(), "g2o": _g2o_error}


@dataclass(eq=False)
class G2o:
    """A pose graph: its `problem`, the weighted residuals `errors` (m, dof), and what they are made of."""

    poses: SE2 | SE3  # (n,) unknowns, in the order of `ids`
    ids: np.ndarray  # (n,), ascending
    edges: np.ndarray  # (m, 2), rows of `poses`
    measurements: SE2 | SE3  # (m,)
    roots: np.ndarray  # (m, dof, dof), upper triangular R with RᵀR = Ω
    loss: Callable[[Any], Any] | None
    weights: str
    _lines: list[str]
    _vertex_lines: np.ndarray  # (n,), -1 where the file has no vertex

    def __post_init__(self) -> None:
        rows, columns = np.triu_indices(self.poses.dof)

        def residual(first: Any, second: Any, measured: Any, triangle: Expr) -> Expr:
            e = WEIGHTS[self.weights](measured.inverse() @ (first.inverse() @ second))
            return stack([sum(triangle[k] * e[columns[k]] for k in np.flatnonzero(rows == i)) for i in range(len(e))])

        first, second = (self.poses[index] for index in self.edges.T)
        self.errors = vmap(residual)(first, second, self.measurements, self.roots[:, rows, columns])
        self.problem = Problem(least_squares(self.errors, self.loss))

    def __str__(self) -> str:
        return f"{len(self.ids):,} poses in {self.poses.dimension}-D, {len(self.edges):,} edges"

    def write(self, path: FileName, result: Step) -> None:
        """The same lines, with the result's poses. Vertices that the file lacked come first. Every bit reads back."""
        tag, lines, added = TAGS[type(self.poses)][0], list(self._lines), []
        symbol = self.problem.variables[0]
        poses = symbol.checked(result[symbol.name])
        for number, line, pose in zip(self.ids.tolist(), self._vertex_lines.tolist(), poses.tolist()):
            record = f"{tag} {number} {' '.join(map(repr, pose))}"
            if line < 0:
                added.append(record)
            else:
                _, mark, comment = lines[line].partition("#")
                lines[line] = f"{record} {mark}{comment}".rstrip()
        write_chunks(path, (f"{line}\n" for line in chain(added, lines)))

    def plot(self, result: Step, path: FileName | None = None) -> Any:
        """The graph before and after."""
        return figures.graph([evaluate(self.poses.translation), result[self.poses.translation]], self.edges, path)


def read(path: FileName, chunks: Iterable[str], max_bytes: float, loss: Any = None, weights: str = "gtsam") -> G2o:
    lines = "".join(chunks).removesuffix("\n").split("\n")
    group, vertices, edges, fixed = tables(path, lines)
    repeated = np.ones(len(vertices.ids), bool)
    repeated[np.unique(vertices.ids, return_index=True)[1]] = False
    vertices.refuse(repeated, "vertex {0} is repeated")
    ids = np.union1d(vertices.ids, edges.ids)
    fixed.refuse(~np.isin(fixed.ids[:, 0], ids), "FIX names {0}, which is the id of no vertex")

    pairs, given = np.searchsorted(ids, edges.ids), np.searchsorted(ids, vertices.ids[:, 0])
    start, vertex_lines = np.array(group.identity(len(ids)).value), np.full(len(ids), -1)
    start[given], vertex_lines[given] = _poses(group, vertices).value, vertices.lines
    measurements, roots = _poses(group, edges), _roots(group, edges)
    if len(given) < len(ids):
        start = completed(group, start, vertex_lines >= 0, pairs, measurements.value)
    poses = group.symbol("poses", value=start, fixed=anchored(np.isin(ids, fixed.ids), pairs)[:, None])
    return G2o(poses, ids, pairs, measurements, roots, loss, weights, lines, vertex_lines)


def _poses(group: PoseGroup, table: TagTable) -> SE2 | SE3:
    stored = table.numbers[:, : group.size]
    if group is SE3:
        table.refuse(np.count_nonzero(stored[:, 3:], axis=1) == 0, "the quaternion is zero")
    return group(stored)


def _roots(group: PoseGroup, edges: TagTable) -> np.ndarray:
    information = np.empty((len(edges.ids), group.dof, group.dof))
    rows, columns = np.triu_indices(group.dof)
    information[:, rows, columns] = information[:, columns, rows] = edges.numbers[:, group.size :]
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(information, upper=True)
    # Some are not definite. With a unit diagonal, the verdict does not depend on the units of length.
    scale = np.sqrt(abs(information.diagonal(axis1=1, axis2=2)))[:, None]
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(information / scale / scale.mT)
    edges.refuse(
        ~(values[:, 0] >= -ROUNDING),
        "the information of the edge from {0} to {1} is indefinite. It must be the upper triangle, row by row",
    )
    return np.linalg.qr(np.sqrt(values.clip(0))[:, :, None] * vectors.mT * scale).R
