"""Problems from files, and solutions back to them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from caspar.errors import FormatError, naming_shortages, unknown_name
from caspar.formats import bal, colmap, g2o, nl
from caspar.formats.bal import Bal
from caspar.formats.colmap import Colmap
from caspar.formats.colmap.folder import NEEDED, form_of
from caspar.formats.files import FileName, read_chunks, text_suffix
from caspar.formats.g2o import WEIGHTS, G2o
from caspar.formats.nl import Nl

__all__ = ["Bal", "Colmap", "G2o", "Nl", "read"]

MAX_BYTES = 16 * 2**30
#: Each format by name, with its suffix and how its text begins. BAL has neither, so it is what remains.
SIGNS = {
    "Bundler": (".out", r"# Bundle file"),
    "g2o": (".g2o", r"(#.*\s*)*+(VERTEX|EDGE|FIX|PARAMS|ROBOTLASER)"),
    "AMPL .nl": (".nl", r"[gbzh]\d+\s"),
}


@naming_shortages
def read(
    path: FileName,
    *,
    loss: Callable[[Any], Any] | None = None,
    weights: str | None = None,
    max_bytes: float = MAX_BYTES,
    hold: str | Iterable[str] = (),
    priors: FileName | None = None,
) -> Bal | G2o | Nl | Colmap:
    """A problem file, plain or compressed (.gz, .bz2, .xz), as an object with `.problem` and `.write(path, result)`.

    `loss` is as in `least_squares`. `weights` says whose reading of a pose graph's information to follow: "gtsam" (the
    default) or "g2o". `max_bytes` limits the decompressed size. Any refusal of the file is a FormatError.

    A folder is a COLMAP model. `hold` names parts of it that stay, such as "rotations" or "poses:1,2", and `priors` is
    a file of the cameras' known positions.
    """
    if weights is not None and weights not in WEIGHTS:
        raise unknown_name("weights", weights, WEIGHTS)
    if Path(path).is_dir():
        if weights is not None:
            raise FormatError(path, None, "weights are an option for g2o files, and this is read as a COLMAP model")
        return colmap.read(path, loss, hold or (), priors, max_bytes)
    if (hold or priors is not None) and Path(path).exists():
        raise FormatError(path, None, "hold and priors are options for a COLMAP model, which is a folder")
    if Path(path).name.partition(".")[0] in NEEDED and form_of(Path(path).parent):
        raise FormatError(path, None, f"this is one file of a COLMAP model. Name its folder, {Path(path).parent}")
    with closing(read_chunks(path, max_bytes)) as chunks:
        head = next(chunks, "")
        name, text = _format_of(Path(path), head), chain([head], chunks)
        if name == "Bundler":
            raise FormatError(path, 1, "Bundler files are not supported; BAL, g2o, AMPL .nl and COLMAP are")
        if name == "g2o":
            return g2o.read(path, text, loss, weights or "gtsam")
        if weights is not None:
            raise FormatError(path, None, f"weights are an option for g2o files, and this is read as {name}")
        if name == "BAL":
            return bal.read(path, text, loss)
        if loss is not None:
            raise FormatError(path, None, "a loss needs residuals, as in BAL and g2o files; an .nl file has none")
        return nl.read(path, text, max_bytes)


def _format_of(path: Path, head: str) -> str:
    """The text counts for more than the name."""
    head = head.lstrip()
    by_text = (name for name, (_, start) in SIGNS.items() if re.match(start, head))
    by_suffix = (name for name, (suffix, _) in SIGNS.items() if suffix == text_suffix(path) and not head[:1].isdigit())
    return next(chain(by_text, by_suffix), "BAL")
