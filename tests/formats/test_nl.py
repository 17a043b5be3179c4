"""AMPL's .nl files: what is read, what is refused, and the .sol files that answer them."""

import gzip
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from fuzzing import packed

import caspar as cp
from caspar.cli.ampl import answer
from caspar.formats.nl.expressions import OPERATORS

benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "constrained.py"))


def nl(*segments, n=1, rows=0, goals=1, nonzeros="0 0", defined=0):
    """A file's text. In a segment, a semicolon ends a line."""
    header = f"g3 1 1 0;{n} {rows} {goals} 0 0;0 0;0 0;0 0 0;0 0 0 1;0 0 0 0 0;{nonzeros};0 0;{defined} 0 0 0 0"
    return "".join(f"{segment};" for segment in (header, *segments)).replace(";", "\n")


#: Maximise x + y - 1, where v2 = x² + y² is at most 2, 0.5 ≤ x - y ≤ 9, and y ≥ -3.
SEGMENTS = [
    "V2 0 0;o0;o5;v0;n2;o5;v1;n2",
    "C0 #disc;v2",
    "C1;n0",
    "O0 1;n-1",
    "x1;0 0.25",
    "r;1 2;0 0.5 9",
    "b;3;2 -3",
    "k1;2",
    "J0 2;0 0;1 0",
    "J1 2;0 1;1 -1",
    "G0 2;0 1;1 1",
]
COUNTS = {"n": 2, "rows": 2, "nonzeros": "4 2", "defined": 1}
DISC = nl(*SEGMENTS, **COUNTS)
WITH_EXTRAS = nl("S4 1 scale;0 2.5", "S1 2 sstatus;0 1;1 3", "d1;0 1", *SEGMENTS, **COUNTS)
WITH_EXTRAS = WITH_EXTRAS.replace("n2", "s2").replace("n-1", "l-1")
#: DISC in binary, by fg_write of the AMPL Solver Library.
WRITTEN_BY_ASL = (Path(__file__).parents[1] / "saved" / "disc.nl").read_bytes()


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "model.nl").write_bytes(text.encode() if isinstance(text, str) else text)
        return cp.formats.read(tmp_path / "model.nl")

    return read


def test_a_maximum_keeps_its_sign_and_the_duals_are_its_slopes(read, tmp_path):
    model = read(DISC)
    seen = []
    result = model.problem.solve(target="cpu", callback=lambda step: seen.append(step.cost))
    best = math.sqrt(2 * 2 - 0.5**2)
    assert result.success and model.names == ["disc", "C1"]
    assert result.cost == result.history.cost[-1] == seen[-1] == pytest.approx(best - 1)
    model.write(tmp_path / "model.sol", result)
    message, _, *lines, outcome = (tmp_path / "model.sol").read_text().splitlines()
    assert "converged" in message and outcome == "objno 0 0"
    assert lines[:9] == ["Options", "3", "1", "1", "0", "2", "2", "2", "2"]
    expected = [1 / best, -0.5 / best, (best + 0.5) / 2, (best - 0.5) / 2]
    assert list(map(float, lines[9:])) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DISC.replace("\n", " \t# note\r\n\r\n"),
        DISC.replace("g3 1 1 0", "g9 0 1 0 0 20170614 0 4 0 240"),
        nl(*SEGMENTS[::-1], **COUNTS),
        nl("S4 1 scaling_factor;0 2.5", "d2;0 1;1 -1", *SEGMENTS, **COUNTS),
        DISC.replace("\n3\n2 -3", "\n0 -Infinity 1e30\n2 -3").replace("n2", "s2"),
        pytest.param(WRITTEN_BY_ASL, id="binary"),
        *(pytest.param(packed(WITH_EXTRAS, *how), id=str(how)) for how in [("b", 0), ("b", 2), ("z", 1), ("h", 2)]),
    ],
)
def test_spellings_of_one_problem(read, text):
    model, plain = read(text), read(DISC)
    assert str([model.problem.objective, *model.problem.constraints]) == str(
        [plain.problem.objective, *plain.problem.constraints]
    )
    assert model.x.value.tolist() == [0.25, 0] and model.x.upper is None


def test_operators(read):
    a, b = -0.7, 0.3
    unary = {13: math.floor, 14: math.ceil, 15: abs, 37: math.tanh, 38: math.tan, 40: math.sinh, 41: math.sin}
    unary |= {44: math.exp, 45: math.cosh, 46: math.cos, 47: math.atanh, 49: math.atan, 50: math.asinh}
    unary |= {51: math.asin, 53: math.acos}
    binary = {0: a + b, 1: a - b, 2: a * b, 3: a / b, 4: math.fmod(a, b), 6: 0, 48: math.atan2(a, b), 55: -2}
    tests = {20: 1, 21: 1, 22: 1, 23: 1, 24: 2, 28: 2, 29: 2, 30: 1}
    cases = {f"o{code};v0": function(a) for code, function in unary.items()}
    cases |= {f"o{code};v0;v1": value for code, value in binary.items()}
    cases |= {f"o35;o{code};v0;v1;n1;n2": value for code, value in tests.items()}
    cases |= {"o39;v1": b**0.5, "o42;v1": math.log10(b), "o43;v1": math.log(b), "o52;o3;n1;v1": math.acosh(1 / b)}
    cases |= {"o5;v1;v0": b**a, "o11;3;v1;v0;n0": a, "o12;3;v0;v1;n0": b, "o54;3;v0;v1;n1": a + b + 1, "o16;v0": -a}
    cases |= {"o57;o2;v0;v0;n1": 0.5, "o58;o3;v0;v1;n1": -2.3, "o35;o34;o22;v0;v1;n1;n2": 2, "o6;v1;v0": b - a}
    cases |= {"o79;v0": 1 / (1 + math.exp(-a)), "o80;v0;v1": -((-a) ** b), "o80;v1;n2": b**2, "o56;o3;v0;v1;n2": -2.3}
    cases |= {"o57;n2.675;n2": 2.67, "o58;n0.29;n2": 0.29, "o58;n-0.299;n2": -0.29, "o58;n1299;n-2": 1200}
    cases |= {"o0;o22;v0;v1;o22;v0;v1": 2, "o21;v0;v1": 1, "o34;v0": 0, "o70;3;v0;v1;n0": 0, "o71;3;n0;n0;v0": 1}
    cases |= {"o72;o22;v1;v0;n0;n1": 1, "o73;o22;v1;v0;n0": 1, "o73;v0;n0": 0}
    for formula, expected in cases.items():
        model = read(nl(f"O0 0;{formula}", f"x2;0 {a};1 {b}", "b;3;3", n=2))
        assert cp.evaluate(model.problem.objective) == pytest.approx(expected), formula


def test_rounding_is_that_of_exact_decimal_conversion():
    """Python's round and format use the routine that the AMPL Solver Library does."""
    rng = np.random.default_rng(0)
    ties = [float(f"{k}5e{e}") for k, e in zip(rng.integers(-999, 999, 2000), rng.integers(-6, 3, 2000))]
    x, n = [*ties, *(np.arange(-40, 40) / 8).tolist(), 1e300], rng.integers(-3, 7, 2081).tolist()
    for code, function, second in (
        (57, round, n),
        (56, lambda x, digits: float(f"{x:.{digits}g}"), [abs(k) % 5 + 1 for k in n[:-1]]),
        (4, math.fmod, [0.1 * k or 3.0 for k in n]),
    ):
        formula = OPERATORS[code].apply(cp.Symbol("x", value=x[: len(second)]), cp.Parameter("n", value=second))
        assert cp.evaluate(formula).tolist() == list(map(function, x, second)), code


@pytest.mark.parametrize(("formula", "slope"), [("o80;v0;n2", 1.4), ("o4;v0;n0.3", 1), ("o57;v0;n1", 0)])
def test_slopes_of_the_operators_that_are_built_of_others(read, formula, slope):
    model = read(nl(f"O0 0;{formula}", "x1;0 -0.7", "b;3"))
    assert cp.evaluate(model.problem.objective.grad(model.x)) == pytest.approx([slope])


def test_a_start_on_or_past_a_bound_moves_inside_as_in_ipopt(read):
    bounds = "b;2 0;1 -200;0 0 0.1;4 3;2 -1;2 0;2 0;0 1 2"
    model = read(nl("O0 0;o1;v0;o43;v0", "x3;5 1e-9;6 0;7 5", bounds, n=8))
    assert model.x.value == pytest.approx([0.01, -202, 0.001, 3, 0, 1e-9, 0.01, 1.99])
    result = model.problem.solve(target="numpy")
    assert result.success and result.cost == pytest.approx(1)


def test_a_row_that_is_one_variable_keeps_its_dual_apart_from_the_reduced_cost(read):
    model = read(nl("C0;v0", "O0 1;o0;o2;n4;v0;o2;n9;v1", "r;1 7", "b;0 0 10;0 0 3", n=2, rows=1))
    result = model.problem.solve(target="numpy")
    assert [*model.duals(result), *model.reduced_costs(result)] == pytest.approx([4, 0, 9])


@pytest.mark.parametrize(
    ("content", "words", "counts"),
    [
        (DISC.replace("0 0 0 1\n0 0", "0 0 0 1\n0 1").encode(), [], "3 1 1 0 2 0 2 0"),
        (DISC.replace("2 2 1 0 0", "5 4 1 0 0 1").encode(), [], "3 1 1 0 4 0 5 0"),
        (DISC.replace("g3 1 1 0", "g0").encode(), ["maxiter=1"], "3 1 1 0 2 0 2 0"),
        (packed(DISC.replace("g3 1 1 0", "g3 1 3 0 1e-5"))[:-1], [], "5 1 3 0 2 0 2 0 1e-5"),
        (b"", [], "3 1 1 0 0 0 0 0"),
    ],
    ids=["integers", "logical", "option", "binary", "empty"],
)
def test_a_refusal_repeats_the_options_and_counts(content, words, counts, tmp_path):
    (tmp_path / "stub.nl").write_bytes(content)
    answer([str(tmp_path / "stub"), "-AMPL", *words], str)
    assert (tmp_path / "stub.sol").read_text().partition("\n\nOptions")[2].split() == f"{counts} objno 0 500".split()


def test_a_method_without_multipliers_still_gives_its_point(tmp_path):
    (tmp_path / "stub.nl").write_text(DISC)
    answer([str(tmp_path / "stub"), "-AMPL", "method=cobyla", "target=numpy", "max_iter=5"], str)
    assert (tmp_path / "stub.sol").read_text().splitlines()[7:11] == ["2", "0", "2", "2"]


def test_binary_files_are_refused_by_the_same_rules(read, tmp_path):
    for old, new, cause in (("V2", "F0 1 -1 erf\nV2", "function 'erf'"), ("n-1", "nnan", "at byte .* not a finite")):
        with pytest.raises(cp.FormatError, match=cause):
            read(packed(DISC.replace(old, new, 1)))
    with pytest.raises(cp.FormatError, match="IEEE"):
        read(packed(DISC).replace(b"0 0 1 1", b"0 0 4 1"))
    (tmp_path / "model.gz").write_bytes(gzip.compress(packed(DISC)))
    assert str(cp.formats.read(tmp_path / "model.gz")) == "2 variables, 2 constraints, maximised"


def test_defined_variables_have_linear_parts_and_use_each_other(read):
    model = read(nl("V1 1 0;0 3;n1", "V2 1 0;0 -1;o2;v1;v1", "O0 0;v2", "b;3", "x1;0 2", defined=2))
    assert cp.evaluate(model.problem.objective) == 47


def test_deep_nesting(read):
    model = read(nl("O0 0;" + "o0;n1;o16;" * 10_000 + "v0", "b;3", "x1;0 2"))
    assert cp.evaluate(model.problem.objective) == 2


def test_no_objective_and_a_start_outside_the_bounds(read):
    result = read(nl("C0;o2;v0;v1", "r;4 6", "b;0 1 9;4 2", "x1;0 -5", n=2, rows=1, goals=0)).problem.solve()
    assert result.success and result.cost == 0 and result.x == pytest.approx([3, 2])


def test_several_objectives(read):
    with pytest.warns(cp.CasparWarning, match="2 objectives"):
        model = read(nl("O1 1;n5", "O0 0;n3", "b;3", goals=2))
    assert cp.evaluate(model.problem.objective) == 3 and not model.problem.maximize


def chain(ranges, n=50):
    """Minimise the last of n + 1 unknowns from x₀ ≥ 0, with limits on each one's rise."""
    rows = [f"C{k} #rise[{k}];n0;J{k} 2;{k} -1;{k + 1} 1" for k in range(n)]
    bounds = "b;2 0" + ";3" * (n - 2) + ";1 100;3"
    return nl(*rows, "O0 0;n0", f"G0 1;{n} 1", f"r;{ranges}", bounds, n=n + 1, rows=n, nonzeros=f"{2 * n} 1")


def test_many_linear_rows_become_one_product_for_each_relation(read):
    model = read(chain(";".join(["4 1", "0 1 2"] * 25)))
    result = model.problem.solve()
    assert len(model.problem.constraints) == 3 and result.cost == pytest.approx(50)
    assert model.duals(result) == pytest.approx(np.ones(50), rel=1e-5)


def test_an_infeasible_problem_names_its_rows(read, tmp_path):
    model = read(chain(";".join(["4 1000"] + ["2 0"] * 49)))
    result = model.problem.solve()
    assert result.status == "infeasible" and "'rise[" in result.message
    model.write(tmp_path / "model.sol", result)
    assert (tmp_path / "model.sol").read_text().endswith("objno 0 200\n")


def test_crossed_bounds_are_infeasible(read):
    result = read(nl("O0 0;v0", "b;0 2 1")).problem.solve()
    assert result.status == "infeasible" and "bounds of v0" in result.message


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (DISC, "", 1, "empty"),
        ("2 2 1 0 0", "2 2 1 0 0 1", 2, "logical constraints"),
        ("2 2 1 0 0\n0 0", "2 2 1 0 0\n0 0 1 0 0 0", 3, "complementarity"),
        ("0 0 0 1\n0 0", "0 0 0 1\n0 1", 7, "integer variables"),
        ("V2", "S0 1 sosno\n0 1\nV2", 11, "SOS"),
        ("V2", "F0 1 -1 gsl_erf\nV2", 11, "imported function 'gsl_erf'"),
        ("V2", "L0\nn1\nV2", 11, "logical constraints"),
        ("0 0.5 9", "5 1 2", 29, "complementarity"),
        ("o0", "o64", 12, "piecewise-linear"),
        ("o0", "o99", 12, "o99 is unknown"),
        ("v0", "v2", 14, "defined here"),
        ("n-1", "nnan", 24, "not a finite number"),
        ("0 0.25", "0 0,25", 26, "decimal points"),
        ("0 0.25", "2 0.25", 26, "not an index"),
        ("C1", "C0", 21, "repeated"),
        ("2 2 1 0 0", "2 2000000000 1 0 0", 30, "kind of limit"),
        ("4 2", "5 2", 43, "5 nonzeros"),
    ],
)
def test_refusals(read, old, new, line, cause):
    with pytest.raises(cp.FormatError) as caught:
        read(DISC.replace(old, new, 1))
    assert caught.value.line == line and cause in caught.value.cause


def test_a_file_cut_anywhere_is_refused(read):
    for whole in (DISC[:-1], packed(DISC)):
        for end in range(len(whole)):
            with pytest.raises(cp.FormatError):
                read(whole[:end])


def test_public_files_agree_with_a_second_reader(data):
    for name in benchmark["sample"](data, "nl", 40):
        case = benchmark["load"](data, "nl", name)
        (x,) = case.problem.variables
        point = np.clip(x.value + 0.01, *(None if e is None else e.value for e in (x.lower, x.upper)))
        cost, rows = case.evaluate(point.tolist())
        assert cp.evaluate(case.problem.objective, {x: point}) == pytest.approx(cost), name
        gaps = [c.args[0] - c.args[1] for c in case.problem.constraints]
        total = sum(
            sum(abs(value - limit) for limit in {low, high} if np.isfinite(limit))
            for low, value, high in rows[len(x) :]
        )
        assert cp.evaluate(sum(abs(gap).sum() for gap in gaps), {x: point}) == pytest.approx(total), name
