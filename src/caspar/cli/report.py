"""What the commands print. All of it is plain text, so that no path is ever read as markup."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

from caspar.api.result import Result


def wants_progress(as_json: bool) -> bool:
    return not as_json and sys.stderr.isatty()


def print_json(result: Result, read_seconds: float, **more: Any) -> None:
    keys = "status success message initial_cost cost violation nit method target dtype memory_bytes"
    summary = {key: getattr(result, key) for key in keys.split()}
    summary["seconds"] = {"read": read_seconds, **result.seconds}
    summary["history"] = {key: result.history[key].tolist() for key in ("cost", "seconds")}
    print(json.dumps(_finite(summary | more), allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def complain(kind: str, message: object) -> None:
    print(f"caspar: {kind}:", *str(message).splitlines(), file=sys.stderr)
