"""The stiffest steel cantilever of a given mass: minimise the compliance f·u, subject to K(ρ)u = f.

    python examples/truss.py [--columns M] [--rows N] [--plot PNG]

Each node of a grid may be joined to those near it. A bar's density ρ is its share of a full section, and u holds the
nodes' displacements. Both are unknowns. All units are SI.
"""

import argparse

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import caspar as cp

LENGTH, HEIGHT, LOAD, MASS = 6.0, 2.0, 1e5, 200.0
YOUNG, STEEL, SECTION = 210e9, 7850.0, 0.01


def ground_structure(columns, rows):
    """Nodes, and the two ends of each bar. No bar passes through a node, or lies in the wall."""
    grid = np.indices((columns, rows)).reshape(2, -1).T
    ends = np.transpose(np.triu_indices(len(grid), 1))
    steps = np.abs(grid[ends[:, 1]] - grid[ends[:, 0]])
    near = (steps.max(axis=1) <= 2) & (np.gcd(*steps.T) == 1) & (ends[:, 1] >= rows)
    return grid * [LENGTH / (columns - 1), HEIGHT / (rows - 1)], ends[near]


def statics(nodes, ends):
    """The bars' lengths, the matrix from the free nodes' displacements to the bars' elongations, and the load."""
    spans = nodes[ends[:, 1]] - nodes[ends[:, 0]]
    lengths = np.linalg.norm(spans, axis=1)
    cosines = np.hstack([-spans, spans]) / lengths[:, None]
    places = np.repeat(np.arange(len(ends)), 4), (2 * ends[:, :, None] + [0, 1]).ravel()
    free, load = np.repeat(nodes[:, 0] > 0, 2), np.zeros(nodes.shape)
    load[np.linalg.norm(nodes - [LENGTH, HEIGHT / 2], axis=1).argmin(), 1] = -LOAD
    return lengths, sparse.csr_array((cosines.ravel(), places))[:, free], load.ravel()[free]


def model(lengths, elongation, f):
    masses = STEEL * SECTION * lengths
    density = cp.Symbol("density", value=np.full(len(lengths), MASS / masses.sum()), lower=0, upper=1)
    u = cp.Symbol("u", len(f))
    forces = YOUNG * SECTION * density / lengths * (elongation @ u)
    return cp.Problem(f @ u, [elongation.T @ forces == f, masses @ density <= MASS]), density, forces


def by_linprog(lengths, elongation, f):
    """The best truss has one stress in all its bars. So its forces q bear the load with the least Σ length·|q|."""
    least = linprog(np.tile(lengths, 2), A_eq=sparse.hstack([elongation.T, -elongation.T]), b_eq=f).fun
    return least**2 / (YOUNG * MASS / STEEL)


def draw(path, bars, density, forces):
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.3), layout="constrained")
    axes = figure.subplots()
    axes.add_collection(LineCollection(bars, colors="0.9", linewidths=0.5))
    built = density > 1e-3 * density.max()
    colors, widths = np.where(forces[built] > 0, "C0", "C3"), 8 * np.sqrt(density[built] / density.max())
    axes.add_collection(LineCollection(bars[built], colors=colors, linewidths=widths, capstyle="round"))
    axes.axvline(0, color="0.2")
    axes.autoscale()
    axes.set(title="The stiffest truss: tension in blue, compression in red", xlabel="m", ylabel="m", aspect="equal")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--columns", type=int, default=10)
    parser.add_argument("--rows", type=int, default=5)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    nodes, ends = ground_structure(args.columns, args.rows)
    structure = statics(nodes, ends)
    problem, density, forces = model(*structure)
    result = problem.solve(target=args.target)
    least = by_linprog(*structure)
    print(f"{len(ends)} bars: {result.status} in {result.nit} iterations and {1e3 * result.seconds.solve:.1f} ms")
    print(f"The compliance is {result.cost:.4f} J, and by linprog {least:.4f} J")
    print(f"The load sinks by {1e3 * result.cost / LOAD:.2f} mm")
    if args.plot:
        draw(args.plot, nodes[ends], result[density], result[forces])
    assert result.success and abs(result.cost / least - 1) < 1e-6


if __name__ == "__main__":
    main()
