"""Outputs are written aside and then renamed: if anything fails, an earlier one stays whole."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from caspar.errors import CasparError, raise_if_shortage

FileName = str | os.PathLike[str]


def check_writable(path: FileName) -> None:
    """Raise now the OSError that writing would, as far as that can be foreseen."""
    if os.path.isdir(path) or not os.path.basename(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    if not _is_stream(path):
        with _folder_beside(path):
            pass


def check_folder(path: FileName) -> None:
    """The same for a folder, which need not exist yet."""
    final = Path(os.path.realpath(path))
    nearest = next(x for x in (final, *final.parents) if x.exists())
    if fault := errno.ENOTDIR if not nearest.is_dir() else None if os.access(nearest, os.W_OK) else errno.EACCES:
        raise OSError(fault, os.strerror(fault), os.fspath(path))


def check_apart(path: FileName, others: Iterable[FileName]) -> None:
    """Raise if writing `path` would replace one of the others, under whatever name."""
    for other in others:
        if os.path.realpath(path) == os.path.realpath(other) and not _is_stream(path):
            raise CasparError(f"Writing {path} would replace {other}. Give the output another name")


@contextmanager
def file_aside(path: FileName) -> Iterator[Path]:
    """Yields where to write, under the same name."""
    check_writable(path)
    if _is_stream(path):
        yield Path(path)
        return
    with _folder_beside(path) as folder:
        yield (aside := Path(folder, Path(path).name))
        with open(aside, "rb+") as written:
            os.fsync(written.fileno())
        if os.path.exists(path):
            shutil.copymode(path, aside)
        aside.replace(os.path.realpath(path))


@contextmanager
def folder_aside(path: FileName) -> Iterator[Path]:
    """Yields a folder whose files then move into `path`. Others that are there stay."""
    check_folder(path)
    final = Path(os.path.realpath(path))
    final.parent.mkdir(parents=True, exist_ok=True)
    with _folder_beside(final / "inside" if final.exists() else final) as folder:
        (aside := Path(folder, "new")).mkdir()
        yield aside
        if not final.exists():
            aside.rename(final)
            return
        names = [x.relative_to(aside) for x in aside.rglob("*") if x.is_file()]
        for name in names:
            (final / name).parent.mkdir(exist_ok=True)
            check_writable(final / name)
        for name in names:
            (aside / name).replace(final / name)


def _is_stream(path: FileName) -> bool:
    """A pipe or a device is written to, never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


@contextmanager
def _folder_beside(path: FileName) -> Iterator[str]:
    """An error in writing there names the output, which the user knows."""
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=os.path.dirname(os.path.realpath(path))) as folder:
            yield folder
    except OSError as error:
        if error.errno and (error.filename is None or ".partial-" in os.fspath(error.filename)):
            error.filename = os.fspath(path)
        raise_if_shortage(error)
        raise
