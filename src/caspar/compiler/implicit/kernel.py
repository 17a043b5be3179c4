"""A `Solved` stage as a kernel. It is kept with its inputs, so a further evaluation at one point costs a comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from caspar.backends.choose import device_type
from caspar.backends.workspace import Workspace
from caspar.compiler.implicit.equations import Equations
from caspar.compiler.implicit.exponential import exponentiate
from caspar.compiler.implicit.integration import integrate
from caspar.compiler.implicit.newton import find_root
from caspar.compiler.implicit.row import Row, Slice, Worker
from caspar.ir.implicit import columns
from caspar.ir.program.language import Buffer, Procedure, Var, current, lanes, parallel, serial, when
from caspar.ir.scalar.node import F64, INT, Node, Scalar, const, minimum

ITERATIONS = {"root": find_root, "odeint": integrate, "expm": exponentiate}
#: So many workers share the rows of a CPU, and of a GPU. Each has memory of its own.
CPU_WORKERS, GPU_WORKERS = 64, 1 << 16
#: Threads that write to one cache line take turns. So a CPU's workers have runs of rows, and arrays so far apart.
GAP = 16
#: All workers together have at most so many entries in a vector of jets, or in a Jacobian.
MOST_ENTRIES = 1 << 22
#: How often a row runs the kernel's statements, to judge whether threads pay.
TRIPS = {"root": 4, "odeint": 100, "expm": 100}


class Solutions:
    def __init__(self, equations: Equations, order: int) -> None:
        self._equations, self._order = equations, order
        self._columns = columns(equations.directions, order)
        self.operand, self._is_kept = Buffer("inputs", F64, equations.inputs), Buffer("kept", INT, 1)
        self.results = Buffer("solutions", F64, equations.count * self._columns)
        self.solve = Procedure(self._solve)

    def update(self, operand: Buffer) -> Buffer:
        changed = Var()
        changed.set(self._is_kept[0].eq(0))
        with lanes(self._equations.inputs) as k:
            entry = operand[k]
            changed.raise_to(~entry.eq(self.operand[k]))
            self.operand[k] = entry
        with when(changed > 0):
            self.solve()
            self._is_kept[0] = 1
        return self.results

    def _solve(self) -> None:
        equations, program, n = self._equations, current(), self._equations.state.size.value
        most = program.teams * program.lanes if program.teams else CPU_WORKERS if program.cheap_calls else GPU_WORKERS
        rows, width = equations.rows, n * max(self._columns, 1 if equations.kind == "expm" else n)
        workers = minimum(rows, max(min(most, MOST_ENTRIES // width), 1))
        on_threads = program.cheap_calls and not program.teams
        gap = GAP * minimum(workers - 1, 1) if on_threads else 0
        with parallel(workers, rows * TRIPS[equations.kind]) as worker:

            def allocate(size: Scalar) -> Slice:
                """A GPU's neighbouring threads load neighbouring entries."""
                buffer = Buffer("work", F64, workers * (size + gap))
                if program.cheap_calls:
                    return Slice(buffer, worker * (size + gap), const(1))
                return Slice(buffer, worker, workers)

            operand, results = (Slice(buffer, const(0), const(1)) for buffer in (self.operand, self.results))
            first = worker * (rows // workers) + minimum(worker, rows % workers)
            with serial(0, (rows - worker + workers - 1) // workers) as trip:
                number = first + trip if on_threads else trip * workers + worker
                _iterate(Row(equations, self._order, number, operand, results, Worker(allocate, _iterate)))


def _iterate(row: Row) -> None:
    ITERATIONS[row.equations.kind](row)


def run_on_host(equations: Equations, order: int, operand: Any, size: Callable[[Node], int]) -> Any:
    """Array operations would take a thousand times as long, so this compiles if it can."""
    device = device_type("cpu" if device_type("cpu").available() else "numpy").from_options(0, {})
    with device.program() as program:
        solutions = Solutions(equations, order)
        solutions.solve()
    module = device.load(device.compile(program))
    space = Workspace(module.code, device.memory(), size)
    space.put(solutions.operand, operand)
    space.link(module)
    space.run()
    return space.get(solutions.results)
