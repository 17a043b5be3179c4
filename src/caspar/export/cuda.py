"""A project for CUDA: the kernels with the graph that launches them, and one more kernel for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caspar.backends.batch import Arena, Ports
from caspar.backends.cuda import Cuda
from caspar.backends.cuda.batch import registers_for, source_for, threads_for
from caspar.backends.cuda.launch_tree import BLOCK, WARP, ConditionalNode, GraphNode, KernelNode
from caspar.backends.cuda.source import launch_tree, source_of
from caspar.execution.progress import Role
from caspar.execution.unknowns import InRecords
from caspar.export.image import Image, Unbuilt
from caspar.export.origins import Moves
from caspar.export.tables import TEMPLATES, Files, Header


def device() -> Unbuilt:
    return Unbuilt(WARP, None, Cuda.trips)


def sources(tables: Header, image: Image, name: str) -> Files:
    files: Files = {"src/solver.cu": TEMPLATES / "cuda.cu", "src/kernels.cuh": _kernels(tables, image)}
    return files | _members(tables, image)


def _kernels(tables: Header, image: Image) -> str:
    """The kernels' source. The tree becomes steps: a kernel with its arguments, or a repeat with its length."""
    tree, size = launch_tree(image.units), image.space.size
    steps, words = list[list[Any]](), list[tuple[Any, ...]]()

    def add(nodes: Sequence[GraphNode]) -> None:
        for node in nodes:
            if isinstance(node, ConditionalNode):
                at = len(steps)
                steps.append(["ONCE" if node.once else "REPEAT", 0, 0, 0, node.handle])
                add(node.body)
                steps[at].append(len(steps) - at - 1)
                continue
            assert isinstance(node, KernelNode), "an export calls no library"
            kernel, first = tree.kernels[node.kernel], len(words)
            words.extend(("ADDRESS", image.starts[buffer]) for buffer in kernel.buffers)
            words.extend(("NUMBER", number) for number in kernel.numbers(size))
            words.extend(("ADDRESS", image.bytes + offset) for offset in (8, 0))
            words.extend(("HANDLE", handle) for handle in node.handles)
            function = f"(const void *)kernel{node.kernel}"
            steps.append(["LAUNCH", function, *kernel.shape(size, BLOCK), first, len(words) - first])

    add(tree.nodes)
    tables.rows("Step", "steps", steps)
    tables.rows("Word", "words", words)
    tables.macros |= {"HANDLES": tree.handles, "SCRATCH_BYTES": 8 * tree.scratch_length(size, BLOCK)}
    return _private(source_of([kernel for unit in image.units for kernel in unit.kernels], BLOCK))


def _members(tables: Header, single: Image) -> Files:
    """The one kernel of a batch, unless its members would run one after another."""
    executable = single.executable
    laid_out = any(isinstance(part, InRecords) for part in executable.placements)
    laid_out |= executable.algorithm.linear_solver == "schur"
    if executable.prefers_gpu or laid_out or not executable.setup.host_needs.isdisjoint(single.free):
        return {}
    threads = threads_for(Arena(single.space, Ports((), ()), 8).bytes)
    backend = Unbuilt(min(threads, WARP), max(threads // WARP, 1), Cuda.trips)
    image = Image(single.recipe._replace(role=Role.MEMBER), backend, single.inputs, single.limits, single.free)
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
