"""One way through the records of a COLMAP file, text or binary. Either ends as binary `data`, for pycolmap to load.

Its own readers take a file that is cut short for a whole one, and name no line. Fields are in `struct`'s notation.
"""

from __future__ import annotations

import math
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import FormatError
from caspar.formats.numbers import fault, quoted


class Cursor(ABC):
    path: Path
    data: bytes | bytearray
    line: int | None = None

    def refusal(self, cause: str) -> FormatError:
        return FormatError(self.path, self.line, cause)

    @abstractmethod
    def records(self) -> Iterator[None]:
        """Each record in turn."""

    @abstractmethod
    def take(self, fields: str) -> tuple[Any, ...]: ...

    @abstractmethod
    def choice(self, numbers: Mapping[str, int]) -> str | int:
        """A name, which binary files hold as a number. An unknown one is returned as it stands."""

    @abstractmethod
    def name(self) -> str:
        """An image's."""

    @abstractmethod
    def rows(self, fields: str) -> list[np.ndarray]:
        """The columns of the table that ends a record."""

    def _finite(self, numbers: tuple[Any, ...]) -> tuple[Any, ...]:
        if not all(map(math.isfinite, numbers)):
            raise self.refusal("a number is not finite")
        return numbers


def _row_type(fields: str) -> np.dtype:
    return np.dtype([("", f"<{field}") for field in fields])


class Binary(Cursor):
    def __init__(self, path: Path, data: bytes) -> None:
        self.path, self.data, self._at = path, data, 0

    def _advance(self, size: int) -> int:
        if size > len(self.data) - self._at:
            raise self.refusal("the file is cut short, or its counts are wrong" if self.data else "the file is empty")
        self._at += size
        return self._at - size

    def records(self) -> Iterator[None]:
        (count,) = self.take("Q")
        yield from (None for _ in range(count))
        if self._at < len(self.data):
            raise self.refusal(f"the file goes on after the {count:,} records that it counts")

    def take(self, fields: str) -> tuple[Any, ...]:
        return self._finite(struct.unpack_from(f"<{fields}", self.data, self._advance(struct.calcsize(f"<{fields}"))))

    def choice(self, numbers: Mapping[str, int]) -> str | int:
        (number,) = self.take("i")
        return next((name for name in numbers if numbers[name] == number), number)

    def name(self) -> str:
        end = self.data.find(b"\0", self._at)
        start = self._advance((len(self.data) if end < 0 else end) + 1 - self._at)
        return self.data[start:end].decode(errors="replace")

    def rows(self, fields: str) -> list[np.ndarray]:
        (count,), row = self.take("Q"), _row_type(fields)
        table = np.frombuffer(self.data, row, count, self._advance(count * row.itemsize))
        return [table[name] for name in row.names or ()]


class Text(Cursor):
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.data, self._text = path, bytearray(8), text
        self._lines, self._words = enumerate(text.split("\n"), 1), iter(list[str]())

    def records(self) -> Iterator[None]:
        count = 0
        for self.line, self._record in self._lines:  # noqa: B020
            if (words := self._record.split()) and not words[0].startswith("#"):
                self._words, count = iter(words), count + 1
                yield
                if extra := next(self._words, None):
                    raise self.refusal(f"{quoted(extra)} is one word more than this record takes")
        self.line, stated = None, re.search(r"^#\s*Number\s+of\s+(\w+):\s*(\d{1,20})", self._text[:2000], re.MULTILINE)
        if stated and int(stated[2]) != count:
            raise self.refusal(f"its header counts {stated[2]} {stated[1]}, but it has {count}: is it cut short?")
        struct.pack_into("<Q", self.data, 0, count)

    def _word(self) -> str:
        if (word := next(self._words, None)) is None:
            raise self.refusal("the line ends before its record does")
        return word

    def _number(self, word: str, field: str) -> float:
        try:
            struct.pack(f"<{field}", number := (float if field == "d" else int)(word))
        except (ValueError, struct.error):
            raise self.refusal(f"{quoted(word)} {fault(word) or 'is not a whole number in range'}") from None
        return number

    def take(self, fields: str) -> tuple[Any, ...]:
        numbers = tuple(self._number(self._word(), field) for field in fields)
        self.data += struct.pack(f"<{fields}", *numbers)
        return self._finite(numbers)

    def choice(self, numbers: Mapping[str, int]) -> str:
        self.data += struct.pack("<i", numbers.get(name := self._word(), -1))
        return name

    def name(self) -> str:
        """It is the rest of the line, and keypoints fill the next."""
        count = len([self._word(), *self._words])
        name = self._record.split(maxsplit=len(self._record.split()) - count)[-1].strip()
        if "\ufffd" in name or "\0" in name:
            raise self.refusal(f"the name {quoted(name)} is not UTF-8 text")
        self.data += name.encode() + b"\0"
        self.line, keypoints = next(self._lines, (self.line or 0, ""))
        self._words = iter(keypoints.split())
        return name

    def rows(self, fields: str) -> list[np.ndarray]:
        words, width = list(self._words), len(fields)
        if len(words) % width:
            raise self.refusal(f"the line ends within a group of {width} numbers")
        columns = [[self._number(word, field) for word in words[k::width]] for k, field in enumerate(fields)]
        table = np.array(list(zip(*columns)), row := _row_type(fields))
        self.data += struct.pack("<Q", len(table)) + table.tobytes()
        return [table[name] for name in row.names or ()]
