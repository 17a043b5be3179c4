"""The tables by which an export reads, sets and shifts its warm start. It works on the memory's parts end to end."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from caspar.analysis.shifting import Shift
from caspar.errors import ModelError
from caspar.execution.packing import FlatLayout
from caspar.execution.unknowns import EndToEnd
from caspar.export.image import Image
from caspar.export.tables import Header

#: Every export looks for a horizon, so it gives up after so many reads of unknowns.
MOST_READS = 2_000_000


def add_warm_start(tables: Header, image: Image) -> None:
    executable, arrays = image.executable, image.space.arrays
    point = FlatLayout({x: value.shape for x, value in image.start.items()})
    memory = FlatLayout({name: arrays[x].shape for name, x in executable.memory.items()})
    spans = ((image.starts[x] - image.own, len(arrays[x])) for x in executable.memory.values())
    tables.rows("Span", "memory", spans)
    starts = {name: span.start for name, (span, _) in memory.parts.items()}
    rows = sum(image.space.size(constraint.rows) for constraint in image.recipe.problem.constraints)
    tables.macros |= {
        "MEMORY_SIZE": memory.size,
        "MULTIPLIERS": rows,
        "MULTIPLIERS_START": starts.get("multipliers", 0),
    }

    bounds, plain = [np.zeros((0, 2), int)], executable.placements[0]
    if "bounds" in starts and isinstance(plain, EndToEnd):
        flat = {x for x in image.start if not x.manifold}
        own = ((span, point.parts[x][0]) for x, span, _ in plain.spans if x in flat)
        bounds += [np.c_[starts["bounds"] + np.r_[columns], np.r_[entries]] for columns, entries in own]
    tables.array("BOUNDS", np.concatenate(bounds).astype(np.uint32))
    tables.macros["UPPER"] = len(arrays[executable.memory["bounds"]]) // 2 if "bounds" in starts else 0

    sources = np.arange(0), np.arange(0)
    with suppress(ModelError):
        shift = Shift(executable.problem, executable.algorithm.method, image.inputs.parameters, MOST_READS)
        sources = shift.of_point(point), shift.of_memory(memory)
    for name, own_sources in zip(("X_SHIFT", "MEMORY_SHIFT"), sources):
        tables.array(name, _in_place(own_sources))


def _in_place(sources: np.ndarray) -> np.ndarray:
    """(to, from), with the earliest stages first, so that each number is read before it is replaced."""
    to = np.flatnonzero(sources != np.arange(len(sources)))
    stages_left, later = np.bincount(to, minlength=len(sources)), sources
    for _ in range(len(sources).bit_length()):  # by pointer jumping
        stages_left, later = stages_left + stages_left[later], later[later]
    to = to[np.argsort(-stages_left[to], kind="stable")]
    return np.c_[to, sources[to]].astype(np.uint32)
