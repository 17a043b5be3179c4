"""Time Ceres on BAL problems. Needs g++ and libceres-dev."""

import hashlib
import io
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import shared

SOLVERS = ("DENSE_SCHUR", "SPARSE_SCHUR", "ITERATIVE_SCHUR")
FLAGS = ("-O3", "-march=native", "-DNDEBUG", "-std=c++17", "-I/usr/include/eigen3")


def build() -> Path:
    """Compile the Ceres program, unless the temporary folder already has it for this source and these flags."""
    source = shared() / "reference" / "bal_ceres.cc"
    digest = hashlib.sha256(source.read_bytes() + " ".join(FLAGS).encode()).hexdigest()[:16]
    binary = Path(tempfile.gettempdir()) / f"bal_ceres-{digest}"
    if not binary.exists():
        partial = binary.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *FLAGS, source, "-lceres", "-lglog", "-o", partial], check=True)
        partial.replace(binary)
    return binary


def as_text(bal: Any) -> str:
    """The problem in BAL's text format, without loss."""
    text = io.StringIO()
    print(len(bal.cameras), len(bal.points), len(bal.pixels), file=text)
    np.savetxt(text, np.column_stack([bal.camera_index, bal.point_index, bal.pixels]), "%.17g")
    np.savetxt(text, bal.cameras, "%.17g")
    np.savetxt(text, bal.points, "%.17g")
    return text.getvalue()


def run(bal: Any, threads: int, iterations: int = 50, solvers: Sequence[str] = SOLVERS) -> list[dict[str, Any]]:
    """Solve with each of some Schur solvers, on one thread and on `threads`.

    A setting's `trace` holds (seconds, cost) after each accepted step; the seconds include Ceres's preprocessing.
    """
    binary, problem = build(), as_text(bal)
    results = []
    for solver in solvers:
        for count in sorted({1, threads}):
            command = [str(binary), solver, str(count), str(iterations)]
            output = subprocess.run(command, input=problem, stdout=subprocess.PIPE, text=True, check=True).stdout
            trace = [(float(seconds), float(cost)) for seconds, cost in map(str.split, output.splitlines())]
            results.append({"solver": solver, "threads": count, "trace": trace})
    return results
