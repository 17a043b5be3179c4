"""The Jacobian of a stage at one point, as a SciPy sparse array: the chain rule in NumPy, with no compiler."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from caspar.compiler.autodiff.stages import Derivatives
from caspar.execution.data import Data
from caspar.ir.scalar.node import const
from caspar.ir.stages import Rule, Source, Stage, finish, stages


def sparse_jacobian(target: Stage, derivatives: Derivatives, data: Data) -> Any:
    """By the step of `derivatives`. No zero is stored, so a branch that is not taken passes on no NaN."""
    columns = derivatives.columns
    active = [stage for stage in stages([target]) if derivatives.is_active(stage)]
    jacobians: dict[Source, Any] = {derivatives.step: sparse.eye_array(columns, format="csr")}
    for stage, local in zip(active, _local(active, derivatives, data)):
        loop = local.pop(stage, None)
        jacobian = sparse.csr_array((data.size(stage.size), columns))
        jacobian = sum((partials @ jacobians[source] for source, partials in local.items()), jacobian)
        while loop is not None and loop.nnz:  # a recurrence: 1 + L + L² + ... = (1 + L)(1 + L²)(1 + L⁴)...
            jacobian, loop = jacobian + loop @ jacobian, loop @ loop
        jacobians[stage] = jacobian
    return jacobians.get(target, sparse.csr_array((data.size(target.size), columns)))


def _local(active: list[Stage], derivatives: Derivatives, data: Data) -> list[dict[Source, Any]]:
    """For each stage, its own Jacobian by each source that it reads."""
    rules = [(stage, rule, list(derivatives.entries(rule))) for stage in active for rule in stage.rules]
    roots = [tuple(x for i, read, partial in entries for x in (i, read.args[0], partial)) for _, _, entries in rules]
    # Finished as one, so that what they read is evaluated once.
    (finished,) = finish([Stage(const(0), [Rule(rule.loops, (), own) for (_, rule, _), own in zip(rules, roots)])])
    found: dict[Stage, dict[Source, list[Any]]] = {stage: {} for stage in active}
    for (stage, rule, entries), own_rule in zip(rules, finished.rules):
        values = data.at_rows(own_rule.values, rule.loops, np.arange(data.rows(rule.loops)))
        for k, (_, read, _) in enumerate(entries):
            i, j, partial = values[3 * k : 3 * k + 3]
            found[stage].setdefault(read.value, []).append([x[partial != 0] for x in (i, j, partial)])

    def gathered(stage: Stage, source: Source) -> Any:
        columns: list[Any] = [*map(np.concatenate, zip(*found[stage][source]))]
        i, j, partials = columns
        return sparse.csr_array((partials, (i, j)), shape=(data.size(stage.size), data.size(source.size)), dtype=float)

    return [{source: gathered(stage, source) for source in found[stage]} for stage in active]
