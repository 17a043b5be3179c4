"""Whether a sparse factorisation is affordable, judged from the graph of blocks before any code is made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, combinations

import numpy as np

from caspar.compiler.structure.blocks import Blocks, BlockTerm
from caspar.compiler.structure.squares import rows_of
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.ir.scalar import walk
from caspar.linalg.sparse.fronts import find_fronts
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.minimum_degree import minimum_degree
from caspar.linalg.sparse.ordering import is_thin, ordered

#: A factorisation may cost this many multiplications, and this many more for each unknown.
BUDGET, BUDGET_EACH = 1e9, 2000
#: Outliers fill the factor, yet leave a chain as hard as ever for conjugate gradients. They get so many budgets.
OUTLIERS = 20
#: With more blocks than this, a graph that has as many edges as a grid is not worth analysing, unless it is thin.
MANY_BLOCKS, MESH_EDGES, THIN = 100_000, 1.9, 256
#: Where the indices are not known yet, up to this many unknowns are assumed to be affordable.
ON_TRUST = 20_000
#: The rows may join so many pairs of blocks.
MOST_PAIRS = 50_000_000


def affordable(families: Sequence[Blocks], terms: Sequence[BlockTerm], graduated: bool = False) -> bool:
    if sum(rows_of(term.loops) * math.comb(len(term.slots), 2) for term in terms) > MOST_PAIRS:
        return False
    weights = np.repeat([family.dof for family in families], [family.blocks for family in families])
    starts = dict(zip(families, accumulate((family.blocks for family in families), initial=0)))
    data, pairs = Data({}), [(weights[:0], weights[:0])]
    try:
        for term in (term for term in terms if len(term.slots) > 1):
            indices = walk.expand([starts[slot.family] + slot.index for slot in term.slots])
            pairs += combinations(data.at_rows(indices, term.loops, np.arange(data.rows(term.loops))), 2)
    except ModelError:
        return bool(weights.sum() <= ON_TRUST)
    a, b = map(np.concatenate, zip(*pairs))
    graph = Graph.of(a, b, np.arange(len(weights)))._replace(weights=weights)
    if graph.size > MANY_BLOCKS and graph.edges > MESH_EDGES * graph.size and not is_thin(graph, THIN):
        return False
    fronts = find_fronts(graph, np.arange(graph.size), ordered(graph, minimum_degree))
    return bool(fronts.costs.sum() <= BUDGET * (OUTLIERS if graduated else 1) + BUDGET_EACH * weights.sum())
