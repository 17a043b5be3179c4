"""Where cameras are known to be: from lines of text, or from the `pose_priors` of a COLMAP database."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import FormatError, warn
from caspar.formats.colmap.database import positions_in
from caspar.formats.files import FileName, read_chunks
from caspar.formats.numbers import fault, quoted

#: An image's name or id, its position, and the covariance of that.
Prior = tuple[Any, np.ndarray, np.ndarray]


def read_priors(path: FileName, names: Mapping[str, int], max_bytes: float) -> list[Prior]:
    """Those of the images with these names, under their ids."""
    priors = list(positions_in(path) if Path(path).suffix.lower() == ".db" else _from_text(path, names, max_bytes))
    if not (known := [(names[name], place, spread) for name, place, spread in priors if name in names]):
        raise FormatError(path, None, "it gives the position of no image of the model")
    if len(known) < len(priors):
        warn(f"{path} has {len(priors) - len(known):,} positions of images that are not in the model")
    return known


def _from_text(path: FileName, names: Container[str], max_bytes: float) -> Iterator[Prior]:
    """NAME X Y Z, and then perhaps one standard deviation or three. A name may have spaces."""
    for number, line in enumerate("".join(read_chunks(path, max_bytes)).split("\n"), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        readings = (line.rsplit(maxsplit=count) for count in (3, 4, 6))
        name, *words = next((x for x in readings if x[0] in names), line.split())
        if name not in names:
            yield name, np.zeros(3), np.eye(3)
            continue
        if bad := next((word for word in words if fault(word)), None):
            raise FormatError(path, number, f"{quoted(bad)} {fault(bad)}")
        values = list(map(float, words))
        if len(values) not in (3, 4, 6) or not all(map(math.isfinite, values)) or min(values[3:], default=1) <= 0:
            raise FormatError(path, number, "a prior is NAME X Y Z, then perhaps one or three positive deviations")
        yield name, np.array(values[:3]), np.eye(3) * np.square(values[3:] or 1)
