"""Arrays of rotations and rigid motions as NumPy's matrices, for work that is no part of a model."""

from __future__ import annotations

import numpy as np

from caspar.model.geometry.group import Group
from caspar.model.geometry.rotations import Rotation


def split(group: type[Group], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation matrices and the translations of stored numbers. Those of a group of rotations have no entries."""
    translations, rest = np.split(numbers.copy(), [0 if issubclass(group, Rotation) else group.dimension], axis=1)
    if group.dimension == 2:
        return np.cos(rest)[:, None] * np.eye(2) + np.sin(rest)[:, None] * [[0, -1], [1, 0]], translations
    skew = np.cross(np.eye(3), rest[:, None, :3])
    return np.eye(3) + 2 * (rest[:, None, 3:] * skew + skew @ skew), translations


def stored(rotations: np.ndarray, translations: np.ndarray) -> np.ndarray:
    """The inverse of `split`."""
    if rotations.shape[1] == 2:
        return np.column_stack([translations, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])])
    # The rows of 4qqᵀ are linear in the matrix. That with the greatest diagonal entry is the most accurate.
    trace, outer = rotations.trace(axis1=1, axis2=2), np.empty((len(rotations), 4, 4))
    outer[:, :3, :3] = rotations + rotations.mT + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, :3, 3] = outer[:, 3, :3] = (rotations - rotations.mT)[:, [2, 0, 1], [1, 2, 0]]
    outer[:, 3, 3] = 1 + trace
    q = outer[np.arange(len(outer)), outer.diagonal(axis1=1, axis2=2).argmax(axis=1)]
    return np.column_stack([translations, q / np.linalg.norm(q, axis=1, keepdims=True)])


def nearest_rotations(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest in Frobenius's norm, and the matrices' singular values."""
    u, sizes, vt = np.linalg.svd(matrices)
    u[:, :, -1] *= np.sign(np.linalg.det(u @ vt))[:, None]
    return u @ vt, sizes
