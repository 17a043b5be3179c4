"""Ipopt and SciPy on the same transformed problems, with exact derivatives from CasADi and default tolerances."""

import operator
import warnings
from functools import partialmethod
from types import SimpleNamespace

import casadi as ca
import numpy as np
from scipy import optimize

from benchmarks.metamorphic.model import NUMPY
from benchmarks.metamorphic.solving import Record, start, structure, transformation_of, values

#: Far more than either takes where it succeeds. It bounds the time that failures take.
MAX_ITER = 500


class Scalar:
    """One of CasADi's expressions, as an entry of a NumPy array."""

    def __init__(self, sx):
        self.sx = sx

    def _apply(self, function, *others):
        if any(np.ndim(other) for other in others):
            return NotImplemented
        entries = (np.asarray(other).item() for other in others)
        return Scalar(function(self.sx, *(getattr(entry, "sx", entry) for entry in entries)))


for _name in ("add", "sub", "mul", "truediv", "pow", "neg"):
    _operate = getattr(operator, _name)
    setattr(Scalar, f"__{_name}__", partialmethod(Scalar._apply, _operate))
    setattr(Scalar, f"__r{_name}__", partialmethod(Scalar._apply, lambda a, b, operate=_operate: operate(b, a)))
for _name in ("exp", "log", "sqrt", "sin", "cos", "cosh", "arctan"):
    setattr(Scalar, _name, partialmethod(Scalar._apply, getattr(ca, _name.replace("arc", "a"))))


def _array(sx, shape):
    return np.array([Scalar(entry) for entry in ca.vertsplit(ca.vec(sx.T))], object).reshape(shape)


def _matrix(array):
    array = np.asarray(array, object)
    column = ca.vcat([ca.SX(getattr(entry, "sx", entry)) for entry in array.flat])
    return column.reshape(array.shape[::-1]).T if array.ndim == 2 else column


def _solve(a, b):
    return _array(ca.ldl_solve(_matrix(b), *ca.ldl(_matrix(a), False)), b.shape)


LIBRARY = SimpleNamespace(
    solve=_solve, logdet=lambda a: Scalar(ca.sum1(ca.log(ca.ldl(_matrix(a), False)[0]))), norm=NUMPY.norm
)


class Peer:
    """Builds a solver for each model. Cases that differ only in Caspar's method are solved once."""

    def __init__(self):
        self._solvers, self._records = {}, {}

    def takes(self, case):
        return case.instance.model.smooth and case.instance.model.elementary

    def run(self, case):
        key = case.problem.name, case.variant == case.method, case.draw, case.seed
        if key not in self._records:
            if structure(case) not in self._solvers:
                self._solvers[structure(case)] = self.build(case, *self._expressions(case))
            p = np.concatenate([value.ravel() for value in values(case).values()])
            bounds = [case.transformation.forward(limit) for limit in (case.instance.lower, case.instance.upper)]
            first = np.clip(start(case), *bounds)
            try:
                outcome = self._solvers[structure(case)](first, p, *bounds)
            except ValueError:  # SciPy's answer to a Jacobian that is not finite
                outcome = "failed", 0, first
            self._records[key] = Record.judged(case, *outcome)
        return self._records[key]._replace(case=case)

    @staticmethod
    def _expressions(case):
        """CasADi's form of the problem, and its residuals if it has any."""
        model, given = case.instance.model, values(case)
        x, symbols = ca.SX.sym("y", len(case.instance.start)), {k: ca.SX.sym(k, v.size) for k, v in given.items()}
        y, p = _array(x, -1), {name: _array(symbols[name], value.shape) for name, value in given.items()}
        change = transformation_of(p)
        rows = [_matrix(np.ravel(rows.gap(LIBRARY))) for rows in change.rows(model, y, p, LIBRARY)]
        nlp = {"x": x, "p": ca.vcat([*symbols.values()]), "f": change.cost(model, y, p, LIBRARY).sx}
        residuals = model.residuals and _matrix(np.sqrt(change.weight) * model.residuals(change.back(y), p))
        return nlp | {"g": ca.vcat([ca.SX(0, 1), *rows])}, residuals


class Ipopt(Peer):
    name = "Ipopt"

    def build(self, case, nlp, _):
        claims = {
            "Solve_Succeeded": "converged",
            "Infeasible_Problem_Detected": "infeasible",
            "Diverging_Iterates": "unbounded",
        }
        quiet = {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
        settings = {"print_level": 0, "sb": "yes", "max_iter": MAX_ITER}
        solver, equal = ca.nlpsol("peer", "ipopt", nlp, quiet | {"ipopt": settings}), case.instance.equal

        def solve(y, p, lower, upper):
            found = solver(x0=y, p=p, lbx=lower, ubx=upper, lbg=np.where(equal, 0, -np.inf), ubg=0)
            stats = solver.stats()
            return claims.get(stats["return_status"], "failed"), stats["iter_count"], found["x"].full().ravel()

        return solve


class SciPy(Peer):
    """HiGHS for linear programmes and SLSQP for other constraints. Else `least_squares`, or L-BFGS-B."""

    name = "SciPy"

    def takes(self, case):
        return super().takes(case) and len(case.instance.start) <= 100  # SLSQP is dense

    def build(self, case, nlp, residuals):
        def with_slopes(e):
            f = ca.Function("f", [nlp["x"], nlp["p"]], [ca.densify(e), ca.densify(ca.jacobian(e, nlp["x"]))])
            return lambda y, p: f(y, p)[0].full().ravel(), lambda y, p: f(y, p)[1].full()

        (f, df), (g, dg), equal = with_slopes(nlp["f"]), with_slopes(nlp["g"]), case.instance.equal
        fit = None if residuals is None or len(equal) else with_slopes(residuals)

        def linear(y, p, lower, upper):
            a, b = dg(y, p), -g(0 * y, p)
            found = optimize.linprog(df(y, p)[0], a[~equal], b[~equal], a[equal], b[equal], np.c_[lower, upper])
            status = {0: "converged", 2: "infeasible", 3: "unbounded"}.get(found.status, "failed")
            return status, found.nit, y if found.x is None else found.x

        def nonlinear(y, p, lower, upper):
            constraints = [
                {"type": kind, "fun": lambda y, own=own: -g(y, p)[own], "jac": lambda y, own=own: -dg(y, p)[own]}
                for kind, own in (("eq", equal), ("ineq", ~equal))
                if own.any()
            ]
            with warnings.catch_warnings(action="ignore"):
                if fit:
                    found = optimize.least_squares(fit[0], y, fit[1], (lower, upper), args=(p,), max_nfev=MAX_ITER)
                else:
                    found = optimize.minimize(
                        lambda y: (f(y, p)[0], df(y, p)[0]),
                        y,
                        jac=True,
                        bounds=np.c_[lower, upper],
                        constraints=constraints,
                        options={"maxiter": MAX_ITER},
                    )
            return "converged" if found.success else "failed", found.get("nit", found.nfev), found.x

        return linear if case.problem.family == "lp" else nonlinear
