"""The records of an AMPL .nl file, in text or binary. Each has fields, and perhaps a letter before them, its key."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod

from caspar.errors import FormatError
from caspar.formats.files import FileName
from caspar.formats.numbers import fault, quoted

HEADER_LINES = 10
#: By the first letter of a binary file, the types of an integer and of an operator's code.
BINARY_FORMS = {"b": ("i", "i"), "z": ("i", "h"), "h": ("q", "h")}
#: By the header's kind of arithmetic. 0 leaves it open.
BYTE_ORDERS = {0: "=", 1: "<", 2: ">"}


class Records(ABC):
    """Fields come as words in either form, so that both are checked alike. Refusals point at the latest record."""

    line: int | None = None
    comment = ""

    @abstractmethod
    def next_key(self) -> str:
        """Empty at the end of the file."""

    @abstractmethod
    def fields(self, kinds: str, what: str) -> list[str]:
        """Those after a key, or else a record's. i: an integer, o: an operator, s: a short, l: a long, n: a real, and
        w: a name."""

    @abstractmethod
    def refusal(self, cause: str) -> FormatError: ...

    def key(self, what: str) -> str:
        if not (key := self.next_key()):
            raise self._cut_short(what)
        return key

    def integer(self, what: str, below: int = 2**31) -> int:
        return self.whole(self.fields("i", what)[0], what, below)

    def whole(self, word: str, what: str = "a count", below: int = 2**31) -> int:
        if not (word.isascii() and word.isdigit() and len(word) < 20 and int(word) < below):
            raise self.refusal(f"{quoted(word)} is not {what}: that must be a whole number below {below:,}")
        return int(word)

    def number(self, word: str, finite: bool = True) -> float:
        try:
            value = float(word)
        except ValueError:
            raise self.refusal(f"{quoted(word)} {fault(word) or 'is not a number'}") from None
        if math.isnan(value) or (finite and math.isinf(value)):
            raise self.refusal(f"{quoted(word)} is not a finite number")
        return value

    def _cut_short(self, what: str) -> FormatError:
        return self.refusal(f"the file ends inside {what}: it is cut short, or its counts are wrong")


class Lines(Records):
    """A record is a line that holds more than a comment."""

    def __init__(self, file: FileName, text: str) -> None:
        self.file, self._lines, self.line = file, enumerate(text.split("\n"), 1), 1
        self._after_key: str | None = None

    def _next(self) -> str:
        for line, text in self._lines:
            text, _, comment = text.partition("#")
            if text := text.strip():
                self.line, self.comment = line, comment
                return text
        return ""

    def next_key(self) -> str:
        text = self._next()
        self._after_key = text[1:]
        return text[:1]

    def words(self, what: str) -> list[str]:
        text, self._after_key = self._after_key, None
        if text is None and not (text := self._next()):
            raise self._cut_short(what)
        return text.split()

    def fields(self, kinds: str, what: str) -> list[str]:
        if len(words := self.words(what)) != len(kinds):
            raise self.refusal(f"this line of {what} needs {len(kinds)} values, and has {len(words)}")
        return words

    def refusal(self, cause: str) -> FormatError:
        return FormatError(self.file, self.line, cause)


class Packed(Records):
    """What follows the header of a binary file. A name is its length and then its bytes."""

    def __init__(self, file: FileName, data: bytes, start: int, form: str, order: str) -> None:
        self.file, self._data, self._at, self._record = file, data, start, start
        integer, operator = BINARY_FORMS[form]
        types = {"i": integer, "o": operator, "s": "h", "l": "i", "n": "d", "w": "I"}
        self._layouts = {kind: struct.Struct(order + code) for kind, code in types.items()}

    def next_key(self) -> str:
        self._record, self._at = self._at, self._at + 1
        return self._data[self._record : self._at].decode("latin-1")

    def fields(self, kinds: str, what: str) -> list[str]:
        self._record, words = self._at, []
        for kind in kinds:
            (value,) = self._layouts[kind].unpack(self._take(self._layouts[kind].size, what))
            words.append(self._take(value, what).decode(errors="replace") if kind == "w" else repr(value))
        return words

    def _take(self, size: int, what: str) -> bytes:
        if self._at + size > len(self._data):
            raise self._cut_short(what)
        self._at += size
        return self._data[self._at - size : self._at]

    def refusal(self, cause: str) -> FormatError:
        return FormatError(self.file, None, f"at byte {self._record:,}, {cause}")
