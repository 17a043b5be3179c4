"""Python loops lower to the rules of their `vmap` forms, and keep their values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caspar as cp
from caspar.backends.cpu import pieces
from caspar.compiler.lower.lowering import Lowering
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.blocks import find_blocks
from caspar.compiler.structure.squares import LeastSquares
from caspar.ir.scalar import walk
from caspar.ir.stages import stages
from caspar.model.constraints import Formulation
from caspar.model.rolling import reroll
from caspar.model.symbols import named


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def symbol(name, *shape):
    return cp.Symbol(name, value=normal(len(name), *shape)[-1])


def rules(expressions):
    return [rule for stage in stages([Lowering().stage(expressions)]) for rule in stage.rules]


def code_size(expressions):
    return sum(len(walk.nodes(rule.roots)) for rule in rules(expressions))


def rate(x, u):
    p, q, v, w = (x[i] for i in range(4))
    return cp.stack([v, w, u[0] * cp.cos(q) - p, u[1] * cp.sin(p) - q])


def step(x, u, h=0.1):
    return x + h * rate(x + h / 2 * rate(x, u), u)


def trajectory(n):
    x, u = symbol("x", 4 * n + 4), symbol("uu", 2 * n)
    return [x[4 * k : 4 * k + 4] for k in range(n + 1)], [u[2 * k : 2 * k + 2] for k in range(n)]


def gaps(n):
    x, u = trajectory(n)
    return [x[k + 1] - step(x[k], u[k]) for k in range(n)]


def edges(n):
    return np.c_[np.random.default_rng(n).integers(n, size=2 * n), np.arange(2 * n) % n]


def interleaved(n):
    x, u = trajectory(n)
    return [x[0] - 1, *(e for k in range(n) for e in (x[k + 1] - step(x[k], u[k]), k - cp.Sum(x[k][:2] ** 2)))]


def irregular(n):
    x, kinds = symbol("x", n, 3), np.random.default_rng(0).random(n) < 0.5
    return [cp.sin(x[k] * k) - 1 if kind else cp.exp(x[k, :2] - x[k - 1, 1:]) * 2 for k, kind in enumerate(kinds)]


def one_by_one(n):
    return [gap[i] for gap in gaps(n) for i in range(4)]


def data_rows(n):
    w, rows, cost = symbol("w", 3), normal(n, 3), 0
    for k, row in enumerate(rows):
        cost += (cp.tanh(row @ w) - k % 3) ** 2
        cost = cost - (k % 2) * w[k % 3] * w[0]
    return [cost]


def springs(n):
    x = symbol("x", 2 * n)
    return [sum((cp.norm(x[2 * i : 2 * i + 2] - x[2 * j : 2 * j + 2] + 3) - i) ** 2 for i, j in edges(n))]


def pose_errors(poses):
    moves = cp.evaluate(cp.SE3.exp(0.1 * normal(2 * len(poses), 6)).data)
    return [(cp.SE3(z) @ poses[i].inverse() @ poses[j]).log() for z, (i, j) in zip(moves, edges(len(poses)))]


def poses(n):
    return cp.evaluate(cp.SE3.exp(0.3 * normal(n, 6)).data)


def separate(n):
    x = [cp.Symbol(f"x{k}", value=row) for k, row in enumerate(normal(n + 1, 4))]
    u = [cp.Parameter(f"u{k}", value=row) for k, row in enumerate(normal(n, 2))]
    return [x[k + 1] - step(x[k], u[k]) for k in range(n)]


def with_vmaps(n):
    x = symbol("x", n, 2)
    return [sum(cp.least_squares(cp.vmap(lambda t, k=k: x[k, 0] * t - x[k, 1])(normal(40) + k)) for k in range(n))]


def slopes(n):
    (cost,) = springs(n)
    (x,) = named([cost])
    return [cost.grad(x), cost.hessian(x)]


def shooting(n):
    start, u = symbol("x", 4), symbol("uu", n, 2)
    x, cost = start, 0
    for k in range(n):
        x = step(x, u[k], 0.01 + k / 1e4)
        cost += cp.Sum(x**2) + u[k] @ u[k]
    return [cost, x, cost.grad(u), cost.hessian(start)]


def two_back(n):
    x = [symbol("x", 2), symbol("yy", 2)]
    for k in range(4 * n):
        x.append(1.9 * x[-1] - x[-2] - 0.01 * cp.sin(x[-1] + k))
    return [cp.stack(x[2:]), x[-1].jacobian(x[0])]


def balances(n):
    angle, flows = symbol("x", 8 * n), [float(k) for k in range(8 * n)]
    for k, (i, j) in enumerate(edges(8 * n)):
        flow = k * cp.sin(angle[i] - angle[j])
        flows[i], flows[j] = flows[i] + flow, flows[j] - flow
    return [angle[:2] * 3, *flows]


def running(n):
    u, totals = symbol("u", 8 * n), [0]
    for k in range(8 * n):
        totals.append(totals[-1] + u[k] ** 2)
    return [total - 1 for total in totals[1:]]


MODELS = {
    "balances": balances,
    "running": running,
    "differences": lambda n: [cp.diff(cp.stack([np.ones(4), *gaps(n)]), axis=0).max()],
    "columns": lambda n: [cp.stack(gaps(n), axis=1).T @ normal(4, 2)],
    "two back": two_back,
    "gaps": gaps,
    "interleaved": interleaved,
    "irregular": irregular,
    "one by one": one_by_one,
    "data rows": data_rows,
    "springs": springs,
    "separate": separate,
    "with vmaps": with_vmaps,
    "slopes": slopes,
    "one constraint": lambda n: [sum(cp.Sum(gap**2) for gap in gaps(n)) - 1e-6],
    "Sum": lambda n: [cp.Sum([gap @ gap for gap in gaps(n)])],
    "vector sum": lambda n: [sum(gaps(n)), cp.stack(gaps(n)).sum(0)],
    "stack": lambda n: [cp.stack(gaps(n)) * normal(n, 1)],
    "gathered": lambda n: [cp.stack(gaps(n))[np.arange(n)[::-1]]],
    "loss": lambda n: [cp.least_squares(cp.stack(gaps(n)), cp.Huber(1 + np.arange(n)))],
    "ravel": lambda n: [cp.least_squares(cp.stack(gaps(n)).ravel())],
    "concatenate": lambda n: [cp.least_squares(cp.concatenate(irregular(n)))],
    "poses": lambda n: [cp.least_squares(cp.stack(pose_errors(cp.SE3.symbol("T", value=poses(n)))))],
}


def flat(values):
    return np.concatenate([np.ravel(value) for value in values])


def as_written(expressions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reroll.Rolling, "listed", lambda self: None)
        patch.setattr(reroll, "rolled_chain", lambda *args: None)
        patch.setattr(reroll.Rolling, "inside", lambda self, roots: roots)
        return cp.evaluate(cp.concatenate(expressions, axis=None))


@pytest.mark.parametrize("name", MODELS)
def test_code_does_not_grow_with_the_loop(name):
    n = 12 if name == "poses" else 45
    assert code_size(MODELS[name](2 * n)) <= 1.1 * code_size(MODELS[name](n))


@pytest.mark.parametrize("name", MODELS)
def test_values_are_kept(name):
    model = MODELS[name](10 if name == "poses" else 36)
    assert_allclose(flat(cp.function([], model, target="numpy")()), as_written(model), rtol=1e-11, atol=1e-11)


def test_on_every_target(target):
    model = [*interleaved(20), *irregular(40), *springs(20), *separate(20), *balances(20)]
    assert_allclose(flat(cp.function([], model, target=target)()), as_written(model), rtol=1e-11, atol=1e-11)


def test_single_shooting(target):
    assert code_size(shooting(60)[:2]) <= 1.1 * code_size(shooting(30)[:2])
    model = shooting(30)[: 4 if target == "cpu" else 3]
    assert_allclose(flat(cp.function([], model, target=target)()), as_written(model), rtol=1e-10, atol=1e-10)


def test_a_long_chain_compiles_to_a_loop():
    y = x = cp.Symbol("x")
    for _ in range(100_000):
        y = cp.sin(y)
    assert_allclose(cp.function([x], [y, y.grad(x)], target="cpu")(1), [0.00547696985405864, 1.25501359861726e-7])


def test_a_long_formula_is_compiled_in_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "LONG", 100)
    monkeypatch.setattr(pieces, "PIECE", 50)
    p, pushes = symbol("p", 3), symbol("uu", 60)
    a, b = p[0], p[1]
    for k in range(60):
        a, b = a + 0.1 * b, cp.where(a < 0, b, 0.9 * b) - p[2] * cp.sin(a) + pushes[k]
    model = [a, a.grad(p), b.grad(pushes)]
    assert_allclose(flat(cp.function([], model, target="cpu")()), as_written(model), rtol=1e-8)


def test_rows_share_one_rule_and_need_no_table():
    (looped,) = [rule for rule in rules(interleaved(40)) if rule.loops]
    assert len(looped.values) == 5
    assert all(x.value.type.name != "INT" for x in walk.nodes(looped.roots) if x.op == "read")
    (whole,), (entries,) = rules(gaps(40)), rules(one_by_one(40))
    assert len(walk.nodes(whole.values)) == len(walk.nodes(entries.values))


@pytest.mark.parametrize(("model", "sizes"), [(springs, [2]), (MODELS["loss"], [4, 2]), (MODELS["poses"], [7])])
def test_blocks_are_found(model, sizes):
    (cost,) = model(40)
    lowered = LoweredProblem(Formulation(cost, named([cost]), [], []))
    families, terms = find_blocks(LeastSquares(lowered, lowered.scalar(cost)))
    assert [family.size for family in families] == sizes and len(terms) == 1


@pytest.mark.parametrize("linear_solver", ["qr", "pcg"])
def test_a_symbol_for_each_step(linear_solver):
    x = [cp.Symbol(f"x{k}", value=[0.0, 0.0], fixed=k == 0) for k in range(30)]
    scale, moves = cp.Symbol("scale", value=0.0), [cp.Parameter(f"move{k}", value=[k, 1.0]) for k in range(29)]
    cost = sum(cp.Sum((b - a - scale * move) ** 2) for a, b, move in zip(x, x[1:], moves)) + (scale - 2) ** 2
    solver = cp.Problem(cost).compile(target="cpu", method="lm", options={"linear_solver": linear_solver})
    assert_allclose(solver.solve()[x[-1]], [812, 58], rtol=1e-5)
    moves[3].value = [0, 0]
    assert_allclose(solver.solve()[x[-1]], [806, 56], rtol=1e-5)


def test_a_negative_weight_makes_no_least_squares():
    x = symbol("x", 50)
    cost = sum((k - 1.0) * (x[k] - 1) ** 2 for k in range(50))
    with pytest.raises(cp.ModelError, match="not negative"):
        cp.Problem(cost).compile(method="lm")


def test_stable_forms_survive():
    x = cp.Symbol("x", value=np.full(60, 1000.0))
    assert_allclose(cp.evaluate(cp.log(sum(cp.exp(2 * x[k]) for k in range(60)))), 2000 + np.log(60))
    assert_allclose(cp.evaluate(cp.sqrt(sum((x[k] - 1000) ** 2 for k in range(60))).grad(x)), 0)


def test_a_huge_model_warns(monkeypatch):
    monkeypatch.setattr(reroll, "MANY_NODES", 100)
    with pytest.warns(cp.CasparWarning, match="vmap"):
        cp.evaluate(springs(20)[0])
