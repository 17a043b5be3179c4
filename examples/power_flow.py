"""AC optimal power flow in polar form: meet a grid's demand at the least cost, within every limit.

    python examples/power_flow.py [CASE] [--plot PNG]

CASE is a MATPOWER file, or the number of buses of a case in $CASPAR_DATA/opf. Those are from PGLib-OPF v23.07
(IEEE PES Task Force, CC BY 4.0), and the model is the one that it defines. With no data, the script makes a grid.
"""

import argparse
import json
import lzma
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import caspar as cp


def read(path):
    """A MATPOWER case, plain or .xz."""
    text = (lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()).decode()
    text = re.sub(r"%.*", "", text)

    def table(name):
        rows = re.search(rf"mpc\.{name}\s*=\s*\[(.*?)\]", text, re.DOTALL)[1]
        return np.loadtxt(re.split(r"[;\n]\s*", rows.strip()), ndmin=2)

    base = float(re.search(r"mpc\.baseMVA\s*=\s*([\d.]+)", text)[1])
    return grid_of(base, *map(table, ("bus", "gen", "gencost", "branch")))


def grid_of(base, bus, gen, cost, branch):
    """What is in service in MATPOWER's tables, per unit. Each branch gives two arcs: one from each end."""
    bus = bus[bus[:, 1] != 4]
    running = (gen[:, 7] > 0) & np.isin(gen[:, 0], bus[:, 0])
    gen, cost = gen[running], cost[: len(gen)][running]
    branch = branch[(branch[:, 10] > 0) & np.isin(branch[:, :2], bus[:, 0]).all(axis=1)]
    if (cost[:, [0, 3]] != [2, 3]).any():
        raise ValueError("Each generator's cost must be a polynomial with three coefficients")
    order = np.argsort(bus[:, 0])
    first, second, site = (order[np.searchsorted(bus[order, 0], ids)] for ids in (*branch.T[:2], gen[:, 0]))
    series, charging = 1 / (branch[:, 2] + 1j * branch[:, 3]), 0.5j * branch[:, 4]
    tap = np.where(branch[:, 8] == 0, 1, branch[:, 8]) * np.exp(1j * np.radians(branch[:, 9]))
    return SimpleNamespace(
        base=base,
        reference=np.flatnonzero(bus[:, 1] == 3),
        demand=(bus[:, 2] + 1j * bus[:, 3]) / base,
        shunt=(bus[:, 4] + 1j * bus[:, 5]) / base,
        voltage_limits=bus.T[[12, 11]],
        site=site,
        active_limits=gen.T[[9, 8]] / base,
        reactive_limits=gen.T[[4, 3]] / base,
        price=cost.T[4:7] * [[base**2], [base], [1]],
        first=first,
        second=second,
        angle_limits=np.radians(branch.T[11:13]),
        # The current into an arc is own · V[near] + mutual · V[far].
        near=np.r_[first, second],
        far=np.r_[second, first],
        own=np.r_[(series + charging) / abs(tap) ** 2, series + charging],
        mutual=np.r_[-series / tap.conj(), -series / tap],
        rating=np.tile(np.where(branch[:, 5] > 0, branch[:, 5] / base, np.inf), 2),
    )


def make(rng, side=6):
    """A square mesh of lines, with a load at every bus and a generator at every fifth."""
    n, ids = side**2, np.arange(side**2).reshape(side, side)
    bus = np.tile([0, 1, 0, 0, 0, 0, 1, 1, 0, 230, 1, 1.06, 0.94], (n, 1))
    bus[:, 0], bus[0, 1], bus[:, 2:4] = np.arange(n), 3, rng.uniform(10, 40, (n, 1)) * [1, 0.3]
    gen = np.array([[site, 0, 0, 100, -100, 1, 100, 1, 200, 0] for site in range(0, n, 5)])
    cost = np.array([[2, 0, 0, 3, 0.02, price, 0] for price in rng.uniform(10, 40, len(gen))])
    ends = [*zip(ids[:-1].flat, ids[1:].flat), *zip(ids[:, :-1].flat, ids[:, 1:].flat)]
    branch = np.array([[a, b, 0.01, rng.uniform(0.05, 0.1), 0.02, 60, 0, 0, 0, 0, 1, -30, 30] for a, b in ends])
    return grid_of(100.0, bus, gen, cost, branch)


def model(grid):
    """The problem, from a flat start; its unknowns; and the balance of active power, whose multipliers are prices."""

    def within(name, limits, start=0.0):
        return cp.Symbol(name, value=np.full(len(limits[0]), start), lower=limits[0], upper=limits[1])

    n, near, far, own, mutual = len(grid.shunt), grid.near, grid.far, grid.own, grid.mutual
    angle, voltage = cp.Symbol.vector("angle", n), within("voltage", grid.voltage_limits, 1.0)
    pg, qg = within("pg", grid.active_limits), within("qg", grid.reactive_limits)
    p, q = within("p", (-grid.rating, grid.rating)), within("q", (-grid.rating, grid.rating))
    problem = cp.Problem(cp.Sum(grid.price[0] * pg**2 + grid.price[1] * pg + grid.price[2]))
    problem.add_constraint(angle[grid.reference] == 0, "reference")

    square, product, turn = voltage[near] ** 2, voltage[near] * voltage[far], angle[near] - angle[far]
    cos, sin = product * cp.cos(turn), product * cp.sin(turn)
    problem.add_constraint(p == own.real * square + mutual.real * cos + mutual.imag * sin, "active flow")
    problem.add_constraint(q == -own.imag * square - mutual.imag * cos + mutual.real * sin, "reactive flow")

    used = grid.demand.real + grid.shunt.real * voltage**2 + cp.segment_sum(p, near, n)
    balance = problem.add_constraint(used == cp.segment_sum(pg, grid.site, n), "active balance")
    used = grid.demand.imag - grid.shunt.imag * voltage**2 + cp.segment_sum(q, near, n)
    problem.add_constraint(used == cp.segment_sum(qg, grid.site, n), "reactive balance")

    across, rated = angle[grid.first] - angle[grid.second], np.isfinite(grid.rating)
    problem.add_constraint((across >= grid.angle_limits[0]) & (across <= grid.angle_limits[1]), "angle limit")
    problem.add_constraint(p[rated] ** 2 + q[rated] ** 2 <= grid.rating[rated] ** 2, "thermal limit")
    return problem, (angle, voltage, pg, qg), balance


def physics(grid, angle, voltage, pg, qg):
    """From the voltages alone, in complex numbers: the power that each bus lacks, and the load on each arc."""
    v = voltage * np.exp(1j * angle)
    flow = v[grid.near] * np.conj(grid.own * v[grid.near] + grid.mutual * v[grid.far])
    lack = grid.demand + v * np.conj(grid.shunt * v)
    np.add.at(lack, grid.near, flow)
    np.subtract.at(lack, grid.site, pg + 1j * qg)
    return np.abs(lack), np.abs(flow) / grid.rating


def case_path(folder, buses):
    return next(folder.glob(f"pglib_opf_case{buses}_*"), None)


def published_cost(path):
    table = path.with_name("baseline_ac.json")
    return json.loads(table.read_text()).get(path.name.split(".")[0]) if table.exists() else None


def draw(path, grid, voltage, pg, loading, prices):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    dispatch, market, level, lines = figure.subplots(2, 2).flat
    order = [k for k in np.argsort(grid.price[1]) if grid.active_limits[1, k] > 0]
    dispatch.stairs(grid.base * grid.active_limits[1, order], fill=True, color="0.85", label="capacity")
    dispatch.stairs(grid.base * pg[order], fill=True, label="output")
    dispatch.set(title="Dispatch", xlabel="generator, cheapest first", ylabel="MW")
    dispatch.locator_params(axis="x", integer=True)
    dispatch.legend()
    market.plot(prices, ".")
    market.set(title="Price of power: the balance's multipliers", xlabel="bus", ylabel="$/MWh")
    level.fill_between(range(len(voltage)), *grid.voltage_limits, step="mid", color="0.92")
    level.plot(voltage, ".")
    level.set(title="Voltage, within its limits", xlabel="bus", ylabel="per unit")
    lines.stairs(100 * np.sort(loading.reshape(2, -1).max(axis=0))[::-1], fill=True)
    lines.axhline(100, color="C3", linestyle=":")
    lines.set(title="Load on the branches", xlabel="branch, busiest first", ylabel="% of rating")
    figure.savefig(path, dpi=120)


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", default=root and "118")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    path = args.case and (case_path(Path(root, "opf"), args.case) if root and args.case.isdigit() else Path(args.case))
    if args.case and not (path and path.is_file()):
        parser.error(f"{args.case} is neither a file nor a case in $CASPAR_DATA/opf")

    grid = read(path) if path else make(np.random.default_rng(0))
    problem, unknowns, balance = model(grid)
    result = problem.solve(target=args.target)
    print(f"{len(grid.demand)} buses: {result.cost:.2f} $/h, {result.status} in {result.nit} iterations")

    angle, voltage, pg, qg = (result[x] for x in unknowns)
    lack, loading = physics(grid, angle, voltage, pg, qg)
    print(f"In complex numbers, power balances to {lack.max():.1e}; the busiest branch is at {loading.max():.1%}")
    if args.plot:
        draw(args.plot, grid, voltage, pg, loading, result.multiplier(balance) / grid.base)
    assert result.success and lack.max() < 1e-5 and loading.max() < 1 + 1e-5
    if path and (published := published_cost(path)):
        print(f"The published optimum is {published:.4e} $/h")
        assert f"{result.cost:.4e}" == f"{published:.4e}"


if __name__ == "__main__":
    main()
