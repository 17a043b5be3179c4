"""The method follows the structure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.errors import unknown_name
from caspar.model.constraints import Formulation
from caspar.solvers.lm import LevenbergMarquardt
from caspar.solvers.method import Method
from caspar.terms.squares import NotLeastSquares

METHODS: dict[str, type[Method]] = {method.name: method for method in (LevenbergMarquardt,)}


def check_method(name: str | None) -> None:
    if name not in (None, "auto", *METHODS):
        raise unknown_name("method", name, ["auto", *METHODS])


def method_for(problem: Formulation, name: str, options: Mapping[str, Any]) -> Method:
    if name != "auto":
        return METHODS[name](problem, options)
    if not problem.constraints:
        try:
            return LevenbergMarquardt(problem, options)
        except NotLeastSquares:
            pass
    return METHODS["interior-point"](problem, options)
