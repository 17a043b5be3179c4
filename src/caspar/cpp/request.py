"""A C++ program's request for an artefact. It is a folder with `model.caspar` and `variant.json`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from caspar.api.arguments import read_inputs
from caspar.api.defaults import Defaults
from caspar.api.saved import problem_in
from caspar.api.settings import checked_options, precision, refuse_unused
from caspar.api.solver import check_arrays, check_beforehand
from caspar.backends.choose import backend_for, gpu_type, has_gpu
from caspar.backends.device import Device
from caspar.cpp.artefact import Artefact
from caspar.errors import CasparError, ModelError, naming_shortages
from caspar.execution.executable import Executable
from caspar.execution.outcome import Limits
from caspar.execution.progress import Reason, Role
from caspar.model.saving import archive
from caspar.model.saving.calls import caller_at
from caspar.model.saving.decoding import Decoder
from caspar.solvers.build import Recipe, build
from caspar.solvers.choose import patience

#: Changes to the settings, and with "constants" to the model. A program passes on those that an artefact names.
Variant = dict[str, Any]


def answer(folder: Path) -> bool:
    """Leave `artefact` in the folder; or `error`, with a file, a line and a message, each ended by a zero byte."""
    index, arrays = archive.read(folder / "model.caspar", float("inf"))
    variant = json.loads((folder / "variant.json").read_bytes())
    file, line = index["written"]
    try:
        caller_at(file, line)(_compile, (index, arrays, variant)).write(folder / "artefact")
    except CasparError as error:
        fields = (error.file, error.line, error.message) if isinstance(error, ModelError) else (file, line, error)
        (folder / "error").write_bytes("".join(f"{field}\0" for field in fields).encode(errors="replace"))
        return False
    return True


@naming_shortages
def _compile(index: Mapping[str, Any], arrays: Any, variant: Variant) -> Artefact:
    table = index["table"]
    if variant.get("constants"):
        table = [["call", "constant", *entry[2:]] if entry[1] == "data" else entry for entry in table]
    decoder, defaults, given = Decoder(table, arrays), Defaults(), index["settings"]
    problem, demanded = problem_in(index, decoder), checked_options(given["options"])
    check_arrays(problem)
    asked = {name: variant.get(name, given[name]) for name in ("target", "device", "dtype", "method")}
    target, card, dtype, method = defaults.under(**asked)
    options = defaults.options() | demanded | variant.get("options", {})
    recipe = Recipe(problem, method, options, precision(dtype), Role.EXPORTED)
    if recipe.runs_in_python or target in ("numpy", "webgpu"):
        raise ModelError(f'"{method if recipe.runs_in_python else target}" runs in Python, so C++ cannot use it')

    # As in `load`, a GPU that was asked for and is missing leaves the work to the CPU.
    wanted: list[bool] = []

    def place(large: bool) -> Device:
        wanted.append(large if target == "auto" else target != "cpu")
        name = gpu_type().name if wanted[0] and has_gpu(card) else "cpu"
        return backend_for(name, card, options, large).unattended()

    executable = build(recipe, place, partial(check_beforehand, recipe, demanded))
    if not variant:
        refuse_unused(demanded, executable.algorithm, executable.backend.gpu is not None)
    own = Limits(*executable.defaults, float("inf"), float("inf"))
    limits = own._replace(**{name: x for name, x in defaults.solve_arguments().items() if name in Limits._fields})
    artefact = Artefact(recipe, executable, read_inputs(problem, None, None, None, None, batch=False), limits)
    artefact.add_inputs(decoder.value(index["inputs"]))
    artefact.add_numbers(wants_gpu=wanted[0], threads=options.get("threads", 0))
    # The search for a horizon can take seconds, so only a controller has it before it is asked for.
    if variant.get("shift") or executable.algorithm.linear_solver == "riccati":
        artefact.add_shift()
    else:
        artefact.add_text("with shift", json.dumps(variant | {"shift": True}))
    has_data = any(entry[1] == "data" for entry in table)
    for name, successor in _successors(recipe, executable, variant, has_data).items():
        artefact.add_text(name, json.dumps(successor))
    artefact.add_numbers(patience=patience(problem, method, executable.algorithm.method))
    return artefact


def _successors(recipe: Recipe, executable: Executable, variant: Variant, has_data: bool) -> dict[str, Variant]:
    """The programs that take over from this one, as `execution/escalation.py` and `api/handover.py` have them do."""
    method, options = executable.algorithm.method, variant.get("options", {})
    successors = {
        f"after {int(reason)}": variant | {"method": method, "dtype": "float64", "options": {**options, **changed}}
        for reason, changed in executable.fallbacks.items()
    }
    successors["handover"] = variant | {"method": "interior-point"}
    if has_data and recipe.method == "auto" and method in ("lm", "admm"):
        # These take a weight that is a parameter as not negative. As a constant, its sign chooses the method.
        reason = Reason.NOT_FINITE if method == "lm" else Reason.NEGATIVE_WEIGHT
        successors[f"instead {int(reason)}"] = {"constants": True}
    return successors
