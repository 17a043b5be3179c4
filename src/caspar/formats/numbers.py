"""Text as a stream of numbers, whatever its line layout. Lines are worked out only to place a refusal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from caspar.errors import FormatError
from caspar.formats.files import FileName

#: Room for any float64 written out in full. Without a bound, a file with no spaces would be gathered whole.
LONGEST_WORD = 2000


class Numbers:
    """Holds one chunk at a time. A `place` counts numbers from the start of the piece that `take` yielded last."""

    def __init__(self, file: FileName, chunks: Iterable[str]) -> None:
        self._file, self._chunks = file, chain(chunks, ["\n"])
        self._text, self._first_line = "", 1
        self._cut_word = ""  # the end of the chunk, which may go on in the next
        self._values, self._start, self._end = np.empty(0), 0, 0
        self._last_line = 1  # of the latest chunk that had any number

    def take(self, count: int, what: str) -> Iterator[tuple[int, np.ndarray]]:
        """The next `count` numbers in pieces, each with how many came before it."""
        taken = 0
        while taken < count:
            if self.at_end():
                cause = f"the file ends after {taken:,} of the {count:,} numbers for {what}"
                raise FormatError(self._file, self._last_line, f"{cause}: it is cut short, or its counts are wrong")
            self._start, self._end = self._end, min(self._end + count - taken, len(self._values))
            yield taken, self._values[self._start : self._end]
            taken += self._end - self._start

    def at_end(self) -> bool:
        while self._end == len(self._values):
            if (chunk := next(self._chunks, None)) is None:
                return True
            self._load(chunk)
        return False

    def refusal(self, place: int, cause: str) -> FormatError:
        """The error for one word; `cause` follows the word itself."""
        word = next(islice(re.finditer(r"\S+", self._text), self._start + place, None))
        line = self._first_line + self._text.count("\n", 0, word.start())
        return FormatError(self._file, line, f"{quoted(word[0])} {cause}")

    def _load(self, chunk: str) -> None:
        self._first_line += self._text.count("\n")
        text = self._cut_word + chunk
        last = text.rsplit(maxsplit=1)[-1] if text[-1:].strip() else ""
        self._cut_word = last if len(last) <= LONGEST_WORD else ""
        self._text, self._start, self._end = text.removesuffix(self._cut_word), 0, 0
        try:
            self._values = _parse(self._text)
        except ValueError:
            place, cause = next((k, cause) for k, word in enumerate(self._text.split()) if (cause := fault(word)))
            raise self.refusal(place, cause) from None
        if len(last) > LONGEST_WORD:
            raise self.refusal(len(self._values) - 1, f"is longer than {LONGEST_WORD} characters")
        if not (finite := np.isfinite(self._values)).all():
            raise self.refusal(int(finite.argmin()), "is not a finite number")
        if len(self._values):
            self._last_line = self._first_line + self._text.rstrip().count("\n")


def quoted(word: str) -> str:
    """A word of a file, short enough for a message."""
    return repr(word if len(word) <= 40 else f"{word[:40]}...")


def _parse(text: str) -> np.ndarray:
    return np.loadtxt([text.replace("\n", " ")], comments=None, ndmin=1) if text.strip() else np.empty(0)


def fault(word: str) -> str | None:
    """Why a word is not a number, if it is not."""
    try:
        _parse(word)
    except ValueError:
        if "\ufffd" in word or "\0" in word:
            return "is not UTF-8 text. If the file is compressed, end its name with .gz, .bz2 or .xz"
        if "," in word:
            return "is not a number: write decimal points, not commas, and put spaces between numbers"
        return "is not a number"
    return None
