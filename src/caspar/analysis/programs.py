"""Further programs that start from a solver's results. Each is compiled once, and runs where the solve did."""

from __future__ import annotations

import math
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from caspar.backends.choose import backend_for, device_type
from caspar.execution.batch import Rows
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.model.constraints import Formulation
from caspar.solvers.build import Recipe, build
from caspar.solvers.info import SolverInfo
from caspar.solvers.runners import batch_runner


class Program:
    def __init__(self, info: SolverInfo, problem: Formulation, method: Any) -> None:
        options = {name: value for name, value in info.options.items() if name != "linear_solver"}
        target = "auto" if device_type(info.target).methods else info.target  # these are methods of their own
        recipe, backend = Recipe(problem, method, options), backend_for(target, info.device, options, False)
        self._runner, self._lock = Runner(build(recipe, backend), Interrupt()), threading.Lock()
        self._batches = batch_runner(recipe, self._runner, replace(info, derivatives={}))
        #: As the method takes it.
        self.problem: Formulation = self._runner.executable.problem
        self._limits = Limits(*self._runner.executable.defaults, math.inf, math.inf)

    def run(self, inputs: Inputs, **changes: Any) -> Rows:
        """One problem is a batch of one. `changes` are to the method's limits."""
        limits = self._limits._replace(**changes)
        self._runner.executable.backend.check()
        with self._lock:
            self._runner.interrupt.clear()
            if inputs.varying:
                return self._batches.solve(inputs, limits)
            raw = self._runner.solve(inputs, limits)
        rows: Rows = {k: raw.point[x] for k, x in enumerate(self.problem.variables)}
        rows.update({**raw.memory, "outcome": np.array(raw.outcome)}.items())
        return {key: row[None] for key, row in rows.items()}
