"""Modelling in C++: the headers, the files by which builds find them, and the compiler that a program starts."""

from pathlib import Path

PKG_CONFIG_PATH = Path(__file__).with_name("share") / "pkgconfig"
CMAKE_DIR = Path(__file__).with_name("share") / "cmake" / "caspar"
