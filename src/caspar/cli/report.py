"""What the commands print. All of it is plain text, so that no path is ever read as markup."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

from caspar.api.result import Result
from caspar.api.solver import Solver


def wants_progress(as_json: bool) -> bool:
    return not as_json and sys.stderr.isatty()


def print_json(result: Result, read_seconds: float, **more: Any) -> None:
    keys = "status success message initial_cost cost violation nit method target dtype memory_bytes"
    summary = {key: getattr(result, key) for key in keys.split()}
    summary["seconds"] = {"read": read_seconds, **result.seconds}
    summary["history"] = {key: result.history[key].tolist() for key in ("cost", "seconds")}
    print(json.dumps(_finite(summary | more), allow_nan=False))


def print_plan(solver: Solver, read_seconds: float, as_json: bool) -> int:
    """Returns the exit status: 2 if it will not fit."""
    plan = solver.explain()
    fits = plan.memory_bytes <= plan.available_bytes
    summary = {key: getattr(solver, key) for key in ("method", "target", "dtype")}
    summary |= {"memory_bytes": plan.memory_bytes, "available_bytes": plan.available_bytes, "fits": fits}
    summary |= {"sparsity": plan.sparsity, "explanation": plan}
    summary["seconds"] = {"read": read_seconds, "compile": solver._info.compile_seconds}
    print(json.dumps(summary) if as_json else plan)
    if not fits:
        complain("error", f"The problem needs {plan.memory_bytes:,} bytes, and {plan.available_bytes:,} are available")
    return 0 if fits else 2


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def complain(kind: str, message: object) -> None:
    print(f"caspar: {kind}:", *str(message).splitlines(), file=sys.stderr)
