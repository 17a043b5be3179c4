"""Rigid motions and similarities: p → s·R·p + t, stored as t, then R, then s."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

from caspar.model import elementwise
from caspar.model.expr import Expr, asexpr, is_symbolic, real_array, spelled
from caspar.model.geometry import coefficients
from caspar.model.geometry.group import Group, require_positive
from caspar.model.geometry.matrices import pose_matrix
from caspar.model.geometry.rotations import SO2, SO3, Rotation
from caspar.model.geometry.vectors import pack, perpendicular, scaled, squared_norm, unpack, vector
from caspar.model.products import cross
from caspar.model.shaping import stack

R = TypeVar("R", bound=Rotation)
ONE = asexpr(1)


class Pose(Group, Generic[R]):
    _rotations: ClassVar[Any]  # the class R
    _inverts: Self | None = None  # the pose of which this was made as the inverse

    @classmethod
    def from_parts(cls, rotation: Any, translation: Any) -> Self:
        """The pose that turns, then translates. `rotation` is an element of its group, or stored numbers."""
        return cls._checked(rotation, translation, ONE)

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """The pose with this homogeneous matrix, whose last row may be left out."""
        n, scales = cls.dimension, cls._scale_at is not None
        m = pose_matrix(matrix, n, scales)
        block = m[..., :n, :n]
        scale = elementwise.sqrt((block * block).sum((-2, -1)) / n) if scales else ONE
        return cls._join(m[..., :n, n], cls._rotations._from_matrix(block / scale[..., None, None]), scale)

    @property
    def translation(self) -> Expr:
        """t, along the last axis."""
        return spelled(pack(*unpack(self.data)[: self.dimension]), "translation", self.data)

    @property
    def rotation(self) -> R:
        """R, as an element of its group."""
        stored = pack(*unpack(self.data)[self.dimension : self._scale_at])
        return self._rotations(spelled(stored, "rotation", self.data))

    @property
    def _scale(self) -> Expr:
        return ONE if self._scale_at is None else self.data[..., self._scale_at]

    def _inverse(self) -> Self:
        rotation, scale = self.rotation.inverse(), 1 / self._scale
        inverse = self._join(-scaled(scale, rotation._act(self.translation)), rotation, scale)
        inverse._inverts = self
        return inverse

    def _matrix(self) -> Expr:
        block = self._scale[..., None, None] * self.rotation.matrix()
        columns = [pack(*unpack(column), 0) for column in unpack(block)]
        return stack([*columns, pack(*unpack(self.translation), 1)], -1)

    @classmethod
    def _checked(cls, rotation: Any, translation: Any, scale: Expr) -> Self:
        translation = vector(translation, cls.dimension, f"The translation of {cls.__name__}")
        return cls._join(translation, cls._rotations(rotation), scale)

    @classmethod
    def _join(cls, translation: Expr, rotation: Rotation, scale: Expr = ONE) -> Self:
        return cls(pack(*[*unpack(translation), *unpack(rotation.data), scale][: cls.size]))

    def _compose(self, other: Self) -> Self:
        rotation = self.rotation._compose(other.rotation)
        return self._join(self._act(other.translation), rotation, self._scale * other._scale)

    def _act(self, point: Expr) -> Expr:
        if self._inverts is not None:  # subtract first: one rotation for two, and no digits lost far from the origin
            return scaled(self._scale, self.rotation._act(point - self._inverts.translation))
        return scaled(self._scale, self.rotation._act(point)) + self.translation


class SE2(Pose[SO2]):
    """A rigid motion of the plane, stored as [x y θ]."""

    size, dof, dimension = 3, 3, 2
    _identity = (0.0, 0.0, 0.0)
    _rotations = SO2

    def _log(self) -> Expr:
        t, theta = self.translation, self.rotation.angle
        sine, cosine = coefficients.half_angle(theta * theta)
        return pack(*unpack((scaled(cosine / sine, t) - scaled(theta, perpendicular(t))) / 2), theta)

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        x, y, theta = unpack(tangent)
        u, (sine, cosine) = pack(x, y), coefficients.half_angle(theta * theta)
        # The chord of an arc: u turned by θ/2, and shortened by sin(θ/2)/(θ/2).
        chord = scaled(2 * sine, scaled(cosine, u) + scaled(sine * theta, perpendicular(u)))
        return cls._join(chord, SO2(pack(theta)))


class SE3(Pose[SO3]):
    """A rigid motion of space, stored as [x y z qx qy qz qw]."""

    size, dof, dimension = 7, 6, 3
    _identity = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0)
    _rotations, _quaternion_at = SO3, slice(3, 7)

    def _log(self) -> Expr:
        v, w = self.rotation._split()
        ratio = coefficients.angle_ratio(squared_norm(v), w)
        omega = scaled(ratio, v)
        rest = coefficients.cotangent_rest(ratio * ratio * squared_norm(v), ratio * w / 2)
        return pack(*unpack(_times((ONE, -ONE / 2, rest), omega, self.translation)), *unpack(omega))

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        u, omega = _twist(tangent)
        theta2, sinc, versine = _turn(omega)
        return cls._join(_times((ONE, versine, coefficients.sine_rest(theta2, sinc)), omega, u), SO3._exp(omega))


class Sim3(Pose[SO3]):
    """A similarity of space, p → s·R·p + t, stored as [x y z qx qy qz qw s] with s > 0."""

    size, dof, dimension = 8, 7, 3
    _identity = (*SE3._identity, 1.0)
    _rotations, _quaternion_at, _scale_at = SO3, slice(3, 7), 7

    @classmethod
    def from_parts(cls, rotation: Any, translation: Any, scale: Any = 1.0) -> Self:
        """The similarity that turns, scales, then translates. `scale` has the leading axes only."""
        if not is_symbolic(scale):
            require_positive(real_array(scale, "A scale"), "scale", "Sim3.from_parts")
        return cls._checked(rotation, translation, asexpr(scale))

    @property
    def scale(self) -> Expr:
        """The factor s."""
        return self._scale

    def _log(self) -> Expr:
        v, w = self.rotation._split()
        ratio, sigma = coefficients.angle_ratio(squared_norm(v), w), elementwise.log(self.scale)
        omega, theta2 = scaled(ratio, v), ratio * ratio * squared_norm(v)
        shared = 2 / (ratio * (squared_norm(v) + w * w))  # the quaternion already holds the sine and the cosine
        spiral = coefficients.spiral(theta2, shared * w, shared / ratio, sigma, self.scale)
        u = _times(coefficients.inverted(theta2, spiral), omega, self.translation)
        return pack(*unpack(u), *unpack(omega), sigma)

    @classmethod
    def _exp(cls, tangent: Expr) -> Self:
        (u, omega), sigma = _twist(tangent), tangent[..., 6]
        scale = elementwise.exp(sigma)
        return cls._join(_times(coefficients.spiral(*_turn(omega), sigma, scale), omega, u), SO3._exp(omega), scale)


def _twist(tangent: Expr) -> tuple[Expr, Expr]:
    entries = unpack(tangent)
    return pack(*entries[:3]), pack(*entries[3:6])


def _turn(omega: Expr) -> tuple[Expr, Expr, Expr]:
    """θ², sin(θ)/θ and (1 - cos θ)/θ², from the half angle that the quaternion needs anyway."""
    theta2 = squared_norm(omega)
    sine, cosine = coefficients.half_angle(theta2)
    return theta2, 2 * (sine * cosine), 2 * (sine * sine)


def _times(matrix: coefficients.Quadratic, omega: Expr, v: Expr) -> Expr:
    a, b, c = matrix
    turned = cross(omega, v)
    return scaled(a, v) + scaled(b, turned) + scaled(c, cross(omega, turned))
