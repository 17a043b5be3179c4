"""Rotations, rigid motions, similarities, unit vectors and orthonormal matrices, as formulas over stored numbers."""

from caspar.model.geometry.poses import SE2, SE3, Sim3
from caspar.model.geometry.rotations import SO2, SO3
from caspar.model.geometry.sphere import Sphere
from caspar.model.geometry.stiefel import Stiefel

__all__ = ["SE2", "SE3", "SO2", "SO3", "Sim3", "Sphere", "Stiefel"]
