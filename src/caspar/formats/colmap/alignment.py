"""A start on the priors: the model is moved, turned and scaled, as far as that leaves what is held unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caspar.formats.colmap.fixed_parts import FixedParts
from caspar.formats.colmap.priors import Prior


def align(model: Any, priors: Sequence[Prior], held: FixedParts) -> np.ndarray:
    """Returns the model's new origin: the priors' mean, since map coordinates can be millions of metres."""
    import pycolmap

    if len(priors) < 3 or held.any_of("translations", "points"):
        return np.zeros(3)
    now, wanted = np.array([model.image(x[0]).projection_center() for x in priors]), np.array([x[1] for x in priors])
    centre, origin = now.mean(0), wanted.mean(0)
    now, wanted = now - centre, wanted - origin
    similarity = None if held.any_of("rotations") else pycolmap.estimate_sim3d(now, wanted)
    rotation = similarity.rotation if similarity is not None and similarity.scale > 0 else pycolmap.Rotation3d()
    turn = rotation.matrix()
    correlation = np.vdot(now @ turn.T, wanted)
    scale = correlation / np.vdot(now, now) if correlation > 0 and not _holds_a_baseline(model, held) else 1.0
    model.transform(pycolmap.Sim3d(scale, rotation, -scale * turn @ centre))
    return origin


def _holds_a_baseline(model: Any, held: FixedParts) -> bool:
    rigs = (rig for number, rig in model.rigs.items() if held.mask(["rigs"], [number]).any())
    return any(pose is not None and pose.translation.any() for rig in rigs for pose in rig.non_ref_sensors.values())
