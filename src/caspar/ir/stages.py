"""A lowered model: stages joined by buffers. Each stage is a sum of rules, and a rule is a template over rows.

    stage[index(row)] += value(row)        for each row of the rule's loops

Elementwise work, reductions, matrix products, scatters and running sums all take this one form, and so do their
derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from caspar.errors import ModelError
from caspar.ir.factorisations import Job, MatrixOperation
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import counter, flatten, product
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import F64, INT, ZERO, Node, Scalar, Type, intern, is_number, leaf, node_of

MAX_ROWS, MAX_OPERATIONS = 2**31 - 1, 5_000_000
Size = int | Node  # a node stands for a row count that a parameter sets at run time


class Stored(Protocol):
    """One of a model's arrays. Nothing more of a model is known from here down."""

    name: str
    #: Whether each call may give it another value, as to a symbol or a parameter.
    per_call: ClassVar[bool]

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def integer(self) -> bool: ...


def members_of(array: Any) -> tuple[Any, ...]:
    """The arrays that are the rows of a bundle; or else the array itself."""
    return getattr(array, "members", (array,))


@dataclass(eq=False)
class Source:
    """Numbers that a template can read by position."""

    size: Node

    @property
    def type(self) -> Type:
        return F64

    def read(self, index: Scalar) -> Node:
        return intern("read", (node_of(index),), self.type, self)


@dataclass(eq=False)
class Input(Source):
    """The entries of one of the model's arrays."""

    array: Stored

    @property
    def type(self) -> Type:
        return INT if self.array.integer else F64


class Zeros(Source):
    """A step of zero. Its reads stay in the templates for as long as derivatives are taken by it."""


def runtime_size(size: Size) -> Node:
    """A size as a run-time argument, so that generated code does not depend on it."""
    return leaf(INT, size, "size") if isinstance(size, int) else size


def is_single(size: Node) -> bool:
    """Whether a size is one, whatever the parameters."""
    return isinstance(size.value, int) and size.value == 1


@dataclass(frozen=True, eq=False)
class Loop:
    index: Node
    count: Node

    @classmethod
    def over(cls, size: Size) -> Loop:
        if isinstance(size, int) and size > MAX_ROWS:
            raise ModelError(f"A term may have at most {MAX_ROWS:,} rows; this one has {size:,}")
        return cls(counter(size if isinstance(size, int) else None), runtime_size(size))


def row_count(loops: Iterable[Loop]) -> Node:
    return product(loop.count for loop in loops)


def row_number(loops: Sequence[Loop]) -> Node:
    """Of the current row, in row-major order."""
    return flatten([loop.index for loop in loops], [loop.count for loop in loops])


@dataclass(frozen=True, eq=False)
class Rule:
    loops: tuple[Loop, ...]
    indices: tuple[Node, ...]
    values: tuple[Node, ...]
    #: Rows that differ in one of these loops never add to the same entry, so they can run side by side.
    #: If all loops are apart, there may also be entries to which every row adds.
    apart: tuple[Loop, ...] = ()
    #: A recurrence reads its own stage: its other loops run in order (1) or in reverse (-1). The first of them counts
    #: the steps, and a row needs only what earlier steps wrote.
    direction: int = 0

    @classmethod
    def of(
        cls, loops: Sequence[Loop], entries: Iterable[tuple[Node, Node]], apart: Sequence[Loop] = (), direction: int = 0
    ) -> Rule:
        """From (index, value) pairs. Values for one index are added up in the template."""
        sums: dict[Node, Node] = {}
        for index, value in entries:
            if not is_number(value, 0):
                sums[index] = sums[index] + value if index in sums else value
        return cls(tuple(loops), tuple(sums), tuple(sums.values()), tuple(apart), direction)

    @property
    def roots(self) -> list[Node]:
        return [*self.indices, *self.values]

    def with_roots(self, roots: Sequence[Node]) -> Rule:
        return replace(self, indices=tuple(roots[: len(self.indices)]), values=tuple(roots[len(self.indices) :]))


@dataclass(eq=False)
class Stage(Source):
    """A buffer that starts at zero and receives its rules in order. With `maximum` it starts at -∞.

    A stage with an `operation` is implicit: its entries are those at which its rules add up to zero. The rules that
    read it have a `direction`. `finish` leaves the other terms, and the operation finds the entries from them.
    """

    rules: list[Rule] = field(default_factory=list)
    combine: str = "add"
    #: Each entry is written exactly once, so nothing needs clearing.
    tiled: bool = False
    #: Whether the entries are choices, such as an order of rows, which have no derivative.
    discrete: bool = False
    operation: MatrixOperation | None = None
    #: A read of the source that the operation works with: the matrices to factorise, or their factors.
    operand: Node | None = None

    @property
    def roots(self) -> list[Node]:
        """All that the entries depend on."""
        return [x for rule in self.rules for x in rule.roots] + ([] if self.operand is None else [self.operand])

    @property
    def recipe(self) -> Any:
        """What gives the entries, besides the rules and the operand."""
        return self.operation

    def derivative(self, size: Node | None = None, adjoint: bool = False) -> Stage:
        """A stage with no rules yet, for the tangent or the adjoint. A Jacobian has a `size` of its own."""
        operation = self.operation and self.operation.derivative(adjoint)
        return Stage(self.size if size is None else size, operation=operation, operand=self.operand)

    def transform(self, change: Callable[[Sequence[Node]], Sequence[Node]]) -> None:
        """Pass the roots of each rule through `change`, and the operand too."""
        self.rules = [rule.with_roots(change(rule.roots)) for rule in self.rules]
        if self.operand is not None:
            (self.operand,) = change([self.operand])

    def add(self, *rules: Rule) -> None:
        """Those that add anything."""
        self.rules += [rule for rule in rules if rule.values]

    @property
    def smooth(self) -> bool:
        """A maximum has no derivative of its own either: see `reductions.greatest`."""
        return self.combine == "add" and not self.discrete


@dataclass(eq=False)
class Precomputed(Source):
    """A stage that depends on no unknown, so that set-up evaluates it once."""

    stage: Stage


def reads(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk.nodes(roots) if node.op == "read"]


def sources(roots: Iterable[Node]) -> list[Source]:
    return list(dict.fromkeys(read.value for read in reads(roots)))


def upstream(targets: Iterable[Source]) -> list[Source]:
    """The targets and all that they read, each after what it reads."""

    def read_by(source: Source) -> list[Source]:
        return sources(source.roots) if isinstance(source, Stage) else []

    return walk.postorder(targets, read_by)


def stages(targets: Iterable[Source]) -> list[Stage]:
    return [source for source in upstream(targets) if isinstance(source, Stage)]


def factorising(targets: Iterable[Source]) -> int:
    """Σ n³ over the matrices that are factorised by blocks on the way to the targets."""
    operations = [x.operation for x in stages(targets) if x.operation and x.operation.job is Job.FACTORISE]
    return sum(of.count * of.n**3 for of in {operation.of for operation in operations})


def reread(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """The roots with each read passed through `change`."""
    return walk.transform(roots, lambda node: change(node) if node.op == "read" else node)


def rewrite(
    targets: Sequence[Stage],
    change: Callable[[Node], Node],
    then: Callable[[Sequence[Node]], Sequence[Node]] = lambda roots: roots,
) -> list[Stage]:
    """Copies of the stages, in which `change` has replaced the reads of anything but a stage."""
    copies = {stage: replace(stage) for stage in stages(targets)}

    def redirect(read: Node) -> Node:
        return copies[read.value].read(read.args[0]) if read.value in copies else change(read)

    for copy in copies.values():
        copy.transform(lambda roots: then(reread(roots, redirect)))
    return [copies[target] for target in targets]


def at_zero(read: Node) -> Node:
    return ZERO if isinstance(read.value, Zeros) else read


def spelled_out(roots: Sequence[Node]) -> list[Node]:
    """The last step before a template is run: simplify, and expand composite operations."""
    roots = walk.expand(collect(roots))
    if len(walk.nodes(roots)) > MAX_OPERATIONS:
        raise ModelError(f"A template may have at most {MAX_OPERATIONS:,} operations. Write repeated parts with vmap")
    return roots


def without_zeros(targets: Sequence[Stage]) -> list[Stage]:
    """Finished stages, changed so that none reads a stage of zeros, such as a product with a step of zero."""
    zeros: set[Source] = set()
    for stage in stages(targets):
        if zeros and not zeros.isdisjoint(sources(x for rule in stage.rules for x in rule.roots)):
            stage.rules = [
                rule.with_roots(reread(rule.roots, lambda x: ZERO if x.value in zeros else x)) for rule in stage.rules
            ]
        if stage.combine == "add" and not stage.tiled:
            stage.rules = [rule for rule in stage.rules if not all(is_number(x, 0) for x in rule.values)]
        sums = stage.combine == "add" and (stage.operation.gated if stage.operation else not stage.recipe)
        if sums and all(is_number(x, 0) for rule in stage.rules for x in rule.values):
            zeros.add(stage)
    return list(targets)


def finish(targets: Sequence[Stage]) -> list[Stage]:
    """The stages as they are run: no more derivatives can be taken."""
    finished = rewrite(targets, at_zero, spelled_out)
    for stage in stages(finished):
        if stage.operation:
            stage.rules = _right_hand_side(stage) if stage.operation.is_linear else []
    dear = [x.recipe for x in stages(finished) if x.recipe and x.discrete]  # factorisations and iterations
    if len(set(dear)) < len(dear):
        _merge_copies(finished)
    return finished


def _merge_copies(targets: Sequence[Stage]) -> None:
    """Have all read the first of any equal stages, as a model is equal to its copy that has taken a step of zero."""
    first: dict[Any, Stage] = {}
    originals: dict[Source, Stage] = {}
    for stage in stages(targets):
        stage.transform(lambda roots: reread(roots, lambda x: originals.get(x.value, x.value).read(x.args[0])))
        rules = tuple((rule.loops, rule.indices, rule.values, rule.direction) for rule in stage.rules)
        key = type(stage), stage.size, rules, stage.combine, stage.recipe, stage.operand
        originals[stage] = first.setdefault(key, stage)


def _right_hand_side(stage: Stage) -> list[Rule]:
    """The rules of an implicit stage, without the terms that read it."""
    rules = [rule.with_roots(reread(rule.roots, lambda x: ZERO if x.value is stage else x)) for rule in stage.rules]
    rules = [Rule.of(rule.loops, zip(rule.indices, rule.values), rule.apart) for rule in rules]
    return [rule for rule in rules if rule.values]
