"""Rewrites keep values: random formulas are built both as nodes and as plain NumPy calls, and compared."""

import itertools

import numpy as np
import pytest

import caspar as cp
from caspar.ir.scalar import integers, rules, special, walk
from caspar.ir.scalar.like_terms import collect, share_divisors
from caspar.ir.scalar.node import INTEGER_RULES, OPS, RULES, const, leaf, make

X, Y = leaf(), leaf()
POINTS = dict(zip((X, Y), np.random.default_rng(0).uniform(-2, 2, (2, 16))))


def build(tree):
    """A tree is a leaf, a number, or (operation, *operands)."""
    if isinstance(tree, tuple):
        return make(tree[0], *map(build, tree[1:]))
    return const(tree) if isinstance(tree, int | float) else tree


def direct(tree, points):
    if isinstance(tree, tuple):
        with np.errstate(all="ignore"):
            return OPS[tree[0]].numpy(*(direct(operand, points) for operand in tree[1:]))
    return points.get(tree, tree)


def value(node, points):
    return walk.evaluate(walk.expand([node]), lambda x, _: points[x])[0]


def agree(node, tree, points=POINTS):
    """Where the formula as written is finite, that is: x/x may become 1 at zero."""
    got, expected = np.broadcast_arrays(value(node, points), direct(tree, points))
    finite = np.isfinite(expected)
    assert np.allclose(got[finite], expected[finite], rtol=1e-9, atol=1e-12), tree


def small_trees():
    """Every operation that has rules, on every pair of the forms that rules look for."""
    numbers = [0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 4.0, 0.1]
    squares = [("square", X), ("add", ("square", X), ("square", Y))]
    squares.append(("add", squares[1], ("square", ("sin", X))))
    forms = [X, Y, *numbers, *squares, ("root", squares[2]), ("hypot", X, Y), ("add", ("exp", X), ("exp", Y))]
    forms += [(op, X) for op in ("neg", "abs", "exp")] + [("square", (op, X)) for op in ("sin", "cos")]
    forms += [("add", X, 1.0), ("add", 0.1, X), ("sub", 1.0, X), ("mul", 3.0, X), ("add", ("exp", X), 2.0)]
    forms += [(op, ("abs", X), Y) for op in ("mul", "div")] + [("square", ("cos", Y))]
    yield "log", ("ndtr", X)
    conditions = [True, False, ("lt", X, Y), ("not", ("lt", X, Y)), ("le", X, 0.0)]
    yield from itertools.product(["neg", "square", "sqrt", "log", "log1p"], forms)
    yield from itertools.product(["add", "sub", "mul", "div", "pow", "maximum", "minimum"], forms, forms)
    yield from itertools.product(["not"], conditions)
    yield from itertools.product(["and", "or"], conditions, conditions)
    yield from itertools.product(["select"], conditions, [X, 1.0], [X, Y])


def watched(rule, key, fired):
    def call(*args):
        result = rule(*args)
        if result is not None:
            fired.add(key)
        return result

    return call


def test_every_rule_fires_and_keeps_values(monkeypatch):
    fired, every = set(), {(op, k) for op, found in RULES.items() for k in range(len(found))}
    assert rules.subtract in RULES["sub"] and special.log_of_ndtr in RULES["log"]
    for op, found in list(RULES.items()):
        monkeypatch.setitem(RULES, op, [watched(rule, (op, k), fired) for k, rule in enumerate(found)])
    for tree in small_trees():
        agree(build(tree), tree)
    assert fired == every


def random_tree(rng, operations, leaves, depth):
    if not depth or rng.random() < 0.15:
        return leaves[rng.integers(len(leaves))]
    op = str(rng.choice(operations))
    return (op, *(random_tree(rng, operations, leaves, depth - 1) for _ in range(1 if op in ("neg", "square") else 2)))


def test_like_terms_keep_values():
    rng, merged = np.random.default_rng(0), 0
    leaves = [X, X, Y, 2.0, -0.3, ("pow", X, 3.0), ("pow", Y, -2.0), ("square", ("sin", X)), ("square", ("cos", X))]
    for _ in range(250):
        trees = [random_tree(rng, ["add", "add", "sub", "mul", "mul", "neg", "square"], leaves, 3) for _ in range(2)]
        trees.append(("div", ("mul", *trees), ("mul", X, ("square", Y))))
        nodes = [build(tree) for tree in trees]
        for rewritten in (collect(nodes), collect(nodes, thorough=True), share_divisors(nodes)):
            for tree, node in zip(trees, rewritten):
                agree(node, tree)
        merged += collect(nodes) != nodes
    assert merged > 100


def test_like_terms_merge():
    sine, cosine = make("sin", X) ** 2, make("cos", X) ** 2
    for written, simple in [(X + Y + 2 * X - Y, 3 * X), (X * Y * X / Y, X**2), (3 * sine + Y + 3 * cosine, Y + 3)]:
        assert collect([written]) == [simple]
    untouched = (X - 1e16) + Y + 0.1
    assert collect([untouched]) == [untouched]


def test_integer_rules_keep_values_and_bounds(monkeypatch):
    rng, fired = np.random.default_rng(0), set()
    i, j, n = integers.counter(4), integers.counter(3), integers.counter()
    points = dict(zip((i, j, n), np.indices((4, 3, 9)).reshape(3, -1)))
    for op, rule in INTEGER_RULES.items():
        monkeypatch.setitem(INTEGER_RULES, op, watched(rule, op, fired))
    for _ in range(1500):
        a, b, c = (random_tree(rng, ["add", "sub", "neg", "mul"], [i, j, n, 0, 1, 3, 4, -2], 2) for _ in range(3))
        a = (str(rng.choice(["floordiv", "mod"])), a, int(rng.choice([1, 2, 3, 4, 12, -3])))
        tree = (str(rng.choice(["add", "minimum", "maximum", "lt", "le", "eq"])), ("sub", a, b), c)
        expected = direct(tree, points)
        low, high = integers.bounds(node := build(tree))
        assert np.all(value(node, points) == expected), tree
        assert low <= np.min(expected) <= np.max(expected) <= high, tree
    assert fired == set(INTEGER_RULES)


def test_equal_indices_are_one_node():
    i, j = integers.counter(4), integers.counter(3)
    assert 2 * (i + j) - j + 1 is 1 + j + i + i
    assert integers.unflatten(integers.flatten([i, j], [4, 3]), [4, 3]) == (i, j)


@pytest.mark.parametrize(
    ("f", "at", "expected", "slope"),
    [
        (lambda x: cp.log(1 + x), 1e-20, 1e-20, 1),
        (lambda x: cp.log(1 - x), 1e-20, -1e-20, -1),
        (lambda x: cp.exp(x) - 1, 1e-20, 1e-20, 1),
        (lambda x: 1 - cp.exp(x), 1e-20, -1e-20, -1),
        (lambda x: cp.log(1 + cp.exp(x)), 1000, 1000, 1),
        (lambda x: cp.log(1 + cp.exp(x)), -700, np.exp(-700), np.exp(-700)),
        (lambda x: cp.log1p(cp.exp(x)), 1000, 1000, 1),
        (lambda x: cp.log(cp.exp(x) + cp.exp(2 * x) + cp.exp(-x)), 1000, 2000, 2),
        (lambda x: cp.log(cp.exp(x) + cp.exp(x + 1)), -1000, -1000 + np.log1p(np.e), 1),
        (lambda x: cp.log(cp.Sum(cp.exp(x + np.zeros(50)))), 1000, 1000 + np.log(50), 1),
        (lambda x: cp.softmax([x, x, -x])[0], 1000, 0.5, 0),
        (lambda x: cp.sqrt((3 * x) ** 2 + (4 * x) ** 2), 1e200, 5e200, 5),
        (lambda x: cp.sqrt((3 * x) ** 2 + (4 * x) ** 2), 1e-200, 5e-200, 5),
        (lambda x: cp.sqrt(x**2), -1e200, 1e200, -1),
        (lambda x: (x - 1e16) + 0.5, 1e16, 0.5, 1),
        (cp.asinh, 1e200, np.arcsinh(1e200), 1e-200),
        (cp.tanh, 1000, 1, 0),
    ],
)
def test_stable_forms_at_extreme_arguments(f, at, expected, slope):
    x = cp.Symbol("x", value=at)
    np.testing.assert_allclose(cp.evaluate([f(x), f(x).grad(x)]), [expected, slope], rtol=1e-13)
