"""Exports for WebGPU, in headless Chromium with its software adapter, against the answers of Python."""

import json

import numpy as np
import pytest
from browser import CHROMIUM, browser
from numpy.testing import assert_allclose

import caspar as cp
from examples import image_alignment
from examples.browser.export import export

in_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
NAME = "</script><b id='markup'>@name@ \"\\\u2028"
STATUS = "document.getElementById('status')"
NO_WEBGPU = "delete Navigator.prototype.gpu"


def check_message_without_webgpu(page):
    page.open("index.html", NO_WEBGPU)
    page.until(f"{STATUS}.textContent.startsWith('This browser has no WebGPU')")


def skip_without_adapter(page):
    if "has no WebGPU" in (text := page.run(f"return {STATUS}.textContent")):
        pytest.skip(text)


@in_chromium
def test_the_page_and_the_module_solve_a_fit_in_map_coordinates(tmp_path):
    t, north = np.linspace(0, 4, 40), 5.4e6
    line, y = cp.Symbol(NAME, value=[north, 0.0]), cp.Parameter("y", value=north + 0.002 * t + 0.001 * np.sin(9 * t))
    problem = cp.Problem(cp.least_squares(line[0] + line[1] * t - y), [line[1] <= 0.003])
    solver = problem.compile(target="numpy", options={"linear_solver": "cholesky"})
    solver.export(tmp_path / "site", format="webgpu", name="fit")
    assert {path.name for path in (tmp_path / "site").iterdir()} == {"fit.js", "fit.bin", "index.html"}
    steeper = y.value + 0.01 * t
    with browser(tmp_path / "site") as page:
        check_message_without_webgpu(page)
        page.open("index.html")
        page.until(f"{STATUS}.textContent != 'Solving…'")
        skip_without_adapter(page)
        status, *_, cost = page.run(f"return {STATUS}.textContent").split()
        assert status == "converged" and float(cost) == pytest.approx(solver.solve().cost, rel=1e-6)
        assert page.run("return [document.querySelector('dt').textContent, document.getElementById('markup')]") == [
            NAME,
            None,
        ]

        def solve(options):
            return page.run(f"""
                const result = await solver.solve({options}).catch(String);
                return result.x ? {{ ...result, x: [...result.x[{json.dumps(NAME)}]] }} : result;""")

        ours, theirs = solve(json.dumps({"params": {"y": steeper.tolist()}})), solver.solve(params={y: steeper})
        assert ours["success"] and ours["x"][1] == 0.003
        assert_allclose(ours["x"], theirs.x, rtol=0, atol=1e-7)
        first, second = page.run(f"""
            const y = Float64Array.from({steeper.tolist()}), params = new Map([["y", y]]);
            const pending = [solver.solve({{ params }}), (y.fill(NaN), solver.solve({{ params }}))];
            return (await Promise.all(pending)).map((result) => [result.status, result.nit]);""")
        assert (first, second[0]) == (["converged", ours["nit"]], "not_finite")
        assert "must be flat" in solve(json.dumps({"params": {"y": steeper.reshape(2, 20).tolist()}}))
        assert solve("{ maxIter: 0 }")["status"] == "max_iterations"
        assert solve("{ signal: AbortSignal.abort() }")["status"] == "cancelled"
        assert solve("{ params: { y: new Float64Array(40).fill(NaN) } }")["status"] == "not_finite"
        assert solve("{ params: { y: [1, 2] } }") == 'RangeError: "y" has 40 entries, and was given 2'
        assert solve("{ params: { z: 1 } }") == 'TypeError: There is no free parameter named "z"'
        assert solve("{ max_iter: 1 }") == 'TypeError: solve has no option "max_iter"'


@in_chromium
@pytest.mark.slow
def test_the_example_aligns_two_pictures_on_a_phones_screen(tmp_path):
    export(tmp_path / "site", (36, 48))
    first, second, _ = image_alignment.images(36, 48)
    problem, flow = image_alignment.model(first, second)
    expected = problem.solve(target="cpu", max_iter=3, options={"linear_solver": "pcg"})
    with browser(tmp_path / "site") as page:
        check_message_without_webgpu(page)
        page.open("index.html")
        page.until(f"['done', 'failed'].includes({STATUS}.dataset.state)")
        skip_without_adapter(page)
        assert page.run(f"return {STATUS}.textContent").startswith("Converged")
        assert page.run("return [document.documentElement.scrollWidth, document.querySelector('figure').hidden]") == [
            390,
            False,
        ]
        assert page.screenshot().startswith(b"\x89PNG")

        params = json.dumps({"first": first.tolist(), "second": second.tolist()})
        cost, values = page.run(f"""
            const result = await (await (await import("./solver.js")).load()).solve({{ params: {params}, maxIter: 3 }});
            return [result.cost, [...result.x.flow]];""")
    assert cost == pytest.approx(expected.cost, rel=1e-9)
    assert_allclose(values, expected[flow].ravel(), atol=1e-8)


@in_chromium
@pytest.mark.slow
def test_it_goes_on_from_a_saddle(tmp_path):
    x = cp.Symbol("x")
    cp.Problem(cp.least_squares(x * x - 4)).compile(target="numpy").export(tmp_path / "site", format="webgpu")
    with browser(tmp_path / "site") as page:
        page.open("index.html")
        page.until(f"{STATUS}.textContent != 'Solving…'")
        skip_without_adapter(page)
        assert page.run(f"return {STATUS}.textContent").startswith("converged")
        assert abs(float(page.run("return document.querySelector('dd').textContent"))) == pytest.approx(2)


def test_a_page_that_is_there_stays_and_names_must_differ(tmp_path):
    (page := tmp_path / "index.html").write_text("mine")
    x, namesake, options = cp.Symbol("x"), cp.Symbol("x"), {"linear_solver": "cholesky"}
    cp.Problem(cp.least_squares(x - 1)).compile(target="numpy", options=options).export(tmp_path, format="webgpu")
    assert page.read_text() == "mine" and (tmp_path / "solver.js").exists()
    solver = cp.Problem(cp.least_squares(x - namesake)).compile(target="numpy", options=options)
    with pytest.raises(cp.ModelError, match="named 'x'"):
        solver.export(tmp_path, format="webgpu")


def test_only_least_squares_is_exported(tmp_path):
    x = cp.Symbol("x", 2)
    with pytest.raises(cp.CompileError, match='runs only method="lm"'):
        cp.Problem(cp.cosh(x).sum()).compile(target="numpy").export(tmp_path / "site", format="webgpu")
    assert not (tmp_path / "site").exists()
