"""Fit a model of NIST's Statistical Reference Datasets, and compare with the certified parameters.

    python examples/curve_fitting.py [NAME] [--data FOLDER] [--plot PNG]

The 27 files (Thurber.dat, ...) are NIST's, from the nonlinear regression part of the StRD. They are looked for in
$CASPAR_DATA/nist. With no folder, the script fits two peaks that it makes itself, and compares with SciPy.
"""

import argparse
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import arctan, cos, exp, pi, sin

import caspar as cp


def wave(a, b, period, x):
    return a * cos(2 * pi * x / period) + b * sin(2 * pi * x / period)


def peak(height, centre, width, x):
    return height * exp(-(((x - centre) / width) ** 2))


# NumPy's functions accept expressions, so each formula serves for numbers and for symbols. Names may share one.
FORMULAS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: b[0] + wave(b[1], b[2], 12, x) + wave(b[4], b[5], b[3], x) + wave(b[7], b[8], b[6], x),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: b[0] * exp(-b[1] * x) + peak(*b[2:5], x) + peak(*b[5:8], x),
    "Hahn1 Thurber": lambda b, x: (
        (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)
    ),
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),  # of log y
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: formula for names, formula in FORMULAS.items() for name in names.split()}


class Dataset(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray  # two rows: far from the answer, and near it
    answer: np.ndarray

    def residuals(self, b):
        return MODELS[self.name](b, self.x) - self.y

    def digits(self, b):
        """The number of matching digits in the worst parameter. NIST certifies 11."""
        error = np.max(np.abs(b / self.answer - 1))
        return -np.log10(max(error, 1e-11)) if error < 1 else 0.0


def read(folder, name):
    header, table = (Path(folder) / f"{name}.dat").read_text().rsplit("Data:", 1)
    columns = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)", header, re.MULTILINE)).T
    rows = np.loadtxt(table.splitlines()[1:])
    y = np.log(rows[:, 0]) if name == "Nelson" else rows[:, 0]
    return Dataset(name, rows[:, 1:].squeeze(), y, starts=columns[:2], answer=columns[2])


def make():
    from scipy.optimize import least_squares

    x, truth = np.arange(1.0, 251), np.array([100, 0.01, 100, 110, 23, 75, 150, 19])
    y = MODELS["Gauss3"](truth, x) + np.random.default_rng(0).normal(0, 2.5, x.size)
    answer = least_squares(lambda b: MODELS["Gauss3"](b, x) - y, truth, method="lm", ftol=1e-14).x
    return Dataset("Gauss3", x, y, np.array([[80, 0.02, 70, 95, 15, 50, 165, 25], truth]), answer)


def problem_of(data):
    b = cp.Symbol("b", value=data.starts[0])
    return cp.Problem(cp.least_squares(data.residuals(b)))


def draw(path, title, data, fitted):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    if data.x.ndim == 1:
        at, curve = data.x, np.linspace(data.x.min(), data.x.max(), 500)
        along, label = curve, "x"
    else:
        at = along = np.arange(len(data.y))
        curve, label = data.x, "observation"
    top.plot(at, data.y, ".", color="0.3", label="data")
    top.plot(along, MODELS[data.name](fitted, curve), color="C3", label="fit")
    top.set(title=title, ylabel="y", ylim=top.get_ylim())
    top.plot(along, MODELS[data.name](data.starts[0], curve), "--", label="start")
    top.legend()
    bottom.axhline(0, color="C3")
    bottom.plot(at, -data.residuals(fitted), ".", color="0.3")
    bottom.set(xlabel=label, ylabel="data - fit")
    figure.savefig(path, dpi=120)


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=sorted(MODELS), metavar="NAME", help="default: Thurber")
    parser.add_argument("--data", default=root and Path(root, "nist"), help="the folder of NIST's .dat files")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    if args.name and not args.data:
        parser.error(f"{args.name}.dat is needed: give its folder with --data, or set CASPAR_DATA")

    data = read(args.data, args.name or "Thurber") if args.data else make()
    result = problem_of(data).solve(target=args.target)
    print(result)

    digits = data.digits(result.x)
    name, judge = (f"NIST {data.name}", "the certified values") if args.data else ("Two peaks", "SciPy's")
    summary = f"{name}: the parameters match {judge} to {digits:.1f} digits"
    print(summary)
    if args.plot:
        draw(args.plot, summary, data, result.x)
    assert result.success and digits >= 4


if __name__ == "__main__":
    main()
