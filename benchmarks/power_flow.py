"""AC optimal power flow on PGLib's cases, from a flat start to 1e-8.

A CPU is beside CasADi with Ipopt, and a GPU beside all cores of its host.
"""

import os
from pathlib import Path

from benchmarks.trajectories import BARRIERS, run_caspar, run_peer
from examples.power_flow import case_path, model, physics, published_cost, read


def run_checked(path, grid, target):
    row, result = run_caspar(model(grid)[0], target)
    lack, _ = physics(grid, *(result[name] for name in ("angle", "voltage", "pg", "qg")))  # in complex numbers
    assert f"{result.cost:.4e}" == f"{published_cost(path):.4e}" and lack.max() < 1e-6
    return {"Iterations": result.nit} | row, result.cost


def pglib(target):
    for buses in (1354, 9241) if target == "cpu" else (1354, 9241, 30000):
        grid = read(path := case_path(Path(os.environ["CASPAR_DATA"], "opf"), buses))
        row, cost = run_checked(path, grid, target)
        if target == "cpu":
            from benchmarks.peers.casadi_power_flow import power_flow
            from benchmarks.peers.casadi_solvers import Peer

            for barrier in BARRIERS:
                row[f"Ipopt {barrier}, ms"] = run_peer(Peer.ipopt(*power_flow(grid), barrier), cost, 1)
        else:
            host, _ = run_checked(path, grid, "cpu")
            ours, theirs = (run["Solve, ms"] + run["Set-up, ms"] for run in (row, host))
            row |= {"Host's iterations": host["Iterations"], "Host's solve, ms": host["Solve, ms"]}
            row |= {"Host's set-up, ms": host["Set-up, ms"], "Ratio": host["Solve, ms"] / row["Solve, ms"]}
            row["With set-up"] = theirs / ours
        yield {"Buses": buses} | row
