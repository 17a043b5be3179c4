"""The problems. Random ones are built around a chosen KKT point or certificate, so their answers are known."""

import json
import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

from benchmarks.metamorphic import as_written
from benchmarks.metamorphic.judge import local_minimum
from benchmarks.metamorphic.model import Instance, Model, Problem, Rows
from examples import curve_fitting


def _polyhedron(x, d, _):
    return [Rows(d["A"] @ x - d["b"], equal=True), Rows(d["G"] @ x - d["h"])]


def _linear(x, d, _):
    return (d["c"] * x).sum()


def _affine(x, d):
    return d["F"] @ x - d["g"]


LP = Model(_linear, _polyhedron)
QP = Model.least_squares(_affine, rows=_polyhedron)


def _kkt_point(rng, active, degenerate=False):
    """A polyhedron, a point of it with so many active inequalities, and a gradient for which that point is optimal."""
    x, A, G = rng.normal(size=8), rng.normal(size=(2, 8)), rng.normal(size=(8, 8))
    tight = rng.permutation(14) < active
    slack, multipliers = rng.uniform(0.1, 2, 14) * ~tight, rng.uniform(0.1, 2, 14) * tight
    if degenerate:
        multipliers *= rng.random(14) < 0.5
        A[1] = A[0] if rng.random() < 0.5 else A[1]
    gradient = A.T @ rng.normal(size=2) - G.T @ multipliers[:8] + np.r_[multipliers[8:], 0, 0]
    lower = np.r_[x[:6] - slack[8:], -np.inf, -np.inf]
    return {"A": A, "b": A @ x, "G": G, "h": G @ x + slack[:8]}, x, lower, gradient


def _start(rng, n):
    return rng.normal(size=n) * rng.choice([0, 1, 3])


def lp(kind, rng):
    d, x, lower, c = _kkt_point(rng, *{"degenerate": (9, True), "unbounded": (0,)}.get(kind, (6,)))
    ray = None
    if kind == "infeasible":  # Farkas: the last row contradicts a positive combination of the others
        weights = rng.uniform(0, 1, 7) * (rng.random(7) < 0.5) + np.eye(7)[0]
        d["G"][7], d["h"][7] = -weights @ d["G"][:7], -weights @ d["h"][:7] - 10 ** rng.uniform(-2, 0)
    if kind == "unbounded":
        ray = rng.uniform(0.1, 1, 8)
        ray /= np.linalg.norm(ray)
        A, G, slack = d["A"] - np.outer(d["A"] @ ray, ray), d["G"], d["h"] - d["G"] @ x
        G = -np.sign(G @ ray)[:, None] * G
        d, c = {"A": A, "b": A @ x, "G": G, "h": G @ x + slack}, c - (c @ ray + rng.uniform(0.1, 1)) * ray
    highs = linprog(c, d["G"], d["h"], d["A"], d["b"], [(low, None) for low in lower])
    status = {0: "converged", 2: "infeasible", 3: "unbounded"}[highs.status]
    optimum = highs.fun if highs.success else None
    return Instance(LP, d | {"c": c}, _start(rng, 8), x, lower, status=status, optimum=optimum, ray=ray)


def _conditioned(rng, rows, columns, decades):
    u, v = (np.linalg.qr(rng.normal(size=(n, columns)))[0] for n in (rows, columns))
    return u * np.logspace(0.5, 0.5 - decades, columns) @ v.T


def qp(rng):
    d, x, lower, gradient = _kkt_point(rng, rng.integers(0, 6), degenerate=rng.random() < 0.25)
    F = _conditioned(rng, 8, 8, rng.uniform(0, 2))
    return Instance(QP, d | {"F": F, "g": F @ x - np.linalg.solve(F.T, gradient)}, _start(rng, 8), x, lower)


def _cones(x, d, _):
    s = (d["G"] @ x + d["h"]).reshape(4, 3)
    return [Rows(d["A"] @ x - d["b"], equal=True), Rows(s[:, 0], cone=s[:, 1:])]


SOCP = Model(_linear, _cones)


def socp(rng):
    """Each cone's s and its multiplier z are complementary: both on the boundary, or one inside and the other zero."""
    x, A, G = rng.normal(size=5), rng.normal(size=(1, 5)), rng.normal(size=(12, 5))
    s, z = np.zeros((2, 4, 3))
    for k, place in enumerate(rng.choice(["bbbi", "abii"])):  # boundary, inside, apex
        angle, (a, b) = rng.uniform(0, 2 * np.pi), rng.uniform(0.5, 2, 2)
        u = np.array([np.cos(angle), np.sin(angle)])
        s[k] = a * {"b": np.r_[1, u], "i": np.r_[2, u], "a": 0}[place]
        z[k] = b * {"b": np.r_[1, -u], "i": 0, "a": np.r_[2, u]}[place]
    d = {"A": A, "b": A @ x, "G": G, "h": s.ravel() - G @ x, "c": G.T @ z.ravel() + A.T @ rng.normal(size=1)}
    return Instance(SOCP, d, _start(rng, 5), x)


@cache
def _chain_model(order, steps):
    def rows(z, d, _):
        x = z[steps:].reshape(steps + 1, order)
        rates = x[:-1] @ np.eye(order, k=-1) + z[:steps, None] * np.eye(order)[-1]
        return [Rows(gap, equal=True) for gap in (x[0] - d["from"], x[1:] - x[:-1] - d["dt"] * rates, x[-1])]

    return Model.least_squares(lambda z, _: z[:steps], rows=rows)


def chain(order, steps, rng):
    """A chain of integrators, brought to rest with the least energy."""
    dt, first = 10 ** rng.uniform(-2, 1), 10 ** rng.uniform(0, 4) * np.eye(order)[0]
    A, B = np.eye(order) + dt * np.eye(order, k=1), dt * np.eye(order)[-1]
    reach = [B]
    for _ in range(steps - 1):
        reach.append(A @ reach[-1])
    size = np.linalg.norm(reach, axis=0)
    u, x = np.linalg.lstsq((reach[::-1] / size).T, -first / size)[0], [first]
    for push in u:
        x.append(A @ x[-1] + B * push)
    answer, size = np.r_[u, np.ravel(x)], np.r_[np.full(steps, abs(u).max()), np.tile(np.abs(x).max(0), steps + 1)]
    data = {"from": first, "dt": np.array(dt)}
    return Instance(_chain_model(order, steps), data, 0 * answer, answer, size=size, scale=u @ u / 2)


def _covariance(p, d):
    return np.exp(2 * p[:1] - 0.5 * d["D"] * np.exp(-2 * p[1:2])) + np.exp(2 * p[2:]) * np.eye(d["D"].shape[0])


def _likelihood(p, d, library):
    K = _covariance(p, d)
    return 0.5 * (d["y"] * library.solve(K, d["y"])).sum() + 0.5 * library.logdet(K)


GAUSSIAN_PROCESS, REPEATED_PROCESS = Model(_likelihood, convex=False), Model(_likelihood, convex=False)


def repeated_process(rng):
    """Many series on five points, whose sample covariance y yᵀ is that of the answer."""
    t, answer = np.cumsum(rng.uniform(0.3, 1, 5)), np.array([0, 0, -1]) + rng.uniform(-0.5, 0.5, 3)
    d = {"D": (t[:, None] - t) ** 2}
    d["y"] = np.linalg.cholesky(_covariance(answer, d))
    return Instance(REPEATED_PROCESS, d, np.array([0, 0, -1.0]), answer)


def gaussian_process(rng):
    t = np.sort(rng.uniform(0, 10, 20))
    d, start = {"D": (t[:, None] - t) ** 2, "y": np.sin(t) + rng.normal(0, 0.1, 20)}, np.array([0, 0, -1.0])
    guess = Instance(GAUSSIAN_PROCESS, d, start, start)
    return Instance(GAUSSIAN_PROCESS, d, start, local_minimum(guess, start, 5))


def _softplus(x, d, _):
    return np.log(1 + np.exp(_affine(x, d))).sum() + _linear(x, d, _)


#: Convex functions of r = F x - g, each with its slope in r. A linear term puts the minimum where it is wanted.
SMOOTH = {
    "softplus": (Model(_softplus), lambda r: 1 / (1 + np.exp(-r))),
    "cosh": (Model(lambda x, d, _: (np.cosh(_affine(x, d)) - 1).sum() + _linear(x, d, _)), np.sinh),
}
SQUARES = Model.least_squares(lambda x, d: d["F"] @ (x + x**3 / 3) - d["g"])


def _box(rng, x):
    """Bounds about x, and a gradient that presses on those that are active."""
    side = rng.choice([-1, 0, 0, 1], len(x))
    room = rng.uniform(0.5, 3, (2, len(x)))
    return x - room[0] * (side >= 0), x + room[1] * (side <= 0), -side * rng.uniform(0.1, 1, len(x))


def smooth(name, bounded, rng, n=4):
    """One minimum. For half of the instances of cosh, its cost is exactly zero."""
    (model, slope), x, F = SMOOTH[name], rng.normal(size=n), _conditioned(rng, 2 * n, n, rng.uniform(0, 1.5))
    lower, upper, gradient = _box(rng, x) if bounded else (-np.inf, np.inf, np.zeros(n))
    exact = name == "cosh" and rng.random() < 0.5
    r, gradient = rng.normal(size=2 * n) * (not exact), gradient * (not exact)
    d = {"F": F, "g": F @ x - r, "c": gradient - F.T @ slope(r)}
    return Instance(model, d, _start(rng, n), x, lower, upper)


def squares(bounded, rng, n=4):
    """Linear least squares in a monotone function of each unknown, so with one minimum. Half of the fits are exact."""
    x, F = rng.normal(size=n), _conditioned(rng, 2 * n, n, rng.uniform(0, 2))
    lower, upper, gradient = _box(rng, x) if bounded else (-np.inf, np.inf, np.zeros(n))
    noise = rng.normal(size=2 * n)
    r = (noise + np.linalg.pinv(F.T) @ (gradient - F.T @ noise)) * (rng.random() < 0.5)
    return Instance(SQUARES, {"F": F, "g": F @ (x + x**3 / 3) - r}, _start(rng, n), x, lower, upper)


def _penalised(penalty):
    return Model(lambda x, d, m: 0.5 * (_affine(x, d) ** 2).sum() + (d["w"] * penalty(x, m)).sum(), smooth=False)


LASSO = {1: _penalised(lambda x, _: abs(x)), 2: _penalised(lambda x, m: m.norm(x.reshape(-1, 2)))}


def lasso(width, rng):
    """The sum of the norms of groups of unknowns, about half of which are zero."""
    x, F, w = rng.normal(size=(8 // width, width)), _conditioned(rng, 12, 8, rng.uniform(0, 1)), rng.uniform(0.1, 1)
    zero = rng.random((len(x), 1)) < 0.5
    subgradient = x / np.linalg.norm(x, axis=1, keepdims=True) * np.where(zero, rng.uniform(0, 0.9, zero.shape), 1)
    x = (x * ~zero).ravel()
    d = {"F": F, "g": F @ x + np.linalg.pinv(F.T) @ (w * subgradient.ravel()), "w": np.array(w)}
    return Instance(LASSO[width], d, _start(rng, 8), x)


@cache
def _hs_entries(folder):
    return {entry["name"]: entry for entry in json.loads(Path(folder, "hs.json").read_text(encoding="utf-8"))}


@cache
def _hock_schittkowski(folder, name):
    entry, functions = _hs_entries(folder)[name], {f: getattr(np, f) for f in ("sin", "cos", "exp", "log", "sqrt")}
    cost, *formulas = (
        eval(f"lambda x: {text}", {"__builtins__": {}} | functions)
        for text in (entry["objective"], *(row["expr"] for row in entry["constraints"]))
    )

    def rows(x, *_):
        found = []
        for formula, row in zip(formulas, entry["constraints"]):
            value, low, high = formula(x), row["lower"], row["upper"]
            found += [Rows(value - high, equal=low == high)] if high is not None else []
            found += [Rows(low - value)] if low not in (None, high) else []
        return found

    model = Model(lambda x, *_: cost(x), rows, convex=False)
    lower, upper = (
        np.array([sign * np.inf if limit is None else limit for limit in entry[side]])
        for side, sign in (("lower", -1), ("upper", 1))
    )
    start = np.clip(entry["x0"], lower, upper)
    guess = Instance(model, {}, start, start, lower, upper, size=np.where(start, abs(start), 1))
    with np.errstate(all="ignore"):
        answer = local_minimum(guess, start, np.inf)
    answer = start if answer is None else answer
    # The published costs have about seven digits.
    optimum = guess.cost(answer) if np.isclose(guess.cost(answer), entry["f_opt"], 1e-5, 1e-9) else entry["f_opt"]
    size = np.where(abs(answer) > 1e-3 * guess.size, abs(answer), guess.size)
    scale = max(abs(optimum), min(1, abs(guess.cost(start) - optimum)))
    return replace(guess, answer=answer, optimum=optimum, size=size, scale=scale)


@cache
def _regression(folder, name):
    data = curve_fitting.read(Path(folder, "nist"), name)
    return data, Model.least_squares(lambda b, _: data.residuals(b), convex=False)


def nist(folder, name, rng):
    data, model = _regression(folder, name)
    scale = 0.5 * np.sum(data.residuals(data.answer) ** 2)
    return Instance(model, {}, data.starts[rng.integers(2)], data.answer, size=abs(data.answer), scale=scale)


IP = "interior-point"
#: Compiling takes most of the time, so by default these stand for their suites.
HS = {
    "HS6": f"{IP} trust-region", "HS15": f"{IP}+", "HS19": IP, "HS27": f"{IP}+ lbfgs", "HS35": f"{IP} cobyla",
    "HS38": "trust-region lbfgs", "HS39": IP, "HS43": f"{IP}+ lbfgs", "HS56": IP, "HS62": f"{IP}+", "HS64": IP,
    "HS71": f"{IP} trust-region", "HS74": IP, "HS83": f"{IP}+", "HS100": IP, "HS106": IP,
}  # fmt: skip
NIST = {
    "Misra1a": f"lm lm+ trust-region {IP}+", "Chwirut2": "lm lbfgs", "Lanczos3": "lm", "Gauss3": "lm", "MGH09": "lm",
    "MGH10": "lm", "Thurber": "lm", "BoxBOD": "lm", "Rat43": "lm", "Eckerle4": "lm", "Bennett5": "lm",
}  # fmt: skip


def problems(whole_suites=False):
    """Hock-Schittkowski and NIST are among them if $CASPAR_DATA is set."""
    found = [
        Problem("lp", "lp", f"{IP} {IP}+ trust-region", partial(lp, "plain")),
        *(
            Problem("lp", f"lp-{kind}", f"{IP} {IP}+ trust-region", partial(lp, kind))
            for kind in ("degenerate", "infeasible", "unbounded")
        ),
        Problem("qp", "qp", f"{IP} {IP}+ lm trust-region lbfgs admm", qp),
        Problem("socp", "socp", f"{IP} {IP}+ admm", socp),
        Problem("chain", "chain2", f"{IP} {IP}+", partial(chain, 2, 500)),
        Problem("chain", "chain4", IP, partial(chain, 4, 200)),
        Problem("likelihood", "process", "trust-region lbfgs", gaussian_process),
        Problem("likelihood", "repeated-process", f"trust-region {IP}+", repeated_process),
        Problem("smooth", "cosh", f"trust-region lbfgs lbfgs+ {IP}+", partial(smooth, "cosh", False)),
        Problem("smooth", "cosh-box", f"trust-region lbfgs {IP}", partial(smooth, "cosh", True)),
        Problem("smooth", "softplus", "trust-region trust-region+ lbfgs", partial(smooth, "softplus", False)),
        Problem("smooth", "cosh-pair", "cobyla", partial(smooth, "cosh", True, n=2)),
        Problem("squares", "squares", "lm lm+", partial(squares, False)),
        Problem("squares", "squares-box", f"lm {IP}", partial(squares, True)),
        Problem("lasso", "lasso", f"admm admm+ {IP}", partial(lasso, 1)),
        Problem("lasso", "group-lasso", f"admm {IP}", partial(lasso, 2)),
        *as_written.PROBLEMS,
    ]
    if folder := os.environ.get("CASPAR_DATA"):
        hs = dict.fromkeys(_hs_entries(folder) if whole_suites else [], IP) | HS
        fits = dict.fromkeys(curve_fitting.MODELS if whole_suites else [], "lm") | NIST
        found += [Problem("hs", k, v, lambda _, k=k: _hock_schittkowski(folder, k)) for k, v in hs.items()]
        found += [Problem("nist", k, v, partial(nist, folder, k)) for k, v in fits.items()]
    return found
