"""`curve_fit` in a loop over data sets, beside SciPy's."""

import numpy as np
from scipy import optimize

from benchmarks.measuring import timed
from caspar.scipy import curve_fit


def decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def peak(x, height, centre, width, base):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + base


def peaks(x, *p):
    return sum(peak(x, *p[k : k + 3], 0) for k in range(0, len(p), 3))


def powers(x, *p):
    return np.exp(-np.vander(x, len(p)) @ np.array(p))


THREE = np.array([3, 1, 0.2, 2, 2, 0.3, 1, 3, 0.25])
#: The function, the truth and the start.
MODELS = {
    "A decay": (decay, [2.5, 1.3, 0.5], [1.0, 1.0, 1.0]),
    "A peak": (peak, [3, 2, 0.4, 1], [2, 1.8, 0.6, 0.5]),
    "Three peaks": (peaks, THREE, THREE * 1.05),
    "A matrix product": (powers, [0.1, 0.3, -1], [0.0, 0.0, 0.0]),
}


def row(name, lengths, note="", stacked=False, **options):
    f, truth, start = MODELS[name]
    random = np.random.default_rng(0)
    sets = [(x := np.linspace(0, 4, m), f(x, *truth) + random.normal(0, 0.05, m)) for m in lengths]

    def loop(fit):
        return [fit(f, x, y, start, **options) for x, y in sets]

    def batch():
        return list(zip(*curve_fit(f, sets[0][0], ys, start, **options)))

    first = timed(lambda: curve_fit(f, *sets[0], start, **options))[0]
    ys = np.array([y for _, y in sets]) if stacked else None
    (ours, found), (theirs, expected) = (
        timed(batch if stacked else lambda: loop(curve_fit), 7),
        timed(lambda: loop(optimize.curve_fit), 3),
    )
    return {
        "Model": name + note,
        "Rows": f"{min(lengths):,}" + f" to {max(lengths):,}" * (min(lengths) < max(lengths)),
        "First call, ms": 1e3 * first,
        "Caspar, µs": 1e6 * ours / len(sets),
        "SciPy, µs": 1e6 * theirs / len(sets),
        "Times faster": theirs / ours,
        "Difference, in standard errors": max(
            np.max(abs(a[0] - b[0]) / np.sqrt(b[1].diagonal())) for a, b in zip(found, expected)
        ),
    }


def beside_scipy(target):
    for name in ("A decay", "A peak", "Three peaks"):
        for rows, count in ((30, 100), (100, 100), (1000, 30), (100_000, 1)):
            yield row(name, [rows] * count)
    yield row("A peak", range(50, 150))
    yield row("A peak", [100] * 50, ", with bounds", bounds=(0, 10))
    yield row("A peak", [100] * 50, ", with a loss", method="trf", loss="soft_l1", f_scale=0.1)
    yield row("A peak", [100] * 1000, ", stacked", stacked=True)
    yield row("A matrix product", [100] * 30)
