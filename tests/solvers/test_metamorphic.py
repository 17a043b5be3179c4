"""A sample of the metamorphic benchmark: verdicts must be true, and problems solved, in any units."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.metamorphic import Case, Caspar
from benchmarks.metamorphic.judge import judge
from benchmarks.metamorphic.report import comparable, false_verdicts

IP = "interior-point"
#: Each takes a compilation, which is most of the time. The four linear programmes share one.
SAMPLE = [
    *(f"lp{kind}:{IP}+" for kind in ("", "-degenerate", "-infeasible", "-unbounded")),
    f"socp:{IP}",
    f"chain4:{IP}",
    "qp:trust-region",
    "process:trust-region",
    "cosh-box:lbfgs",
    "squares-box:lm",
    "lasso:admm",
    *(f"{name}:{IP}" for name in ("l1", "norms", "limited", "limited-infeasible")),
    "probit:trust-region",
    "circuit:lm",
    "cosh-pair:cobyla",
    f"HS71:{IP}",
    "Rat43:lm",
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def caspar(request):
    return Caspar(request.param)


def draws(name, count=30):
    first = Case.named(f"{name}:0:0")
    return [replace(first, draw=draw) for draw in range(count)]


@pytest.mark.parametrize("name", SAMPLE)
def test_verdicts_are_true_in_any_units(caspar, name, request):
    if name[0].isupper():
        request.getfixturevalue("data")
    records = [caspar.run(case) for case in draws(name, 6 if "cobyla" in name else 30)]
    assert not (false := false_verdicts(records)), "\n".join(map(str, false))
    assert all(record.outcome == "solved" for record in records if not record.case.scaled)
    lost = [record for record in comparable(records) if record.outcome != "solved"]
    assert len(lost) <= len(records) // 30, "\n".join(map(str, lost))


@pytest.mark.parametrize(
    "names", [[f"lp{kind}:{IP}+" for kind in ("", "-infeasible", "-unbounded")], ["squares-box:lm"]]
)
def test_a_batch_gives_the_same_verdicts(caspar, names):
    members = [case for name in names for case in draws(name, 12)]
    together, alone = caspar.run_batch(members), map(caspar.run, members)
    assert [(r.status, r.outcome) for r in together] == [(r.status, r.outcome) for r in alone]
    assert not false_verdicts(together)


def outcome(name, status, point):
    case = Case.named(f"{name}:{IP}:1:0")
    return judge(case.instance, case.transformation, status, case.transformation.forward(point(case.instance))).outcome


@pytest.mark.parametrize(
    "name",
    [
        "lp",
        "qp",
        "socp",
        "chain4",
        "repeated-process",
        "cosh",
        "squares",
        "lasso",
        "l1",
        "hinge",
        "minimax",
        "norms",
        "limited",
        "probit",
        "circuit",
    ],
)
def test_the_judge_accepts_only_the_answer(name):
    assert outcome(name, "converged", lambda known: known.answer) == "solved"
    assert outcome(name, "converged", lambda known: known.answer + 0.02 * known.size) == "false"
    assert outcome(name, "converged", lambda known: known.answer * np.nan) == "false"
    assert outcome(name, "infeasible", lambda known: known.start) == "false"
    assert outcome(name, "unbounded", lambda known: known.start) == "false"
    assert outcome(name, "stalled", lambda known: known.answer) == "unsolved"


def test_the_judge_tells_a_local_minimum_from_a_plateau(data):
    assert outcome("HS15", "converged", lambda _: np.array([-0.7921232, -1 / 0.7921232])) == "solved"
    assert outcome("HS15", "converged", lambda _: np.array([-0.8, -1.25])) == "false"
    assert outcome("BoxBOD", "converged", lambda _: np.array([172.5, 100])) == "false"
    assert outcome("HS15", "infeasible", lambda _: np.array([0.3, 1])) == "false"
    assert outcome("HS15", "infeasible", lambda _: np.zeros(2)) == "unsolved"
