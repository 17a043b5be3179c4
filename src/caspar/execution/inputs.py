"""What a solve is given: parameters, a start, and what an earlier solve has left."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from caspar.backends.exchange import Kind
from caspar.errors import ModelError


@dataclass(slots=True)
class Inputs:
    """Arrays of NumPy, or of CuPy on the solver's GPU. In a batch, those that vary have one more leading axis."""

    parameters: dict[Any, Any]
    start: Any
    memory: Mapping[str, Any]
    #: Where results go back to, if not to NumPy.
    kind: Kind | None = None

    @property
    def varying(self) -> dict[Any, Any]:
        return {x: value for x, value in (self.parameters | self.start).items() if value.ndim > x.ndim}

    def has_nan(self) -> bool:
        """Whether a parameter has one, which no other start or method can mend."""
        return any(bool((value != value).any()) for value in self.parameters.values())

    def count(self) -> int:
        """The number of members."""
        counts = [(x.name, len(value)) for x, value in self.varying.items()]
        counts += [("warm_start", len(rows)) for rows in self.memory.values() if rows.ndim > 1][:1]
        if not counts:
            raise ModelError(
                "Nothing varies in this batch. Give x0 or a parameter one more leading axis than its symbol has"
            )
        if len({count for _, count in counts}) > 1:
            found = ", ".join(f"{name!r} has {count}" for name, count in counts)
            raise ModelError(f"All that varies in a batch must have the same number of rows, but {found}")
        return counts[0][1]

    def changed(self, shared: Callable[[Any], Any], varying: Callable[[Any], Any]) -> Inputs:
        parameters, start = (
            {x: varying(value) if value.ndim > x.ndim else shared(value) for x, value in values.items()}
            for values in (self.parameters, self.start)
        )
        memory = {name: varying(rows) if rows.ndim > 1 else shared(rows) for name, rows in self.memory.items()}
        return Inputs(parameters, start, memory, self.kind)

    def __getitem__(self, members: int | slice) -> Inputs:
        return self.changed(lambda value: value, lambda rows: rows[members, ...])
