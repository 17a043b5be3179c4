"""NIST's 27 nonlinear regressions, from both starts, with default settings."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from caspar.scipy import curve_fit

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "curve_fitting.py"))


@pytest.fixture(scope="module")
def datasets(data):
    return [example["read"](data / "nist", name) for name in example["MODELS"]]


@pytest.fixture(scope="module")
def cases(datasets):
    solvers = [(dataset, example["problem_of"](dataset).compile(target="cpu")) for dataset in datasets]
    return [(dataset, solver.solve(start)) for dataset, solver in solvers for start in dataset.starts]


def is_stationary(dataset, b):
    """Whether the residuals are orthogonal to each column of the Jacobian, which is found here by complex steps."""
    r = dataset.residuals(b)
    columns = np.array([dataset.residuals(b + 1e-30j * step).imag * 1e30 for step in np.eye(len(b))])
    rounding = 1e-14 * np.linalg.norm(dataset.y)
    return np.all(np.abs(columns @ r) <= np.linalg.norm(columns, axis=1) * (1e-6 * np.linalg.norm(r) + rounding))


def test_formulas_give_the_certified_sums_of_squares(data, datasets):
    for dataset in datasets:
        text = (data / "nist" / f"{dataset.name}.dat").read_text()
        certified = float(re.search(r"Residual Sum of Squares:\s*(\S+)", text)[1])
        found = np.sum(dataset.residuals(dataset.answer) ** 2)
        assert found == pytest.approx(certified, rel=1e-8, abs=1e-19), dataset.name


def test_the_check_rejects_the_starts(datasets):
    assert not any(is_stationary(dataset, start) for dataset in datasets for start in dataset.starts)


def test_nearly_all_match_the_certified_parameters(cases):
    misses = [(dataset.name, result) for dataset, result in cases if dataset.digits(result.x) < 4 or not result.success]
    assert len(cases) == 54
    assert len(misses) <= 2, misses


def test_converged_means_stationary(cases):
    assert not [dataset.name for dataset, result in cases if result.success and not is_stationary(dataset, result.x)]


@pytest.mark.parametrize("name", ["Bennett5", "BoxBOD", "MGH10", "Nelson", "Thurber"])
def test_curve_fit_gives_the_certified_errors(data, name):
    dataset, text = example["read"](data / "nist", name), (data / "nist" / f"{name}.dat").read_text()
    errors = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)", text, re.MULTILINE))[:, 3]
    for start in dataset.starts:
        popt, pcov = curve_fit(lambda x, *b: example["MODELS"][name](b, x), dataset.x, dataset.y, start)
        assert dataset.digits(popt) >= 5 and np.allclose(np.sqrt(pcov.diagonal()), errors, rtol=1e-5, atol=0)
