"""Relax a cluster of atoms under the Lennard-Jones potential, from a shaken icosahedron.

python examples/atomic_cluster.py [--atoms N] [--plot PNG]
"""

import argparse
import itertools

import numpy as np
from scipy.spatial.distance import cdist, pdist

import caspar as cp

LEAST_ENERGY_OF_13 = -44.326801


def icosahedron(n, spacing=1.08):
    """The n innermost sites of nested icosahedral shells, of which the first has 12."""
    golden = (1 + 5**0.5) / 2
    corners = np.array([np.roll([0, a, b * golden], k) for a in (-1, 1) for b in (-1, 1) for k in range(3)])
    faces = np.array([face for face in itertools.combinations(corners, 3) if pdist(face).max() < 2.1])
    sites, shell = np.zeros((1, 3)), 0
    while len(sites) < n:
        shell += 1
        weights = np.array([(a, b, shell - a - b) for a in range(shell + 1) for b in range(shell + 1 - a)])
        layer = np.unique((weights @ faces).reshape(-1, 3).round(6), axis=0)
        sites = np.vstack([sites, layer[np.argsort(np.linalg.norm(layer, axis=1))]])
    return sites[:n] * spacing / np.hypot(1, golden)


def pair_energy(a, b):
    sixth = cp.Sum((a - b) ** 2) ** -3
    return 4 * (sixth**2 - sixth)


def model(start):
    atoms = cp.Symbol("atoms", value=start)
    i, j = np.triu_indices(len(start), 1)
    return cp.Problem(cp.vmap(pair_energy)(atoms[i], atoms[j]).sum()), atoms


def forces(atoms):
    """By the textbook formula, in NumPy."""
    r = cdist(atoms, atoms)
    np.fill_diagonal(r, np.inf)
    push = 48 * r**-14 - 24 * r**-8
    return push.sum(axis=1, keepdims=True) * atoms - push @ atoms


def draw(path, start, atoms, energies):
    from matplotlib.figure import Figure
    from mpl_toolkits.mplot3d.art3d import Line3DCollection

    figure = Figure(figsize=(13, 4.3), layout="constrained")
    cluster = figure.add_subplot(131, projection="3d")
    bonds = atoms[np.argwhere(np.triu(cdist(atoms, atoms) < 1.3, 1))]
    cluster.add_collection(Line3DCollection(bonds, colors="0.5", linewidths=3 / len(atoms) ** (1 / 3)))
    cluster.scatter(*atoms.T, s=1200 / len(atoms) ** (2 / 3), color="C0", edgecolors="white", linewidths=0.5)
    cluster.set_box_aspect(np.ptp(atoms, axis=0), zoom=1.25)
    cluster.set_axis_off()
    cluster.set_title(f"{len(atoms)} atoms, energy {energies[-1]:.6f}")
    spacing, descent = figure.add_subplot(132), figure.add_subplot(133)
    for label, points, color in (("start", start, "0.6"), ("relaxed", atoms, "C0")):
        spacing.hist(pdist(points), np.linspace(0.8, 2.4, 81), color=color, alpha=0.7, label=label)
    spacing.set(title="Distances between atoms", xlabel="distance", ylabel="pairs")
    spacing.legend()
    descent.semilogy(np.maximum(energies[:-1] - energies[-1], 1e-14), ".-")
    descent.set(title="Convergence", xlabel="iteration", ylabel="energy above the last")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--atoms", type=int, default=13)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    start = icosahedron(args.atoms) + np.random.default_rng(0).normal(0, 0.05, (args.atoms, 3))
    problem, atoms = model(start)
    result = problem.solve(target=args.target)
    force = np.abs(forces(result[atoms])).max()
    print(f"Energy {result.cost:.6f}, {result.status} by {result.method} in {result.nit} iterations")
    print(f"The solve took {1e3 * result.seconds.solve:.1f} ms; by NumPy, the largest force left is {force:.1e}")
    if args.plot:
        draw(args.plot, start, result[atoms], result.history["cost"])
    assert result.success and force < 1e-3
    if args.atoms == 13:
        print(f"The least energy of 13 atoms is {LEAST_ENERGY_OF_13}")
        assert abs(result.cost - LEAST_ENERGY_OF_13) < 1e-6


if __name__ == "__main__":
    main()
