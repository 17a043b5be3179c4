"""Compiled code on disk, named by a hash of all that went into it.

Entries are written aside and renamed in, and carry a checksum, so any number of threads and processes can share the
folder, and a damaged entry is built again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

log = logging.getLogger("caspar")

_CHECKSUM = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[0-9a-f]{64}\.(so|cubin)")
_locks = [threading.Lock() for _ in range(16)]  # threads that want one entry wait for the first to build it
os.register_at_fork(after_in_child=lambda: _locks.__setitem__(slice(None), [threading.Lock() for _ in _locks]))


def folder() -> Path:
    if chosen := os.environ.get("CASPAR_CACHE_DIR"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("caspar")


def entries() -> list[Path]:
    """The files that are ours. The folder may hold others."""
    return [path for path in folder().glob("*") if _ENTRY.fullmatch(path.name)]


def cached(ingredients: Sequence[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    key = hashlib.sha256("\0".join(ingredients).encode())
    path = folder() / (key.hexdigest() + suffix)
    with _locks[key.digest()[0] % len(_locks)]:
        try:
            stored = path.read_bytes()
        except OSError:
            stored = b""
        if hashlib.sha256(stored[:-_CHECKSUM]).digest() == stored[-_CHECKSUM:]:
            log.debug("Found %s in the cache", path.name)
            return stored[:-_CHECKSUM]
        log.info("Compiling %s", path.name)
        built = build()
        _store(path, built + hashlib.sha256(built).digest())
        return built


def _store(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="partial-", dir=path.parent) as aside:
            Path(aside, path.name).write_bytes(content)
            Path(aside, path.name).replace(path)
    except OSError as error:
        log.warning("Compiled code is not being cached: %s", error)
