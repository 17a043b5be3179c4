"""WebGPU against the interpreter and the CPU. The shared tests that also run on it are listed in `conftest.py`."""

import re
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import caspar as cp
from benchmarks import metamorphic
from caspar.backends import choose
from caspar.backends.batch import Ports
from caspar.backends.webgpu import WebGpu, batch, machine
from caspar.backends.webgpu.code import TRIPS, Block, expected_path
from caspar.backends.webgpu.layout import Capabilities
from caspar.backends.webgpu.source import shader_code
from caspar.backends.workspace import Workspace
from caspar.execution.data import Data
from caspar.ir.program import language, statements
from caspar.ir.program.language import Buffer, Program, Var, break_if, loop, parallel, teams, when
from caspar.ir.scalar.node import F64, intern
from examples import image_alignment

on_adapter = pytest.mark.webgpu
SPECIAL = [0.0, -0.0, 1, -1, 0.5, 3, 1 + 2**-52, 2**-53, 5e-324, -3e-310, 2.3e-308, 1.7e308, np.inf, -np.inf, np.nan]


@pytest.fixture
def limit_adapter(monkeypatch):
    """To what any adapter has, or less."""
    return lambda **less: monkeypatch.setattr(WebGpu().adapter, "capabilities", Capabilities(**less))


def same_bits(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0))


@cp.kernel
def arithmetic(a, b, single, out, rounded):
    i = cp.tid()
    x, y = a[i], b[i]
    out[0, i], out[1, i], out[2, i], out[3, i] = x + y, x * y, x / y, cp.sqrt(x)
    out[4, i], out[5, i], rounded[i] = cp.floor(x), single[i], x
    out[6, i] = 1.0 * (x < y) + 2.0 * (x <= y) + 4.0 * (x == y)


@on_adapter
def test_emulated_float64_is_ieee_bit_for_bit(limit_adapter):
    limit_adapter()
    rng = np.random.default_rng(0)
    anything, usual = rng.integers(2**64, size=(2, 5000), dtype=np.uint64).view(float), rng.normal(size=(2, 5000))
    close = np.stack([usual[0], -usual[0] * (1 + usual[1] * 10.0 ** rng.integers(-17, 0, 5000))])
    ties = rng.integers(2**27, size=(2, 5000)) * 2.0 ** rng.integers(-30, 30, (2, 5000))
    pairs = [anything, usual, close, ties, usual * 1e-160, usual * 1e-308, usual * 1e-40, usual * 1e38]
    a, b = np.hstack([*pairs, np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))])
    out, rounded = np.zeros((7, len(a))), np.zeros(len(a), np.float32)
    with np.errstate(all="ignore"):
        cp.launch(arithmetic, len(a), a, b, single := b.astype(np.float32), out, rounded, target="webgpu")
        order = 1.0 * (a < b) + 2.0 * (a <= b) + 4.0 * (a == b)
        same_bits(out, np.array([a + b, a * b, a / b, np.sqrt(a), np.floor(a), single, order]))
        same_bits(rounded, a.astype(np.float32))


@on_adapter
@pytest.mark.parametrize("emulated", [False, True])
def test_integers_keep_all_their_bits(emulated, limit_adapter):
    @cp.kernel
    def whole(a, b, offset, out, as_float, narrow, count):
        i = cp.tid()
        x, y = a[i], b[i]
        out[0, i], out[1, i], out[2, i], out[3, i] = x * y + offset, x // y, x >> (i % 64), int(as_float[i])
        as_float[i], narrow[i] = x, x
        cp.atomic_add(count, 0, x < y)

    if emulated:
        limit_adapter()
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**63), 2**63 - 1, (2, 999)) >> rng.integers(64, size=(2, 999)) | 1
    out, floats, narrow, count = np.zeros((4, 999), int), a / 3, np.zeros(999, np.int8), np.zeros(1, np.int32)
    cp.launch(whole, 999, a, b, -(2**40) - 1, out, floats, narrow, count, target="webgpu")
    assert_array_equal(out, [a * b - 2**40 - 1, a // b, a >> np.arange(999) % 64, (a / 3).astype(int)])
    assert_array_equal(floats, a.astype(float))
    assert_array_equal(narrow, a.astype(np.int8))
    assert count[0] == (a < b).sum()


@on_adapter
def test_the_shader_compiler_cannot_reassociate_a_sum_or_drop_a_nan():
    @cp.kernel
    def lost(a, b, out):
        i = cp.tid()
        total = a[i] + b[i]
        out[i] = -1.0 if not total < 9e99 else (total - a[i]) - b[i]

    a, b, out = np.array([1e16, 1.7e9, np.nan, np.inf]), np.array([0.9, 0.1, 1, 1]), np.zeros(4)
    cp.launch(lost, 4, a, b, out, target="webgpu")
    assert_array_equal(out, [*((a + b)[:2] - a[:2] - b[:2]), -1, -1])


@on_adapter
def test_elementary_functions_over_their_whole_range():
    rng, x = np.random.default_rng(0), cp.Parameter("x", (None,))
    parts = [rng.normal(size=500) * scale for scale in (1e-9, 1e-2, 1, 10, 400, 1.7e9)]
    at = np.concatenate([*parts, 1 + parts[1], np.arange(500) * np.pi / 2, 10 ** rng.uniform(-320, 308, 500)])
    functions = np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh, np.arctan, np.arcsinh, lambda x: x**0.7
    for f, actual in zip(functions, cp.function([x], [f(x) for f in functions], target="webgpu")(at)):
        with np.errstate(all="ignore"):
            assert_allclose(actual, f(at), rtol=1.5e-15, atol=1e-307, err_msg=str(f))


@on_adapter
def test_a_loop_that_the_driver_cuts_short_is_an_error_and_never_a_value():
    @cp.kernel
    def count(n, out):
        for k in range(n):
            out[0] += k % 3

    try:
        cp.launch(count, 1, 90_000, out := np.zeros(1), target="webgpu")
    except cp.DeviceError as error:
        assert "65,535" in str(error)
    else:
        assert out[0] == 90_000


@on_adapter
def test_buffers_share_bindings_within_the_limits_or_are_refused(limit_adapter):
    xs, at = [cp.Symbol(f"x{k}", 100 + k) for k in range(12)], [np.arange(100.0 + k) ** k for k in range(12)]

    def run(**limits):
        limit_adapter(native=WebGpu().adapter.capabilities.native, **limits)
        return cp.function(xs, sum(x[:100] for x in xs), target="webgpu")(*at)

    assert_allclose(run(binding_bytes=4096), sum(x[:100] for x in at), rtol=1e-15)
    with pytest.raises(cp.DeviceError, match=r"A kernel needs \d+ buffers of up to 1,024 bytes"):
        run(binding_bytes=1024)
    with pytest.raises(cp.DeviceError, match="can bind 512 at once"):
        run(binding_bytes=512)


def test_the_expected_path_repeats_loops_and_leaves_out_what_has_never_run():
    # while: {1; while: {2}; 3; if: {4}; 5}; 6
    jumps = [(1, 6), (2, 3), (2, 3), (4, 5), (5, 5), (1, 6, True), (7, 7)]
    blocks = [Block([], *jump) for jump in jumps]
    assert list(expected_path(blocks, 0, set())) == [0, 6]
    assert list(islice(expected_path(blocks, 1, {1, 2}), TRIPS + 4)) == [1, *[2] * TRIPS, 3, 5, 1]
    assert list(islice(expected_path(blocks, 3, {1, 4}), 5)) == [3, 4, 5, 1, 3]


@on_adapter
def test_loops_branches_and_teams_take_few_read_backs():
    from test_code import run

    device = WebGpu()
    with device.program() as program:
        total, outer, inner, sums = Var(), Var(), Var(), Buffer("sums", F64, 10)
        total.set(2**52)
        with loop():
            inner.set(0)
            with loop(lambda: inner < outer):
                with teams(5, 5) as (team, lane):
                    sums.set_lane_sums(2 * team, [lane * 1.0, language.lane_sum(team * 1.0)])
                with parallel(10) as i:
                    total.add(sums[i])
                inner.set(inner + 1)
            with when((outer % 3).eq(2)), parallel(3):
                total.add(1)
            outer.set(outer + 1)
            break_if(outer.eq(6))
    reads, read = [], device.adapter.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "PATIENCE", np.inf)  # or else the count would depend on the machine's speed
        patch.setattr(machine, "MOST", 3)
        patch.setattr(device.adapter, "read", lambda parts: reads.append(parts) or read(parts))
        assert run(device, device.compile(program), total) == 2**52 + 15 * (5 * 496 + 10 * 32 * 32) + 2 * 3
    assert len(reads) < 15


@on_adapter
def test_members_of_a_batch_take_their_own_paths(monkeypatch):
    device, starts = WebGpu().for_batches(0, True), np.arange(1.0, 301.0)[:, None]
    with device.program() as program:
        x, steps = Buffer("x", F64, 1), Var()
        with loop(lambda: x[0] < 1e4):
            with parallel(1) as i:
                x[i] = 2 * x[i]
            steps.set(steps + 1)
    space = Workspace(code := device.compile(program), device.memory(), Data({}).size)
    space.link(module := device.load(code))
    monkeypatch.setattr(batch, "MOST_BYTES", 8000)
    ends, counts = np.zeros((2, 300, 1))
    module.bind_batch(space, Ports((x,), ((x, 1), (code.state, 1)))).run(300, [starts], [ends, counts])
    assert_array_equal(counts, np.ceil(np.log2(1e4 / starts)))
    assert_array_equal(ends, starts * 2**counts)


def alike(problem, *, x0=None, max_iter=None, rtol=1e-9, reference="cpu", **settings):
    ours, theirs = (problem.solve(x0, target=x, max_iter=max_iter, **settings) for x in ("webgpu", reference))
    assert (ours.status, ours.linear_solver, ours.dtype) == (theirs.status, theirs.linear_solver, theirs.dtype)
    assert_allclose(ours.cost, theirs.cost, rtol=rtol)
    assert_allclose(ours.history.cost[[0, -1]], [theirs.initial_cost, ours.cost], rtol=1e-12)
    return ours, theirs


@on_adapter
def test_large_local_arrays_lie_in_buffers_that_threads_use_in_turn():
    @cp.kernel
    def kernel(out):
        i, own = cp.tid(), np.zeros(4000)
        own[i % 4000] = i
        own[7] += 1
        out[i] = own[i % 4000] + own[7] + own[(i + 1024) % 4000]

    out, expected = np.zeros((2, 3000))
    cp.launch(kernel, 3000, out, target="webgpu")
    cp.launch(kernel, 3000, expected, target="cpu")
    assert_array_equal(out, expected)


@on_adapter
def test_a_small_fit_on_a_software_adapter_has_teams_of_one_lane(monkeypatch):
    monkeypatch.setattr(WebGpu().adapter, "is_software", True)
    b = cp.Symbol("b", value=[2.0, 2.0])
    result = cp.Problem(cp.least_squares(cp.stack([b[0] * b[1] - 1, b[1] - 3]))).solve(target="webgpu")
    assert result.success and WebGpu().lanes == 1
    assert_allclose(result[b], [1 / 3, 3])


@on_adapter
def test_a_grid_in_map_coordinates_with_bounds_and_a_loss():
    north, rng = 5.4e6, np.random.default_rng(0)
    heights = north + 1e-3 * rng.standard_t(2, (33, 34))
    x = cp.Symbol("x", value=np.full(heights.shape, north))
    measured = cp.Parameter("measured", value=heights)
    cost = cp.least_squares(x - measured, loss=cp.Huber(2e-3)) + sum(cp.Sum(cp.diff(x, axis=k) ** 2) for k in (0, 1))
    problem = cp.Problem(cost, [x <= north + 5e-4])
    ours, theirs = alike(problem, options={"linear_solver": "pcg"}, rtol=1e-6, reference="numpy")
    assert ours.success and ours[x].max() == north + 5e-4
    assert_allclose(ours[x], theirs[x], rtol=0, atol=1e-7)
    solver = problem.compile(target="webgpu", options={"linear_solver": "pcg"})
    early = solver.solve(callback=lambda step: step.nit == 2)
    assert (early.status, early.nit) == ("cancelled", 2) and solver.solve(warm_start=early).success
    lower = solver.solve(params={measured: heights - 1})
    assert lower.success and lower[x].mean() == pytest.approx(north - 1, abs=1e-3, rel=0)
    assert solver.solve(time_limit=0).status == "time_limit"
    assert solver.solve({x: np.full(x.shape, np.nan)}).status == "not_finite"


@on_adapter
@pytest.mark.slow
def test_image_alignment():
    problem, _ = image_alignment.model(*image_alignment.images(40, 48)[:2])
    alike(problem, options={"linear_solver": "pcg"}, max_iter=5, rtol=1e-6)


@on_adapter
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bundle_adjustment(dtype, data):
    from benchmarks import bundle_adjustment

    problem, *_ = bundle_adjustment.model(bundle_adjustment.read("Ladybug-49"))
    assert alike(problem, dtype=dtype, max_iter=5, rtol=1e-3)[0].linear_solver == "schur"


@on_adapter
@pytest.mark.slow
def test_matrix_free():
    x = cp.Symbol("x", 60)
    problem = cp.Problem(cp.least_squares(cp.tanh(x).cumsum() - np.sin(np.arange(60) / 5)) + cp.Sum(x**2))
    assert alike(problem, options={"linear_solver": "pcg"}, rtol=1e-6)[0].success


@on_adapter
@pytest.mark.slow
def test_a_batch_of_fits_in_several_rounds(monkeypatch):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 30)
    b, y = cp.Symbol("b", value=[1.0, 1.0]), cp.Parameter("y", 30)
    data = rng.uniform(1, 3, (300, 1)) * np.exp(-rng.uniform(0.5, 2, (300, 1)) * t) + rng.normal(0, 0.01, (300, 30))
    data[7, 3] = np.nan
    problem = cp.Problem(cp.least_squares(b[0] * cp.exp(-b[1] * t) - y), [b[1] <= 1.5])
    monkeypatch.setattr(batch, "MOST_BYTES", 1 << 19)
    ours, theirs = (problem.compile(target=x).solve_batch(params={y: data}, history=True) for x in ("webgpu", "cpu"))
    assert_array_equal(ours.status, theirs.status)
    assert ours.success.sum() == 299
    assert_allclose(ours[b], theirs[b], rtol=1e-7)
    assert_allclose(ours.member(0).history.cost[:3], theirs.member(0).history.cost[:3], rtol=1e-9)


@on_adapter
@pytest.mark.slow
def test_no_verdict_is_false_in_other_units(data):
    solving = metamorphic.Caspar("webgpu")
    outcomes = [
        solving.run(case, time_limit=None).outcome
        for case in metamorphic.cases(["squares-box", "Misra1a"], ["lm"], 2, 0, False)
    ]
    assert "false" not in outcomes and outcomes.count("solved") > len(outcomes) / 2


@on_adapter
def test_what_cannot_run_is_refused_by_name(limit_adapter):
    @cp.kernel
    def add(total):
        cp.atomic_add(total, 0, 1.0)

    x = cp.Symbol("x", 2)
    with pytest.raises(cp.CompileError, match='runs only method="lm", and this problem takes "interior-point"'):
        cp.Problem(x[0] * x[1], [cp.norm(x) <= 1]).compile(target="webgpu")
    with pytest.raises(cp.DeviceError, match="no WebGPU adapter 'abacus'"):
        cp.function([x], x, target="webgpu", device="abacus")
    limit_adapter()
    with pytest.raises(cp.CompileError, match="no atomic operations on float64"):
        cp.launch(add, 3, np.zeros(1), target="webgpu")


def test_the_writer_refuses_what_it_does_not_know():
    class Unheard(statements.Statement):
        pass

    for name, stage in {
        "the statement Unheard": lambda out: language.current().body.append(Unheard()),
        "the operation 'unheard'": lambda out: out.set(intern("unheard", (out.node(),), F64)),
        "arrays of complex128": lambda out: out.set(Buffer("pairs", F64, 1, dtype=complex)[0]),
    }.items():
        with Program(1) as program:
            stage(Var())
        with pytest.raises(cp.CompileError, match=re.escape(name)):
            shader_code(program)


def test_auto_never_takes_it(monkeypatch):
    monkeypatch.setattr(WebGpu, "available", classmethod(lambda cls, card=0: True))
    assert choose.backend_for("auto", 0, {}, large=True).name != "webgpu"
