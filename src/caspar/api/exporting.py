"""`Solver.export`: stage the solve again for a life with no host, set it up, and write down what that left."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.api.arguments import read_inputs
from caspar.backends.batch import Arena, Ports
from caspar.backends.cpu import Cpu, toolchain
from caspar.backends.cuda import Cuda
from caspar.backends.cuda.batch import registers_for, source_for, threads_for
from caspar.backends.cuda.launch_tree import WARP
from caspar.errors import ModelError, unknown_name, warn
from caspar.execution.binding import Binding
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import STATUS, Status
from caspar.execution.progress import Reason, Role
from caspar.export import onnx, project
from caspar.export.image import Image, Moves, Unbuilt, moves_of
from caspar.export.tables import Header, for_cpu, for_gpu, ports, private
from caspar.ir.scalar.node import building
from caspar.model.symbols import Named
from caspar.outputs import FileName, folder_aside
from caspar.solvers.build import stage

if TYPE_CHECKING:
    from caspar.api.solver import Solver

FORMATS = ("c", "onnx")


def export(solver: Solver, folder: FileName, format: str, name: str, target: str | None) -> None:
    target = target or ("cuda" if solver.target == "cuda" and format == "c" else "cpu")
    if format not in FORMATS or target not in (targets := ("cpu", "cuda")[: 1 + (format == "c")]):
        raise (
            unknown_name("format", format, FORMATS)
            if format not in FORMATS
            else unknown_name("target", target, targets)
        )
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,40}", name):
        raise ModelError(f"`name` must be a short identifier of C; got {name!r}")
    if solver.method == "cobyla":
        raise ModelError(f'method="{solver.method}" runs in Python, so it cannot be exported')
    problem, lanes = solver._info.problem, WARP if target == "cuda" else toolchain.simd_lanes()
    unset = {x: np.zeros(x.shape) for x in problem.parameters if x.value is None and None not in x.shape}
    inputs = read_inputs(problem, None, unset, None, None, batch=False)
    single = _Staged(solver, inputs, Unbuilt(lanes, None, (Cuda if target == "cuda" else Cpu).trips), Role.EXPORTED)
    if fixed := [x.name for x in problem.parameters if x not in set(single.free)]:
        warn(f"Set-up works on {', '.join(map(repr, fixed))}, so the export keeps the values that they have now")
    tables = _shared_tables(solver, inputs, single)
    if target == "cpu":
        files = for_cpu(tables, single.image, name, lanes)
    else:
        files = {"src/kernels.cuh": for_gpu(tables, single.image), **_members(tables, solver, inputs, single)}
    arrays: dict[str, Any] = {"unknowns": {x: inputs.start[x] for x in problem.variables}}
    arrays["parameters"] = {x: inputs.parameters[x] for x in single.free}
    expected = solver.solve(params=unset)
    with folder_aside(folder) as aside:
        project.write(aside, name, target, tables, files, arrays, expected, with_onnx=format == "onnx")
        if format == "onnx":
            onnx.write(aside, name, arrays, unset)


class _Staged:
    """`free` lists the parameters that stay inputs."""

    @building()
    def __init__(
        self, solver: Solver, inputs: Inputs, backend: Unbuilt, role: Role, free: list[Named] | None = None
    ) -> None:
        problem, parameters = solver._info.problem, inputs.parameters
        self.compiled = compiled = stage(solver._recipe._replace(role=role), backend)

        def load(values: Any) -> Binding:
            given = replace(inputs, parameters={x: values[x] for x in parameters})
            bound = compiled.load(given, solver._defaults)
            compiled.placements.place(bound, compiled.added | {x: values[x] for x in problem.variables})
            return bound

        values, by_host = parameters | inputs.start, compiled.setup.host_needs
        own = {x: moves_of(load, [x], values) for x in problem.parameters if x in by_host}
        self.free = [x for x in problem.parameters if own.get(x, {}) is not None] if free is None else free
        plain = [x for x in self.free if x not in by_host]
        moves = _joined(
            [(plain, moves_of(load, plain, values)), *(([x], own[x]) for x in self.free if x in own)], self.free, values
        )
        unknowns = moves_of(load, problem.variables, values)
        assert unknowns is not None
        self.image = Image(compiled.program.units, load(values).space, unknowns, moves)


def _joined(parts: list[tuple[list[Named], Any]], order: list[Named], values: Any) -> Moves:
    """Moves that each count the entries of some arrays, as one that counts those of all."""
    starts, moves = dict(zip(order, accumulate((values[x].size for x in order), initial=0))), dict[Any, Any]()
    for arrays, own in parts:
        number = np.concatenate([np.zeros(0, int), *(starts[x] + np.arange(values[x].size) for x in arrays)])
        for buffer, (places, entries) in own.items():
            moves[buffer] = tuple(np.hstack([moves.get(buffer, np.zeros((2, 0), int)), [places, number[entries]]]))
    return moves


def _shared_tables(solver: Solver, inputs: Inputs, single: _Staged) -> Header:
    tables, image, progress, method = Header(), single.image, single.compiled.progress, single.compiled.method
    space = image.space
    space[progress.room] = 1  # the clock runs only while there is a trace
    space.store_variables()
    tables.image("", image)
    tables.array("UNKNOWNS", image.pairs(image.unknowns))
    tables.array("PARAMETERS", image.pairs(image.parameters))
    tables.array("STATE", space.variables())
    for title, arrays, values in (("X", solver.variables, inputs.start), ("P", single.free, inputs.parameters)):
        tables.array(f"FIRST_{title}", np.concatenate([[], *(values[x].ravel() for x in arrays)]))
    tables.rows("Span", "memory", ((image.starts[x] - image.own, len(space.arrays[x])) for x in method.memory.values()))
    bound = single.compiled.setup.binding
    assert bound is not None
    rows = sum(math.prod(bound.data.size(axis.size) for axis in c.gap.axes) for c in solver._info.problem.constraints)
    own = {"OWN": image.own, "STATE_PLACE": image.starts[space.code.state] - image.own, "MULTIPLIERS": rows}
    own["MULTIPLIERS_PLACE"] = image.starts[method.memory["multipliers"]] - image.own if rows else 0
    own |= {f"{x.upper()}_SLOT": getattr(progress, x).slot for x in solver._defaults._fields}
    own |= {f"DEFAULT_{x.upper()}": value for x, value in solver._defaults._asdict().items()}
    for title, value in own.items():
        tables.define(title, value)
    statuses = (list(Status).index(STATUS.get(reason, Status.cancelled)) for reason in Reason)
    tables.lines.append(f"static const int status_of[] = {{{', '.join(map(str, statuses))}}};")
    return tables


def _members(tables: Header, solver: Solver, inputs: Inputs, single: _Staged) -> dict[str, str]:
    """The one kernel of a batch, unless its members would run one after another."""
    compiled, nothing = single.compiled, Ports((), ())
    if (
        compiled.method.prefers_gpu()
        or compiled.method.point is None
        or not compiled.setup.host_needs.isdisjoint(single.free)
    ):
        return {}
    threads = threads_for(Arena(single.image.space, nothing, 8).bytes)
    backend = Unbuilt(min(threads, WARP), max(threads // WARP, 1), Cuda.trips)
    member = _Staged(solver, inputs, backend, Role.MEMBER, single.free)
    image, progress = member.image, member.compiled.progress
    image.space[progress.stepwise] = threads == 1
    image.space.store_variables()
    arena, code = source_for(image.units, image.space, Ports((*image.unknowns, *image.parameters), ()))
    arena.fill(first := np.zeros(arena.bytes, np.uint8), image.space)
    tables.image("member_", image)
    tables.array("FIRST_ARENA", first)
    tables.rows("Run", "x_runs", ports(image.unknowns, arena))
    tables.rows("Run", "p_runs", ports(image.parameters, arena))
    tables.rows("Span", "member_frame", ((image.starts[x], 0) for x in code.frame))
    figures = {
        "MEMBER_STATE": arena.starts[image.space.code.state],
        "MEMBER_BLOCK": code.block,
        "MEMBER_THREADS": threads,
    }
    for title, value in figures.items():
        tables.define(title, value)
    return {"src/members.cuh": f"#define REGISTERS {registers_for(image.units)}\n" + private(code.text)}
