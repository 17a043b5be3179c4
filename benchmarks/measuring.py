"""Timing, and tables of what was timed."""

import importlib
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np


def timed(call, repeats=1):
    """The least time of a call, and what it returns."""
    times = []
    for _ in range(repeats):
        began = perf_counter()
        answer = call()
        times.append(perf_counter() - began)
    return min(times), answer


def at_its_best(call, repeats=1):
    """`timed`, for a peer. NumPy and SciPy each have a BLAS, whose threads get in each other's way; so a call that is
    short also runs with one thread in either, and in both."""
    from threadpoolctl import ThreadpoolController

    runs, controller = [timed(call, repeats)], ThreadpoolController()
    paths = [library["filepath"] for library in controller.info()]
    for word in ("scipy.libs", "numpy.libs", "") if runs[0][0] < 2 else ():
        with controller.select(filepath=[path for path in paths if word in path]).limit(limits=1):
            runs.append(timed(call, repeats))
    return min(runs, key=lambda run: run[0])


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, CASPAR_CACHE_DIR=folder):
        yield


def with_bytecode():
    """The environment for a script whose bytecode is cached, as that of an installed package is."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def copy_bandwidth(target):
    """Bytes a second, read and written, for arrays far larger than any cache."""
    if target == "cuda":
        source, copy = importlib.import_module("cupy").ones((2, 2**27))
        return (
            2 * source.nbytes / timed(lambda: (copy.data.copy_from(source.data, source.nbytes), float(copy[0])), 9)[0]
        )
    sources, copies = np.ones((2, os.cpu_count(), 2**27 // os.cpu_count()))
    with ThreadPoolExecutor() as pool:
        return 2 * sources.nbytes / timed(lambda: list(pool.map(np.copyto, copies, sources)), 5)[0]


def hardware(target):
    import caspar as cp
    from caspar.backends.cpu.toolchain import simd_lanes

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{os.cpu_count()} cores{''.join(f' of an {name}' for name in names[:1] if name != 'unknown')}"
    if target == "cpu":
        return f"On {host}, with {simd_lanes()} SIMD lanes"
    return f"On an {cp.runtime.devices()[0].name}, in a host with {host}"


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value


def table(name, target):
    module, _, function = name.rpartition(".")
    rows = []
    with empty_cache():
        for row in getattr(importlib.import_module(f"benchmarks.{module}"), function)(target):
            rows.append({title: cell(value) for title, value in row.items()})
            print(name, *(f"{title}: {text};" for title, text in rows[-1].items()), flush=True)
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, ["---"] * len(titles), *([row.get(title, "") for title in titles] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{hardware(target)}."
