"""Files, plain or compressed: read in chunks, and written whole or not at all."""

from __future__ import annotations

import importlib
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, TextIO

from caspar.errors import FormatError
from caspar.outputs import FileName as FileName, file_aside

CHUNK = 2**18
#: The module for each suffix, and its settings for writing: the highest levels take minutes and gain little on numbers.
COMPRESSORS: dict[str, tuple[str, dict[str, int]]] = {
    ".gz": ("gzip", {"compresslevel": 4}),
    ".bz2": ("bz2", {}),
    ".xz": ("lzma", {"preset": 1}),
}


def text_suffix(path: Path) -> str:
    """The suffix, without that of the compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSORS else path).suffix.lower()


def _open(path: FileName, mode: str, **options: Any) -> TextIO:
    module, settings = COMPRESSORS.get(Path(path).suffix.lower(), ("io", {}))
    return importlib.import_module(module).open(path, mode, **options, **(settings if mode == "wt" else {}))


def read_chunks(path: FileName, max_bytes: float) -> Generator[str, None, None]:
    """The text, with every line ending as a newline. Bytes that are not UTF-8 become U+FFFD, for a parser to place."""
    return _chunks(path, float(max_bytes), "rt", encoding="utf-8-sig", errors="replace")


def read_bytes(path: FileName, max_bytes: float) -> bytes:
    return b"".join(_chunks(path, float(max_bytes), "rb"))


def _chunks(path: FileName, max_bytes: float, mode: str, **options: str) -> Generator[Any, None, None]:
    try:
        size = 0 if Path(path).suffix.lower() in COMPRESSORS else os.path.getsize(path)
        with _open(path, mode, **options) as file:
            while size <= max_bytes and (chunk := file.read(CHUNK)):
                size = getattr(file, "buffer", file).tell() if file.seekable() else size + len(chunk)
                if size <= max_bytes:
                    yield chunk
    except Exception as error:  # each decompressor has its own kinds
        raise FormatError(path, None, getattr(error, "strerror", None) or f"cannot decompress: {error}") from error
    if size > max_bytes:
        raise FormatError(path, None, f"the text is longer than the limit of {max_bytes:,.0f} bytes (max_bytes)")


def write_chunks(path: FileName, chunks: Iterable[str]) -> None:
    with file_aside(path) as aside, _open(aside, "wt", encoding="utf-8", newline="\n") as text:
        text.writelines(chunks)
