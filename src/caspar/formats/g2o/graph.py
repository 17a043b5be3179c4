"""A file's records as a graph, checked against each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from caspar.errors import FormatError, warn
from caspar.formats.files import FileName
from caspar.formats.g2o.records import TagTable, tables
from caspar.formats.g2o.tags import EDGES, OFFSETS, POINT, POSE, POSITION_PRIOR, VERTICES, Kind, sizes
from caspar.model.geometry import SE3
from caspar.model.geometry.chordal import ROUNDING
from caspar.model.geometry.relaxation import anchored


class Vertices(NamedTuple):
    """The poses, or the landmarks."""

    ids: np.ndarray  # (n,), ascending
    values: np.ndarray  # (n, size), the identity or the origin where the file has no vertex
    lines: np.ndarray  # (n,), -1 there
    fixed: np.ndarray  # (n,), named by FIX


class Edges(NamedTuple):
    """Those of one tag."""

    kind: Kind
    ends: np.ndarray  # (m, 1 or 2), rows of the poses or of the landmarks, as `kind.joins` says
    offsets: list[np.ndarray]  # (m, size) for each of the first ends that has a sensor
    measured: np.ndarray  # (m, size)
    roots: np.ndarray  # (m, dof, dof), upper triangular R with RᵀR = Ω


class Graph:
    """Where poses and landmarks are numbered together, the poses come first."""

    def __init__(self, file: FileName, lines: list[str]) -> None:
        self.group, self._tables = tables(file, lines)
        if not any(
            len(self._tables[tag].ids) for tag in self._tables if tag in EDGES and POSE in EDGES[tag].kind.joins
        ):
            last = len("\n".join(lines).rstrip().split("\n"))
            raise FormatError(file, last, "the file has no edges to a pose: is it cut short?")
        _refuse_repeats([self._tables[OFFSETS[self.group]]], "offset {0} is repeated")
        self.vertices = {what: self._vertices(what) for what in (POSE, POINT)}
        self.poses, self.landmarks = self.vertices.values()
        self._check_ids()
        #: For each tag of the group, in the order of `EDGES`.
        self.edges = {tag: self._edges(tag) for tag in self._tables if tag in EDGES}

    def of_kind(self, *kinds: Kind) -> list[Edges]:
        return [edges for edges in self.edges.values() if edges.kind in kinds and len(edges.ends)]

    def numbered(self, edges: Edges) -> np.ndarray:
        """The ends, with poses and landmarks numbered together."""
        return edges.ends + [len(self.poses.ids) * (what == POINT) for what in edges.kind.joins]

    def pairs(self) -> np.ndarray:
        """The ends of all edges that have two, numbered together."""
        return np.concatenate([self.numbered(edges) for edges in self.edges.values() if len(edges.kind.joins) == 2])

    def held(self) -> list[np.ndarray]:
        """The poses and the landmarks that FIX names, and the first of each component with neither that nor a prior."""
        fixed = np.concatenate([self.poses.fixed, self.landmarks.fixed])
        placed = fixed.copy()
        for priors in (edges for edges in self.edges.values() if len(edges.kind.joins) == 1):
            placed[self.numbered(priors)[priors.roots.any(axis=(1, 2))]] = True
        return np.split(fixed | (anchored(placed, self.pairs()) & ~placed), [len(self.poses.ids)])

    def _mentions(self, what: str) -> Iterator[tuple[TagTable, int]]:
        """The columns that hold ids of poses, or of landmarks."""
        for tag, table in self._tables.items():
            named = EDGES[tag].kind.joins if tag in EDGES else VERTICES[tag][1:] if tag in VERTICES else ()
            yield from ((table, k) for k, each in enumerate(named) if each == what)

    def _check_ids(self) -> None:
        """GTSAM's files number poses and landmarks apart, so one of each may have the same id."""
        given = {what: vertices.ids[vertices.lines >= 0] for what, vertices in self.vertices.items()}
        for what, other in ((POSE, POINT), (POINT, POSE)):
            for table, k in self._mentions(what):
                wrong = np.isin(table.ids[:, k], np.setdiff1d(given[other], given[what]))
                table.refuse(wrong, f"this edge needs a {what}, and vertex {{{k}}} is a {other}")
        fixed = self._tables["FIX"]
        pose, landmark = (np.isin(fixed.ids[:, 0], vertices.ids) for vertices in self.vertices.values())
        fixed.refuse(~pose & ~landmark, "FIX names {0}, which is the id of no vertex")
        fixed.refuse(pose & landmark, "FIX names {0}, which is the id of a pose and of a landmark")

    def _vertices(self, what: str) -> Vertices:
        ids = np.unique(np.concatenate([table.ids[:, k] for table, k in self._mentions(what)]))
        blank = self.group.identity().value if what == POSE else np.zeros(self.group.dimension)
        values, lines = np.tile(blank, (len(ids), 1)), np.full(len(ids), -1)
        declared = [self._tables[tag] for tag in VERTICES if VERTICES[tag] == (self.group, what)]
        _refuse_repeats(declared, "vertex {0} is repeated")
        for table in declared:
            rows = np.searchsorted(ids, table.ids[:, 0])
            values[rows], lines[rows] = self._values(table, what), table.lines
        return Vertices(ids, values, lines, np.isin(ids, self._tables["FIX"].ids))

    def _values(self, table: TagTable, what: str) -> np.ndarray:
        """The pose, point or angle with which each record's numbers begin."""
        values = table.numbers[:, : sizes(self.group, what)[0]]
        if what == POSE and self.group is SE3:
            table.refuse(np.count_nonzero(values[:, 3:], axis=1) == 0, "the quaternion is zero")
            return SE3(values).value
        return values

    def _edges(self, tag: str) -> Edges:
        table, kind = self._tables[tag], EDGES[tag].kind
        ends = [np.searchsorted(self.vertices[what].ids, table.ids[:, k]) for k, what in enumerate(kind.joins)]
        offsets = [self._offsets(table, k) for k in range(len(ends), table.ids.shape[1])]
        if kind is POSITION_PRIOR and offsets and offsets.pop()[:, : self.group.dimension].any():
            warn(f"{table.file}: as in g2o, {tag} measures the position of the pose itself, and its offset is not used")
        size, dof = sizes(self.group, kind.measures)
        subject = "the edge from {0} to {1}" if ends[1:] else "the prior on {0}"
        roots = _roots(table, table.numbers[:, size:], dof, subject)
        return Edges(kind, np.column_stack(ends), offsets, self._values(table, kind.measures), roots)

    def _offsets(self, table: TagTable, column: int) -> np.ndarray:
        tag, wanted = OFFSETS[self.group], table.ids[:, column]
        ids = self._tables[tag].ids[:, 0]
        table.refuse(~np.isin(wanted, ids), f"this edge names offset {{{column}}}, and no {tag} has that id")
        order = ids.argsort()
        return self._values(self._tables[tag], POSE)[order[np.searchsorted(ids[order], wanted)]]


def _refuse_repeats(found: list[TagTable], cause: str) -> None:
    lines, ids = np.concatenate([x.lines for x in found]), np.concatenate([x.ids[:, 0] for x in found])
    order = lines.argsort()
    firsts = lines[order[np.unique(ids[order], return_index=True)[1]]]
    for table in found:
        table.refuse(~np.isin(table.lines, firsts), cause)


def _roots(table: TagTable, triangles: np.ndarray, dof: int, subject: str) -> np.ndarray:
    information = np.empty((len(triangles), dof, dof))
    rows, columns = np.triu_indices(dof)
    information[:, rows, columns] = information[:, columns, rows] = triangles
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(information, upper=True)
    # Some are not definite. With a unit diagonal, the verdict does not depend on the units of length.
    scale = np.sqrt(abs(information.diagonal(axis1=1, axis2=2)))[:, None]
    unused = scale == 0
    values, vectors = np.linalg.eigh(information / (scale + unused) / (scale + unused).mT)
    table.refuse(
        ~(values[:, 0] >= -ROUNDING),
        f"the information of {subject} is indefinite. It must be the upper triangle, row by row",
    )
    return np.linalg.qr(np.sqrt(values.clip(0))[:, :, None] * vectors.mT * scale).R
