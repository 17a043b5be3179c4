"""Other libraries' functions, called on numbers and on an expression of that value: the same result, or advice.

As a script, this tries every public function with every pattern of arguments, and lists what is wrong.
"""

import functools
import importlib
import inspect
import itertools
import warnings

import numpy as np

import caspar as cp
from caspar.model.expr import is_symbolic


def cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


_random = np.random.default_rng(0)
#: What x stands for. The matrix is not symmetric, but is positive definite.
VALUES = {
    "matrix": _random.uniform(-0.4, 0.4, (3, 3)) + np.eye(3),
    "vector": np.array([0.7, -0.4, 1.6]),
    "scalar": np.float64(0.6),
    "cube": _random.normal(size=(2, 3, 3)),
    "conditions": np.array([[True, True, False], [True, False, False], [True, True, True]]),
}
#: a is data like x, and the options are tried one at a time after the first few patterns.
PATTERNS = cases("""
    x; x, a; a, x; [x, a]; x, x; x, 1; x, 0; 2, x; x, (1, 0); x, a, a; a, x, a; a > 0, a, x; x, 0, 1; x, 1, -1
""")
OPTIONS = cases("""
    axis=0; axis=-1; axis=None; axis=(0, 1); keepdims=True; axis=1, keepdims=True; out=a * 1.0; where=a > 0; k=1; n=2
    dtype=float; dtype=int; dtype=np.float32; ddof=1; ddof=20; initial=2.0; order='F'; left=False
    ord=1; ord=np.inf; ord=-2; ord='fro'
    offset=1; decimals=1; upper=True; prepend=0; mode='wrap'; shape=(2,); dim=0; dim=-1, keepdim=True; dim=(); alpha=2
    correction=0; unbiased=False; p=1; p=3, dim=0; diagonal=1; min=0.5; beta=2; rounding_mode='floor'
""")
MODULES = """
    numpy numpy.linalg numpy.fft numpy.ma numpy.polynomial.polynomial numpy.lib.scimath numpy:ndarray
    scipy.linalg scipy.special scipy.signal scipy.stats scipy.integrate scipy.interpolate scipy.ndimage scipy.fft
    scipy.spatial scipy.spatial.distance pandas pandas:Series pandas:DataFrame torch torch.nn.functional torch.linalg
    torch.special torch:Tensor caspar:Expr
"""
#: They use files or the process's state, are random or slow, or tell about the object and not its value.
SKIPPED = """
    save load dump file txt regex memmap read_ to_ set get_ print info test show config plot hist rand empty seed drop_
    compile manual init fork use_ enable disable is_ isscalar isdtype iterable typename repr str share resize monte boot
    perm goodness sample normal bernoulli poisson binomial multinomial dropout rrelu gumbel
    eval bmat fill_value clarkson distance_tr from has_ new option thread cuda
"""


def expression(value):
    x = cp.Symbol("x", value=value)
    return x > 0.5 if value.dtype == bool else x


def numbers(result):
    """A result as a list of arrays."""
    if isinstance(result, tuple | list):
        return [array for part in result for array in numbers(part)]
    if is_symbolic(result):
        return [np.asarray(cp.evaluate(result))]
    return [result.detach().numpy() if hasattr(result, "detach") else np.asarray(result)]


def fault(call, value, wrap=np.copy):
    """What is wrong with `call(x)` on an expression, if anything. `wrap` makes the library's own kind of array."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            with np.errstate(all="raise"):
                expected = numbers(call(wrap(value)))
        except Exception:
            return None
        if not all(array.dtype.kind in "biufc" for array in expected):
            return None
        try:
            got = numbers(call(expression(value)))
        except Exception as error:
            if isinstance(error, cp.CasparError) or isinstance(error.__cause__, cp.CasparError):
                return None
            return f"{type(error).__name__}: {error}"
    if [a.shape for a in got] != [b.shape for b in expected]:
        return f"WRONG shapes {[a.shape for a in got]} for {[b.shape for b in expected]}"
    for a, b in zip(got, expected):
        rtol = 1e-9 if b.dtype == np.float64 else 1e-2
        if not np.allclose(a.astype(complex), b, rtol, rtol, equal_nan=True):
            return f"WRONG values {a.tolist()} for {b.tolist()}"
    return None


def faults(module, names=None, patterns=PATTERNS, options=OPTIONS, values=VALUES):
    """The first fault of each function of a module, or of each method of a `module:Class`."""
    path, _, kind = module.partition(":")
    library = importlib.import_module(path)
    owner = getattr(library, kind) if kind else library
    wrap = importlib.import_module("torch").tensor if path.startswith("torch") else np.copy
    if kind == "Expr":
        owner = np.ndarray
    public = (n for n in dir(owner) if n[0] != "_" != n[-1] and not any(word in n for word in SKIPPED.split()))
    calls = [*patterns, *(f"{first}, {option}" for first in patterns[:4] for option in options)]
    for name in names or public:
        function = getattr(owner, name, None)
        if not callable(function) or (inspect.isclass(function) and not names):
            continue
        if kind == "Expr":
            function = functools.partial(lambda name, x, *args, **kw: getattr(x, name)(*args, **kw), name)
        holder = owner if path == "pandas" and kind else wrap
        found = {}
        for label, arguments in itertools.product(values, calls):
            if (kind and (arguments[0] == "x") != (kind == "Expr")) or (kind and arguments[0] not in "xa"):
                continue

            def call(x, label=label, arguments=arguments, function=function, holder=holder):
                value = VALUES[label]
                a = np.roll(value, 1) if value.dtype == bool else np.cos(3 * value) + value
                return eval(_compiled(arguments), {"f": function, "x": x, "a": holder(a), "np": np})

            if problem := fault(call, VALUES[label], wrap):
                if arguments[0] == "[" and not problem.startswith("WRONG"):
                    continue  # a list becomes an array of objects, on which NumPy has its own errors
                found.setdefault(problem.startswith("WRONG"), f"{module} {name}({arguments}), {label}: {problem}")
        yield from found.values()


@functools.cache
def _compiled(arguments):
    return compile(f"f({arguments})", "<call>", "eval")


if __name__ == "__main__":
    for module in MODULES.split():
        for line in faults(module):
            print(line[:200], flush=True)
