"""Where the time goes.

with caspar.profiler.profile() as p:
    solver.solve()
print(p.table())
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.analysis import observers
from caspar.analysis.anatomy import anatomy, sparsity_line, sparsity_of
from caspar.analysis.tables import Report, in_bytes, markdown
from caspar.api.result import Result
from caspar.execution.binding import Binding
from caspar.execution.executable import Executable
from caspar.ir.program.launches import Kernel, kernels_of
from caspar.ir.program.timing import FIELDS


@dataclass
class KernelTime:
    """One row of a profile."""

    name: str
    seconds: float = 0.0
    launches: int = 0
    #: The size of the arrays that it touches, for each launch that did any work; NaN if that is not known.
    bytes: float = 0.0
    registers: int | None = None
    spilled_bytes: int | None = None


class Profile:
    """`rows` has the kernels of each part of the solver, and the host's share. Together they make `solve_seconds`."""

    def __init__(self) -> None:
        self._rows: dict[str, KernelTime] = {}
        self.solves, self.solve_seconds, self.setup_seconds, self.compile_seconds = 0, 0.0, 0.0, 0.0
        #: Of whole programs; then the copies to a GPU and from it, with their bytes.
        self.launches, self.transfers = 0, Counter[str]()
        self.sparsity: dict[str, Any] = {}
        self._described: Any = lambda: None  # the workspace whose sparsity that is

    @property
    def rows(self) -> list[KernelTime]:
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def _row(self, name: str) -> KernelTime:
        return self._rows.setdefault(name, KernelTime(name))

    def add_whole(self, name: str, seconds: float) -> None:
        """Work that is not timed kernel by kernel."""
        row = self._row(name)
        row.seconds, row.launches = row.seconds + seconds, row.launches + 1
        self.solves, self.solve_seconds = self.solves + 1, self.solve_seconds + seconds

    def add_solve(self, compiled: Executable, result: Result) -> None:
        bound = compiled.setup.binding
        assert bound and compiled.program.timings
        space, kernels = bound.space, kernels_of(compiled.program)
        self.transfers.update(dict(zip(("uploads", "uploaded", "downloads", "downloaded"), space.memory.transfers)))
        with space.memory.active():
            timings = space.get(compiled.program.timings)[1:].reshape(-1, len(FIELDS))
            space.arrays[compiled.program.timings].fill(0)
        for number, (kernel, (seconds, launches, busy)) in enumerate(zip(kernels, timings.tolist())):
            if launches:
                row = self._row(kernel.loop.label if kernel.loop else "scalar code")
                row.seconds, row.launches = row.seconds + seconds, row.launches + int(launches)
                row.bytes += busy * _traffic(kernel, bound)
                if used := compiled.module.resources(number):
                    row.registers, row.spilled_bytes = map(max, used, (row.registers or 0, row.spilled_bytes or 0))
        self._row("host: Python, copies and waiting").seconds += result.seconds.solve - space.seconds
        self._row("launching the program").seconds += max(space.seconds - timings[:, 0].sum(), 0)
        self.solves, self.launches = self.solves + 1, self.launches + space.runs
        self.solve_seconds += result.seconds.solve
        self.setup_seconds += result.seconds.setup
        space.runs, space.seconds, space.memory.transfers = 0, 0.0, [0, 0, 0, 0]
        if self._described() is not space:
            problem, self._described = result._info.problem, weakref.ref(space)
            terms = anatomy(compiled.method, problem, bound.data)
            self.sparsity = sparsity_of(terms, problem, bound.data, bound.factorised)

    def table(self) -> str:
        """As Markdown."""
        rows = [
            (
                *(row.name, f"{1e3 * row.seconds:.3f}", f"{row.seconds / self.solve_seconds:.1%}", row.launches or ""),
                f"{row.bytes / row.seconds / 1e9:.1f}" if row.bytes > 0 and row.seconds else "",
                *("" if count is None else count for count in (row.registers, row.spilled_bytes)),
            )
            for row in self.rows
        ]
        moved = self.transfers
        lines = [
            markdown(("Kernel", "ms", "Share", "Launches", "GB/s", "Registers", "Spilled bytes"), rows),
            "",
            f"- Solves: {self.solves}, in {1e3 * self.solve_seconds:.3f} ms and {self.launches} launches of a program",
            f"- Compile {self.compile_seconds:.2f} s, set-up {1e3 * self.setup_seconds:.3f} ms",
            f"- Transfers: {moved['uploads']} to a GPU ({in_bytes(moved['uploaded'])}), {moved['downloads']} from it "
            f"({in_bytes(moved['downloaded'])})",
            *([f"- Sparsity: {sparsity_line(self.sparsity)}"] if self.sparsity else []),
        ]
        return Report("\n".join(lines))

    __str__ = _repr_markdown_ = table


def _traffic(kernel: Kernel, bound: Binding) -> float:
    """The bytes that a launch must move at least. NaN for a step of a factorisation, which touches a changing part."""
    if kernel.loop is None:
        return 0.0
    arrays, rows = [bound.space.arrays[x] for x in kernel.buffers], bound.space.size(kernel.loop.rows)
    if kernel.loop.label in ("factorise", "substitute"):
        return np.nan
    return sum(min(len(x), rows * len(kernel.statements)) * x.itemsize for x in arrays)


@contextmanager
def profile() -> Iterator[Profile]:
    """Records this thread's solves. Each solver is compiled a second time for it, with a clock in every kernel."""
    token = observers.profile.set(recorded := Profile())
    try:
        yield recorded
    finally:
        observers.profile.reset(token)
