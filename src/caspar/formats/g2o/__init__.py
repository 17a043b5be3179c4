"""Pose graphs with landmarks and priors, in g2o's format (Kümmerle, Grisetti, Strasdat, Konolige and Burgard, 2011)."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np

from caspar.api.problem import Problem
from caspar.api.result import Step
from caspar.compiler.lower.values import evaluator
from caspar.errors import FormatError, ModelError
from caspar.formats import figures
from caspar.formats.files import FileName, write_chunks
from caspar.formats.g2o.graph import Edges, Graph
from caspar.formats.g2o.landmarks import located
from caspar.formats.g2o.start import chordal, from_file
from caspar.formats.g2o.tags import BETWEEN, POINT, POSE, VERTICES, WEIGHTS
from caspar.model.elementwise import where
from caspar.model.expr import Expr
from caspar.model.losses import Graduated, Huber, SoftL1, least_squares
from caspar.model.shaping import stack
from caspar.model.symbols import Symbol
from caspar.model.vectorize import vmap

log = logging.getLogger("caspar")

STARTS = ("auto", "file", "chordal")
#: A cost is half a χ², so it has no unit. Two that differ by less than this are as good as each other.
NEGLIGIBLE = 1e-9
#: A scale that no residual reaches.
TRUSTED = 1e50


class G2o:
    """A pose graph: its `problem`, the unknown `poses` and `landmarks`, and the weighted `residuals` (m, dof) by tag.

    `start` says where the unknowns' values are from: "file" or "chordal".
    """

    def __init__(self, graph: Graph, lines: list[str], loss: Callable[[Any], Any] | None, weights: str) -> None:
        self._graph, self._lines, self.loss, self.weights, self.start = graph, lines, loss, weights, "file"
        self.ids, self.landmark_ids, self._held = graph.poses.ids, graph.landmarks.ids, graph.held()
        poses = from_file(graph)
        points = located(graph, poses, graph.landmarks.values, graph.landmarks.lines >= 0)
        self.poses = graph.group.symbol("poses", value=poses, fixed=self._held[0][:, None])
        self.landmarks = Symbol("landmarks", value=points, fixed=self._held[1][:, None])
        self.residuals = {tag: self._residuals(edges) for tag, edges in graph.edges.items() if len(edges.ends)}
        costs = [least_squares(own, self._loss_of(graph.edges[tag])) for tag, own in self.residuals.items()]
        self.problem = Problem(sum(costs[1:], costs[0]))

        tag, plain = next(iter(graph.edges.items()))  # between poses, with no offsets
        self.edges, self.measurements, self.roots = plain.ends, graph.group(plain.measured), plain.roots
        self.errors = self.residuals[tag] if tag in self.residuals else self._residuals(plain)

    def __str__(self) -> str:
        counts = [f"{len(self.ids):,} poses in {self.poses.dimension}-D"]
        counts += [f"{len(self.landmark_ids):,} landmarks"] * bool(len(self.landmark_ids))
        counts += [f"{sum(map(len, self.residuals.values())):,} edges"]
        return ", ".join(counts + ["from the chordal start"] * (self.start == "chordal"))

    def _loss_of(self, edges: Edges) -> Callable[[Any], Any] | None:
        """A graduated loss trusts the odometry, which joins each pose to the next."""
        if not isinstance(self.loss, Graduated) or edges.kind.joins != (POSE, POSE):
            return self.loss
        return Graduated(where(abs(np.diff(edges.ends)[:, 0]) == 1, TRUSTED, self.loss.scale))

    def _residuals(self, edges: Edges) -> Expr:
        group, kind = self._graph.group, edges.kind
        rows, columns = np.triu_indices(edges.roots.shape[1])

        def residual(triangle: Expr, measured: Any, *rest: Any) -> Expr:
            ends, offsets = rest[: len(kind.joins)], rest[len(kind.joins) :]
            e = kind.error(measured, *(pose @ offset for pose, offset in zip(ends, offsets)), *ends[len(offsets) :])
            e = WEIGHTS[self.weights](e) if kind.measures == POSE else e
            return stack([sum(triangle[k] * e[columns[k]] for k in np.flatnonzero(rows == i)) for i in range(len(e))])

        unknowns: dict[str, Any] = {POSE: self.poses, POINT: self.landmarks}
        ends = (unknowns[what][index] for what, index in zip(kind.joins, edges.ends.T))
        measured = group(edges.measured) if kind.measures == POSE else edges.measured
        return vmap(residual)(edges.roots[:, rows, columns], measured, *ends, *map(group, edges.offsets))

    @np.errstate(over="ignore", invalid="ignore")
    def _take_chordal_start(self, path: FileName, always: bool) -> None:
        """Landmarks move with the poses that see them."""
        poses = chordal(self._graph, self.poses.value, self._held[0])
        points = located(self._graph, poses, self.landmarks.value, self._held[1])
        cost = evaluator([self.problem.objective])
        (before,), (after,) = cost({}), cost({self.poses.data: poses, self.landmarks: points})
        if always or after < before - NEGLIGIBLE:
            self.start, self.poses.value, self.landmarks.value = "chordal", poses, points
            log.info("%s: taking the chordal start, whose cost is %.6g; the file's own has %.6g", path, after, before)

    def _values(self, result: Step) -> list[np.ndarray]:
        """The poses and the landmarks. Those are no part of the problem if no edge names any."""
        solved = {x.name: x.checked(result[x.name]) for x in self.problem.variables}
        return [solved["poses"], solved.get("landmarks", self.landmarks.value)]

    def write(self, path: FileName, result: Step) -> None:
        """The same lines, with the result's vertices. Those that the file lacked come first. Every bit reads back."""
        lines, added = list(self._lines), []
        for (what, vertices), values in zip(self._graph.vertices.items(), self._values(result)):
            tag = next(tag for tag in VERTICES if VERTICES[tag] == (self._graph.group, what))
            for number, line, value in zip(vertices.ids.tolist(), vertices.lines.tolist(), values.tolist()):
                record = f"{number} {' '.join(map(repr, value))}"
                if line < 0:
                    added.append(f"{tag} {record}")
                else:
                    old, mark, comment = lines[line].partition("#")
                    lines[line] = f"{old.split(None, 1)[0]} {record} {mark}{comment}".rstrip()
        write_chunks(path, (f"{line}\n" for line in chain(added, lines)))

    def plot(self, result: Step, path: FileName | None = None) -> Any:
        """The graph before and after."""
        states = [self.poses.value, self.landmarks.value], self._values(result)
        positions = [np.vstack([poses[:, : self.poses.dimension], points]) for poses, points in states]
        edges = np.concatenate([edges.ends for edges in self._graph.edges.values() if edges.kind is BETWEEN])
        return figures.graph(positions, len(self.ids), edges, path)


def read(
    path: FileName, chunks: Iterable[str], _: float, loss: Any = None, weights: str = "gtsam", start: str = "auto"
) -> G2o:
    lines = "".join(chunks).removesuffix("\n").split("\n")
    model = G2o(Graph(path, lines), lines, loss, weights)
    try:
        # Other losses expect false edges, which bend the chordal start, and they hardly tell two poor starts apart.
        if start == "chordal" or (start == "auto" and (loss is None or isinstance(loss, Huber | SoftL1))):
            model._take_chordal_start(path, always=start == "chordal")
    except (ModelError, np.linalg.LinAlgError):
        if start == "chordal":
            raise FormatError(path, None, "the chordal start overflows float64: change the file's units") from None
    return model
