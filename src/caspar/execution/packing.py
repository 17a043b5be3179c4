"""Several arrays end to end along the last axis, as a buffer holds them, perhaps for each member of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from caspar.backends.exchange import library_of
from caspar.ir.stages import Stored


def split(flat: Any, symbols: Sequence[Stored]) -> dict[Any, Any]:
    """Each symbol's part, in its shape."""
    parts, start, rows = {}, 0, flat.shape[:-1]
    for x in symbols:
        parts[x] = flat[..., start : (start := start + math.prod(x.shape))].reshape(rows + x.shape)
    return parts


def join(values: Sequence[Any], arrays: Sequence[Stored], gpu: int | None = None) -> Any:
    """The values of some arrays as one, on a GPU or the host. If some vary, the others are repeated for each member."""
    rows = next((value.shape[:1] for value, x in zip(values, arrays) if value.ndim > x.ndim), ())
    with library_of(gpu) as xp:
        parts = []
        for value, x in zip(values, arrays):
            own, size = value.shape[: value.ndim - x.ndim], math.prod(value.shape[value.ndim - x.ndim :])
            part = xp.asarray(value).reshape(*own, size)
            parts.append(part if own == rows else xp.broadcast_to(part, (*rows, size)))
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=-1)
