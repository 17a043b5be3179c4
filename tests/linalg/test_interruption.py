"""A clock that ticks once for each look at it makes the time run out at a chosen step of a factorisation."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import caspar as cp
from caspar.backends import numpy as interpreter
from caspar.linalg.sparse import tables


@pytest.fixture
def ticks(monkeypatch):
    ticks = count()
    monkeypatch.setattr(tables, "BRIEF", 1.0)
    monkeypatch.setattr(interpreter, "time", SimpleNamespace(perf_counter=lambda: float(next(ticks))))
    return ticks


@pytest.mark.parametrize("method", ["lm", "interior-point"])
def test_a_factorisation_that_is_cut_short_gives_no_success_and_spoils_nothing(ticks, method):
    data, x = np.cos(np.arange(40.0)), cp.Symbol("x", 40)
    cost = cp.least_squares(cp.concatenate([x - data, 3 * (x[1:] - x[:-1])]))
    rows = [x.sum() == data.sum()] if method == "interior-point" else []
    solver = cp.Problem(cost, rows).compile("numpy", method=method, options={"linear_solver": "ldlt"})
    differences = 3 * np.diff(np.eye(40), axis=0)
    best = np.linalg.solve(np.eye(40) + differences.T @ differences, data)
    began, _, looks = next(ticks), solver.solve(), next(ticks)
    statuses = []
    for limit in range(1, looks - began):
        result = solver.solve(time_limit=limit)
        statuses.append(result.status)
        assert result.cost == pytest.approx(
            0.5 * np.sum((result.x - data) ** 2) + 0.5 * np.sum((differences @ result.x) ** 2)
        )
        if result.success:
            np.testing.assert_allclose(result.x, best, atol=1e-8)
    assert set(statuses) == {"time_limit", "converged"} and statuses.count("time_limit") > 4
