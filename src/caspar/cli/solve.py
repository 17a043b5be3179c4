"""`caspar solve`."""

from __future__ import annotations

import os
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from caspar import formats
from caspar.analysis.figures import require_matplotlib
from caspar.api.settings import threshold
from caspar.cli import flags, report
from caspar.formats.colmap.fixed_parts import PARTS
from caspar.formats.colmap.folder import FORMS, NEEDED, OF_RIGS, files_in
from caspar.outputs import check_apart, check_folder, check_writable
from caspar.solvers.choose import METHODS


def solve(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="BAL, g2o or AMPL .nl (plain, .gz, .bz2, .xz), or a COLMAP folder.")
    ],
    target: flags.Target = None,
    dtype: flags.Dtype = None,
    method: Annotated[str | None, typer.Option(metavar="M", help=f"One of: auto, {', '.join(METHODS)}.")] = None,
    max_iter: Annotated[int | None, typer.Option(metavar="N", min=0, help="Stop after this many iterations.")] = None,
    tol: Annotated[float | None, typer.Option(metavar="X", help="Bounds scaled optimality and violation.")] = None,
    time_limit: Annotated[float | None, typer.Option(metavar="S", help="Stop iterating after these seconds.")] = None,
    loss: Annotated[
        str | None, typer.Option(metavar="NAME:SCALE", help=f"For BAL, g2o, COLMAP: {', '.join(flags.LOSSES)}.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="W", help="For g2o files, whose error to weigh: gtsam (the default) or g2o.")
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="S", help="For g2o files: file, chordal, or auto for the one of lower cost.")
    ] = None,
    hold: Annotated[
        list[str] | None, typer.Option(metavar="PART[:IDS]", help=f"For COLMAP, what stays: {', '.join(PARTS)}.")
    ] = None,
    priors: Annotated[
        str | None, typer.Option(metavar="FILE", help="For COLMAP, known positions: lines of NAME X Y Z, or a .db.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write the last point, converged or not; for .nl, as .sol."),
    ] = None,
    max_bytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="The limit on FILE's decompressed size.")
    ] = formats.MAX_BYTES,
    plot: Annotated[str | None, typer.Option(metavar="PNG", help="Draw the problem before and after.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Explain the plan and its memory, and stop.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Solve the problem in a file. Exit status: 0 converged, 1 not converged, 2 bad input."""
    # Reading and compiling can take a minute, so mistakes are looked for first.
    settings = flags.given(target=target, dtype=dtype, method=method)
    threshold(tol, "--tol", 0)
    threshold(time_limit, "--time-limit", 0)
    robust = None if loss is None else flags.parse_loss(loss)
    if output is not None:
        (check_folder if os.path.isdir(file) else check_writable)(output)
    if plot is not None:
        check_writable(plot)
        require_matplotlib(plot)
    _check_inputs_stay(file, priors, output, plot)

    began = perf_counter()
    model = formats.read(
        file, loss=robust, weights=weights, start=start, max_bytes=max_bytes, hold=hold or (), priors=priors
    )
    read_seconds = perf_counter() - began
    if output is not None and isinstance(model, formats.Nl):
        check_apart(output, [file])  # a .sol file has none of the model
    if not as_json:
        print(f"{file}: {model}", flush=True)
    solver = model.problem.compile(**settings)
    if dry_run:
        raise typer.Exit(report.print_plan(solver, read_seconds, as_json))
    result = solver.solve(max_iter=max_iter, tol=tol, time_limit=time_limit, verbose=report.wants_progress(as_json))
    if output is not None:
        model.write(output, result)
    if plot is not None:
        model.plot(result, plot)
    if as_json:
        report.print_json(result, read_seconds, **({"start": model.start} if isinstance(model, formats.G2o) else {}))
    else:
        print(result)
    raise typer.Exit(0 if result.success else 1)


def _check_inputs_stay(file: str, priors: str | None, output: str | None, plot: str | None) -> None:
    """No output replaces an input or another output, unless OUT is spelled as FILE is, to refine that in place."""
    own = [Path(file), *(x for form in FORMS for x in files_in(Path(file), form).values())]
    others = [] if priors is None else [Path(priors)]
    written = [] if output is None else [Path(output)]
    if output is not None and os.path.isdir(file):
        written += [Path(output, name + form) for name in (*NEEDED, *OF_RIGS) for form in FORMS]
    in_place = output is not None and Path(output).absolute() == Path(file).absolute()
    for path in written:
        check_apart(path, others if in_place else own + others)
    if plot is not None:
        check_apart(plot, own + others + written)
