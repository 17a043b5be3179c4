"""A list that is only a copy, and so refuses changes that would be lost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from caspar.errors import ModelError

T = TypeVar("T")


class ReadOnlyError(ModelError, AttributeError):
    """As from a tuple."""


class Listing(list[T]):
    def __init__(self, items: Iterable[T], advice: str) -> None:
        super().__init__(items)
        self._advice = advice

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ReadOnlyError(f"This list is a copy, so changing it would have no effect. {self._advice}")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)
