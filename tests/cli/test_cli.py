"""The command line, run as users run it."""

import importlib.util
import json
import lzma
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import caspar as cp
from caspar.cli.solve import solve
from caspar.formats.bal import synthetic

CASPAR = [sys.executable, "-m", "caspar"]
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
KEYS = "status success message initial_cost cost violation nit method target dtype memory_bytes seconds history"


def run(*arguments, command=CASPAR, **environment):
    line = [*command, *map(str, arguments)]
    return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def python(code, **environment):
    return run(code, command=[sys.executable, "-c"], **environment)


def summary(done, status=0):
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout, parse_constant=pytest.fail)


def squared_errors(path):
    """Of each observation in a file, with none of Caspar's code."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        numbers = np.array(file.read().split(), float)
    c, _, n = numbers[:3].astype(int)
    seen, cameras, points = np.split(numbers[3:], [4 * n, 4 * n + 9 * c])
    seen = seen.reshape(n, 4)
    turn, shift, focal, k1, k2 = np.split(cameras.reshape(c, 9)[seen[:, 0].astype(int)], [3, 6, 7, 8], axis=1)
    local = Rotation.from_rotvec(turn).apply(points.reshape(-1, 3)[seen[:, 1].astype(int)]) + shift
    p = -local[:, :2] / local[:, 2:]
    r = (p * p).sum(axis=1, keepdims=True)
    return ((focal * (1 + k1 * r + k2 * r**2) * p - seen[:, 2:]) ** 2).sum(axis=1)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("cli") / "[bold]scene :smile:.txt", synthetic.scene()
    model.write(path, model.problem.solve(target="numpy", max_iter=0))
    return path


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("name", "initial", "best"), [("49-7776", 8.509124607e5, 1.334424e4), ("21-11315", 4.413239314e6, 3.037864e4)]
)
def test_public_problems_reach_the_best_known_cost_with_the_same_bits(
    data, tmp_path, name, initial, best, dtype, target
):
    file, outputs = data / "bal" / f"problem-{name}-pre.txt.xz", [tmp_path / "first.txt", tmp_path / "second.txt"]
    first, second = (
        summary(run("solve", file, "--target", target, "--dtype", dtype, "--json", "-o", out)) for out in outputs
    )
    cost = squared_errors(outputs[0]).sum() / 2
    assert cost == pytest.approx(best, rel=1e-4)
    assert (first["initial_cost"], first["cost"]) == pytest.approx((initial, cost), rel=1e-9)
    assert (first["target"], first["dtype"]) == (target, dtype)
    assert first["history"]["cost"] == second["history"]["cost"]
    assert outputs[0].read_bytes() == outputs[1].read_bytes()


@pytest.mark.lowest
def test_json_has_the_documented_keys(scene):
    done = run("solve", scene, "--target", "cpu", "--json")
    result = summary(done)
    assert list(result) == KEYS.split() and done.stderr == ""
    assert (result["status"], result["success"]) == ("converged", True)
    assert list(result["seconds"]) == ["read", "compile", "setup", "solve"]
    assert {key: len(values) - 1 for key, values in result["history"].items()} == dict.fromkeys(
        ["cost", "seconds"], result["nit"]
    )


def test_json_has_null_for_what_is_not_finite(tmp_path):
    (tmp_path / "flat.txt").write_text("1 1 1  0 0 1 1  0 0 0 0 0 0 1 0 0  0 0 0")
    result = summary(run("solve", tmp_path / "flat.txt", "--target", "numpy", "--json"), 1)
    assert (result["status"], result["cost"], result["history"]["cost"]) == ("not_finite", None, [None])


@pytest.mark.parametrize(("flag", "status"), [("--max-iter=1", "max_iterations"), ("--time-limit=0", "time_limit")])
def test_a_stop_short_of_convergence_still_writes(scene, tmp_path, flag, status):
    result = summary(run("solve", scene, flag, "--target", "numpy", "--json", "-o", tmp_path / "out.xz"), 1)
    assert (result["status"], result["success"]) == (status, False)
    assert squared_errors(tmp_path / "out.xz").sum() / 2 == pytest.approx(result["cost"])


@pytest.mark.parametrize(
    ("loss", "rho"),
    [
        ("huber:2.0", lambda s: np.where(s <= 4, s, 4 * np.sqrt(s) - 4)),
        ("cauchy", np.log1p),
        ("SoftL1", lambda s: 2 * (np.sqrt(1 + s) - 1)),
        ("tukey:30", lambda s: 300 * (1 - np.maximum(1 - s / 900, 0) ** 3)),
    ],
)
def test_losses(scene, loss, rho):
    result = summary(run("solve", scene, "--loss", loss, "--max-iter=0", "--target=numpy", "--json"), 1)
    assert result["cost"] == pytest.approx(rho(squared_errors(scene)).sum() / 2)


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("caspar: error: ") and words in line and ".py" not in line


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--json", "[/red]missing.txt: No such file"),
        ("--targte=cpu", "--targte"),
        ("--target=gpu", "Unknown target 'gpu'"),
        ("--dtype=half", "Unknown dtype"),
        ("--method=magic", "Unknown method"),
        ("--max-iter=-1", "--max-iter"),
        ("--tol=nan", "--tol"),
        ("--loss=hubber:1", "Did you mean 'huber'?"),
        ("--loss=huber:1,5", "positive number"),
        ("--loss=huber:0", "positive number"),
        ("--output=no/such/folder.txt", "no/such/folder.txt: No such file"),
        ("--output=.", "Is a directory"),
        ("--output=results/", "Is a directory"),
    ],
)
@pytest.mark.lowest
def test_bad_flags_are_refused_before_the_file_is_opened(flag, words):
    assert_refused(run("solve", "[/red]missing.txt", flag), words)


def test_bad_files_and_missing_targets_are_refused(scene, tmp_path):
    (tmp_path / "bad.txt").write_text("1 1 1\n0 5 1 1\n")
    assert_refused(run("solve", tmp_path / "bad.txt"), "bad.txt:2: '5' is not a point index")
    assert_refused(run("solve", scene, "--max-bytes=100"), "limit of 100 bytes")
    assert_refused(run("solve", scene, "--json", "--target=cpu", CC=str(tmp_path / "cc")), "Install gcc")
    assert_refused(run("solve", scene, "--json", "--target=cuda", CUDA_VISIBLE_DEVICES=""), "")


def test_an_input_is_replaced_only_under_its_own_name(tmp_path):
    file, link, picture = tmp_path / "graph.g2o", tmp_path / "link.png", tmp_path / "plot.png"
    file.write_text(text := "EDGE_SE2 0 1 3 0 0 1 0 0 1 0 1\n")
    link.symlink_to(file)
    for flags in ({"output": link}, {"plot": link}, {"output": picture, "plot": picture}):
        with pytest.raises(cp.CasparError, match="would replace"):
            solve(file, **flags)
    assert file.read_text() == text
    assert run("solve", file, "--target=numpy", "-o", file).returncode == 0 and "VERTEX_SE2 1 3" in file.read_text()


def test_a_pose_graph_with_a_loss_and_either_weights(tmp_path):
    file, out = tmp_path / "graph.g2o", tmp_path / "out.g2o.gz"
    file.write_text("VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 3 0 1\nEDGE_SE2 0 1 0 0 0 1 0 0 1 0 1\n")
    for flags, initial in (
        ([], (9 * (0.5 / np.sin(0.5)) ** 2 + 1) / 2),
        (["--weights=g2o", "--loss=cauchy"], np.log1p(10) / 2),
    ):
        result = summary(run("solve", file, "--target=numpy", "--start=file", "--json", "-o", out, *flags))
        assert (result["initial_cost"], result["cost"]) == pytest.approx((initial, 0)) and result["start"] == "file"
    assert "1 edges, from the chordal start" in run("solve", file, "--target=numpy", "--dry-run").stdout
    assert cp.formats.read(out).poses.value == pytest.approx(np.zeros((2, 3)), abs=1e-6)
    assert_refused(run("solve", file, "--weights=toro"), "Unknown weights 'toro'")


def test_an_nl_file_that_maximises_its_first_objective(tmp_path):
    file, out = tmp_path / "model.nl", tmp_path / "model.sol"
    header = "g3 1 1 0\n1 0 2 0 0\n0 1\n0 0\n0 1 0\n0 0 0 1\n0 0 0 0 0\n0 0\n0 0\n0 0 0 0 0\n"
    file.write_text(header + "\n".join(["O0 1", "o1", "n7", "o5", "o1", "v0", "n2", "n2", "O1 0", "n0", "b", "3"]))
    done = run("solve", file, "--target=numpy", "--method=lm", "--json", "-o", out)
    result = summary(done)
    assert (result["initial_cost"], result["cost"], result["history"]["cost"][-1]) == pytest.approx((3, 7, 7))
    assert done.stderr.startswith("caspar: warning: ") and "2 objectives" in done.stderr
    assert out.read_text().endswith("objno 0 0\n")
    assert "would replace" in run("solve", file, "-o", file).stderr and file.read_text().startswith(header)
    assert_refused(run("solve", file, "--loss=huber"), "a loss needs residuals")
    assert_refused(run("solve", file, "--weights=g2o"), "an option for g2o files")


def test_plain_output_keeps_the_path_and_shows_no_progress(scene):
    done = run("solve", scene, "--target=cpu")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"{scene}: 16 cameras, 1,000 points, 5,000 observations\nconverged")


def test_a_terminal_shows_progress_and_ctrl_c_ends_it(scene, tmp_path):
    screen, terminal = pty.openpty()
    line = [*CASPAR, "solve", scene, "--target=numpy", "--tol=0", "--loss=huber:0.01", "-o", tmp_path / "out.txt"]
    with subprocess.Popen(
        line,
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"e+0" not in shown:
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
        finally:
            process.kill()
            os.close(screen)
    assert b"iteration" in shown and not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_demo_finds_the_noise_it_planted(target, dtype):
    result = summary(run("demo", "--target", target, "--dtype", dtype, "--json"))
    assert result["check"] == {"planted_noise": 0.5, "found_noise": pytest.approx(0.5, rel=0.03), "passed": True}


def test_demo_with_no_compiler_warns_and_interprets():
    code = "import sys; sys.modules['ziglang'] = None; sys.argv[1:] = ['demo']; from caspar.cli import main; main()"
    done = python(code, PATH="", CC="")
    assert done.returncode == 0 and "on numpy" in done.stdout and "Check passed" in done.stdout
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("caspar: warning: No C compiler")


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the ziglang wheel")
def test_demo_with_only_the_ziglang_wheel():
    done = run("demo", "--json", PATH="", CC="")
    assert summary(done)["target"] == "cpu" and done.stderr == ""


@pytest.mark.lowest
def test_version_and_info():
    assert run("--version").stdout == f"caspar {cp.__version__}\n"
    done = run("info")
    assert done.returncode == 0 and os.environ["CASPAR_CACHE_DIR"] in done.stdout
    assert {"cpu", "cuda", "cache"} <= {line.split()[0] for line in done.stdout.splitlines()}


def test_cache_clear_removes_only_our_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CASPAR_CACHE_DIR", str(tmp_path))
    x = cp.Symbol("x")
    cp.function([x], x + 1, target="cpu")
    (tmp_path / "theirs.so").write_text("mine")
    assert run("cache", "info").stdout.startswith(f"{tmp_path}: 1 entr")
    assert run("cache", "clear").returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == ["theirs.so"]


@pytest.mark.parametrize(
    ("level", "set_up", "expected"),
    [
        ("", "", ""),
        ("info", "", "caspar: INFO: hello\n"),
        ("INFO", "logging.basicConfig();", "INFO:caspar:hello\n"),
    ],
)
def test_log_level_applies_to_the_library(level, set_up, expected):
    code = f"import caspar, logging; {set_up} logging.getLogger('caspar').info('hello')"
    assert python(code, CASPAR_LOG_LEVEL=level).stderr == expected


def test_an_unknown_log_level_only_warns():
    done = python("import caspar", CASPAR_LOG_LEVEL="loud")
    assert done.returncode == 0 and "CASPAR_LOG_LEVEL=loud is ignored" in done.stderr


def test_import_is_light():
    loaded = python("import sys, caspar; caspar.formats.read; print(*sys.modules)").stdout.split()
    assert "caspar.formats" in loaded and not {"typer", "rich", "scipy", "cupy", "cuda"}.intersection(loaded)


def test_a_dry_run_solves_nothing_and_a_plot_is_drawn(scene, tmp_path):
    output, picture = tmp_path / "out.txt", tmp_path / "scene.png"
    plan = summary(run("solve", scene, "--dry-run", "--json", "-o", output))
    assert plan["fits"] and not output.exists()
    result = summary(run("solve", scene, "--json", "--plot", picture))
    assert plan["memory_bytes"] == pytest.approx(result["memory_bytes"], rel=0.1) and picture.stat().st_size > 10_000
    refused = run("solve", scene, "--dry-run", CASPAR_MEMORY_LIMIT="1 kB")
    assert refused.returncode == 2 and f"needs {plan['memory_bytes']:,} bytes, and 1,000" in refused.stderr
