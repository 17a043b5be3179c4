"""Which calls into the CUDA driver a solve makes, by each method. Counted by NVIDIA's profiling library, CUPTI.

python -m benchmarks.launches

Needs the `nvidia-cuda-cupti` package. Each solver has solved once before, so that set-up is not counted.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager
from importlib.metadata import files

import numpy as np

import caspar as cp

DRIVER_API, ENTER = 1, 0


class Call(ctypes.Structure):
    """The start of CUpti_CallbackData."""

    _fields_ = (("site", ctypes.c_int), ("name", ctypes.c_char_p))


@contextmanager
def driver_calls():
    library = next(file for file in files("nvidia-cuda-cupti") if file.name.startswith("libcupti.so"))
    cupti, subscriber, counts = ctypes.CDLL(str(library.locate())), ctypes.c_void_p(), Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(Call))
    def count(user, domain, number, call):
        if call.contents.site == ENTER:
            counts[call.contents.name.decode()] += 1

    if cupti.cuptiSubscribe(ctypes.byref(subscriber), count, None) or cupti.cuptiEnableDomain(
        1, subscriber, DRIVER_API
    ):
        raise RuntimeError("CUPTI did not start")
    try:
        yield counts
    finally:
        cupti.cuptiUnsubscribe(subscriber)


def main():
    x = cp.Symbol("x", value=np.tile([-1.2, 1], 50))
    cost = cp.Sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)
    for label, constraints in (("free", []), ("constrained", [cp.Sum(x) <= 50])):
        for method in ("lm", "lbfgs", "trust-region", "interior-point"):
            solver = cp.Problem(cost, constraints).compile(target="cuda", method=method)
            solver.solve()
            with driver_calls() as counts:
                result = solver.solve()
            work = {name: n for name, n in counts.items() if "Launch" in name or "Memcpy" in name}
            print(f"{method}, {label}: {result.status} in {result.nit} iterations; {work}", flush=True)


if __name__ == "__main__":
    main()
