"""Terms whose rows each touch a few whole blocks of unknowns, with the work on single blocks hoisted out of the rows.

A row is linearised once, and the result is cut in two. What depends on one block alone (a camera's rotation matrix,
and the angular velocity that a step gives it) is computed once for each block and stored. Rows load those values, and
differentiate by those directions; the chain rule to the block's own step runs once for each block, too.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from caspar.compiler.structure.families import Family
from caspar.compiler.structure.squares import LeastSquares, Term, data_size
from caspar.compiler.structure.strips import ReadStrip, joined, strips_of
from caspar.execution.setup import Setup, unchecked
from caspar.execution.unknowns import Strip
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.like_terms import collect, share_divisors
from caspar.ir.scalar.node import INT, REAL, ZERO, Node, Type, cast, leaf
from caspar.ir.stages import Input, Loop, Precomputed, Source, at_zero, members_of, reads, reread

#: Past these, code that goes over each row once for each of its blocks is too long.
MOST_SLOTS, MOST_SLOTS_IN_ALL, MOST_RESIDUALS = 12, 48, 64
MOST_HOISTED = 48
CHEAP = ("add", "sub", "mul", "neg", "square", "select", "lt", "le", "eq")


class Blocks(Family):
    """A family, with what rows load from each block: `values` of its entries, and `directions`, linear in its step."""

    def __init__(self, strips: Sequence[ReadStrip]) -> None:
        super().__init__(list(dict.fromkeys(x.array for x in strips)), sum(x.width for x in strips), strips[0].rows)
        self.strips = [Strip(members_of(x.array), x.start, x.stop, x.width) for x in strips]
        self.values: list[Node] = []
        self.directions: list[Node] = []

    @cached_property
    def chain(self) -> list[list[Node]]:
        """The Jacobian of the directions by the step."""
        directions = derive.Linear(self.directions, self.step)
        rows = (directions.row(k) for k in range(len(self.directions)))
        return [[row.get(delta, ZERO) for delta in self.step] for row in rows]


@dataclass(eq=False)
class Slot:
    """The block that each row of a term reads. The dictionaries place leaves of the template in the family's lists."""

    term: BlockTerm
    family: Blocks
    index: Node
    values: dict[Node, int] = field(default_factory=dict)
    directions: dict[Node, int] = field(default_factory=dict)


class Place(NamedTuple):
    """A read of an unknown takes an entry of the block with some index."""

    read: Node
    family: Blocks
    block: Node
    entry: int


class BlockTerm:
    def __init__(self, term: Term, places: Callable[[Sequence[Node], Sequence[Loop]], Iterable[Place]]) -> None:
        self.loops, self.original, self.residual_count = term.loops, term.roots, len(term.roots) - 2
        slots: dict[tuple[Blocks, Node], Slot] = {}
        entries: dict[Slot, list[Node]] = {}
        leaves: dict[Node, Node] = {}
        roots = collect(reread(term.roots, at_zero))
        for read, family, index, entry in places(roots, term.loops):
            slot = slots.setdefault((family, index), Slot(self, family, index))
            leaves[read] = entries.setdefault(slot, [leaf() for _ in range(family.size)])[entry]
        self.slots, self._entries = list(slots.values()), entries
        roots = walk.substitute(roots, leaves)
        # Whatever else varies from row to row is data, which set-up evaluates into columns.
        counters = {loop.index for loop in term.loops}
        by_row = walk.dependents(walk.nodes(roots), counters.__contains__)
        unknowns = set(leaves.values())  # a look-up may follow the point
        by_row -= walk.dependents(walk.nodes(roots), lambda x: x in unknowns or _is_solvers(x))
        self.columns = walk.frontier(roots, lambda x: x in by_row and (x.op == "read" or x.type == INT))
        self.data = [leaf() for _ in self.columns]
        self._roots = walk.substitute(roots, {x: cast(y, x.type) for x, y in zip(self.columns, self.data)})
        self.columns = walk.expand(self.columns)

    def linearize(self, plain: Container[Blocks | None]) -> None:
        """Differentiate and hoist. Nothing is hoisted for the `plain` families, whose blocks have few rows each."""
        steps = {slot: [leaf() for _ in slot.family.step] for slot in self.slots}
        own = {slot: [*self._entries[slot], *steps[slot]] for slot in self.slots}
        seeds: dict[Node, Node] = {}
        for slot in self.slots:
            family = slot.family
            tangents = walk.substitute(family.tangents, dict(zip([*family.entries, *family.step], own[slot])))
            seeds |= dict(zip(self._entries[slot], tangents))
        roots = share_divisors(walk.expand([*self._roots, *derive.forward(self._roots[2:], seeds)]))
        for slot in self.slots:
            family = slot.family
            values, directions = self._entries[slot], steps[slot]
            if family not in plain:
                values, directions = _hoisted(roots, values, directions)
            shared = walk.substitute([*values, *directions], dict(zip(own[slot], [*family.entries, *family.step])))
            leaves = [leaf() for _ in shared]
            for k, (x, node) in enumerate(zip(leaves, shared)):
                known = family.values if k < len(values) else family.directions
                known += [] if node in known else [node]
                (slot.values if k < len(values) else slot.directions)[x] = known.index(node)
            roots = walk.substitute(roots, dict(zip([*values, *directions], leaves)))
        self.template = roots


def _is_solvers(x: Node) -> bool:
    """Whether a node reads what the solver writes as it goes, such as a multiplier."""
    return x.op == "read" and not isinstance(x.value, Input | Precomputed)


def _hoisted(roots: list[Node], entries: list[Node], step: list[Node]) -> tuple[list[Node], list[Node]]:
    """The values and directions at which to cut a template: the outermost that depend on this block alone."""
    order, own = walk.nodes(roots), {*entries, *step}
    others = walk.dependents(order, lambda x: (x.op == "leaf" and x not in own) or _is_solvers(x))
    mine = walk.dependents(order, own.__contains__) - others
    moving = walk.dependents(order, set(step).__contains__)

    def worth_storing(x: Node) -> bool:
        one_step_away = x.op in CHEAP and sum(arg in mine for arg in x.args) == 1
        return x in mine and x.type >= REAL and not one_step_away

    cut = walk.frontier(roots, worth_storing)
    values, directions = [x for x in cut if x not in moving], [x for x in cut if x in moving]
    saved = sum(1 if x.op in CHEAP else 10 for x in walk.nodes(cut) if x in mine and x.args)
    if not directions or len(cut) > MOST_HOISTED or saved <= 2 * max(len(cut) - len(own), 2):
        return entries, step
    return values, directions


class Structure(NamedTuple):
    families: list[Blocks]
    terms: list[BlockTerm]


def find_blocks(problem: LeastSquares) -> Structure | None:
    """The families and terms of a problem, if its rows are sparse and of few kinds.

    Arrays are cut into several families only where that leaves one to eliminate.
    """
    if any(len(term.residuals) > MOST_RESIDUALS for term in problem.terms) or len(problem.terms) > MOST_SLOTS_IN_ALL:
        return None
    if problem.staged or not problem.terms or (arrays := strips_of(problem, by_rows=False, cut=False)) is None:
        return None
    whole = _of_few_slots(_structure(problem, joined(arrays)))
    if (whole and eliminable(*whole)) or len(parts := strips_of(problem, by_rows=False, cut=True) or ()) == len(arrays):
        return whole
    cut = _of_few_slots(_structure(problem, joined(parts)))
    return cut if cut and eliminable(*cut) else whole


def _of_few_slots(structure: Structure) -> Structure | None:
    slots = [len(term.slots) for term in structure.terms]
    return structure if 0 < min(slots) <= max(slots) <= MOST_SLOTS and sum(slots) <= MOST_SLOTS_IN_ALL else None


def blocks_by_rows(problem: LeastSquares) -> Structure | None:
    """If each row reads whole blocks. Each symbol is a family, in which no block spans rows."""
    strips = None if problem.staged or not problem.terms else strips_of(problem, by_rows=True, cut=False)
    return None if strips is None else _structure(problem, [[strip] for strip in strips])


def _structure(problem: LeastSquares, groups: Sequence[Sequence[ReadStrip]]) -> Structure:
    families, homes = [*map(Blocks, groups)], dict[Source, list[tuple[ReadStrip, Blocks, int]]]()
    for family, strips in zip(families, groups):
        for strip, first in zip(strips, accumulate((x.width for x in strips), initial=0)):
            homes.setdefault(strip.source, []).append((strip, family, first))

    def places(roots: Sequence[Node], loops: Sequence[Loop]) -> Iterator[Place]:
        for read in (read for read in reads(roots) if read.value in homes):
            strip, family, first = next(home for home in homes[read.value] if home[0].holds(read, loops))
            index, entry = strip.place(read)
            yield Place(read, family, index, first + entry)

    def blocks(roots: list[Node]) -> frozenset[tuple[Blocks, Node]]:
        return frozenset((place.family, place.block) for place in places(roots, ()))

    # A lone row is cut where its squares read different blocks: priors on two points must not seem to join them.
    parts = (part for term in problem.terms for part in ([term] if term.loops else problem.split(term, blocks)))
    return Structure(families, [BlockTerm(part, places) for part in parts])


def eliminable(families: Sequence[Blocks], terms: Sequence[BlockTerm]) -> Blocks | None:
    """The family with the most blocks, if no row joins two of them: its part of JᵀJ is then block diagonal."""
    most = max(family.blocks for family in families)
    for family in sorted(families, key=lambda family: -family.dof):
        if family.blocks == most > 1 and all(sum(s.family is family for s in term.slots) < 2 for term in terms):
            return family
    return None


def instantiate(template: Sequence[Node], leaves: Mapping[Node, Node], type: Type, setup: Setup) -> list[Node]:
    """A template on loaded values, computed in the given precision. Reads of shared data become loads."""

    def load(node: Node) -> Node:
        loaded = leaves.get(node) if node.op != "read" else setup.load(node)
        return unchecked(node) if loaded is None else cast(loaded, type) if loaded.type >= REAL else loaded

    return walk.transform(template, load)


class LinearisedRow:
    """One row of a term in one precision, with its products with the Jacobian, which are in terms of directions."""

    def __init__(
        self, term: BlockTerm, values: Mapping[Slot, Sequence[Node]], data: Sequence[Node], type: Type, setup: Setup
    ) -> None:
        leaves = dict(zip(term.data, data))
        leaves |= {x: values[slot][place] for slot in term.slots for x, place in slot.values.items()}
        self._term, self._seeds = term, {x: leaf(type) for slot in term.slots for x in slot.directions}
        self._instantiate = partial(instantiate, leaves=leaves | self._seeds, type=type, setup=setup)
        self.cost, self.magnitude, *rest = self._instantiate(term.template)
        self.residuals, self._tangents = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        self._linear = derive.Linear(self._tangents, list(self._seeds.values()))

    def data_sizes(self) -> list[Node]:
        """For each residual, the size of its summands that no unknown affects."""
        residuals = self._term.template[2 : 2 + len(self.residuals)]
        unknowns = {x for slot in self._term.slots for x in slot.values}
        moves = walk.dependents(walk.nodes(residuals), unknowns.__contains__).__contains__
        return self._instantiate([data_size(r, moves) for r in residuals])

    def push(self, directions: Mapping[Slot, Sequence[Node]]) -> list[Node]:
        """J·v, for the slots that are given."""
        given = {self._seeds[x]: v[place] for slot, v in directions.items() for x, place in slot.directions.items()}
        return walk.substitute(self._tangents, dict.fromkeys(self._seeds.values(), ZERO) | given)

    def pull(self, slot: Slot, weights: Sequence[Node]) -> list[Node]:
        """One slot's part of Jᵀ·u."""
        return self._of(slot, dict(zip(self._linear.inputs, self._linear.transpose(weights))))

    def jacobian(self, slot: Slot) -> list[list[Node]]:
        return [self._of(slot, row) for row in self._rows]

    @cached_property
    def _rows(self) -> list[dict[Node, Node]]:
        return [self._linear.row(k) for k in range(len(self.residuals))]

    def _of(self, slot: Slot, by_seed: Mapping[Node, Node]) -> list[Node]:
        result = [ZERO] * len(slot.family.directions)
        for x, place in slot.directions.items():
            result[place] = result[place] + by_seed.get(self._seeds[x], ZERO)
        return result
