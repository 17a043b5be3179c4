"""Problems from files, and solutions back to them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from caspar.errors import FormatError, naming_shortages, unknown_name
from caspar.formats import bal, colmap, g2o, nl
from caspar.formats.bal import Bal
from caspar.formats.colmap import Colmap
from caspar.formats.colmap.folder import NEEDED, form_of
from caspar.formats.files import FileName, read_chunks, text_suffix
from caspar.formats.g2o import STARTS, G2o
from caspar.formats.g2o.tags import WEIGHTS
from caspar.formats.nl import Nl

__all__ = ["Bal", "Colmap", "G2o", "Nl", "read"]

MAX_BYTES = 16 * 2**30


class Format(NamedTuple):
    name: str
    #: Takes the path, the chunks of its text, `max_bytes`, and those `options` of `read` that were given.
    read: Callable[..., Any]
    options: tuple[str, ...]
    #: How a file is recognised: by a regular expression for the start of its text, or else by its suffix.
    start: str = "(?!)"
    suffix: str | None = None


def _refuse_bundler(path: FileName, *_: Any, **options: Any) -> NoReturn:
    raise FormatError(path, 1, "Bundler files are not supported; BAL, g2o, AMPL .nl and COLMAP are")


FORMATS = (
    Format("Bundler", _refuse_bundler, ("loss", "weights", "start"), r"# Bundle file", ".out"),
    Format("g2o", g2o.read, ("loss", "weights", "start"), r"(#.*\s*)*+(VERTEX|EDGE|FIX|PARAMS|ROBOTLASER)", ".g2o"),
    Format("AMPL .nl", nl.read, (), r"[gbzh]\d+\s", ".nl"),
)
#: Any other file, and any folder.
BAL = Format("BAL", bal.read, ("loss",))
COLMAP = Format("a COLMAP model", colmap.read, ("loss", "hold", "priors"))
_MEANT_FOR = {
    "loss": "a loss needs residuals, as in BAL and g2o files",
    "weights": "weights are an option for g2o files",
    "start": "start is an option for g2o files",
    **dict.fromkeys(("hold", "priors"), "hold and priors are options for a COLMAP model, which is a folder"),
}


@naming_shortages
def read(
    path: FileName,
    *,
    loss: Callable[[Any], Any] | None = None,
    weights: str | None = None,
    start: str | None = None,
    max_bytes: float = MAX_BYTES,
    hold: str | Iterable[str] = (),
    priors: FileName | None = None,
) -> Bal | G2o | Nl | Colmap:
    """A problem file, plain or compressed (.gz, .bz2, .xz), as an object with `.problem` and `.write(path, result)`.

    `loss` is as in `least_squares`. `weights` says whose reading of a pose graph's information to follow: "gtsam" (the
    default) or "g2o". `max_bytes` limits the decompressed size. Any refusal of the file is a FormatError.

    A pose graph's `start` is "file", "chordal", or by default "auto": whichever of those has the lower cost.

    A folder is a COLMAP model. `hold` names parts of it that stay, such as "rotations" or "poses:1,2", and `priors` is
    a file of the cameras' known positions.
    """
    if weights is not None and weights not in WEIGHTS:
        raise unknown_name("weights", weights, WEIGHTS)
    if start is not None and start not in STARTS:
        raise unknown_name("start", start, STARTS)
    if Path(path).name.partition(".")[0] in NEEDED and not Path(path).is_dir() and form_of(Path(path).parent):
        raise FormatError(path, None, f"this is one file of a COLMAP model. Name its folder, {Path(path).parent}")
    options = {"loss": loss, "weights": weights, "start": start, "hold": hold or None, "priors": priors}
    given = {name: value for name, value in options.items() if value is not None}
    with closing(read_chunks(path, max_bytes)) as chunks:
        head = "" if Path(path).is_dir() else next(chunks, "")
        found = _format_of(Path(path), head.lstrip())
        for name in given:
            if name not in found.options:
                raise FormatError(path, None, f"{_MEANT_FOR[name]}, and this is read as {found.name}")
        return found.read(path, chain([head], chunks), max_bytes, **given)


def _format_of(path: Path, head: str) -> Format:
    """The text takes precedence over the suffix."""
    by_text = (known for known in FORMATS if re.match(known.start, head))
    by_suffix = (known for known in FORMATS if known.suffix == text_suffix(path) and not head[:1].isdigit())
    return COLMAP if path.is_dir() else next(chain(by_text, by_suffix), BAL)
