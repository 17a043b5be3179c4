"""AMPL's .sol files ("Hooking Your Solver to AMPL", Gay, 1997). Their readers take text for either form of .nl."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from caspar.errors import FormatError
from caspar.execution.outcome import Status
from caspar.formats.files import FileName, read_chunks, write_chunks
from caspar.formats.nl.header import Opening
from caspar.formats.nl.records import Lines

#: AMPL's solve_result_num. Any other status is a failure.
OUTCOMES = {
    Status.converged: 0,
    Status.infeasible: 200,
    Status.unbounded: 300,
    Status.max_iterations: 400,
    Status.time_limit: 400,
    Status.cancelled: 400,
}
FAILURE = 500
#: The AMPL Solver Library reads no fewer options than these, and no line of over 511 bytes.
USUAL_OPTIONS, WIDTH = ["1", "1", "0"], 500
#: The kind of a suffix that has a real number for each variable.
OF_VARIABLES = 4


def write_solution(
    path: FileName, nl: Opening, message: str, outcome: int, duals: Any, x: Any, suffixes: Mapping[str, np.ndarray]
) -> None:
    """Readers refuse numbers that are not finite, so an array that has one is left out."""
    duals, x = (np.asarray(a).tolist() if np.isfinite(a).all() else [] for a in (duals, x))
    options = nl.options if len(nl.options) >= len(USUAL_OPTIONS) else USUAL_OPTIONS
    tolerance = (nl.tolerance or ["0"]) if options[1] == "3" else []

    def lines() -> Iterator[Any]:
        yield from textwrap.wrap(f"Caspar: {' '.join(message.split())}", WIDTH)
        yield from ("", "Options", len(options) + 2 * len(tolerance), *options)
        yield from (nl.rows, len(duals), nl.unknowns, len(x), *tolerance, *duals, *x, f"objno 0 {outcome}")
        for name, values in suffixes.items():
            if np.isfinite(values).all():
                yield from (f"suffix {OF_VARIABLES} {len(values)} {len(name) + 1} 0 0", name)
                yield from (f"{k} {value}" for k, value in enumerate(values.tolist()))

    write_chunks(path, (f"{line}\n" for line in lines()))


def write_refusal(path: FileName, problem: FileName, cause: str) -> None:
    """No values, but the problem's counts if its file gets that far: JuMP checks them before it shows the cause."""
    try:
        with closing(read_chunks(problem, np.inf)) as chunks:
            opening = Opening(Lines(problem, next(chunks, "")))
    except FormatError:
        opening = Opening(Lines(problem, "g\n0 0 0"))
    write_solution(path, opening, cause, FAILURE, [], [], {})
