"""`load`: a solver from a saved file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.api.growing import solver_type
from caspar.api.settings import BUILT_IN, FLAGS, check_setting, checked_options, refuse_unused
from caspar.api.solver import Solver
from caspar.backends.choose import BACK_ENDS, device_type
from caspar.compiler.bounds import formulate
from caspar.compiler.custom import CustomKernel
from caspar.errors import CompileError, DeviceError, FormatError, naming_shortages, raise_if_shortage
from caspar.model.constraints import Constraint, Formulation, comparisons
from caspar.model.expr import asexpr
from caspar.model.saving import archive
from caspar.model.saving.decoding import Decoder, require
from caspar.model.symbols import Symbol
from caspar.outputs import FileName


@naming_shortages
def load(
    path: FileName,
    *,
    target: str | None = None,
    device: int | str | None = None,
    options: Mapping[str, Any] | None = None,
    trust: bool = False,
    max_bytes: float = archive.MAX_BYTES,
) -> Solver:
    """A solver from a file of `Solver.save`, compiled for its own target if that is here, or for the one named.

    A file with a `CustomKernel` holds C that will run, so it loads only with `trust=True`.
    """

    def custom(*definition: Any) -> str:
        if trust is not True:
            raise FormatError(path, None, f"it holds the C source of {definition[0]!r}. To run that, pass trust=True")
        return CustomKernel(*definition)._op

    (index, arrays), given = archive.read(path, max_bytes), checked_options(options)
    if target is not None:
        check_setting("target", target)
    try:
        problem, saved = problem_in(index, Decoder(index["table"], arrays, custom)), index["settings"]
        saved |= {name: BUILT_IN[name] for name in BUILT_IN if saved[name] is None}
        if target is None:
            missing = saved["target"] in BACK_ENDS and not device_type(saved["target"]).available()
            target = "auto" if missing else saved["target"]
        place = target, saved["device"] if device is None else device
        own = {name: bool(x) if name in FLAGS else x for name, x in saved["options"].items()}
        solver = solver_type(problem)(
            problem, *place, saved["dtype"], saved["method"], own | given, dict(saved["defaults"])
        )
    except Exception as error:  # a table that is malformed can fail anywhere
        raise_if_shortage(error)
        if isinstance(error, FormatError | CompileError | DeviceError):
            raise
        raise FormatError(path, None, f"its model is damaged ({getattr(error, 'message', repr(error))})") from error
    refuse_unused(given, *solver._running())
    return solver


def problem_in(index: Mapping[str, Any], decoder: Decoder) -> Formulation:
    objective, variables, rows = (decoder.value(index[key]) for key in ("objective", "variables", "constraints"))
    objective = asexpr(objective)
    require(objective.shape == () and not objective.free and index["sign"] in (1, -1), "the objective")
    require(all(isinstance(x, Symbol) for x in variables) and len(set(variables)) == len(variables), "a variable")
    constraints = [Constraint(next(comparisons(condition)), name) for condition, name, _ in rows]
    problem = formulate(objective, variables, constraints)
    problem.sign, problem.guards = index["sign"], [c for c, (_, _, guard) in zip(constraints, rows) if guard]
    return problem
