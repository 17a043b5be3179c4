"""A graduated loss ends where least squares does on the true rows alone, from starts that reject them all."""

import pickle

import numpy as np
import pytest
from scipy import optimize
from scipy.spatial.transform import Rotation

import caspar as cp
from benchmarks import false_closures
from benchmarks.pose_graphs import BEST
from caspar import formats

COMPILED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
T = np.linspace(0, 4, 60)
WRONG = np.arange(60) % 5 < 2


def decay(seed, truth=(2.5, 1.3)):
    rng = np.random.default_rng(seed)
    return truth[0] * np.exp(-truth[1] * T) + rng.normal(0, 0.01, 60) + WRONG * rng.uniform(0.3, 3, 60)


def clean_fit(y, rows=~WRONG):
    """With its covariance, for noise of size 1."""
    return optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T[rows], y[rows], [2, 1], None, True, ftol=1e-14)


class Fit:
    def __init__(self, target="cpu"):
        self.b, self.y = cp.Symbol("b", value=[9.0, 0.1], lower=0), cp.Parameter("y", value=decay(0))
        self.loss = cp.Graduated(cp.Parameter("scale", value=np.full(60, 0.05)))
        self.r = self.b[0] * cp.exp(-self.b[1] * T) - self.y
        self.cost = cp.least_squares(self.r, self.loss) + 7
        self.solver = cp.Problem(self.cost).compile(target=target)

    def cost_at(self, x):
        return 7 + np.minimum((x[0] * np.exp(-x[1] * T) - self.y.value) ** 2, 0.05**2).sum() / 2


@pytest.fixture(scope="module")
def fit():
    return Fit()


def test_a_curve_fit(target):
    result = (fit := Fit(target)).solver.solve()
    assert result.success and result.optimality <= 1e-9
    np.testing.assert_allclose(result.x, clean_fit(fit.y.value)[0], rtol=1e-7)
    np.testing.assert_array_equal(result[fit.loss.rejects(fit.r)], WRONG)
    np.testing.assert_allclose([result.cost, result[fit.cost]], fit.cost_at(result.x), rtol=1e-13)
    np.testing.assert_allclose([result.initial_cost, cp.evaluate(fit.cost)], 7 + 30 * 0.05**2, rtol=1e-13)


def test_a_start_that_rejects_every_row_is_no_finding(fit):
    assert not cp.Problem(fit.cost).check()


def test_covariances_and_sensitivities_are_those_of_the_rows_kept(fit):
    result = fit.solver.solve()
    (a, k), covariance = clean_fit(fit.y.value)
    np.testing.assert_allclose(result.covariance(fit.b), covariance, rtol=1e-5)
    sensitivity, nudge = result.sensitivity(fit.b, fit.y), 1e-4 * np.cos(9 * T)
    assert not sensitivity[:, WRONG].any()
    np.testing.assert_allclose(sensitivity @ nudge, clean_fit(fit.y.value + nudge)[0] - [a, k], rtol=1e-2)


@pytest.mark.parametrize("unit", [2.0**-40, 2.0**40])
def test_units_change_no_step(fit, unit):
    usual = fit.solver.solve()
    result = fit.solver.solve([9 * unit, 0.1], params={"y": fit.y.value * unit, "scale": 0.05 * unit})
    assert result.success and result.nit == usual.nit
    np.testing.assert_allclose(result.x, usual.x * [unit, 1], rtol=1e-9)


@pytest.fixture(scope="module")
def line():
    b, t, y = cp.Symbol("b", 2), cp.Parameter("t", 100), cp.Parameter("y", 100)
    return cp.Problem(cp.least_squares(b[0] + b[1] * t - y, cp.Graduated(0.05))).compile(target="cpu")


@pytest.mark.parametrize("zeros", [1, 20])
@pytest.mark.parametrize(("offset", "epoch"), [(1e3, 0), (5e6, 0), (0, 1e6), (5e6, 1.7e9)])
def test_a_line_is_found_at_any_offset(line, offset, epoch, zeros):
    """Readings of 0 fit the default start exactly, which must not pin it."""
    t = np.linspace(0, 1000, 100)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = offset + 0.01 * t + rng.normal(0, 0.01, 100) + (rng.random(100) < 0.3) * rng.uniform(1, 50, 100)
        y[rng.choice(100, zeros)] = 0
        true = abs(y - offset - 0.01 * t) < 0.05
        result = line.solve(params={"t": t + epoch, "y": y})
        assert result.success
        clean = np.polynomial.Polynomial.fit(t[true], y[true], 1)
        np.testing.assert_allclose(result.x[0] + result.x[1] * (t + epoch), clean(t), rtol=0, atol=1e-5)


def test_a_fill_value_is_one_more_outlier(fit):
    result = fit.solver.solve(params={"y": np.r_[9.97e36, fit.y.value[1:]]})
    assert result.success
    np.testing.assert_allclose(result.x, clean_fit(fit.y.value)[0], rtol=1e-7)


def test_history_and_callbacks_show_the_loss_itself(fit):
    steps = []
    result = fit.solver.solve(callback=steps.append)
    assert [step.nit for step in steps] == [*range(1, result.nit + 1)] and result.nit == fit.solver.solve().nit
    np.testing.assert_allclose(result.history.cost[1:], [fit.cost_at(step.x) for step in steps], rtol=1e-13)


def test_a_solve_that_is_cut_short_is_no_success_and_goes_on(fit):
    whole = fit.solver.solve()
    for nit in range(whole.nit):
        limited = fit.solver.solve(max_iter=nit)
        cancelled = fit.solver.solve(callback=lambda step, nit=nit: step.nit > nit)
        assert (limited.status, limited.nit) == ("max_iterations", nit) and "not settled" in limited.message
        assert cancelled.status == "cancelled" or cancelled.nit == whole.nit
        for result in (limited, cancelled):
            np.testing.assert_allclose([result.cost, result.history.cost.min()], fit.cost_at(result.x), rtol=1e-13)
            rest = fit.solver.solve(warm_start=result)
            assert rest.success and rest.initial_cost == pytest.approx(result.cost, rel=1e-13)
            assert result.nit + rest.nit < 1.3 * whole.nit
            np.testing.assert_allclose(rest.x, whole.x, rtol=1e-7)
    assert fit.solver.solve(time_limit=0).status == "time_limit"


def test_a_warm_start_graduates_only_if_more_rows_are_rejected(fit):
    first = fit.solver.solve()
    again = fit.solver.solve(warm_start=first)
    assert again.success and again.nit == 0 and (again.x == first.x).all()
    for y, anew in ((decay(1), False), (decay(1, truth=(6, 0.4)), True)):
        result = fit.solver.solve(params={"y": y}, warm_start=first)
        assert result.success and (result.nit > 10) == anew
        np.testing.assert_allclose(result.x, clean_fit(y)[0], rtol=1e-7)


@pytest.mark.parametrize("target", COMPILED, indirect=True)
def test_each_member_of_a_batch_graduates(target):
    ys = np.array([decay(0), decay(1, truth=(6, 0.4))])
    result = (fit := Fit(target)).solver.solve_batch(params={"y": ys})
    assert result.success.all() and (result[fit.loss.rejects(fit.r)] == WRONG).all()
    np.testing.assert_allclose(result.x, [clean_fit(y)[0] for y in ys], rtol=1e-7)
    assert not fit.solver.solve_batch(params={"y": ys}, warm_start=result).nit.any()


def test_saved_and_pickled_solvers_graduate(fit, tmp_path):
    fit.solver.save(tmp_path / "fit.caspar")
    for solver in (cp.load(tmp_path / "fit.caspar"), pickle.loads(pickle.dumps(fit.solver))):
        np.testing.assert_allclose(solver.solve().x, clean_fit(fit.y.value)[0], rtol=1e-7)


def test_registration_with_most_matches_wrong():
    rng, pose, loss = np.random.default_rng(0), cp.SE3.symbol("pose"), cp.Graduated(0.05)
    points, turn, wrong = rng.uniform(-0.5, 0.5, (100, 3)), Rotation.from_rotvec([1.5, -2, 0.5]), np.arange(100) < 70
    seen = turn.apply(points) + rng.normal(0, 0.01, (100, 3)) + 2
    seen[wrong] = rng.uniform(1, 3, (70, 3))
    result = cp.Problem(cp.least_squares(r := pose @ points - seen, loss)).solve()
    kabsch, _ = Rotation.align_vectors(*(x[~wrong] - x[~wrong].mean(0) for x in (seen, points)))
    assert result.success and (result[loss.rejects(r)] == wrong).all()
    np.testing.assert_allclose(result[pose.rotation @ np.eye(3)], kabsch.apply(np.eye(3)), atol=1e-7)


@pytest.mark.parametrize("target", COMPILED, indirect=True)
def test_wrong_sightings_beside_trusted_odometry(target):
    """Along a line, so that the clean problem is linear. The landmarks are eliminated."""
    rng, (i, k) = np.random.default_rng(0), np.indices((12, 16)).reshape(2, -1)
    places, marks, wrong = np.arange(12.0), rng.uniform(0, 12, 16), rng.random(192) < 0.25
    steps = 1 + rng.normal(0, 0.2, 11)
    seen = marks[k] - places[i] + rng.normal(0, 0.01, 192) + wrong * rng.uniform(1, 20, 192)
    x, m = cp.Symbol("x", 12, fixed=places == 0), cp.Symbol("m", 16)
    odometry, sightings = (x[1:] - x[:-1] - steps) / 0.2, (m[k] - x[i] - seen) / 0.01
    problem = cp.Problem(cp.least_squares(odometry) + cp.least_squares(sightings, cp.Graduated(4)))
    result, unit = problem.solve(target=target, dtype="float32", options={"linear_solver": "schur"}), np.eye(28)
    rows = np.r_[np.diff(unit[:12], axis=0) / 0.2, (unit[12 + k] - unit[i])[~wrong] / 0.01]
    clean = np.linalg.lstsq(rows[:, 1:], np.r_[steps / 0.2, seen[~wrong] / 0.01])[0]
    assert result.success
    np.testing.assert_allclose(result.x[1:], clean, atol=1e-4)


@pytest.mark.slow
def test_false_closures_do_not_fold_a_supple_map(data):
    """Convex surrogates alone end tens of metres off."""
    clean = formats.read(data / "g2o/M3500.g2o.xz", start="file")
    graph = false_closures.spoilt(clean, seed=1)
    _, rejected, *_, result = false_closures.run_caspar(graph, false_closures.USUAL, "cpu")
    assert result.success and (rejected == graph.false[graph.closes]).all()
    assert result[clean.problem.objective] == pytest.approx(BEST["M3500"], rel=1e-7)


@pytest.mark.slow
def test_a_sturdier_program_does_not_graduate_again():
    rng, t, w = np.random.default_rng(0), np.linspace(0, 1, 3000), cp.Symbol("w", 34)
    design, wrong = np.c_[np.vander(t, 14), rng.normal(size=(3000, 20))], rng.random(3000) < 0.3
    y = np.sin(9 * t) + rng.normal(0, 0.01, 3000) + wrong * rng.uniform(1, 5, 3000)
    solver = cp.Problem(cp.least_squares(design @ w - y, cp.Graduated(0.06))).compile(target="cpu")
    assert solver.solve(max_iter=0).linear_solver == "cholesky"
    result = solver.solve()
    assert result.success and result.linear_solver == "qr"
    assert (np.diff(np.isfinite(result.history.optimality).astype(int)) >= 0).all()
    squares = np.linalg.lstsq(design[~wrong], y[~wrong])[1][0]
    assert result.cost == pytest.approx((squares + wrong.sum() * 0.06**2) / 2, rel=1e-8)


def test_what_cannot_graduate_is_refused(fit):
    for method in ("lbfgs", "trust-region", "interior-point", "sqp", "admm", "cobyla"):
        with pytest.raises(cp.ModelError, match='needs method="lm"'):
            fit.solver.solve(method=method)
    with pytest.raises(cp.ModelError, match="not the constraint"):
        cp.Problem(fit.cost, [fit.b.sum() <= 3]).compile()
    for cost in (fit.cost + abs(fit.b).sum(), -fit.cost, cp.least_squares(fit.r, cp.Graduated(fit.b[0]))):
        with pytest.raises(cp.ModelError, match="Graduated loss needs a scale"):
            cp.Problem(cost).compile()


def test_a_g2o_file_keeps_its_start_and_its_odometry(tmp_path):
    """Two closures agree with each other, and would sooner break one step of the odometry than be rejected."""
    edges = [(k, k + 1, 1) for k in range(5)] + [(0, 5, 25), (1, 4, 23), (0, 2, 2)]
    (path := tmp_path / "line.g2o").write_text(
        "".join(f"EDGE_SE2 {i} {j} {x} 0 0 99 0 0 99 0 99\n" for i, j, x in edges)
    )
    graph = formats.read(path, loss=cp.Graduated(3.0))
    assert graph.start == "file" and formats.read(path).start == "chordal"
    assert np.allclose(graph.problem.solve(target="numpy")[graph.poses][:, 0], np.arange(6))


def test_a_problem_that_grows_graduates():
    x, y, loss = cp.Symbol("x", (None,)), cp.Parameter("y", (None, 5)), cp.Graduated(0.5)
    solver = cp.Problem(cp.least_squares((x[:, None] - y).ravel(), loss=loss)).compile(target="numpy")
    assert np.allclose(solver.solve([9.0, 9], params={y: [[1, 1, 1, 9, 5], [2, 2, 2, -4, 9]]}).x, [1, 2])
