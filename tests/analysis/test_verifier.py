"""Bounds hold every sampled value, and a verdict is never wrong."""

import numpy as np
import pytest

import caspar as cp
from caspar.ir.scalar import intervals
from caspar.ir.scalar.node import INT, OPS

SIMPLE = sorted(name for name, op in OPS.items() if op.numpy and not op.source and op.result != INT)
ARITY = {name: 1 + ("{1}" in OPS[name].c) + ("{2}" in OPS[name].c) for name in SIMPLE}
AWKWARD = [0, 1, -1, 2, -3, 0.5, np.pi, np.pi / 2, 1e-200, -1e200, 710]


@pytest.mark.parametrize("name", SIMPLE)
def test_every_operation_holds_its_samples(name):
    rng, shape = np.random.default_rng(0), (ARITY[name], 4000)
    ends = rng.normal(size=(2, *shape)) * 10.0 ** rng.integers(-2, 3, (2, *shape))
    ends = np.where(rng.random(ends.shape) < 0.3, rng.choice(AWKWARD, ends.shape), ends)
    low, high = np.sort([ends[0], np.where(rng.random(shape) < 0.2, ends[0], ends[1])], axis=0)
    open_ended = rng.random(shape) < 0.05
    found = intervals.apply(name, list(map(intervals.Interval, low, np.where(open_ended, np.inf, high))))
    assert np.isfinite(found.high).mean() > 0.1
    for _ in range(30):
        share = rng.choice([0, 1, *rng.random(4)], shape)
        inside = low * (1 - share) + high * share
        inside = np.where(rng.random(shape) < 0.2, inside.round(), inside).clip(low, high)
        with np.errstate(all="ignore"):
            values = OPS[name].numpy(*inside).astype(float)
        assert (found.holds(values) | (found.doubt & ~np.isfinite(values))).all()


FORMULAS = {
    "smooth": lambda x: cp.stack([x[0] * cp.sin(x[1]) - cp.exp(x[2] / 3) * x[0], cp.tanh(x @ x)]),
    "kinks": lambda x: cp.where(x[0] > 0, cp.sqrt(x[0]), x[1] % 0.7) + cp.floor(x[2]) + abs(x).max(),
    "long": lambda x: cp.logsumexp(np.linspace(-1, 1, 150).reshape(50, 3) @ x) + (np.arange(40) * x[0]).cumsum()[-1],
    "rotation": lambda x: cp.SO3.exp(x) @ np.array([1.0, 2, 3]),
    "logdet": lambda x: cp.logdet(9 * np.eye(7) + x[0] * np.eye(7)[::-1]) * cp.inv(cp.diag(x + 3))[1, 1],
    "derivatives": lambda x: (cp.norm(x + 4) * x[0] ** 3).hessian(x)[0],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_hold_their_samples(name):
    rng, x = np.random.default_rng(1), cp.Symbol("x", 3)
    e, points = FORMULAS[name](x), cp.Parameter("points", (200, 3))
    for _ in range(2):
        low, high = np.sort(rng.uniform(-2, 2, (2, 3)), axis=0)
        least, most = cp.Verifier(e, {x: (low, high)}, max_boxes=100).bounds()
        samples = low + (high - low) * rng.uniform(-0.3, 1.3, points.shape).clip(0, 1)
        f = cp.function([x], e, target="numpy")
        values = np.array([f(point) for point in samples.clip(low, high)[:40]])
        assert (least <= values).all() and (values <= most).all() and np.isfinite(most - least).all()


def test_bounds_are_tight():
    x = cp.Symbol("x", 2)
    camel = (4 - 2.1 * x[0] ** 2 + x[0] ** 4 / 3) * x[0] ** 2 + x[0] * x[1] + (4 * x[1] ** 2 - 4) * x[1] ** 2
    low, high = cp.Verifier(camel, {x: ([-2, -1], [2, 1])}).bounds()
    assert -1.033 < low <= -1.0316284 and 5.7333333 <= high < 5.735
    assert cp.Verifier(cp.sqrt(x[0]), {"x": (-1, 4)}).bounds() == (0, 2)


def test_proofs_witnesses_and_budgets():
    x, y = cp.Symbol("x"), cp.Symbol("y")
    f = (1 - x) ** 2 + 100 * (y - x**2) ** 2
    verifier = cp.Verifier(f, {x: (-1, 2), y: (-1, 2)})
    assert verifier.prove((f >= 0) & (x**2 <= 4)).verdict == "proved"
    assert verifier.prove(cp.norm(f.grad([x, y])) < 4200).verdict == "proved"
    assert verifier.prove((x < 1) | (y < 0.5) | (x * y > 0.4)).verdict == "proved"
    for false in (f >= 1e-6, x < 2, cp.log(x) <= 9):
        proof = verifier.prove(false)
        assert proof.verdict == "refuted" and not cp.evaluate(false, proof.witness)
    tight = cp.Verifier(f, {x: (-1, 2), y: (-1, 2)}, max_boxes=500)
    assert tight.prove(cp.sin(x + y) <= cp.sin(x) * cp.cos(y) + cp.cos(x) * cp.sin(y)).verdict == "unknown"
    with pytest.raises(cp.ModelError, match="empty"):
        cp.Verifier(f, {x: (1, 0)})


def test_positive_definite_hessians():
    x = cp.Symbol("x", 2)
    hessian = ((1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2).hessian(x)
    assert cp.Verifier(hessian, {x: ([1, 0], [2, 0.9])}).prove_positive_definite(hessian).verdict == "proved"
    proof = cp.Verifier(hessian, {x: (0.5, 1.5)}).prove_positive_definite(hessian)
    assert proof.verdict == "refuted" and np.linalg.eigvalsh(cp.evaluate(hessian, proof.witness))[0] <= 0
