"""The lines of an AMPL .nl file, one at a time, with their comments set apart."""

from __future__ import annotations

import math

from caspar.errors import FormatError
from caspar.formats.files import FileName
from caspar.formats.numbers import fault, quoted


class Lines:
    """An iterator over the lines that hold more than a comment. Refusals point at the latest."""

    def __init__(self, file: FileName, text: str) -> None:
        self.file, self._lines = file, enumerate(text.split("\n"), 1)
        self.line, self.comment = 1, ""

    def __iter__(self) -> Lines:
        return self

    def __next__(self) -> str:
        for line, text in self._lines:
            text, _, comment = text.partition("#")
            if text := text.strip():
                self.line, self.comment = line, comment
                return text
        raise StopIteration

    def take(self, what: str) -> str:
        if (text := next(self, None)) is None:
            raise self.refusal(f"the file ends inside {what}: it is cut short, or its counts are wrong")
        return text

    def refusal(self, cause: str) -> FormatError:
        return FormatError(self.file, self.line, cause)

    def words(self, text: str, count: int, what: str) -> list[str]:
        if len(words := text.split()) != count:
            raise self.refusal(f"this line of {what} needs {count} values, and has {len(words)}")
        return words

    def whole(self, word: str, what: str = "a count", below: int = 2**31) -> int:
        word = word.strip()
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
