"""Whether a sparse factorisation is affordable, judged from its graph before any code is made."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations

import numpy as np

from caspar.compiler.structure.blocks import Blocks, BlockTerm
from caspar.compiler.structure.squares import LeastSquares, rows_of
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, Node, const
from caspar.ir.stages import reads
from caspar.linalg.dense import estimate
from caspar.linalg.sparse.fronts import find_fronts
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.minimum_degree import minimum_degree
from caspar.linalg.sparse.ordering import is_thin, ordered
from caspar.linalg.sparse.products import Chain, Gram
from caspar.solvers.least_squares.systems.joins import joins_of
from caspar.solvers.least_squares.systems.stored_rows import Levels

#: A factorisation may cost this many multiplications, and this many more for each unknown.
BUDGET, BUDGET_EACH = 1e9, 2000
#: Outliers fill the factor, yet leave a chain as hard as ever for conjugate gradients. They get so many budgets.
OUTLIERS = 20
#: With more blocks than this, a graph that has as many edges as a grid is not worth analysing, unless it is thin.
MANY_BLOCKS, MESH_EDGES, THIN = 100_000, 1.9, 256
#: Where the indices are not known yet, up to this many unknowns are assumed to be affordable.
ON_TRUST = 20_000
#: Each stage's own Jacobian may have so many entries, and their chain twice as many; and JᵀJ so many products.
MOST_ENTRIES, MOST_PRODUCTS = 5_000_000, 100_000_000
#: Its factor may take so many multiplications, as one of a graph whose levels are this wide would.
MOST_WORK, WIDEST_LEVEL = 1e11, 4000


def affordable(families: Sequence[Blocks], terms: Sequence[BlockTerm], graduated: bool = False) -> bool:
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
    if graph.size > MANY_BLOCKS and _is_wide_mesh(graph, THIN):
        return False
    return bool(_factor_work(graph) <= BUDGET * (OUTLIERS if graduated else 1) + BUDGET_EACH * weights.sum())


def stored_work(problem: LeastSquares, most: float) -> tuple[int, float] | None:
    """For rows that form no blocks: the products in JᵀJ, at `most` so many, and the multiplications in its factor."""
    residuals, most = problem.residual_stage(), min(most, MOST_PRODUCTS)
    if problem.moves_by_stages or not (joins := joins_of(residuals.rules)):
        return None
    stages, columns = [*joins.chained, residuals], [*problem.unknown, *joins.sums]
    moving = {*columns, *stages}

    def read_by(values: Sequence[Node]) -> list[dict[Node, Node]]:
        return [{x: ONE for x in reads([value]) if x.value in moving} for value in values]

    for stage in stages:  # its rows have at least the products of so many of equal width
        entries = sum(rows_of(rule.loops) * sum(map(len, read_by(rule.values))) for rule in stage.rules)
        if entries > MOST_ENTRIES or entries * (entries / max(estimate(stage.size), 1) - 1) > 2 * most:
            return None
    *starts, size = accumulate((x.size for x in columns), initial=const(0))
    levels, data = Levels(stages, dict(zip(columns, starts)), size, read_by), Data({})
    try:
        listed, chain = levels.listed(data), Chain(data.size(size), 2 * MOST_ENTRIES)
        if _spreads(listed, chain.size):
            return None
        for count, coordinates in listed:
            chain.extend(count, *coordinates)
        gram = Gram(chain.size, *chain.latest(), int(most))
    except ModelError:  # there are too many, or parameters hold the indices
        return None
    graph = Graph.of(*gram.pattern, np.arange(chain.size))
    if _is_wide_mesh(graph, WIDEST_LEVEL):
        return None
    work = _factor_work(graph.merged(graph.supervariables()))
    return (len(gram.targets), work) if work <= MOST_WORK else None


def _spreads(listed: Sequence[tuple[int, np.ndarray]], columns: int) -> bool:
    """A quicker test, on the graph that joins each entry of a stage to what it reads."""
    *starts, size = accumulate((count for count, _ in listed), initial=columns)
    a, b = np.hstack([(start + rows, others) for start, (_, (rows, others, _)) in zip(starts, listed)])
    return _is_wide_mesh(Graph.of(a, b, np.arange(size)), WIDEST_LEVEL * size // max(columns, 1))


def _is_wide_mesh(graph: Graph, widest: int) -> bool:
    return graph.edges > MESH_EDGES * graph.size and not is_thin(graph, widest)


def _factor_work(graph: Graph) -> float:
    return float(find_fronts(graph, np.arange(graph.size), ordered(graph, minimum_degree)).costs.sum())
