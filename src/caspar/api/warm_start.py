"""A result that is moved along its horizon, as the start of a later solve."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from caspar.api.settings import whole_number
from caspar.backends.exchange import Kind, library_of
from caspar.execution.packing import FlatArrays

if TYPE_CHECKING:
    from caspar.api.result import Result


class WarmStart:
    """What `Result.shifted` returns. It solves no problem, so it has no status and no cost."""

    __slots__ = ("_memory", "_point", "_source")

    def __init__(self, source: Result, point: Any, memory: Any, steps: int) -> None:
        gpu = source._kind and source._kind.gpu
        if type(steps) is not int or steps < 0:
            steps = whole_number(steps, "steps", 0)
        if type(point) is not FlatArrays or type(memory) is not FlatArrays:
            x, value = next(iter(point.items()))
            rows = value.shape[: value.ndim - x.ndim]
            point, memory = FlatArrays.of(point, rows, gpu), FlatArrays.of(memory, rows, gpu)
        known, key = source._info.shifts, (point.layout.key, memory.layout.key, steps, gpu)
        if (sources := known.get(key)) is None:
            from caspar.analysis.shifting import gathers

            sources = known[key] = gathers(
                source._info, source._raw.parameters, point.layout, memory.layout, steps, gpu
            )
        if gpu is None:
            flats = point.flat.take(sources[0], -1), memory.flat.take(sources[1], -1)
        else:
            with library_of(gpu):
                flats = tuple(x.flat.take(at, -1) if at.size else x.flat for x, at in zip((point, memory), sources))
        self._source, self._point, self._memory = (
            source,
            FlatArrays(flats[0], point.layout),
            FlatArrays(flats[1], memory.layout),
        )

    def shifted(self, steps: int = 1) -> WarmStart:
        """Moved by so many more stages."""
        return WarmStart(self._source, self._point, self._memory, steps)

    def __getitem__(self, e: Any) -> Any:
        return self._moved()[e]

    @property
    def x(self) -> Any:
        """All unknowns as one flat array, in the order of the problem's `variables`."""
        return self._moved().x

    def multiplier(self, constraint: Any) -> Any:
        """As `Result.multiplier`. Those of bounds follow from the gradient at the moved point."""
        return self._moved().multiplier(constraint)

    @property
    def _kind(self) -> Kind | None:
        return self._source._kind

    def _moved(self) -> Result:
        """The source with this point and memory, and without anything that it has worked out from its own."""
        moved, kind = object.__new__(type(self._source)), type(self._source)
        own = {name: x for name, x in vars(self._source).items() if not hasattr(kind, name)}
        vars(moved).update(own, _raw=self._source._raw._replace(point=self._point, memory=self._memory))
        return moved

    def __repr__(self) -> str:
        return f"WarmStart({', '.join(x.name for x in self._source._info.problem.variables[:10])})"
