"""Damaged files are read or refused, and never crash. `fuzzing.py` runs far more of them."""

import json
import random

import pytest
from fuzzing import KINDS, attempt, mutated, places, samples

import caspar as cp


@pytest.mark.parametrize("kind", KINDS)
def test_seeded_mutations(kind, tmp_path):
    if kind == "colmap":
        pytest.importorskip("pycolmap")
    rng, folder = random.Random(0), tmp_path / "input"
    assert all(attempt(kind, sample, folder) for sample in samples(kind))
    chosen = rng.choices(places(kind), k=60 if kind == "g2o" else 150)  # the chordal start takes time
    assert {attempt(kind, sample | {name: mutated(sample[name], rng)}, folder) for sample, name in chosen} == {
        True,
        False,
    }


def test_an_image_name_that_is_not_utf8(tmp_path):
    """A binary model keeps its bytes. Text would lose them."""
    pytest.importorskip("pycolmap")
    text, binary = ({name: x.replace(b"camera0", b"cam\xe9ra0") for name, x in s.items()} for s in samples("colmap"))
    folder = tmp_path / "model"
    assert not attempt("colmap", text, folder) and attempt("colmap", binary, folder)
    model = cp.formats.read(folder)
    model.write(folder, model.problem.solve(target="numpy", max_iter=0))
    assert b"cam\xe9ra0" in (folder / "images.bin").read_bytes()


@pytest.mark.parametrize("finding", ["a formula as a manifold", "an axis as a printed operand"])
def test_a_saved_reference_of_the_wrong_kind(finding, tmp_path):
    files = samples("saved")[0]
    table = (index := json.loads(files["solver.json"]))["table"]
    symbol, formula = (next(entry for entry in table if entry[0] == kind) for kind in ("symbol", "formula"))
    if "manifold" in finding:
        table.append([*symbol[:-1], index["objective"]])
    else:
        formula[-2] = ["[]", [symbol[2][0], "0"], {"dict": []}]
    assert not attempt("saved", files | {"solver.json": json.dumps(index).encode()}, tmp_path / "input")
