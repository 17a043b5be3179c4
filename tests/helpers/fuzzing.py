"""Fuzzing the readers and `load`. Any outcome but a problem or a refusal is a finding.

    python tests/helpers/fuzzing.py [--seconds N] [--guided] [bal g2o nl binary-nl colmap saved]

Each kind has a process and a core of its own, with 20 s for each input. An input that fails is kept, and its folder
named. `--guided` lets atheris steer the mutations by coverage, within 3 GB. `colmap` needs pycolmap, as its reader
does. `test_fuzzing` runs the same mutations from a seed.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import re
import shutil
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

KINDS = "bal", "g2o", "nl", "binary-nl", "colmap", "saved"
NUMBERS = "0 -1 1 2 3 0.5 -0.0 65536 2147483647 4294967296 18446744073709551616 1e308 1e-320 1e999 nan 1_0 \u0663"
WORDS = [*NUMBERS.split(), "", "9" * 5000, "null", "true", "[]", "{}", '""', "\n", "#"]
BAL = "2 2 3\n0 0 1.5 -2\n1 0 0.5 1\n1 1 3 4\n" + "0.1 0.2 0 0 0 -5 800 0 0\n" * 2 + "1 2 1\n0 1 0.5\n"
G2O = [
    "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 0 0.1\nFIX 0\nEDGE_SE2 0 1 1 0 0 9 0 0 9 0 9\nEDGE_SE2 2 1 1 0 0 9 1 0 9 0 9\n",
    "VERTEX_SE3:QUAT 5 0 0 0 0 0 0 1\nEDGE_SE3:QUAT 5 7 1 0 0 0 0 1 1 1 0 0 0 0 0 1 0 0 0 0 1 0 0 0 1 0 0 1 0 1 # a\n",
    (
        "PARAMS_SE2OFFSET 1 0.5 0 1;VERTEX_XY 3 1 2;FIX 3;EDGE_SE2_OFFSET 0 1 1 1 1 0 0 9 0 0 9 0 9;"
        "EDGE_SE2_POINTXY_OFFSET 0 3 1 1 2 4 0 4;EDGE_BEARING_SE2_XY 0 4 1 9;EDGE_BEARING_SE2_XY 1 4 2 9;"
        "EDGE_PRIOR_SE2_XY 1 5 6 1 0 1;EDGE_PRIOR_XY 5 1 1 1 0 1;EDGE_PRIOR_SE2 2 1 1 1 1 0 0 1 0 1;"
    ).replace(";", "\n"),
]
NL = (
    "g3 1 1 0;3 2 1 1 1;1 1;0 0;2 2 2;0 0 0 1;0 0 0 0 0;4 1;0 0;1 0 0 0 0;S0 1 scale;0 2;V3 1 0;0 2;o2;v0;v1;"
    "C0;o54;3;o5;v0;n2;o44;v3;o35;o23;v1;n0;o15;v0;o12;2;v1;n1;C1;n0;O0 1;o0;o41;v3;o57;o3;v1;l3;s2;d1;0 1;"
    "x2;0 1;1 0.5;r;0 -1 9;4 1;b;2 0;3;1 4;k2;1;3;J0 2;0 0;1 0;J1 2;1 1;2 -1;G0 1;2 1;"
).replace(";", "\n")


def packed(text, form="b", arithmetic=1):
    """A text .nl file in a binary form, as "Writing .nl Files" (Gay, 2005) has it."""
    lines = [line.partition("#")[0] for line in text.splitlines()]
    lines[0], lines[5] = form + lines[0][1:], f"0 0 {arithmetic} 1"
    data, segment = "".join(f"{line}\n" for line in lines[:10]).encode(), ""
    for line in lines[10:]:
        key = line[0] if line[0].isalpha() or segment in ("r", "b") else ""
        words = line[len(key) :].split()
        if key.isalpha() and key not in "nslvo":
            segment = "integers" if key == "S" and not int(words[0]) & 4 else key
        pair = "ii" if segment == "integers" else "id"
        types = {"": pair, "n": "d", "s": "h", "l": "l", "o": "i" if form == "b" else "h", "S": "iiw", "F": "iiiw"}
        data += key.encode()
        for code, word in zip(types.get(key, "dd" if key.isdigit() else "iii"), words):
            value = len(word) if code == "w" else float(word) if code == "d" else int(word)
            layout = "=<>"[arithmetic] + {"i": "q" if form == "h" else "i", "w": "i"}.get(code, code)
            data += struct.pack(layout, value) + word.encode() * (code == "w")
    return data


@cache
def samples(kind):
    """Sound inputs, each as its files by name."""
    if kind == "saved":
        return list(map(_saved, _models()))
    if kind == "binary-nl":
        return [{"file.nl": packed(NL, *how)} for how in (("b", 1), ("z", 2), ("h", 0))]
    if kind != "colmap":
        return [{f"file.{kind}": text.encode()} for text in {"bal": [BAL], "g2o": G2O, "nl": [NL]}[kind]]
    import pycolmap

    pycolmap.set_random_seed(0)
    sizes = {"num_rigs": 1, "num_cameras_per_rig": 2, "num_frames_per_rig": 2, "num_points3D": 3}
    model = pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(**sizes, num_points2D_without_point3D=1))
    with tempfile.TemporaryDirectory() as folder:
        model.write_text(folder), model.write_binary(folder)
        return [{x.name: x.read_bytes() for x in sorted(Path(folder).glob(form))} for form in ("*.txt", "*.bin")]


def _models():
    import caspar as cp

    x, p = cp.Symbol("x", value=[[1.0, 2], [3, 4], [5, 6]], lower=0), cp.Parameter("p", (None,), value=[0, 2])
    turn, a = cp.SO3.symbol("turn"), cp.Symbol("a", value=[2.0, 1, 3])
    yield cp.least_squares(cp.vmap(lambda row: cp.sin(row[0]) * row[::-1])(x[[2, 0, 1, 1]]) - x[p].sum(0), cp.Huber(1))
    yield cp.least_squares(cp.concatenate([turn @ a, np.cumsum(a)[1:], a.reshape(3, 1).T[0]]) - 1)
    yield cp.least_squares(cp.where(a > 0, cp.segment_sum(x[:, 0], np.array([0, 2, 2]), 3), (a @ a).grad(a)))


def _saved(cost):
    import caspar as cp

    with tempfile.TemporaryDirectory() as folder:
        cp.Problem(cost).compile(target="numpy").save(path := Path(folder, "solver"))
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


def places(kind):
    return [(sample, name) for sample in samples(kind) for name in sample]


def mutated(data, rng):
    """With a word or a byte changed, or a piece dropped or repeated."""
    words, start = list(re.finditer(rb'[-+.\d]+(e-?\d+)?|[A-Za-z_:]+|"[^"]*"', data)), rng.randrange(len(data) + 1)
    if words and rng.random() < 0.7 and b"\0" not in data:
        word, new = rng.choice(words), rng.choice([rng.choice(WORDS).encode(), rng.choice(words)[0]])
        return data[: word.start()] + new + data[word.end() :]
    end = start + rng.choice([1, 1, 4, 8, 40])
    same_length = (bytes([rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])]) * (end - start) for _ in range(4))
    return data[:start] + rng.choice([*same_length, b"", 2 * data[start:end]]) + data[end:]


def attempt(kind, files, folder):
    """Whether it was accepted."""
    import caspar as cp

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with warnings.catch_warnings(action="ignore"):
        try:
            if kind == "saved":
                path = shutil.make_archive(folder.with_name("saved"), "zip", folder)
                solver = cp.load(path, target="numpy", options={"memory_limit": 10**8})
            else:
                problem = cp.formats.read(folder if kind == "colmap" else folder / name).problem
        except cp.FormatError:
            return False
        try:
            solver.solve(max_iter=0) if kind == "saved" else cp.evaluate(problem.objective)
        except cp.CasparError:
            return False
    return True


def unguided(kind, seconds):
    """Mutations pile up on an input for as long as it is accepted, and now and then beyond that."""
    rng, scratch, verdicts = random.Random(), Path(tempfile.mkdtemp(prefix=f"fuzz-{kind}-")), []
    print(f"{kind}: if it fails, the input is in {scratch}", flush=True)
    files, end = None, time.monotonic() + seconds
    while time.monotonic() < end:
        if not files or rng.random() < (0.1 if verdicts[-1] else 0.8):
            files = rng.choice(samples(kind))
        name = rng.choice(list(files))
        files = files | {name: mutated(files[name], rng)}
        faulthandler.dump_traceback_later(20, exit=True)
        verdicts.append(attempt(kind, files, scratch / "input"))
    faulthandler.cancel_dump_traceback_later()
    shutil.rmtree(scratch)
    print(f"{kind}: clean after {len(verdicts):,} inputs, of which {sum(verdicts):,} were accepted")


def guided(kind, seconds):
    import atheris

    with atheris.instrument_imports(include=["caspar.formats", "caspar.model.saving", "caspar.api.saved"]):
        import caspar.formats  # noqa: F401

    def one(data):
        """The first byte picks the file that the rest replaces."""
        sample, name = known[data[0] % len(known) if data else 0]
        attempt(kind, sample | {name: data[1:]}, scratch / "input")

    def mutate(data, most, seed):
        rng = random.Random(seed)
        return (atheris.Mutate(data, most) if rng.random() < 0.3 else data[:1] + mutated(data[1:], rng))[:most]

    with tempfile.TemporaryDirectory() as folder:
        known, scratch = places(kind), Path(folder)
        (corpus := scratch / "corpus").mkdir()
        for k, (sample, name) in enumerate(known):
            (corpus / str(k)).write_bytes(bytes([k]) + sample[name])
        limits = [f"-max_total_time={seconds}", "-rss_limit_mb=3000", "-timeout=20", "-max_len=100000"]
        atheris.Setup([sys.argv[0], *limits, str(corpus)], one, custom_mutator=mutate)
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="default: all")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--guided", action="store_true")
    args, start = parser.parse_args(), multiprocessing.get_context("spawn").Process
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"{unknown.pop()} is none of {', '.join(KINDS)}")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    fuzz = guided if args.guided else unguided
    processes = [start(name=kind, target=fuzz, args=(kind, args.seconds)) for kind in args.kinds or KINDS]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    failed = [process.name for process in processes if process.exitcode]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
