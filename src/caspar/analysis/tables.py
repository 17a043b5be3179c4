"""Reports as Markdown, which also reads well in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class Report(str):
    """A report. A prompt or a notebook shows it as it is, with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[" ".join(str(x).replace("|", r"\|").split()) for x in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def in_bytes(count: float) -> str:
    power = min(len(str(int(count))) - 1, 14) // 3
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}".replace("1e+03", "1000")
