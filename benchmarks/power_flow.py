"""AC optimal power flow on PGLib's cases, against the published optima and beside CasADi with Ipopt.

    python -m benchmarks.power_flow [BUSES ...] [--target T] [--no-peers]

Both solve from a flat start to a tolerance of 1e-8. Times are in seconds. A speed is Ipopt's solve over Caspar's solve
and, in brackets, over its set-up and solve. Caspar's answer is checked again in complex numbers.
"""

import argparse
import os
from pathlib import Path

from benchmarks.trajectories import run_caspar, run_peer, show
from examples.power_flow import case_path, model, physics, published_cost, read


def compare(path, target, peers):
    grid, published = read(path), published_cost(path)
    print(f"{len(grid.demand)} buses: the published optimum is {published:.4e}")
    ours, result = run_caspar("Caspar", lambda: model(grid)[0], target)
    lack, loading = physics(grid, *(result[name] for name in ("angle", "voltage", "pg", "qg")))
    matches = f"{result.cost:.4e}" == f"{published:.4e}"
    show("Checked", {"matches": matches, "power mismatch": lack.max(), "overload": max(loading.max() - 1, 0.0)})
    if peers:
        from benchmarks.peers.casadi_power_flow import power_flow
        from benchmarks.peers.casadi_solvers import Peer

        repeats = 3 if len(grid.demand) < 2000 else 1
        for barrier in ("monotone", "adaptive"):
            run_peer(f"Ipopt, {barrier}", Peer.ipopt(*power_flow(grid), barrier), [ours], repeats)


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("buses", nargs="*", type=int, default=[14, 118, 1354, 9241], metavar="BUSES")
    parser.add_argument("--data", type=Path, default=root and Path(root, "opf"), required=not root, help="the cases")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    args = parser.parse_args()
    for buses in args.buses:
        path = case_path(args.data, buses) or parser.error(f"{args.data} has no case of {buses} buses")
        compare(path, args.target, args.peers)


if __name__ == "__main__":
    main()
