"""`caspar config`, for builds of C++; and the command by which such a program has its model compiled."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from caspar import cpp


def config(
    pkg_config_path: Annotated[bool, typer.Option("--pkg-config-path", help="The folder of caspar.pc.")] = False,
    cmake_dir: Annotated[bool, typer.Option("--cmake-dir", help="The folder of the CMake package.")] = False,
) -> None:
    """Show where a build of C++ finds Caspar."""
    if pkg_config_path == cmake_dir:
        raise typer.BadParameter("give either --pkg-config-path or --cmake-dir")
    print(cpp.PKG_CONFIG_PATH if pkg_config_path else cpp.CMAKE_DIR)


def artefact(folder: Path) -> None:
    from caspar.cpp.request import answer

    raise typer.Exit(0 if answer(folder) else 1)
