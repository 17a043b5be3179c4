"""What `check` returns."""

from __future__ import annotations

from dataclasses import dataclass

from caspar.model.places import Place


@dataclass(frozen=True)
class Finding:
    #: "undefined", "domain", "not_finite", "unused", "constant_constraint", "scaling" or "rank_deficient".
    kind: str
    message: str
    #: "file:line", or None where no one line is at fault.
    location: str | None = None

    @classmethod
    def at(cls, kind: str, message: str, place: Place | None) -> Finding:
        return cls(kind, message, None if place is None else str(place))

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" + (f" ({self.location})" if self.location else "")

    __repr__ = __str__
