"""The parts of a model that stay as they are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from caspar.errors import ModelError, unknown_name

#: What each name holds, and whose ids may follow it.
PARTS = {
    "focal": (["focal"], "camera"),
    "distortion": (["distortion"], "camera"),
    "intrinsics": (["focal", "distortion"], "camera"),
    "rotations": (["rotations"], "image"),
    "translations": (["translations"], "image"),
    "poses": (["rotations", "translations"], "image"),
    "rigs": (["rigs"], "rig"),
    "points": (["points"], "point"),
}


class FixedParts:
    """From names such as "rotations", "focal,points" and "poses:1,2"."""

    def __init__(self, names: str | Iterable[str]) -> None:
        self._wholly, self._some = {"principal point", "size"}, dict[str, set[int]]()
        self._named: list[tuple[str, set[int]]] = []
        for text in [names] if isinstance(names, str) else names:
            listed, colon, ids = str(text).partition(":")
            for name in (word.strip().lower() for word in listed.split(",")):
                if name not in PARTS:
                    raise unknown_name("part to hold", name, PARTS)
                parts, kind = PARTS[name]
                if not colon:
                    self._wholly.update(parts)
                    continue
                try:
                    numbers = set(map(int, ids.split(",")))
                except ValueError:
                    raise ModelError(f"Give {kind} ids after the colon, as in {name}:1,2; got {text!r}") from None
                self._named.append((kind, numbers))
                for part in parts:
                    self._some.setdefault(part, set()).update(numbers)

    def check(self, **known: Iterable[int]) -> None:
        for kind, numbers in self._named:
            if unknown := numbers.difference(known[kind]):
                raise ModelError(f"The model has no {kind} {min(unknown)} to hold")

    def any_of(self, *parts: str) -> bool:
        return any(part in self._wholly or part in self._some for part in parts)

    def mask(self, parts: Sequence[str], ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """A row for each id, and a column for each part."""
        return np.column_stack([np.isin(ids, [*self._some.get(x, ())]) | (x in self._wholly) for x in parts])
