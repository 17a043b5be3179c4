"""Whether forming and factorising the reduced matrix pays, counted in products of conjugate gradients.

The number of products that a step takes comes from a model: the rows are springs between their blocks. Conjugate
gradients need about 1/√λ steps on that, where λ is the spectral gap of its Laplacian. It falls as 1/n² along a chain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from caspar.execution.data import Data
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop
from caspar.linalg.sparse.graph import Graph, hashes
from caspar.linalg.sparse.indices import changes

#: In multiplications: what a product costs for each entry of J, and what a pair of blocks costs beside its own.
ENTRY_COST, PAIR_COST = 8, 40
#: The same for a product of two entries in `ldlt`. With fewer of those, it is quick enough, and quicker to compile.
SCALAR_COST, MANY_PRODUCTS = 200, 2_000_000
#: Storing J and measuring the residual take so many products.
OVERHEAD = 3
#: A step takes this many products over √λ, as measured on bundle adjustments.
PRODUCTS = 12
#: The factor must be so many times quicker, as it also takes set-up and memory. A GPU is far better at products.
MARGIN, GPU_MARGIN = 4, 40
#: With fewer kept blocks of one kind there is no chain.
FEW_BLOCKS = 16
#: Before conjugate gradients have proved slow, the reduced matrix may take so many bytes.
BYTES_ON_TRUST = 2**31
#: The gap is estimated from about so many rows for each block, in at most so many steps.
SAMPLED_ROWS, LANCZOS_STEPS = 100, 200


class Kind(NamedTuple):
    """A family of blocks."""

    blocks: int
    dof: int


class Rows(NamedTuple):
    """A term: for each of its slots, the number of the kind and the index of the block."""

    loops: Sequence[Loop]
    residuals: int
    slots: Sequence[tuple[int, Node]]


class Shape(NamedTuple):
    """The eliminated kind comes last."""

    kinds: Sequence[Kind]
    terms: Sequence[Rows]


@dataclass
class ReducedCost:
    shape: Shape
    data: Data

    def __post_init__(self) -> None:
        *self._kept, self._eliminated = self.shape.kinds

    def pays(self, on_gpu: bool) -> bool:
        """Judged before any solve. The tests come in the order of their cost; the first two read no index."""
        margin = GPU_MARGIN if on_gpu else MARGIN
        return (
            max(kind.blocks for kind in self._kept) >= FEW_BLOCKS
            and self._stored_bytes <= BYTES_ON_TRUST
            and self._takes_more(margin * (OVERHEAD + self._row_cost / self.product))
            and self._takes_more(margin * self._assembly)
            and self._takes_more(margin * self.products)
            and self.bytes <= 2 * BYTES_ON_TRUST
        )

    def beats_ldlt(self) -> bool:
        """That stores and sorts the product of every two entries in a row of J, but may eliminate in a better order."""
        widths = (sum(self.shape.kinds[k].dof for k, _ in term.slots) for term in self.shape.terms)
        count = sum(self.data.rows(x.loops) * x.residuals * width**2 // 2 for x, width in zip(self.shape.terms, widths))
        worthwhile = count >= MANY_PRODUCTS and self._stored_bytes <= BYTES_ON_TRUST
        return worthwhile and self.is_within(SCALAR_COST * count / self.product / MARGIN)

    def is_within(self, products: float) -> bool:
        return self._assembly <= products and self.products <= products

    @cached_property
    def product(self) -> float:
        """The multiplications that one is worth."""
        return ENTRY_COST * max(self._entries(range(len(self.shape.kinds))), 1)

    @property
    def products(self) -> float:
        """The cost of a step with the factor."""
        return self._assembly + self._fronts.costs.sum() / self.product

    @property
    def bytes(self) -> float:
        """For J and Z, the list of pairs, and the reduced matrix with its tables, fronts and factor."""
        return self._stored_bytes + 12 * self._pairs[0] + 40.0 * self._fronts.entries.sum()

    # What follows from sizes.

    def _entries(self, kinds: Sequence[int], height: int | None = None) -> int:
        """Of J, in the columns of some kinds; or of such blocks of another height."""
        dofs = (sum(self.shape.kinds[k].dof for k, _ in term.slots if k in kinds) for term in self.shape.terms)
        return sum(self.data.rows(x.loops) * (height or x.residuals) * dof for x, dof in zip(self.shape.terms, dofs))

    @property
    def _stored_bytes(self) -> float:
        return 8 * (self.product / ENTRY_COST + self._entries(range(len(self._kept)), self._eliminated.dof))

    @cached_property
    def _row_cost(self) -> float:
        """Of the products of two blocks within a row."""
        cost = 0
        for term in self.shape.terms:
            dofs = [self.shape.kinds[k].dof for k, _ in term.slots]
            each = sum(PAIR_COST + term.residuals * a * b for a, b in combinations_with_replacement(dofs, 2))
            cost += self.data.rows(term.loops) * each
        return cost

    # What follows from the indices.

    @cached_property
    def _links(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each kept kind, the joint and the block of all its slots' rows. A joint is an eliminated block, or else a
        row that has none."""
        none = np.zeros(0, np.int64)
        links, joints = [[(none, none)] for _ in self._kept], self._eliminated.blocks
        for term in (term for term in self.shape.terms if len(term.slots) > 1):
            rows, (kinds, indices) = np.arange(self.data.rows(term.loops)), zip(*term.slots)
            blocks = self.data.at_rows(indices, term.loops, rows)
            if len(self._kept) in kinds:
                joint = blocks[kinds.index(len(self._kept))]
            else:
                joint, joints = joints + rows, joints + len(rows)
            for kind, block in zip(kinds, blocks):
                if kind < len(self._kept):
                    links[kind].append((joint, block))
        return [(np.concatenate([x for x, _ in own]), np.concatenate([x for _, x in own])) for own in links]

    @cached_property
    def _dofs(self) -> np.ndarray:
        """Of the kept blocks, kind after kind."""
        return np.repeat([kind.dof for kind in self._kept], [kind.blocks for kind in self._kept])

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each joint with each of those blocks that it meets, once."""
        count, starts = len(self._dofs), np.cumsum([0, *(kind.blocks for kind in self._kept)])
        keys = np.sort(np.concatenate([joint * count + start + x for start, (joint, x) in zip(starts, self._links)]))
        return np.divmod(keys[changes(keys)], count)

    @cached_property
    def _pairs(self) -> tuple[float, float]:
        """How many pairs of blocks ZᵀZ has, and its multiplications."""
        joints, dofs = self._edges[0], self._dofs[self._edges[1]]
        blocks, width = np.bincount(joints).astype(float), np.bincount(joints, dofs)
        return (blocks * (blocks + 1)).sum() / 2, self._eliminated.dof * ((width**2).sum() + dofs @ dofs) / 2

    @property
    def _assembly(self) -> float:
        pairs, multiplications = self._pairs
        return OVERHEAD + (self._row_cost + PAIR_COST * pairs + multiplications) / self.product

    @cached_property
    def _fronts(self) -> Any:
        from scipy.sparse import csr_array  # most problems never come this far

        from caspar.linalg.sparse.fronts import find_fronts
        from caspar.linalg.sparse.minimum_degree import minimum_degree
        from caspar.linalg.sparse.ordering import ordered

        (joints, ends), blocks = self._edges, np.arange(len(self._dofs))
        incidence = csr_array((np.ones(len(ends), bool), (joints, ends)), (joints.max(initial=0) + 1, len(blocks)))
        a, b = (incidence.T @ incidence).nonzero()
        graph = Graph.of(a, b, blocks)._replace(weights=self._dofs)
        return find_fronts(graph, blocks, ordered(graph, minimum_degree))

    def _takes_more(self, products: float) -> bool:
        """Whether conjugate gradients need more for a step. A block that all rows share would hide a chain, so only the
        kind with the most blocks is looked at."""
        kind = max(self._kept, key=lambda kind: kind.blocks)
        if products > sum(kind.blocks * kind.dof for kind in self._kept):
            return False
        joints, blocks = self._links[self._kept.index(kind)]
        if (thinning := len(joints) // (SAMPLED_ROWS * kind.blocks)) > 1:
            sampled = (hashes(0, joints.max() + 1) % thinning == 0)[joints]
            joints, blocks = np.unique(joints[sampled], return_inverse=True)[1], blocks[sampled]
        steps = min(math.ceil(products / MARGIN), LANCZOS_STEPS)
        return spectral_gap(joints, blocks, steps) < (PRODUCTS / products) ** 2


def spectral_gap(joints: np.ndarray, blocks: np.ndarray, steps: int) -> float:
    """An upper bound, by Lanczos's method, on the second eigenvalue of the Laplacian of springs between joints and
    blocks. The joints are eliminated, and the rest is scaled by the blocks' degrees."""
    if not len(blocks):
        return 1.0
    degree, share = np.bincount(blocks), 1 / np.maximum(np.bincount(joints), 1)
    unit, rigid = (degree > 0) / np.sqrt(np.maximum(degree, 1)), np.sqrt(degree / len(blocks))
    # Blocks are often numbered along their chain. A ramp then starts near the slowest mode, and else does no harm.
    x = rigid * (np.linspace(-1, 1, len(degree)) + 0.1 * hashes(0, len(degree)) / 2.0**63)
    before, diagonal, beside = 0 * x, list[float](), list[float]()
    while len(diagonal) < steps and (norm := np.linalg.norm(x := x - rigid * (rigid @ x))) > 1e-8:
        x = x / norm
        image = x - unit * np.bincount(blocks, (share * np.bincount(joints, (unit * x)[blocks]))[joints])
        diagonal.append(x @ image)
        beside.append(float(norm))
        x, before = image - diagonal[-1] * x - norm * before, x
    return float(np.linalg.eigvalsh(np.diag(diagonal) + np.diag(beside[1:], -1))[0]) if diagonal else 1.0
