"""Dense matrices. Large ones go to the back end's library, if it has one; the rest take our own kernels."""

from __future__ import annotations

import math

import numpy as np

from caspar.ir.program.language import current
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import OPS, Node, Scalar, node_of

#: Assumed for a size that a parameter sets or that set-up finds.
ASSUMED = 2000
#: From so many multiplications on, a library repays its loading: on a CPU, and where a call costs a launch.
LARGE, LARGE_FOR_LAUNCH = 1_000_000, 8_000_000


def estimate(size: Node) -> int:
    """The value of a formula of sizes, as far as it is known while staging."""
    known: dict[Node, int] = {}
    for x in walk.nodes([size]):
        if x.op in ("const", "size") and isinstance(x.value, int | Node):
            known[x] = x.value if isinstance(x.value, int) else estimate(x.value)
        else:
            known[x] = int(walk.compute(x, [np.int64(known[arg]) for arg in x.args])) if x.op in OPS else ASSUMED
    return known[size]


def suits_library(*sizes: Scalar) -> bool:
    """Whether work on the product of these sizes goes to the library."""
    program, work = current(), math.prod(estimate(node_of(x)) for x in sizes)
    return program.blas and work >= (LARGE if program.cheap_calls else LARGE_FOR_LAUNCH)
