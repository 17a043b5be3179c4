"""Ipopt and Fatrop through CasADi, with exact Hessians and a tolerance of 1e-8."""

import hashlib
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter

import casadi as ca
import numpy as np

TOLERANCE = 1e-8


class Peer:
    """A CasADi solver with its bounds and start. `began` is when the building of its model began."""

    def __init__(self, solver, arguments, began):
        self.solver, self.arguments, self.build_seconds = solver, arguments, perf_counter() - began

    @classmethod
    def ipopt(cls, nlp, arguments, began, barrier="monotone", **settings):
        settings |= {"tol": TOLERANCE, "mu_strategy": barrier, "print_level": 0, "sb": "yes"}
        return cls(ca.nlpsol("peer", "ipopt", nlp, {"print_time": False, "ipopt": settings}), arguments, began)

    @classmethod
    def fatrop(cls, nlp, arguments, began, flags, **settings):
        """With its model compiled by gcc. The library is kept in the temporary folder, so only one build is slow."""
        options = {
            "print_time": False,
            "structure_detection": "auto",
            "equality": (arguments["lbg"] == arguments["ubg"]).tolist(),
            "fatrop": {"tol": TOLERANCE, "print_level": 0} | settings,
        }
        solver, code = ca.nlpsol("peer", "fatrop", nlp, options), ca.CodeGenerator("nlp")
        for function in (solver.oracle(), *map(solver.get_function, solver.get_function())):
            code.add(function)
        return cls(ca.nlpsol("peer", "fatrop", str(_compiled(code.dump(), flags)), options), arguments, began)

    def solve(self, **changes):
        began = perf_counter()
        answer = self.solver(**self.arguments | changes)
        seconds, stats = perf_counter() - began, self.solver.stats()
        return {
            "build": self.build_seconds,
            "solve": seconds,
            "iterations": stats["iter_count"],
            "cost": float(answer["f"]),
            "success": stats["success"],
        }


def _compiled(source, flags):
    library = Path(tempfile.gettempdir(), f"casadi-{hashlib.sha256((flags + source).encode()).hexdigest()[:16]}.so")
    if not library.exists():
        partial = library.with_suffix(".partial")
        command = ["gcc", *flags.split(), "-shared", "-fPIC", "-x", "c", "-", "-o", partial, "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        partial.rename(library)
    return library


class Library:
    """CasADi, as `trajectory_models` uses it.

    With "SX" symbols the loop is written out in full. With "MX" it calls one function, which is quicker to build.
    """

    sin, cos, exp, squares, stack = map(staticmethod, (ca.sin, ca.cos, ca.exp, ca.sumsqr, ca.vcat))

    def __init__(self, symbols):
        self.symbols, self.gaps, self.upper = getattr(ca, symbols), [], []

    def unknowns(self, start, lower, upper):
        self.x, self.arguments = self.symbols.sym("x", len(start)), {"x0": start, "lbx": lower, "ubx": upper}
        return self.x

    def function(self, f, *sizes):
        inputs = [ca.SX.sym("a", size) for size in sizes]
        return ca.Function("f", inputs, [f(*inputs)], {"cse": True})

    def equal(self, a, b):
        self._require(a - b, 0)

    def at_least(self, a, b):
        self._require(a - b, np.inf)

    def _require(self, gap, upper):
        self.gaps.append(gap)
        self.upper += [upper] * gap.numel()


def trajectory(model, symbols):
    """The first three arguments of `Peer.ipopt` and `Peer.fatrop`, for one of `trajectory_models`."""
    began, m = perf_counter(), Library(symbols)
    nlp = {"f": model(m), "x": m.x, "g": ca.vcat(m.gaps)}
    return nlp, m.arguments | {"lbg": np.zeros(len(m.upper)), "ubg": np.array(m.upper, float)}, began
