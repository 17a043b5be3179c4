"""Seeded random formulas over every elementwise operation, for comparing one implementation with another.

A formula is written against a library `m`, so the same one can be built in Caspar, NumPy or SymPy. Arguments are
squeezed into each function's domain and results stay moderate, so values and derivatives are finite and well
conditioned. A random point is almost never on a kink or a jump.
"""

from types import SimpleNamespace

import numpy as np
import scipy.special

import caspar as cp


def _unit(m, a):
    """Within (-0.9, 0.9)."""
    return 0.9 * m.sin(a)


def _positive(m, a):
    """Within [0.5, 2.5]."""
    return 1.5 + m.cos(a)


SMOOTH = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: a - 0.7 * b,
    "mul": lambda m, a, b: a * m.cos(b),
    "div": lambda m, a, b: a / _positive(m, b),
    "neg": lambda m, a, b: -a,
    "pow": lambda m, a, b: _positive(m, a) ** m.sin(b),
    "square": lambda m, a, b: m.atan(a) ** 2,
    "cube": lambda m, a, b: m.atan(a) ** 3,
    "inverse_square": lambda m, a, b: _positive(m, a) ** -2,
    "atan2": lambda m, a, b: m.atan2(a, _positive(m, b)),
    "hypot": lambda m, a, b: m.hypot(a, _positive(m, b)),
    "root": lambda m, a, b: m.sqrt(a**2 + b**2 + _positive(m, b) ** 2),
    "logaddexp": lambda m, a, b: m.log(m.exp(m.sin(a)) + m.exp(m.cos(b))),
    **{f: lambda m, a, b, f=f: getattr(m, f)(a) for f in ["sin", "cos", "atan", "tanh", "asinh", "erf"]},
    **{
        f: lambda m, a, b, f=f: getattr(m, f)(_unit(m, a))
        for f in ["tan", "asin", "acos", "sinh", "cosh", "atanh", "exp", "expm1", "log1p"]
    },
    **{f: lambda m, a, b, f=f: getattr(m, f)(1 + _positive(m, a)) for f in ["sqrt", "log", "log10", "acosh"]},
}
# The odd offsets keep an argument that is a whole number, or equal to the other one, off the jumps.
PIECEWISE = {
    **{f: lambda m, a, b, f=f: getattr(m, f)(a + 0.137) + 0.3 * b for f in ["abs", "sign", "floor", "ceil", "round"]},
    "mod": lambda m, a, b: (a + 0.137) % _positive(m, b),
    "floordiv": lambda m, a, b: (a + 0.137) // -_positive(m, b) + 0.3 * a,
    "minimum": lambda m, a, b: m.minimum(a, b + 0.137),
    "maximum": lambda m, a, b: m.maximum(a, b + 0.137),
    "clip": lambda m, a, b: m.clip(a, -0.437, 0.613) + 0.3 * b,
    "where": lambda m, a, b: m.where(a < b + 0.137, m.sin(a), b),
    "and": lambda m, a, b: m.where((a >= 0.137) & ~(b > 0.437), a, m.cos(b)),
    "or": lambda m, a, b: m.where((a <= 0.137) | (m.floor(b + 0.137) == 0), a, m.cos(b)),
}
OPERATIONS = SMOOTH | PIECEWISE
NUMPY = SimpleNamespace(**(vars(np) | {"erf": scipy.special.erf}))
#: Shapes that broadcast together. Short axes are unrolled into a template, and long ones become loops.
SHAPES = [[(), (), ()], [(3,), (), (3,)], [(40,), (40,), ()], [(37, 3), (3,), (37, 1)], [(2, 35), (2, 1), (35,)]]


def recipe(seed, count=4, steps=12, operations=OPERATIONS):
    """A function of (library, inputs) with `count` results. Consecutive seeds go through all operations in turn."""

    def build(m, inputs):
        rng, names, results = np.random.default_rng(seed), list(operations), []
        for k in range(count):
            pool, result = list(inputs), inputs[k % len(inputs)]
            for name in rng.permutation([names[((seed * count + k) * steps + i) % len(names)] for i in range(steps)]):
                result = operations[name](m, result, pool[rng.integers(len(pool))])
                pool.append(result)
            results.append(result + 0.1 * sum(pool[:-1]))  # so that a step like `sign` hides nothing before it
        return results

    return build


def formulas(seed, count=4, steps=12, operations=OPERATIONS):
    """(symbols, {symbol: array}, expressions). Each default call uses every operation; seeds 0 to 4, every shape."""
    rng = np.random.default_rng(seed)
    symbols = [cp.Symbol(name, shape) for name, shape in zip("xyz", SHAPES[seed % len(SHAPES)])]
    values = {x: rng.uniform(-2, 2, x.shape) for x in symbols}
    return symbols, values, recipe(seed, count, steps, operations)(cp, symbols)
