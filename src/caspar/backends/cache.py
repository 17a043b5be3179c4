"""Compiled code on disk, named by a hash of all that went into it.

Entries are written aside and renamed in, and carry a checksum, so any number of threads and processes can share the
folder, and a damaged entry is built again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from caspar import system
from caspar.backends import jit
from caspar.threads import side_by_side

log = logging.getLogger("caspar")

_CHECKSUM = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{64}\.(c|so|cubin|executable|artefact)")
_locks = [threading.Lock() for _ in range(16)]  # threads that want one entry wait for the first to build it
system.after_fork(lambda: _locks.__setitem__(slice(None), [threading.Lock() for _ in _locks]))


def folder() -> Path:
    if chosen := os.environ.get("CASPAR_CACHE_DIR"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("caspar")


def entries() -> list[Path]:
    """The files that are ours. The folder may hold others."""
    return [path for path in folder().glob("*") if _ENTRY.fullmatch(path.name)]


@dataclass(frozen=True)
class CachedBinary:
    """Built code. A pickle holds only the name of its entry, so the programs that share a binary store it once."""

    name: str
    _content: bytes | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[type[CachedBinary], tuple[str]]:
        return CachedBinary, (self.name,)

    def content(self) -> bytes:
        return read(self.name) if self._content is None else self._content


def name_for(ingredients: Sequence[str], suffix: str, compiler: Sequence[str] = ()) -> str:
    """Its last digits stand for the compiler. Where none may run, what any other has built will do."""
    what, by = (hashlib.sha256("\0".join(words).encode()).hexdigest() for words in (ingredients, compiler))
    name = what[:48] + by[:16] + suffix
    if compiler and jit.is_disabled() and not os.path.exists(folder() / name):
        return min((path.name for path in folder().glob(f"{what[:48]}*{suffix}")), default=name)
    return name


def read(name: str) -> bytes:
    """An entry's content. It raises `LookupError` if there is none, or if it is damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        stored = b""
    if hashlib.sha256(content := stored[:-_CHECKSUM]).digest() != stored[-_CHECKSUM:]:
        raise LookupError(f"{name} is not in the cache")
    log.debug("Found %s in the cache", name)
    return content


def store(name: str, content: bytes) -> None:
    import tempfile

    home = folder()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=home) as aside:
            Path(aside, name).write_bytes(content + hashlib.sha256(content).digest())
            Path(aside, name).replace(home / name)
    except OSError as error:
        log.warning("Compiled code is not being cached: %s", error)


def remove(names: Sequence[str]) -> None:
    for name in names:
        with suppress(OSError):
            (folder() / name).unlink()


def holds(name: str) -> bool:
    """Whether there is such an entry. It may yet turn out damaged."""
    return os.path.exists(folder() / name)


def cached(name: str, build: Callable[[], bytes]) -> CachedBinary:
    with _locks[hash(name) % len(_locks)]:
        with suppress(LookupError):
            return CachedBinary(name, read(name))
        log.info("Compiling %s", name)
        store(name, built := build())
        return CachedBinary(name, built)


def build_all(build: Callable[[str], CachedBinary], sources: Sequence[str]) -> list[CachedBinary]:
    """Compile the units of a program side by side, the longest first."""
    texts = sorted(set(sources), key=len, reverse=True)
    built = dict(zip(texts, side_by_side(build, texts, os.cpu_count() or 1)))
    return [built[text] for text in sources]
