"""Problems with kinks, special functions and complex numbers. A linear term makes a chosen subgradient optimal."""

from functools import partial

import numpy as np
from scipy import special

from benchmarks.metamorphic.judge import local_minimum
from benchmarks.metamorphic.model import Instance, Model, Problem, Rows

UNKNOWNS, ROWS = 5, 12


def _tilted(term, **others):
    return Model(lambda x, d, m: term(d["F"] @ x - d["g"], m) + (d["c"] * x).sum(), **others)


def _absolute(r, zero, rng):
    return r * ~zero, np.where(zero, rng.uniform(-0.9, 0.9, ROWS), np.sign(r))


def _hinge(r, zero, rng):
    return r * ~zero, np.where(zero, rng.uniform(0.1, 0.9, ROWS), r > 0)


def _greatest(r, tied, rng):
    shares = rng.uniform(0.1, 1, ROWS) * tied
    return np.sign(r) * np.where(tied, 1, rng.uniform(0, 0.9, ROWS)), np.sign(r) * shares / shares.sum()


def _norms(r, zero, rng):
    pairs, zero = r.reshape(-1, 2), zero[::2, None]
    lengths = np.where(zero, rng.uniform(0, 0.9, zero.shape), 1) / np.linalg.norm(pairs, axis=1, keepdims=True)
    return (pairs * ~zero).ravel(), (pairs * lengths).ravel()


def _probit(r, *_):
    return r, -np.sqrt(2 / np.pi) / special.erfcx(-r / np.sqrt(2))


#: Convex functions of r = F x - g. Each has a function that puts some rows on their kinks, and gives a subgradient.
TERMS = {
    "l1": (_tilted(lambda r, _: abs(r).sum(), smooth=False), _absolute),
    "hinge": (_tilted(lambda r, _: np.maximum(r, 0).sum(), smooth=False), _hinge),
    "minimax": (_tilted(lambda r, _: abs(r).max(), smooth=False), _greatest),
    "norms": (_tilted(lambda r, m: m.norm(r.reshape(-1, 2)).sum(), smooth=False), _norms),
    "probit": (_tilted(lambda r, _: -special.log_ndtr(r).sum(), elementary=False), _probit),
}


def tilted(name, rng):
    """As many kinks are active as a vertex needs, or more, up to all of them."""
    (model, on_kinks), x, F = TERMS[name], rng.normal(size=UNKNOWNS), rng.normal(size=(ROWS, UNKNOWNS))
    active = rng.permutation(ROWS) < UNKNOWNS + (name == "minimax") + rng.choice([0, 0, 2, ROWS])
    r, slope = on_kinks(rng.normal(size=ROWS), active, rng)
    return Instance(model, {"F": F, "g": F @ x - r, "c": -F.T @ slope}, rng.normal(size=len(x)) * rng.integers(3), x)


def falling_hinges(rng):
    instance, ray = tilted("hinge", rng), rng.normal(size=UNKNOWNS)
    F, c = instance.data["F"], instance.data["c"]
    instance.data["c"] = c - (np.maximum(F @ ray, 0).sum() + c @ ray + rng.uniform(0.1, 1)) * ray / (ray @ ray)
    instance.status, instance.ray = "unbounded", ray
    return instance


def _limits(x, d, _):
    return [Rows(abs(x).sum() - d["radius"]), Rows(abs(d["G"] @ x - d["h"]).max() - d["band"])]


LIMITED = Model.least_squares(lambda x, d: d["F"] @ x - d["g"], rows=_limits, smooth=False)


def limited(feasible, rng):
    """Least squares within a ball of the 1-norm and a band. Each is active in most instances."""
    x, zero = rng.normal(size=UNKNOWNS), rng.permutation(UNKNOWNS) < 2
    x, sign = x * ~zero, np.where(zero, rng.uniform(-0.9, 0.9, UNKNOWNS), np.sign(x))
    F, G = rng.normal(size=(2, ROWS, UNKNOWNS))
    r, slope = _greatest(rng.normal(size=ROWS), rng.permutation(ROWS) < 2, rng)
    y = rng.uniform(0.2, 2, 2) * (rng.random(2) < 0.75)
    d = {"F": F, "g": F @ x + np.linalg.pinv(F.T) @ (y[0] * sign + y[1] * G.T @ slope), "G": G, "h": G @ x - r}
    d |= {"radius": np.array(abs(x).sum() + (y[0] == 0)), "band": np.array(1.0 + (y[1] == 0))}
    if not feasible:  # within the ball, the first row of G x cannot come near enough
        d["h"][0] = abs(G[0]).max() * d["radius"] + d["band"] + 10 ** rng.uniform(-2, 0)
    start = rng.normal(size=UNKNOWNS) * rng.integers(3)
    return Instance(LIMITED, d, start, x, status="converged" if feasible else "infeasible")


def _impedance(x, d):
    """A resistor in series with a resistor and a capacitor, less what was measured."""
    return x[0] + x[1] / (1 + 1j * d["frequency"] * np.exp(x[2])) - (d["real"] + 1j * d["imag"])


CIRCUIT = Model(
    lambda x, d, _: 0.5 * (abs(_impedance(x, d)) ** 2).sum(), residuals=_impedance, convex=False, elementary=False
)


def circuit(rng):
    """Half of the fits are exact."""
    x, start, d = rng.uniform([0.5, 1, -1], [2, 3, 1]), np.array([1.0, 1, 0]), {"frequency": np.logspace(-2, 2, ROWS)}
    noise = rng.normal(0, 0.05 * rng.integers(2), (2, ROWS))
    z = _impedance(x, d | {"real": noise[0], "imag": noise[1]})
    d |= {"real": z.real, "imag": z.imag}
    return Instance(CIRCUIT, d, start, local_minimum(Instance(CIRCUIT, d, x, x), x, 1))


IP = "interior-point"
PROBLEMS = [
    *(Problem("kinks", name, f"{IP} {IP}+", partial(tilted, name)) for name in ("l1", "hinge", "minimax", "norms")),
    Problem("kinks", "hinge-unbounded", IP, falling_hinges),
    Problem("kinks", "limited", IP, partial(limited, True)),
    Problem("kinks", "limited-infeasible", IP, partial(limited, False)),
    Problem("special", "probit", f"trust-region lbfgs {IP}+", partial(tilted, "probit")),
    Problem("complex", "circuit", f"lm {IP}+", circuit),
]
