"""Problems from files, and solutions back to them."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from caspar.errors import FormatError
from caspar.formats import bal
from caspar.formats.bal import Bal
from caspar.formats.files import FileName, read_chunks, text_suffix

__all__ = ["Bal", "read"]

MAX_BYTES = 16 * 2**30
#: Each format by name, with its suffix and how its text begins. BAL has neither, so it is what remains.
SIGNS = {
    "Bundler": (".out", r"# Bundle file"),
    "g2o": (".g2o", r"(VERTEX|EDGE)"),
    "AMPL .nl": (".nl", r"[gb]\d+\s"),
}
READERS = {"BAL": bal.read}


def read(path: FileName, *, loss: Callable[[Any], Any] | None = None, max_bytes: float = MAX_BYTES) -> Bal:
    """A problem file, plain or compressed (.gz, .bz2, .xz), as an object with `.problem` and `.write(path, result)`.

    `loss` is as in `least_squares`. `max_bytes` limits the decompressed size. Any refusal is a FormatError.
    """
    with closing(read_chunks(path, max_bytes)) as chunks:
        head = next(chunks, "")
        name = _format_of(Path(path), head)
        if name not in READERS:
            raise FormatError(path, 1, f"{name} files are not supported; only {', '.join(READERS)} can be read")
        return READERS[name](path, chain([head], chunks), loss)


def _format_of(path: Path, head: str) -> str:
    """The text counts for more than the name."""
    head = head.lstrip()
    by_text = (name for name, (_, start) in SIGNS.items() if re.match(start, head))
    by_suffix = (name for name, (suffix, _) in SIGNS.items() if suffix == text_suffix(path) and not head[:1].isdigit())
    return next(chain(by_text, by_suffix), "BAL")
