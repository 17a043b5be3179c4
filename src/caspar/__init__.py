"""Caspar: write a model as Python mathematics, and solve it with generated C or CUDA."""

import ast
import importlib
import os
from typing import Any

__version__ = "0.1.0"


def _public_names() -> dict[str, str]:
    """The module of each name that `__init__.pyi` imports."""
    stub = ast.parse(__spec__.loader.get_data(os.path.join(__path__[0], "__init__.pyi")))
    imports = [line for line in stub.body if isinstance(line, ast.ImportFrom)]
    return {alias.name: line.module for line in imports for alias in line.names}


_MODULES = _public_names()
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a name on its first use, so that a script loads only what it needs."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name] == __name__:
        return importlib.import_module(f"{__name__}.{name}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if os.environ.get("CASPAR_LOG_LEVEL", "").strip():
    from caspar.logs import configure_logging

    configure_logging(os.environ["CASPAR_LOG_LEVEL"].strip())
