"""What each of g2o's tags means.

A vertex is an id and its numbers. An edge is the ids of its vertices, the ids of their sensors' offsets if the tag has
those, a measurement, and the upper triangle of its information Ω by rows, translation first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from caspar.model.elementwise import atan2, where
from caspar.model.expr import Expr
from caspar.model.geometry import SE2, SE3, SO2
from caspar.model.shaping import concatenate

PoseGroup = type[SE2] | type[SE3]
POSE, POINT, ANGLE = "pose", "landmark", "angle"


def _g2o_error(delta: SE2 | SE3) -> Expr:
    """The translation, then the angle or the quaternion's vector part, which is about half of it."""
    if isinstance(delta, SE2):
        return concatenate([delta.translation, delta.rotation.log()])
    q = delta.rotation.data
    return concatenate([delta.translation, where(q[3] < 0, -1, 1) * q[:3]])


#: The error that Ω weighs, from a pose that should be the identity.
WEIGHTS: dict[str, Callable[[Any], Expr]] = {"gtsam": lambda delta: delta.log(), "g2o": _g2o_error}


class Kind(NamedTuple):
    """A kind of edge. `error` takes the measurement and the vertices, and gives a vector, or a pose for `WEIGHTS`."""

    measures: str
    joins: tuple[str, ...]
    error: Callable[..., Any]


def _bearing_error(z: Expr, pose: SE2, point: Expr) -> Expr:
    seen = pose.inverse() @ point
    return SO2(z - atan2(seen[1], seen[0])).log()


BETWEEN = Kind(POSE, (POSE, POSE), lambda z, first, second: z.inverse() @ (first.inverse() @ second))
SIGHTING = Kind(POINT, (POSE, POINT), lambda z, pose, point: pose.inverse() @ point - z)
BEARING = Kind(ANGLE, (POSE, POINT), _bearing_error)
POSE_PRIOR = Kind(POSE, (POSE,), lambda z, pose: z.inverse() @ pose)
POSITION_PRIOR = Kind(POINT, (POSE,), lambda z, pose: pose.translation - z)
POINT_PRIOR = Kind(POINT, (POINT,), lambda z, point: point - z)


class EdgeTag(NamedTuple):
    group: PoseGroup
    kind: Kind
    offsets: int = 0  # how many ids of them a record has


#: The first tag of a kind is the one that is written for a vertex that the file lacks.
VERTICES: dict[str, tuple[PoseGroup, str]] = {
    "VERTEX_SE2": (SE2, POSE),
    "VERTEX_XY": (SE2, POINT),
    "VERTEX_SE3:QUAT": (SE3, POSE),
    "VERTEX_TRACKXYZ": (SE3, POINT),
    "VERTEX_XYZ": (SE3, POINT),
}
EDGES = {
    "EDGE_SE2": EdgeTag(SE2, BETWEEN),
    "EDGE_SE2_OFFSET": EdgeTag(SE2, BETWEEN, 2),
    "EDGE_SE2_XY": EdgeTag(SE2, SIGHTING),
    "EDGE_SE2_POINTXY_OFFSET": EdgeTag(SE2, SIGHTING, 1),
    "EDGE_BEARING_SE2_XY": EdgeTag(SE2, BEARING),
    "EDGE_PRIOR_SE2": EdgeTag(SE2, POSE_PRIOR),
    "EDGE_PRIOR_SE2_XY": EdgeTag(SE2, POSITION_PRIOR),
    "EDGE_PRIOR_XY": EdgeTag(SE2, POINT_PRIOR),
    "EDGE_SE3:QUAT": EdgeTag(SE3, BETWEEN),
    "EDGE_SE3_OFFSET": EdgeTag(SE3, BETWEEN, 2),
    "EDGE_SE3_TRACKXYZ": EdgeTag(SE3, SIGHTING, 1),
    "EDGE_SE3_PRIOR": EdgeTag(SE3, POSE_PRIOR, 1),
    "EDGE_SE3_XYZ_PRIOR": EdgeTag(SE3, POSITION_PRIOR, 1),
    "EDGE_POINTXYZ_PRIOR": EdgeTag(SE3, POINT_PRIOR),
}
#: A sensor's pose in the frame of the vertex that carries it.
OFFSETS: dict[PoseGroup, str] = {SE2: "PARAMS_SE2OFFSET", SE3: "PARAMS_SE3OFFSET"}
GROUPS = {tag: meaning[0] for tag, meaning in (VERTICES | EDGES).items()} | {tag: x for x, tag in OFFSETS.items()}
#: These hang on the vertex before them, and take no part in the cost.
SCANS = ("ROBOTLASER1", "ROBOTLASER2", "RAWLASER1", "RAWLASER2")
TORO = ("VERTEX2", "EDGE2", "VERTEX3", "EDGE3", "VERTEX", "EDGE", "EQUIV")


def sizes(group: PoseGroup, what: str) -> tuple[int, int]:
    """How many numbers a pose, a point or an angle is stored in, and how many its error has."""
    return {POSE: (group.size, group.dof), POINT: (group.dimension, group.dimension), ANGLE: (1, 1)}[what]
