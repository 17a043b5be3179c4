"""The protocol by which AMPL, Pyomo and JuMP call a solver ("Hooking Your Solver to AMPL", Gay, 1997).

`caspar STUB -AMPL key=value ...` reads STUB.nl and writes STUB.sol. The outcome is in that file, even for bad input,
so the exit status is 0 whenever it was written.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from caspar import __version__, formats
from caspar.cli import flags
from caspar.errors import CasparError, FormatError, ModelError, unknown_name
from caspar.formats.nl import Nl
from caspar.formats.nl.sol import write_refusal
from caspar.outputs import check_apart

FLAG = "-AMPL"
COMPILING = ("target", "dtype", "method")
KEYWORDS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(COMPILING, str),
    **dict.fromkeys(("max_iter", "tol", "time_limit"), float),
    **dict.fromkeys(("outlev", "wantsol"), int),
}


def answer(arguments: Sequence[str], cause_of: Callable[[Exception], str]) -> None:
    stub, *words = (word for word in arguments if word != FLAG)
    stub = stub.removesuffix(".nl")
    check_apart(f"{stub}.sol", [f"{stub}.nl"])
    try:
        options = _options(" ".join([os.environ.get("caspar_options", ""), *words]))  # noqa: SIM112
        settings = flags.given(**{name: options.pop(name, None) for name in COMPILING})
        verbose, _ = bool(options.pop("outlev", 0)), options.pop("wantsol", None)
        model = formats.read(f"{stub}.nl")
        if not isinstance(model, Nl):
            raise FormatError(f"{stub}.nl", 1, "this is no AMPL .nl file")
        result = model.problem.compile(**settings).solve(verbose=verbose, **options)
        model.write(f"{stub}.sol", result, zeros=True)  # Pyomo has no entry for what is left out
        print(f"Caspar {__version__}: {result.status}, cost {result.cost:.10g} after {result.nit} iterations")
    except (CasparError, MemoryError) as error:
        write_refusal(f"{stub}.sol", f"{stub}.nl", cause_of(error))
        print(f"Caspar {__version__}: {cause_of(error)}")


def _options(text: str) -> dict[str, Any]:
    """From `key=value` or `key value`. The last of a name counts."""
    words, options = re.findall(r"""[^\s="']+""", text), {}
    for name, value in zip(words[::2], [*words[1::2], ""]):
        if name not in KEYWORDS:
            raise unknown_name("option", name, KEYWORDS)
        try:
            options[name] = KEYWORDS[name](value)
        except ValueError:
            raise ModelError(f"The option {name} takes a number; got {value!r}") from None
    return options
