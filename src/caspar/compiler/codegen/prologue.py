"""What a program works out from its parameters before it starts. No host need help, so each member of a batch can."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.codegen.point import Point
from caspar.execution.setup import Setup, named_in
from caspar.execution.steps import Compute
from caspar.ir.program.language import Buffer, Procedure, Var, at_start, lanes, parallel, when
from caspar.ir.scalar.node import Node, const, select
from caspar.ir.stages import Precomputed, upstream

#: What can be wrong with bounds: a lower one lies above its upper one or past a fixed entry, or one is NaN
#: or an infinity that no number can meet.
CROSSED, UNDEFINED = 1, 2


def stage_prologue(setup: Setup, due: Callable[[], Node], prepare: Callable[[], None]) -> None:
    """Stage, ahead of all else, the data that the program has turned out to need, and then `prepare`."""

    def intake() -> None:
        prepare()
        with at_start():
            _derive(setup)

    with at_start(), when(due()):
        Procedure(intake)()


def _derive(setup: Setup) -> None:
    def compute(buffer: Buffer) -> None:
        source = setup.derived.pop(buffer)
        needs = named_in([source.read(const(0))])
        if needs & setup.host_needs:  # if it leads to an index, it must be the very one that the host has checked
            return setup.step(Compute(buffer, source), needs)
        for earlier in upstream([source.stage]):
            if isinstance(earlier, Precomputed) and (load := setup.load(earlier.read(const(0)))).value in setup.derived:
                compute(load.value)
        (values,) = stages.run([source.stage], {})
        with lanes(source.size) as i:
            buffer[i] = values[i]

    stages = Stages(setup)
    while setup.derived:
        compute(next(iter(setup.derived)))


def move_inside(point: Point, fault: Var, excess: Var | None = None) -> None:
    """Work out the bounds, and move the point within them. `fault` rises to CROSSED or UNDEFINED if that fails."""
    for segment in point.segments:
        limits = segment.limits
        if limits.lower and limits.upper:
            limits.tighten(point.model, excess)
            with parallel(segment.family.count) as j:
                x, lower, upper = segment.x[j], limits.lower[j], limits.upper[j]
                outside = (x < lower) | (x > upper)
                crossed = (lower > upper) | (outside & ~limits.fixed[j].eq(0) if limits.fixed else False)
                undefined = ~(lower < inf) | ~(upper > -inf)
                fault.raise_to(select(undefined, UNDEFINED, select(crossed, CROSSED, 0)))
                segment.x[j] = select(outside & ~crossed & ~undefined, select(x < lower, lower, upper), x)
