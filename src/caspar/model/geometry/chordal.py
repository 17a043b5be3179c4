"""A start for a pose graph that needs no guess: rotations by the chordal relaxation, and then translations."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from caspar.arrays import as_floats, as_numpy
from caspar.errors import ModelError
from caspar.model.geometry.group import Group, place
from caspar.model.geometry.numeric import split, stored
from caspar.model.geometry.poses import SE2, SE3
from caspar.model.geometry.relaxation import (
    Links,
    anchored,
    corrected_rotations,
    fitted_translations,
    relaxed_rotations,
)
from caspar.model.geometry.rotations import SO2, SO3

G = TypeVar("G", SE2, SE3, SO2, SO3)

#: How far below zero rounding to five or six digits can put an eigenvalue of a matrix with a unit diagonal.
ROUNDING = 1e-4


def chordal_start(
    group: type[G], first: Any, second: Any, measured: Any, weights: Any = None, *, value: Any = None, fixed: Any = None
) -> G:
    """Poses to start a pose graph from. `measured[k]` is about `poses[first[k]].inverse() @ poses[second[k]]`.

    `group` is SE2, SE3, SO2 or SO3. `weights` are inverse variances: of each edge (m,), of each entry of its tangent
    (m, dof), or information matrices (m, dof, dof). A first axis of length 1 serves all edges.

    Poses that `fixed` marks keep their `value`, and so does the first of each connected component that has none.
    By default, `value` is the identity for each index up to the greatest.
    """
    if not any(group is known for known in (SE2, SE3, SO2, SO3)):
        raise ModelError(f"The group of chordal_start must be SE2, SE3, SO2 or SO3; got {group!r}")
    steps = _elements(group, measured, "measured")
    pairs = np.column_stack([_indices(first, "first", len(steps)), _indices(second, "second", len(steps))])
    count = int(pairs.max(initial=-1)) + 1
    poses = _elements(group, group.identity(count) if value is None else value, "value")
    if count > len(poses):
        raise ModelError(f"An edge names pose {count - 1}, but value has only {len(poses)} poses")
    held, information = _mask(fixed, len(poses)), _information(weights, len(steps), group.dof)

    (rotations, translations), (turns, shifts) = split(group, poses), split(group, steps)
    d, used = shifts.shape[1], pairs[:, 0] != pairs[:, 1]
    links = Links(*(x[used] for x in (pairs, turns, shifts, information[:, d:, d:], information[:, :d, :d])))
    oriented, placed = (anchored(held, links.pairs[x.any(axis=(1, 2))]) for x in links[-2:])
    try:
        with np.errstate(over="raise", invalid="raise"):
            rotations = relaxed_rotations(links, rotations, oriented)
            if not placed.all():
                rotations = corrected_rotations(links, rotations, translations, oriented, placed)
                translations = fitted_translations(links, rotations, translations, placed)
    except FloatingPointError:
        raise ModelError("The measurements or weights of chordal_start overflow float64: change their units") from None
    found = stored(rotations, translations)
    found[oriented, d:] = poses[oriented, d:]  # to the last bit
    return group(found)


def _elements(group: type[Group], given: Any, name: str) -> np.ndarray:
    """The stored numbers of an array of the group's elements."""
    if isinstance(given, Group) and not isinstance(given, group):
        raise ModelError(f"{name} must be of {group.__name__}; got {type(given).__name__}")
    numbers = as_floats(given.value if isinstance(given, Group) else given, name)
    if numbers.ndim == 1 and (group.size == 1 or not len(numbers)):
        numbers = numbers.reshape(-1, group.size)
    if numbers.shape[1:] != (group.size,):
        raise ModelError(f"{name} must have shape (n, {group.size}) for {group.__name__}; got {numbers.shape}")
    _refuse(~np.isfinite(numbers).all(axis=1), "A number is not finite", name)
    return group._project(numbers, name)


def _indices(given: Any, name: str, count: int) -> np.ndarray:
    indices = as_numpy(given, name)
    if indices.shape != (count,):
        raise ModelError(f"{name} must have an index for each of the {count} measurements; got shape {indices.shape}")
    if count and indices.dtype.kind not in "iu":
        raise ModelError(f"{name} must hold integers; got {indices.dtype}")
    _refuse(
        (indices < 0) | (indices >= 2**31), "Poses are numbered from 0, and an index is negative or too large", name
    )
    return indices.astype(int)


def _mask(fixed: Any, count: int) -> np.ndarray:
    mask = np.zeros(count, bool) if fixed is None else as_numpy(fixed, "fixed")
    if mask.dtype != bool or mask.shape not in ((count,), (count, 1)):
        raise ModelError(f"fixed must be a boolean for each of the {count} poses; got {mask.dtype} of {mask.shape}")
    return mask.ravel()


def _information(weights: Any, count: int, dof: int) -> np.ndarray:
    """A matrix for each edge."""
    given = np.atleast_1d(as_floats(1 if weights is None else weights, "weights"))
    if len(given) not in (1, count) or given.shape[1:] not in ((), (dof,), (dof, dof)):
        shapes = f"({count},), ({count}, {dof}) or ({count}, {dof}, {dof})"
        raise ModelError(f"weights must have shape {shapes}, or a first axis of 1 for all edges; got {given.shape}")
    _refuse(~np.isfinite(given), "A number is not finite", "weights")
    if given.ndim < 3:
        _refuse(given < 0, "A weight is negative", "weights")
        return np.broadcast_to(np.atleast_2d(given.T).T[:, :, None] * np.eye(dof), (count, dof, dof))
    scale = np.sqrt(abs(given.diagonal(axis1=1, axis2=2)))[:, None]  # a unit diagonal makes the verdict free of units
    scale[scale == 0] = 1
    unit = given / scale / scale.mT
    _refuse((abs(unit - unit.mT) > ROUNDING).any(axis=(1, 2)), "An information matrix is not symmetric", "weights")
    _refuse(~(np.linalg.eigvalsh(unit)[:, 0] >= -ROUNDING), "An information matrix is indefinite", "weights")
    return np.broadcast_to(given, (count, dof, dof))


def _refuse(bad: np.ndarray, cause: str, name: str) -> None:
    if bad.any():
        raise ModelError(f"{cause}, in {place(bad, name)}")
