"""Text files, plain or compressed: read in chunks, and written whole or not at all."""

from __future__ import annotations

import errno
import importlib
import os
import shutil
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, TextIO

from caspar.errors import FormatError

FileName = str | os.PathLike[str]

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
    compressed, max_bytes = Path(path).suffix.lower() in COMPRESSORS, float(max_bytes)
    try:
        size = 0 if compressed else os.path.getsize(path)
        with _open(path, "rt", encoding="utf-8-sig", errors="replace") as text:
            while size <= max_bytes and (chunk := text.read(CHUNK)):
                size = text.buffer.tell() if text.seekable() else size + len(chunk)
                if size <= max_bytes:
                    yield chunk
    except IsADirectoryError:
        raise FormatError(path, None, "this is a folder, not a file; COLMAP models are not supported") from None
    except Exception as error:  # each decompressor has its own kinds
        raise FormatError(path, None, getattr(error, "strerror", None) or f"cannot decompress: {error}") from error
    if size > max_bytes:
        raise FormatError(path, None, f"the text is longer than the limit of {max_bytes:,.0f} bytes (max_bytes)")


def check_writable(path: FileName) -> None:
    """Raise now the OSError that writing would, as far as that can be foreseen."""
    if os.path.isdir(path) or not os.path.basename(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    if not _is_stream(path):
        _folder_beside(path).cleanup()


def write_chunks(path: FileName, chunks: Iterable[str]) -> None:
    """Write aside, then rename: if anything fails, an earlier file stays whole."""
    check_writable(path)
    if _is_stream(path):
        return _write(path, chunks)
    with _folder_beside(path) as folder:
        aside = Path(folder, Path(path).name)
        _write(aside, chunks)
        with open(aside, "rb+") as written:
            os.fsync(written.fileno())
        if os.path.exists(path):
            shutil.copymode(path, aside)
        aside.replace(os.path.realpath(path))


def _write(path: FileName, chunks: Iterable[str]) -> None:
    with _open(path, "wt", encoding="utf-8", newline="\n") as text:
        text.writelines(chunks)


def _is_stream(path: FileName) -> bool:
    """A pipe or a device is written to, never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _folder_beside(path: FileName) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=os.path.dirname(os.path.realpath(path)))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
