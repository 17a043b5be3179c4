"""The covariance of a solution: which quadratic models it comes from, and whether a kink leaves it none."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from caspar.analysis.forms import Form, WithSlacks, Written, forms
from caspar.analysis.linearised import Linearisation, Linearised
from caspar.analysis.quadratic_model import QuadraticModel
from caspar.arrays import on_host
from caspar.errors import ModelError
from caspar.execution.inputs import Inputs
from caspar.model.kinks import SHARES, SIDES, OnKink, agree, beside, holds
from caspar.solvers.info import SolverInfo


class Covariance:
    """In the first form of the problem that has one."""

    def __init__(self, info: SolverInfo, solution: Inputs) -> None:
        self._info, self._solution = info, replace(solution.changed(on_host, on_host), kind=None)
        self._found: dict[type, LocalCovariance | None] = {}

    @property
    def multipliers(self) -> np.ndarray:
        """Of the constraints as written."""
        return Written(self._info).convert(self._solution)[0].memory.get("multipliers", np.zeros(0))

    def of(self, e: Any) -> tuple[Any, QuadraticModel]:
        """With the model that it is from, whose first columns are the problem's own."""
        errors: list[ModelError] = []
        for form in forms(self._info):
            try:
                if local := self._in(form):
                    return local.of(e), local.models[0]
            except ModelError as error:
                if isinstance(form, WithSlacks) and not isinstance(error, OnKink):
                    raise
                errors.insert(0 if isinstance(form, WithSlacks) else len(errors), error)
        raise errors[0]

    def _in(self, form: Form) -> LocalCovariance | None:
        if type(form) not in self._found:
            own, (has_form,) = form.convert(self._solution)
            local = Linearised(Linearisation.of(self._info, form.problem), own.parameters | own.start)
            multipliers = own.memory.get("multipliers", np.zeros(0))
            slacks = form if isinstance(form, WithSlacks) else None
            self._found[type(form)] = LocalCovariance(local, multipliers, slacks) if has_form else None
        return self._found[type(form)]


class LocalCovariance:
    """That of the quadratic model at the solution; or on a kink, that of the models beside it. See `model.kinks`."""

    def __init__(self, local: Linearised, multipliers: np.ndarray, slacks: WithSlacks | None = None) -> None:
        self._kinks = local.model.kinks
        if not self._kinks.groups:
            self.models = [QuadraticModel(local, multipliers, slacks)]
            return
        (x, *bounds), fixed = local.bounds(), local.fixed()

        def around(step: np.ndarray) -> list[np.ndarray]:
            return [~fixed * beside(x, step, bounds, np.arange(local.n), side, np.where) for side in range(SIDES)]

        sides = around(none := np.zeros(local.n))
        self._tied = local.crossings(none, sides[0]) + local.crossings(none, sides[1])
        if not self._tied.any():
            self.models = [QuadraticModel(local, multipliers, slacks)]
            sides = around(self._refuse_holding(self.models[0]))
            self._tied = local.crossings(*sides[:2])
        if self._tied.any():
            self.models = [QuadraticModel(local.after(step), multipliers, slacks) for step in sides]
            for model in self.models:
                self._refuse_holding(model)

    def of(self, e: Any) -> Any:
        """Of whole points on a manifold, in their tangents; of anything else, or a Jacobian, to first order."""
        first, *others = (model.covariance(e) for model in self.models)
        if not all(agree(first, other, abs(first).max(initial=0)).all() for other in others):
            raise self._kinks.refusal(self._tied, "covariance")
        return first

    def _refuse_holding(self, model: QuadraticModel) -> np.ndarray:
        """Returns Newton's step, if no kink holds the point."""
        local, weights, (rows, jacobian) = model.local, model.weights, model.local.rows
        newton = model.newton_step(gradient := weights @ jacobian)
        for share in SHARES:
            if (crossed := local.crossings(0 * newton, share * newton)).any():
                moved_rows, moved_jacobian = local.after(share * newton).rows
                slope_rise, rise = (weights @ moved_jacobian - gradient) @ newton, weights @ (moved_rows - rows)
                if holds(share, gradient @ newton, slope_rise, rise, abs(weights) @ abs(rows)):
                    raise self._kinks.refusal(crossed, "covariance")
        return newton
