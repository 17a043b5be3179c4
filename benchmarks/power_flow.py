"""AC optimal power flow on PGLib's cases, from a flat start to 1e-8. On the CPU it is beside CasADi with Ipopt."""

import os
from pathlib import Path

from benchmarks.trajectories import run_caspar, run_peer
from examples.power_flow import case_path, model, physics, published_cost, read


def pglib(target):
    for buses in (1354, 9241):
        grid = read(path := case_path(Path(os.environ["CASPAR_DATA"], "opf"), buses))
        row, result = run_caspar(model(grid)[0], target)
        lack, _ = physics(grid, *(result[name] for name in ("angle", "voltage", "pg", "qg")))  # in complex numbers
        assert f"{result.cost:.4e}" == f"{published_cost(path):.4e}" and lack.max() < 1e-6
        if target == "cpu":
            from benchmarks.peers.casadi_power_flow import power_flow
            from benchmarks.peers.casadi_solvers import Peer

            peers = (Peer.ipopt(*power_flow(grid), barrier) for barrier in ("monotone", "adaptive"))
            row["Ipopt monotone / adaptive, ms"] = tuple(run_peer(peer, result.cost, 1) for peer in peers)
        yield {"Buses": buses} | row
