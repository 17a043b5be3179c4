"""Each example checks its own answer. Here it runs as a user would run it, and must leave a picture."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--plot", str(picture)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    pytest.importorskip("matplotlib")
    return run


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_on_data_of_its_own(run, monkeypatch, name):
    monkeypatch.delenv("CASPAR_DATA", raising=False)
    run(name)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("bundle_adjustment.py", "expected about 13344.24"),
        ("curve_fitting.py", "NIST Thurber"),
        ("curve_fitting.py Nelson", "NIST Nelson"),  # two predictors
        ("pose_graph.py", "GTSAM reaches 22.5021"),
        ("power_flow.py 14", "The published optimum is 2.1781e+03"),
        ("distance_field.py", "from the reference transform"),
        ("registration.py", "from the reference transform"),
    ],
)
def test_on_public_data(data, run, command, printed):
    assert printed in run(*command.split())


def test_a_named_data_set_is_asked_for(run, monkeypatch, capsys):
    monkeypatch.delenv("CASPAR_DATA", raising=False)
    with pytest.raises(SystemExit):
        run("curve_fitting.py", "ENSO")
    assert "ENSO.dat is needed" in capsys.readouterr().err
