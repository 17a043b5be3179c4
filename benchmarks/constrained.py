"""Small constrained problems with default settings: 104 of Hock and Schittkowski, or 264 from CUTE as .nl files.

    python -m benchmarks.constrained hs|nl [--sample N --seed S --target T --method M --jobs J --all] [NAME ...]

A line is printed for each problem that does not both converge and reach the reference cost: within 1e-5·max(1, |f|)
of it, or lower at a feasible point. Violations are evaluated here in plain Python, with nothing from Caspar.
"""

import argparse
import json
import math
import operator
import os
import random
import tarfile
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

import caspar as cp

#: How near to the reference a cost must be, and the most that a success may violate; both relative above one.
NEAR, FEASIBLE = 1e-5, 1e-6
FUNCTIONS = ("sin", "cos", "exp", "log", "sqrt")
#: The operators that occur in these files, by code, each with its count of operands.
OPERATORS = {
    0: (2, operator.add), 1: (2, operator.sub), 2: (2, operator.mul), 3: (2, operator.truediv), 5: (2, math.pow),
    15: (1, abs), 16: (1, operator.neg), 38: (1, math.tan), 39: (1, math.sqrt), 41: (1, math.sin), 43: (1, math.log),
    44: (1, math.exp), 46: (1, math.cos), 54: (None, lambda *terms: math.fsum(terms)),
}  # fmt: skip


@dataclass
class Case:
    name: str
    problem: cp.Problem
    reference: float
    #: From a point: its cost, and (lower, value, upper) for each unknown and constraint.
    evaluate: Callable

    def violation(self, x):
        try:
            _, rows = self.evaluate(x.tolist())
        except (ArithmeticError, ValueError):
            return math.inf
        lower, value, upper = np.transpose(rows)
        nearest = value.clip(lower, upper)
        return float(np.max(abs(value - nearest) / np.maximum(1, abs(nearest))))

    def reached(self, result):
        low = result.cost <= self.reference + NEAR * max(1, abs(self.reference))
        return low and self.violation(result.x) <= FEASIBLE


def names(data, suite):
    """The problems of "hs" or "nl", under the folder of public data."""
    return sorted(_hs_entries(data) if suite == "hs" else _nl_texts(data))


def load(data, suite, name):
    return _hs_case(_hs_entries(data)[name]) if suite == "hs" else _nl_case(data, name)


def sample(data, suite, count, seed=0):
    return sorted(random.Random(seed).sample(names(data, suite), count))


@cache
def _hs_entries(data):
    return {entry["name"]: entry for entry in json.loads(Path(data, "hs.json").read_text(encoding="utf-8"))}


def _hs_case(entry):
    def value(formula, x, module):
        return eval(formula, {"__builtins__": {}, "x": x} | {name: getattr(module, name) for name in FUNCTIONS})

    def limits(lower, upper):
        return -math.inf if lower is None else lower, math.inf if upper is None else upper

    bounds = list(map(limits, entry["lower"], entry["upper"]))
    rows = [(row["expr"], *limits(row["lower"], row["upper"])) for row in entry["constraints"]]
    lower, upper = (side if np.isfinite(side).any() else None for side in np.transpose(bounds))
    x = cp.Symbol("x", value=entry["x0"], lower=lower, upper=upper)
    problem = cp.Problem(value(entry["objective"], x, cp), variables=[x])
    for formula, low, high in rows:
        e = value(formula, x, cp)
        problem.add_constraint(
            e == low if low == high else [e >= low] * (low > -math.inf) + [e <= high] * (high < math.inf)
        )

    def evaluate(x):
        found = [(low, value(formula, x, math), high) for formula, low, high in rows]
        return value(entry["objective"], x, math), [(low, v, high) for v, (low, high) in zip(x, bounds)] + found

    return Case(entry["name"], problem, entry["f_opt"], evaluate)


@cache
def _nl_texts(data):
    with tarfile.open(Path(data, "nl", "cute.tar.xz")) as archive:
        return {Path(m.name).stem: archive.extractfile(m).read().decode() for m in archive if m.name.endswith(".nl")}


def _nl_case(data, name):
    text = _nl_texts(data)[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{name}.nl").write_text(text, encoding="utf-8")
        problem = cp.formats.read(Path(folder, f"{name}.nl")).problem
    reference = json.loads(Path(data, "nl", "ipopt_objectives.json").read_text(encoding="utf-8"))[name]
    return Case(name, problem, reference, partial(_nl_values, text))


def _nl_values(text, x):
    """A second reader, for these files only, so that a fault in Caspar's cannot cancel out."""
    every = [line.partition("#")[0].split() for line in text.splitlines()]
    lines, counts = iter(every[10:]), {"b": int(every[1][0]), "r": int(every[1][1])}
    variables, values, limits = dict(enumerate(x)), {}, {"r": []}

    def expression():
        (word,) = next(lines)
        if word[0] != "o":
            return float(word[1:]) if word[0] == "n" else variables[int(word[1:])]
        count, apply = OPERATORS[int(word[1:])]
        return apply(*[expression() for _ in range(count or int(next(lines)[0]))])

    def linear(count):
        return sum(variables[int(j)] * float(a) for j, a in [next(lines) for _ in range(int(count))])

    def limit():
        kind, *given = map(float, next(lines))
        return given[0] if kind in (0, 2, 4) else -math.inf, given[-1] if kind in (0, 1, 4) else math.inf

    for first, *rest in lines:
        kind, number = first[0], int(first[1:] or 0)
        if kind == "V":
            variables[number] = linear(rest[0]) + expression()
        elif kind in "COJG":
            key = "cost" if kind in "OG" else number
            values[key] = values.get(key, 0) + (expression() if kind in "CO" else linear(rest[0]))
        elif kind in "br":
            limits[kind] = [limit() for _ in range(counts[kind])]
        else:
            for _ in range(number):
                next(lines)
    points = [*x, *(values[k] for k in range(counts["r"]))]
    return values["cost"], [(low, v, high) for v, (low, high) in zip(points, limits["b"] + limits["r"])]


def run(args, name):
    """Whether the problem converged, reached its reference and claimed a false success; iterations; and its line."""
    case = load(args.data, args.suite, name)
    try:
        result = case.problem.solve(target=args.target, method=args.method)
    except Exception as error:  # one problem must not hide the rest
        return False, False, False, 0, f"{name:12}{type(error).__name__}: {error}"
    violation = case.violation(result.x)
    line = (
        f"{name:12}{result.status:15}{result.nit:6}{result.cost:17.8g}{case.reference:17.8g}{violation:11.1e}"
        f"{result.seconds.compile:11.2f}  {result.method}"
    )
    return result.success, case.reached(result), result.success and not violation <= FEASIBLE, result.nit, line


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("hs", "nl"))
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", default=root, required=not root, help="the folder with hs.json and nl/")
    parser.add_argument("--sample", type=int, metavar="N", help="this many problems, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--all", action="store_true", help="print a line for every problem")
    args = parser.parse_intermixed_args()
    known = names(args.data, args.suite)
    if unknown := set(args.names) - set(known):
        parser.error(f"no such problem: {', '.join(sorted(unknown))}")
    chosen = args.names or sample(args.data, args.suite, min(args.sample or len(known), len(known)), args.seed)

    print(f"{'problem':12}{'status':15}{'nit':>6}{'cost':>17}{'reference':>17}{'violation':>11}{'compile s':>11}")
    rows = []
    with ProcessPoolExecutor(args.jobs) as pool:
        for *row, line in (pool.map if args.jobs > 1 else map)(partial(run, args), chosen):
            rows.append(row)
            if args.all or args.names or not all(row[:2]):
                print(line, flush=True)
    converged, reached, false, nit = np.transpose(rows)
    print(
        f"Of {len(rows)}: {converged.sum()} converged, {reached.sum()} reached the reference, and {false.sum()} "
        f"reported success while infeasible. Iterations: median {np.median(nit):g}, {nit.sum()} in all"
    )


if __name__ == "__main__":
    main()
