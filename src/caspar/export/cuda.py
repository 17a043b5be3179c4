"""A project for CUDA: the kernels with the graph that launches them, and one more kernel for a batch."""

from __future__ import annotations

import numpy as np

from caspar.backends.batch import Arena, Ports
from caspar.backends.code import Word
from caspar.backends.cuda import Cuda
from caspar.backends.cuda.batch import registers_for, source_for, threads_for
from caspar.backends.cuda.launch_tree import BLOCK, WARP
from caspar.backends.cuda.source import launch_tree, source_of
from caspar.execution.progress import Role
from caspar.execution.sorting import SortRows
from caspar.export.image import Image, Unbuilt
from caspar.export.origins import Moves
from caspar.export.tables import TEMPLATES, Files, Header
from caspar.solvers.staging import stage


def device() -> Unbuilt:
    return Unbuilt(WARP, None, Cuda.trips, Cuda.waits)


def sources(tables: Header, image: Image, name: str) -> Files:
    files: Files = {"src/solver.cu": TEMPLATES / "cuda.cu", "src/kernels.cuh": _kernels(tables, image)}
    return files | _members(tables, image)


def _kernels(tables: Header, image: Image) -> str:
    """The kernels' source."""
    tree, size = launch_tree(image.units), image.space.size
    steps, words = tree.flattened(image.starts, size, BLOCK, image.bytes)
    named = ([kind, f"(const void *)kernel{k}" if kind == Word.LAUNCH else 0, *rest] for kind, k, *rest in steps)
    tables.rows("Step", "steps", named)
    tables.rows("Word", "words", words)
    tables.macros |= {"HANDLES": tree.handles, "SCRATCH_BYTES": 8 * tree.scratch_length(size, BLOCK)}
    return _private(source_of([kernel for unit in image.units for kernel in unit.kernels], BLOCK))


def _members(tables: Header, single: Image) -> Files:
    """The one kernel of a batch, unless its members would run one after another."""
    executable = single.executable
    laid_out = any(isinstance(step.run, SortRows) for step in executable.setup.steps)
    if executable.prefers_gpu or laid_out or not executable.setup.host_needs.isdisjoint(single.free):
        return {}
    threads = threads_for(Arena(single.space, Ports((), ()), 8).bytes)
    backend = Unbuilt(min(threads, WARP), max(threads // WARP, 1), Cuda.trips)
    recipe = single.recipe._replace(role=Role.MEMBER)
    image = Image(recipe, stage(recipe, backend), single.inputs, single.limits, single.free)
    if len(image.free) < len(single.free):
        return {}
    image.space[image.executable.progress.stepwise] = threads == 1
    image.space.store_variables()
    arena, code = source_for(image.units, image.space, Ports((*image.unknowns, *image.parameters), ()))
    arena.fill(first := np.zeros(arena.bytes, np.uint8), image.space)
    tables.image("member_", image)
    tables.array("FIRST_ARENA", first)
    tables.rows("Run", "x_runs", _runs(image.unknowns, arena))
    tables.rows("Run", "p_runs", _runs(image.parameters, arena))
    tables.rows("Span", "member_frame", ((image.starts[x], 0) for x in code.frame))
    tables.macros["MEMBER_STATE"] = arena.starts[image.space.code.state]
    tables.macros |= {"MEMBER_BLOCK": code.block, "MEMBER_THREADS": threads}
    source = f"#define REGISTERS {registers_for(image.units)}\n{_private(code.text)}"
    return {"src/members.cu": TEMPLATES / "members.cu", "src/members.cuh": source}


def _private(source: str) -> str:
    """So that two exported solvers can be linked into one program."""
    source = source.replace("__constant__ struct", "static __constant__ struct")
    return source.replace('extern "C" __global__', "static __global__")


def _runs(moves: Moves, arena: Arena) -> list[tuple[int, int, int]]:
    """Runs of (byte in a member's arena, length, entry of its vector)."""
    runs: list[tuple[int, int, int]] = []
    for buffer, (places, entries) in moves.items():
        cuts = np.flatnonzero((np.diff(places, prepend=-9) != 1) | (np.diff(entries, prepend=-9) != 1))
        runs += zip(arena.starts[buffer] + 8 * places[cuts], np.diff(cuts, append=len(places)), entries[cuts])
    return runs
