"""Reading and writing BAL files."""

import bz2
import gzip
import lzma
import os
import threading
import tracemalloc

import numpy as np
import pytest

import caspar as cp
from caspar.formats import bal, files
from caspar.formats.bal import synthetic

# Camera 2 and point 2 are unobserved, point 1 is behind the cameras, and one observation is repeated.
LINES = [
    "3 3 5",
    "1 0 -10.5 3.25e+01",
    "0 0 12 -7",
    "0 1 1.5 2.5",
    "1 1 -4 8",
    "0 0 12 -7",
    "0.1 -0.2 0.05 0.1 0.2 -5 500 -0.1 0.01",
    "0 0 0 -0.3 0.1 -6 450 0 0",
    "0.3 0.2 0.1 1 2 3 400 0.1 0.2",
    "0.1 0.2 0.3",
    "-0.2 0.1 9",
    "7 8 0.1",
]
TEXT = "\n".join(LINES) + "\n"
NUMBERS = np.array(TEXT.split(), float)
CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


@pytest.fixture
def read(tmp_path):
    def read(content, name="scene.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cp.formats.read(tmp_path / name, **options)

    return read


@pytest.fixture(params=[1, 7, files.CHUNK])
def any_chunk(request, monkeypatch):
    """Small chunks cut words, lines and rows at every place."""
    monkeypatch.setattr(files, "CHUNK", request.param)


def numbers_of(model):
    counts = len(model.cameras), len(model.points), len(model.pixels)
    seen = np.column_stack([model.camera_index, model.point_index, model.pixels])
    return np.concatenate([counts, seen, model.cameras.value, model.points.value], axis=None)


def with_line(number, line):
    return "\n".join([*LINES[: number - 1], line, *LINES[number:]]) + "\n"


def start(model):
    return model.problem.solve(target="numpy", max_iter=0)


SPELLINGS = {
    "plain": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "bom": "\ufeff" + TEXT,
    "tabs": TEXT.replace(" ", "\t"),
    "trailing spaces": TEXT.replace("\n", "  \n"),
    "blank lines": "\n\n" + TEXT.replace("\n", "\n\n"),
    "one line": " ".join(LINES),
    "one number a line": TEXT.replace(" ", "\n"),
    "all floats": " ".join(f"{x:+.18E}" for x in NUMBERS),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_the_same_numbers(read, any_chunk, spelling):
    assert numbers_of(read(SPELLINGS[spelling])).tolist() == NUMBERS.tolist()


REFUSALS = {
    "empty": ("", 1, "empty"),
    "blank": (" \n\n", 1, "empty"),
    "short header": ("3 3\n", 1, "count of observations"),
    "cut in observations": ("\n".join(LINES[:4]), 4, "12 of the 20 numbers for 5 observations"),
    "cut in points": ("\n".join(LINES[:-1]) + "\n\n\n", 11, "6 of the 9 numbers for 3 points"),
    "one number more": (TEXT + "\n1\n", 14, "'1' is more than"),
    "too few points counted": (with_line(1, "3 2 5"), 12, "'7' is more than"),
    "too many observations counted": (with_line(1, "3 3 6"), 7, "'0.1' is not a camera index"),
    "nan": (with_line(3, "0 0 NaN 1"), 3, "'NaN' is not a finite"),
    "overflow": (with_line(10, "0 1e999 1"), 10, "'1e999' is not a finite"),
    "decimal comma": (with_line(4, "0 1 1,5 2,5"), 4, "'1,5' is not a number: write decimal points"),
    "run together": (with_line(5, "1 1 -4-8"), 5, "'-4-8' is not a number"),
    "crlf": (with_line(5, "1 1 x 8").replace("\n", "\r\n"), 5, "'x' is not a number"),
    "camera too high": (with_line(6, "3 0 1 1"), 6, "'3' is not a camera index from 0 to 2"),
    "negative point": (with_line(2, "0 -1 1 1"), 2, "'-1' is not a point index from 0 to 2"),
    "index that wraps": (with_line(2, "0 4294967296 1 1"), 2, "not a point index"),
    "negative count": (with_line(1, "3 -3 5"), 1, "no count of points"),
    "fractional count": (with_line(1, "3 3 4.5"), 1, "no count of observations"),
    "no observations": ("1 1 0\n" + "1 " * 12, 1, "no count of observations"),
    "count past the limit": (with_line(1, "3 3 2147483648"), 1, "limit of 2,147,483,647"),
    "endless word": (with_line(3, "0" * 3000).split("\n0 1")[0], 3, "longer than"),
    "utf-16": (TEXT.encode("utf-16"), 1, "not UTF-8"),
    "compressed, but not so named": (gzip.compress(TEXT.encode(), mtime=0), 1, "not UTF-8"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_give_file_line_and_cause(read, any_chunk, tmp_path, case):
    content, line, cause = REFUSALS[case]
    with pytest.raises(cp.FormatError) as caught:
        read(content)
    assert (caught.value.file, caught.value.line) == (str(tmp_path / "scene.txt"), line)
    assert cause in caught.value.cause


def test_a_bundler_file_is_refused_by_name(read):
    with pytest.raises(cp.FormatError, match="Bundler"):
        read("# Bundle file v0.3\n1 1\n500 0 0\n")


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(cp.FormatError, match="No such file"):
        cp.formats.read(tmp_path / "missing.txt")
    with pytest.raises(cp.FormatError, match="folder"):
        cp.formats.read(tmp_path)


@pytest.mark.parametrize("suffix", CODECS)
def test_damaged_compression_is_refused(read, suffix):
    packed = CODECS[suffix].compress(TEXT.encode())
    for content in (packed[:-5], packed[:30] + bytes(20) + packed[50:], TEXT):
        with pytest.raises(cp.FormatError):
            read(content, "scene.txt" + suffix)


@pytest.mark.parametrize("suffix", ["", *CODECS])
def test_the_limit_counts_decompressed_bytes(read, suffix):
    plain = SPELLINGS["crlf"].encode()
    content = CODECS[suffix].compress(plain) if suffix else plain
    read(content, "scene.txt" + suffix, max_bytes=len(plain))
    with pytest.raises(cp.FormatError, match=f"limit of {len(plain) - 1} bytes"):
        read(content, "scene.txt" + suffix, max_bytes=len(plain) - 1)


@pytest.mark.parametrize(("blanks", "cause"), [(0, "cut short"), (30_000_000, "max_bytes")])
def test_memory_follows_the_data(read, blanks, cause):
    content = gzip.compress(b"2147483647 2147483647 2147483647\n0 0 1 1" + b" " * blanks, 1)
    tracemalloc.start()
    try:
        with pytest.raises(cp.FormatError, match=cause):
            read(content, "scene.gz", max_bytes=20_000_000)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_every_observation_counts(read):
    from scipy.spatial.transform import Rotation

    model = read(TEXT, loss=cp.Cauchy(2.0))
    cameras, points = model.cameras.value[model.camera_index], model.points.value[model.point_index]
    local = Rotation.from_rotvec(cameras[:, :3]).apply(points) + cameras[:, 3:6]
    assert (local[:, 2] > 0).sum() == 2
    p = -local[:, :2] / local[:, 2:]
    n = (p * p).sum(axis=1)
    errors = (cameras[:, 6] * (1 + cameras[:, 7] * n + cameras[:, 8] * n**2))[:, None] * p - model.pixels
    assert start(model).cost == pytest.approx(2 * np.log1p((errors**2).sum(axis=1) / 4).sum(), rel=1e-12)
    assert start(read(TEXT)).cost == pytest.approx((errors**2).sum() / 2, rel=1e-12)


def test_order_changes_nothing_and_the_unobserved_stay(tmp_path):
    model = synthetic.scene()
    expected = model.problem.solve(target="cpu")
    order = np.random.default_rng(0).permutation(len(model.pixels))
    cameras = cp.Symbol("cameras", value=np.vstack([np.arange(9.0) / 7, model.cameras.value]))
    points = cp.Symbol("points", value=np.vstack([model.points.value, [0.1, 0.2, 0.3]]))
    other = cp.formats.Bal(
        cameras, points, model.camera_index[order] + 1, model.point_index[order], model.pixels[order]
    )
    result = other.problem.solve(target="cpu")
    assert result.cost == pytest.approx(expected.cost, rel=1e-9)
    assert result[points][:-1] == pytest.approx(expected[model.points], abs=1e-5)

    other.write(tmp_path / "out.txt", result)
    again = cp.formats.read(tmp_path / "out.txt")
    assert (again.pixels == model.pixels[order]).all()
    assert (again.cameras.value[0] == cameras.value[0]).all() and (again.points.value[-1] == points.value[-1]).all()


@pytest.mark.parametrize("suffix", ["", *CODECS])
def test_writing_keeps_every_bit(read, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(bal, "LINES_AT_ONCE", 4)
    model = read(with_line(12, "5e-324 0.1 1.7976931348623157e308").replace("-4 8", "-0.0 8"))
    cameras = np.random.default_rng(0).normal(size=(3, 9))
    path = tmp_path / f"out.txt{suffix}"
    model.write(path, model.problem.solve({model.cameras: cameras}, target="numpy", max_iter=0))
    model.cameras.value = cameras
    text = CODECS[suffix].decompress(path.read_bytes()) if suffix else path.read_bytes()
    assert np.array(text.split(), float).tobytes() == numbers_of(model).tobytes()
    assert numbers_of(cp.formats.read(path)).tobytes() == numbers_of(model).tobytes()
    assert text.startswith(b"3 3 5\n1 0 -10.5 32.5\n")


def test_a_failed_write_leaves_the_earlier_file(read, tmp_path, monkeypatch):
    def full_disk(*columns):
        yield "1 2 3 4\n"
        raise OSError("No space left on device")

    model = read(TEXT)
    monkeypatch.setattr(bal, "_lines", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.write(tmp_path / "scene.txt", start(model))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"scene.txt": TEXT}


def test_writing_keeps_links_and_permissions(read, tmp_path):
    model, file, link = read(TEXT), tmp_path / "scene.txt", tmp_path / "link.txt"
    file.chmod(0o640)
    link.symlink_to(file)
    model.write(link, start(model))
    assert link.is_symlink() and file.read_text() != TEXT and file.stat().st_mode & 0o777 == 0o640


def test_pipes_are_written_and_read(read, tmp_path):
    model, pipe = read(TEXT), tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=model.write, args=(pipe, start(model)), daemon=True).start()
    assert numbers_of(cp.formats.read(pipe)).tolist() == NUMBERS.tolist()
    assert pipe.is_fifo()


def test_the_result_of_another_problem_is_not_written(read, tmp_path):
    result = cp.Problem((cp.Symbol("x") - 1) ** 2).solve(target="numpy")
    with pytest.raises(cp.ModelError, match="cameras"):
        read(TEXT).write(tmp_path / "out.txt", result)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_float32_goes_on_in_float64_where_it_stalls(target):
    """One point lies a hair's breadth before a camera, which elimination in float32 then cannot move."""
    from scipy.spatial.transform import Rotation

    from caspar.formats.bal import Bal
    from caspar.formats.bal.synthetic import scene

    s, seen = scene(), []
    near = Rotation.from_rotvec(-s.cameras.value[0, :3]).apply([0, 0, -1e-5] - s.cameras.value[0, 3:6])
    points, rows = cp.Symbol("points", value=[*s.points.value, near]), (s.camera_index, s.point_index, s.pixels)
    problem = Bal(s.cameras, points, *map(np.concatenate, zip(rows, ([0], [1000], [[0, 0]])))).problem
    exact, solver = problem.solve(target=target), problem.compile(target=target, dtype="float32")
    mixed = solver.solve(callback=lambda step: seen.append(step.nit))
    assert mixed.success and mixed.cost == pytest.approx(exact.cost, rel=1e-5) and mixed.dtype == "float64"
    assert seen == list(range(1, mixed.nit + 1)) and len(mixed.history.cost) == mixed.nit + 1
    assert mixed.initial_cost == mixed.history.cost[0] and (np.diff(mixed.history.seconds) > 0).all()
    assert solver.solve().cost == mixed.cost
