"""The command line."""

from __future__ import annotations

import io
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

from caspar import __version__
from caspar.cli import ampl, cpp, demo, machine, report, solve
from caspar.errors import CasparError, ModelError

BAD_INPUT, INTERRUPTED = 2, 130
#: Click's or Typer's own, by Typer's version, and exported by neither name.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(solve.solve)
app.command()(demo.demo)
app.command()(machine.info)
app.command()(cpp.config)
app.command(hidden=True)(cpp.artefact)
cache = typer.Typer(help="Show or clear the compiled code on disk.", rich_markup_mode=None)
cache.command("info")(machine.cache_info)
cache.command("clear")(machine.cache_clear)
app.add_typer(cache, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"caspar {__version__}")
        raise typer.Exit


@app.callback()
def _caspar(
    version: Annotated[bool, typer.Option("--version", "-v", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Caspar: a compiler for nonlinear optimization."""


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: report.complain("warning", message)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may have letters that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if ampl.FLAG in sys.argv[2:]:
            ampl.answer(sys.argv[1:], _cause)
            sys.exit(0)
        sys.exit(app(prog_name="caspar", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
    except (UsageError, CasparError, OSError, MemoryError) as error:
        report.complain("error", _cause(error))
        sys.exit(BAD_INPUT)


def _cause(error: Any) -> str:
    if isinstance(error, ModelError):
        return error.message  # its file and line would be Typer's
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) and not isinstance(error, CasparError):
        return f"Out of memory. {error}"
    if isinstance(error, UsageError):
        return f"{error.format_message()} (see `{error.ctx.command_path if error.ctx else 'caspar'} --help`)"
    return str(error)
