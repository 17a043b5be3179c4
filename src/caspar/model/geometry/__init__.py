"""Lie groups of rotations, rigid motions and similarities, and the sphere, as formulas over their stored numbers."""

from caspar.model.geometry.poses import SE2, SE3, Sim3
from caspar.model.geometry.rotations import SO2, SO3
from caspar.model.geometry.sphere import Sphere

__all__ = ["SE2", "SE3", "SO2", "SO3", "Sim3", "Sphere"]
