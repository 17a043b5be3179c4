"""The switch that forbids compiling, for a deployment that is to run from its cache alone."""

from __future__ import annotations

import os

from caspar.errors import ModelError, NotCompiled

VARIABLE = "CASPAR_JIT_DISABLE"


def flag(text: str) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if text.lower() not in words:
        raise ValueError("true or false")
    return words[text.lower()]


def is_disabled() -> bool:
    try:
        return flag(text := os.environ.get(VARIABLE, "").strip() or "0")
    except ValueError as error:
        raise ModelError(f"{VARIABLE} must be {error}; got {text!r}") from None


def check_allowed() -> None:
    """Before each run of a compiler."""
    if is_disabled():
        raise NotCompiled(
            f"This needs code that is not in the cache, and {VARIABLE} forbids compiling it. Run the same program once "
            "without that variable, with the same CASPAR_CACHE_DIR and on the same kind of processor"
        )
