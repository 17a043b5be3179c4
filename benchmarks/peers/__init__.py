"""Other solvers on the bundle-adjustment benchmark, and the way to the material they share."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType


def shared() -> Path:
    """The folder that holds `reference/` and `tools/`: the parent of `$CASPAR_DATA`."""
    data = os.environ.get("CASPAR_DATA")
    if not data:
        raise RuntimeError("Set CASPAR_DATA to the data folder; reference/ and tools/ must lie beside it.")
    return Path(data).resolve().parent


def bal_data() -> ModuleType:
    """The module that reads, inflates and scores BAL problems."""
    return _load("tools", "bal_data")


def bal_by_hand() -> ModuleType:
    """The hand-written CUDA baseline. Needs CuPy and cuda-bindings."""
    return _load("reference", "bal_by_hand")


def _load(folder: str, name: str) -> ModuleType:
    path = shared() / folder / f"{name}.py"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: {folder}/ must lie beside $CASPAR_DATA.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return importlib.import_module(name)
