"""How far the hot kernels of bundle adjustment are from the machine's limits.

The bandwidth floor is the time to copy, once, the arrays that a kernel touches. The arithmetic floor is that of the
sums and products in its loops over rows, if all were fused in pairs.
"""

import numpy as np

import caspar as cp
from benchmarks import bundle_adjustment
from benchmarks.measuring import copy_bandwidth, timed
from caspar.ir.program import statements as st
from caspar.ir.program.launches import kernels_of
from caspar.ir.scalar.node import F32, F64

HOT = ("Schur.multiply", "Schur.linearize_kept", "Schur.linearize_eliminated", "Schur.try_step")


def peak_operations(target):
    """In float64, a second. Float32 has twice as many."""
    if target == "cuda":
        import cupy

        card = cupy.cuda.Device().attributes
        return card["MultiProcessorCount"] * card["ClockRate"] * 1e3 * 256 / card["SingleToDoublePrecisionPerfRatio"]
    matrix = np.ones((2000, 2000))
    return 2 * len(matrix) ** 3 / timed(lambda: matrix @ matrix, 5)[0]


def operations(kernel):
    """For each row, as so many in float64."""
    loops = (s for s in st.nested(kernel.loop.body) if isinstance(s, st.Serial))
    nodes = (s.node for loop in loops for s in st.nested(loop.body) if isinstance(s, st.Let))
    return sum({F32: 0.5, F64: 1}.get(x.type, 0) for x in nodes if x.op in ("add", "sub", "mul", "square"))


def bundle_kernels(target):
    bal = bundle_adjustment.read("Trafalgar-21", (1778, 5_000_000))
    bandwidth, peak, problem = copy_bandwidth(target), peak_operations(target), bundle_adjustment.model(bal)[0]
    for dtype in bundle_adjustment.DTYPES:
        solver = problem.compile(
            target=target, dtype=dtype, options={"linear_solver": "schur", "explicit_schur": False}
        )
        with cp.profiler.profile() as profile:
            solver.solve(max_iter=4)
        kernels = [k for k in kernels_of(solver._timed[0].executable.program) if k.loop]
        for row in (row for row in profile.rows if row.name in HOT):
            own = [kernel for kernel in kernels if kernel.loop.label == row.name]
            calls = row.launches / len(own)
            over_rows = (k for k in own if any(x.name in ("block", "column") and x.given for x in k.buffers))
            floors = row.bytes / calls / bandwidth, sum(map(operations, over_rows)) * len(bal.pixels) / peak
            yield {
                "Kernels": row.name,
                "dtype": dtype,
                "A call, ms": 1e3 * row.seconds / calls,
                "Bandwidth floor, ms": 1e3 * floors[0],
                "Arithmetic floor, ms": 1e3 * floors[1],
                "Over the higher": row.seconds / calls / max(floors),
            }
