"""Rotations of the plane and of space."""

from __future__ import annotations

import math
from typing import Any, Self

from caspar.model import elementwise
from caspar.model.elementwise import atan2, cos, sin, sqrt, where
from caspar.model.expr import Expr, apply
from caspar.model.geometry.coefficients import angle_ratio, half_angle
from caspar.model.geometry.group import Group
from caspar.model.geometry.matrices import rotation_matrix
from caspar.model.geometry.vectors import pack, perpendicular, scaled, squared_norm, unpack, unrolled
from caspar.model.products import cross
from caspar.model.shaping import stack


class Rotation(Group):
    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """The rotation with this matrix."""
        return cls._from_matrix(rotation_matrix(matrix, cls.dimension))

    @classmethod
    def _from_matrix(cls, m: Expr) -> Self:
        raise NotImplementedError

    @property
    def rotation(self) -> Self:
        return self

    def _matrix(self) -> Expr:
        axes = range(self.dimension)
        return stack([self._act(pack(*[int(i == k) for i in axes])) for k in axes], -1)


class SO2(Rotation):
    """A rotation of the plane, stored as [θ]. The stored angle counts whole turns; `log` takes them off."""

    size, dof, dimension = 1, 1, 2
    _identity = (0.0,)

    @property
    def angle(self) -> Expr:
        """The angle in [-π, π], without the last axis of `log`."""
        theta = self.data[..., 0]
        return theta - math.tau * elementwise.round(theta / math.tau)

    def _log(self) -> Expr:
        return pack(self.angle)

    def _inverse(self) -> Self:
        return self.like(-self.data)

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        return cls(tangent)

    @classmethod
    def _from_matrix(cls, m: Expr) -> Self:
        return cls(pack(atan2(m[..., 1, 0] - m[..., 0, 1], m[..., 0, 0] + m[..., 1, 1])))

    def _compose(self, other: Self) -> Self:
        return self.like(self.data + other.data)

    def _act(self, point: Expr) -> Expr:
        return cos(self.data) * point + sin(self.data) * perpendicular(point)


class SO3(Rotation):
    """A rotation of space, stored as the Hamilton quaternion [qx qy qz qw]. Its length and sign do not matter."""

    size, dof, dimension = 4, 3, 3
    _identity = (0.0, 0.0, 0.0, 1.0)
    _quaternion_at = slice(0, 4)

    @property
    def quaternion(self) -> Expr:
        """The stored quaternion, with length 1."""
        q = unrolled(self.data)
        return q / sqrt(squared_norm(q))[..., None]

    def _log(self) -> Expr:
        v, w = self._split()
        return scaled(angle_ratio(squared_norm(v), w), v)

    def _inverse(self) -> Self:
        v, w = self._split()
        return self._join(-v, w)

    def _split(self) -> tuple[Expr, Expr]:
        *v, w = unpack(self.data)
        return pack(*v), w

    @classmethod
    def _join(cls, v: Expr, w: Expr) -> Self:
        return cls(pack(*unpack(v), w))

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        sine, cosine = half_angle(squared_norm(tangent))
        return cls._join(scaled(sine, tangent), cosine)

    @classmethod
    def _from_matrix(cls, m: Expr) -> Self:
        # The rows of 4qqᵀ are linear in the matrix. That with the greatest diagonal entry is the most accurate.
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (unpack(m[..., k, :]) for k in range(3))
        rows = [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
        q, greatest = pack(*rows[3]), rows[3][3]
        for k in range(3):
            better = rows[k][k] > greatest
            q, greatest = where(better[..., None], pack(*rows[k]), q), where(better, rows[k][k], greatest)
        return cls(cls(q).quaternion)

    def _compose(self, other: Self) -> Self:
        (u, a), (v, b) = self._split(), other._split()
        return self._join(scaled(a, v) + scaled(b, u) + cross(u, v), a * b - (u * v).sum(-1))

    def _act(self, point: Expr) -> Expr:
        operands = *unpack(self.data), *unpack(point)
        return pack(*[apply(f"rotate{k}", *operands) for k in range(3)])
