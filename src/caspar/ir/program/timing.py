"""A pass for profiling: each kernel ends by reading the clock, and is charged with the time since the last one did.

So the times cover the whole run, with the gaps between launches, and on any back end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from caspar.ir.program.schedule import schedule
from caspar.ir.program.statements import Let, Statement, Store
from caspar.ir.scalar.node import BOOL, F64, TRUE, Node, cast, const, select

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer
    from caspar.ir.program.launches import Kernel

#: After the time of the last reading, the buffer has these for each kernel. A launch is idle if a guard is off.
FIELDS = ("seconds", "launches", "busy")


def add_timing(kernels: Sequence[Kernel], timings: Buffer) -> None:
    """The host clears the first entry before each run."""
    timings.size = const(1 + len(FIELDS) * len(kernels))
    for k, kernel in enumerate(kernels):
        now, busy, places = Node("clock", (), F64, None), TRUE, range(1 + len(FIELDS) * k, 1 + len(FIELDS) * (k + 1))
        last, *totals = (Node("load", (const(i),), F64, timings) for i in (0, *places))
        guards = [Node("load", (const(guard.slot),), F64, guard.state) for guard in kernel.guards]
        for guard in guards:
            busy &= cast(guard, BOOL)
        added = select(last > 0, now - last, 0.0), const(1.0), select(busy, 1.0, 0.0)
        code: list[Statement] = [Store(timings, const(i), (x + y,)) for i, x, y in zip(places, totals, added)]
        code += [Store(timings, const(0), (now,))]
        kernel.epilogue = [*schedule([*map(Let, (now, last, *totals, *guards)), *code]), *kernel.epilogue]
