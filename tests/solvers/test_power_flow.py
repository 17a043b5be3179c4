"""AC optimal power flow, against PGLib's published optima."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import caspar as cp

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "power_flow.py")))

#: Buses out of order, one of them isolated; a generator and a branch out of service; an unrated phase shifter.
SMALL = """
mpc.baseMVA = 100;
mpc.bus = [
    7 1 90 30 2 10 1 1 0 230 1 1.1 0.9;  % a load and a shunt
    3 3 0 0 0 0 1 1 0 230 1 1.1 0.9;
    5 4 50 0 0 0 1 1 0 230 1 1.1 0.9;
];
mpc.gen = [7 0 0 99 -99 1 100 0 200 0; 3 0 0 99 -99 1 100 1 200 0];
mpc.gencost = [2 0 0 3 0 1 0; 2 0 0 3 0.1 20 5];
mpc.branch = [
    3 7 0.01 0.1 0.02 0 0 0 0.95 10 1 -30 30;
    3 7 0.01 0.1 0.02 50 0 0 0 0 0 -30 30;
    3 5 0.01 0.1 0.02 50 0 0 0 0 1 -30 30;
];
"""


def solve(grid, target):
    problem, unknowns, _ = example.model(grid)
    result = problem.solve(target=target)
    assert result.success, result
    lack, loading = example.physics(grid, *(result[x] for x in unknowns))
    assert lack.max() < 1e-5 and loading.max() < 1 + 1e-6
    return result


@pytest.mark.parametrize(
    ("buses", "target"),
    [(14, "cpu"), (118, "cpu"), *(pytest.param(n, "cuda", marks=pytest.mark.cuda) for n in (14, 118, 1354, 9241))],
)
def test_matches_the_published_optimum(data, buses, target):
    path = example.case_path(data / "opf", buses)
    assert f"{solve(example.read(path), target).cost:.4e}" == f"{example.published_cost(path):.4e}"


def test_what_is_out_of_service_is_left_out(tmp_path):
    (tmp_path / "small.m").write_text(SMALL)
    grid = example.read(tmp_path / "small.m")
    assert (grid.near.tolist(), grid.site.tolist(), grid.reference.tolist()) == ([1, 0], [1], [1])
    result = solve(grid, "cpu")
    megawatts = 100 * result["pg"][0]
    assert 90 < megawatts < 94 and result.cost == pytest.approx(0.1 * megawatts**2 + 20 * megawatts + 5)
    assert -16 < np.degrees(result["angle"][0]) < -13  # the shift, and about five degrees along the line


def test_a_multiplier_is_the_price_of_more_demand():
    grid = example.make(np.random.default_rng(0))
    extra = cp.Parameter("extra", value=np.zeros(len(grid.demand)))
    grid.demand = SimpleNamespace(real=grid.demand.real + extra, imag=grid.demand.imag)
    problem, _, balance = example.model(grid)
    change = np.random.default_rng(1).uniform(0, 1e-4, len(extra))
    more, less = (problem.solve(target="cpu", params={extra: sign * change}).cost for sign in (1, -1))
    assert (more - less) / 2 == pytest.approx(problem.solve(target="cpu").multiplier(balance) @ change, rel=1e-3)
