"""Stages that estimate sizes: of curvature, of rounding, and of the effect of a move. All follow a change of units."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from caspar.compiler.autodiff.inverses import curvature_of_factor, through_inverse
from caspar.compiler.autodiff.stages import Derivatives, transposed
from caspar.ir.factorisations import Job
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.node import ONE, OPS, ZERO, Node, const, make, select, sqrt, total
from caspar.ir.stages import Loop, Rule, Source, Stage, reads, runtime_size, stages

#: Past this argument, an exponential's tail has all but lost its slope.
TAIL = 12.0


def curvature_and_magnitude(derivatives: Derivatives, cost: Stage) -> tuple[Stage, Stage]:
    """The size of each entry on the Hessian's diagonal, and that of the numbers whose rounding the cost inherits.

    This is Becker and LeCun's reverse sweep, which drops the cross terms between a template's reads. Where paths
    cancel, as in Gaussian elimination, the diagonal can be too high by any factor. The cross terms of a quadratic form
    x·(K x) are kept, as they are all the curvature that it has.
    """
    active = [stage for stage in stages([cost]) if derivatives.is_active(stage)]
    first, second = ({x: Stage(x.size) for x in (derivatives.step, *active)} for _ in range(2))
    first |= {x: x.derivative(adjoint=True) for x in active if x.operation}
    magnitude = Stage(runtime_size(1))
    # For a stage s and a shift: the cost's second derivative by each s[k] and the unknown k + shift.
    mixed: dict[Stage, dict[Node, Stage]] = {x: {} for x in active}
    for stage in reversed(active):
        if stage.operation and not first[stage].rules:
            continue
        if stage.operation:  # from here on, the derivatives are by the entries of the right-hand side
            second[stage] = through_inverse(stage, second[stage], adjoint=True)
            mixed[stage] = {shift: _size_through(stage, cross.read) for shift, cross in mixed[stage].items()}
            if stage.operation.job is Job.FACTOR:
                second[stage].add(curvature_of_factor(stage, first[stage]))
        for rule in reversed(stage.rules):
            rule = rule.with_roots(walk.transform(rule.roots, _to_second_order))
            in_matrix = _curvature_of_solve(stage, rule)
            sent: dict[Stage, list[tuple[Node, Node]]] = {}
            partials = list(derivatives.entries(rule))
            for index, factor, shift, second_order in _paired(rule, partials, derivatives.step):
                weight = ONE if stage is cost else first[stage].read(index)
                to = mixed[factor.value].setdefault(shift, Stage(factor.value.size))
                sent.setdefault(to, []).append((factor.args[0], make("gate", second_order, weight)))
            for index, read, partial in partials:
                weight = ONE if stage is cost else first[stage].read(index)
                second_order = ZERO if stage is cost else second[stage].read(index)
                own = make("gate", derive.forward([partial], {read: ONE})[0], weight)
                sent.setdefault(first[read.value], []).append((read.args[0], make("gate", partial, weight)))
                if stage.operation and read.value is stage:
                    continue
                curvature = abs(own) + make("gate", partial**2, second_order) + in_matrix(index, partial, weight)
                for shift, cross in mixed[stage].items() if read.value is derivatives.step else ():
                    both = 2 * abs(make("gate", partial, cross.read(index)))
                    curvature += select(read.args[0].eq(index + shift), both, 0.0)
                sent.setdefault(second[read.value], []).append((read.args[0], curvature))
            for to, entries in sent.items():
                to.add(transposed(rule, entries, recurs=to in (first[stage], second[stage])))
            if rule.direction and stage.operation and stage.operation.job is not Job.SOLVE:
                continue  # a factorisation is backward stable: it rounds as its matrix's own rule does
            weights = [ONE if stage is cost else abs(first[stage].read(index)) for index in rule.indices]
            sizes = total(make("gate", size, w) for size, w in zip(uncancelled(rule.values), weights))
            magnitude.rules.append(Rule(rule.loops, (const(0),), (sizes * ONE,)))
    return second[derivatives.step], magnitude


def _to_second_order(x: Node) -> Node:
    if x.op != "integral":
        return x
    slope, entry, curvature = x.args
    return make("freeze", slope) * entry + make("freeze", curvature) * make("drift", entry) ** 2 / 2


def _size_through(stage: Stage, entry: Callable[[Node], Node]) -> Stage:
    """How large some entries are once they have passed through the adjoint solve of an implicit stage."""

    def mapped(value: Callable[[Node], Node]) -> Stage:
        loop = Loop.over(stage.size)
        return Stage(stage.size, [Rule((loop,), (loop.index,), (value(loop.index),), (loop,))], tiled=True)

    squares = through_inverse(stage, mapped(lambda k: entry(k) ** 2), adjoint=True)
    return mapped(lambda k: sqrt(squares.read(k)))


def _curvature_of_solve(stage: Stage, rule: Rule) -> Callable[[Node, Node, Node], Node]:
    """For the term A·X of a solve: the second derivative by Aᵢₖ is 2·λᵢ·(A⁻¹)ₖᵢ·Xₖ, where λ is the rule's weight."""
    own = [read for read in reads(rule.values) if read.value is stage]
    if not stage.operation or len(own) != 1:
        return lambda index, partial, weight: ZERO
    inverse = _size_through(stage, lambda k: ONE)

    def curvature(index: Node, partial: Node, weight: Node) -> Node:
        (slope,) = derive.forward([partial], {own[0]: ONE})
        return make("gate", 2 * abs(slope) * abs(partial), abs(weight) * inverse.read(index))

    return curvature


def _paired(
    rule: Rule, partials: list[tuple[Node, Node, Node]], step: Source
) -> Iterator[tuple[Node, Node, Node, Node]]:
    """Where a rule multiplies a stage by the unknowns, entry for entry: the rule's index, the stage's read, how far
    the unknown's position is from the read's, and the mixed second derivative.
    """
    direct = [entry for entry in partials if entry[1].value is step]
    staged = list(dict.fromkeys(read for _, read, _ in partials if read.value is not step))
    if rule.direction or not direct or not staged:
        return
    found: dict[Stage, list[tuple[Node, Node, Node, Node]]] = {}
    for (index, read, _), row in zip(direct, derive.partials([partial for _, _, partial in direct], staged)):
        for factor, second_order in row.items():
            found.setdefault(factor.value, []).append((index, factor, read.args[0] - factor.args[0], second_order))
    for pairs in found.values():
        shifts = {shift for _, _, shift, _ in pairs}
        if len(shifts) == 1 and {loop.index for loop in rule.loops}.isdisjoint(walk.nodes([*shifts])):
            yield from pairs


def uncancelled(roots: tuple[Node, ...]) -> list[Node]:
    """How large each value would be if no sum in it cancelled, to first order."""
    size: dict[Node, Node] = {}
    for x in walk.nodes(roots):
        match x.op, x.args:
            case (("add" | "sub"), (a, b)):
                size[x] = size[a] + size[b]
            case "mul", (a, b):
                size[x] = make("maximum", size[a] * abs(b), abs(a) * size[b])
            case "gate", (a, weight):
                size[x] = make("gate", size[a], abs(weight))
            case "square", (a,):
                size[x] = size[a] * abs(a)
            case "div", (a, b):
                size[x] = size[a] / abs(b)
            case (("neg" | "abs" | "opaque"), (a,)):
                size[x] = size[a]
            case "select", (condition, a, b):
                size[x] = make("select", condition, size[a], size[b])
            case _:
                size[x] = abs(x)
    return [size[root] for root in roots]


def tails(model: Stage) -> Stage:
    """Σ log |a| over the arguments a that are far out on a function's flat tail.

    Such an argument has no units, so this gives an unknown a length even where its slopes have underflowed.
    """
    rules = []
    for rule in (rule for stage in stages([model]) for rule in stage.rules):
        depths = [depth for x in walk.nodes(rule.values) if (depth := _depth_in_tail(x)) is not None]
        rules += [Rule(rule.loops, (const(0),), (select(d > TAIL, make("log", d), 0.0),)) for d in depths]
    return Stage(runtime_size(1), rules)


def _depth_in_tail(x: Node) -> Node | None:
    """The d for which an operation's slope, or that of its reciprocal, decays as exp(-d)."""
    match x.op, x.args:
        case (("exp" | "expm1" | "logistic" | "cosh"), (a,)):
            return abs(a)
        case "tanh", (a,):
            return 2 * abs(a)
        case "erf", (a,):
            return a * a
        case "logaddexp", (a, b):
            return abs(a - b)
    return op.depth(*x.args) if (op := OPS.get(x.op)) and op.depth else None


def variance(derivatives: Derivatives, target: Stage, of_step: Callable[[Node], Node]) -> Stage:
    """Σⱼ Jᵢⱼ² · of_step(j) for each entry i, as if the paths through the stages were independent."""
    found = {x: Stage(x.size) for x in stages([target]) if derivatives.is_active(x) or x is target}
    for stage, spread in found.items():
        for rule in stage.rules:
            entries = [
                (index, make("gate", partial**2, (found[x.value].read if x.value in found else of_step)(x.args[0])))
                for index, x, partial in derivatives.entries(rule)
                if not (stage.operation and x.value is stage)
            ]
            spread.add(Rule.of(rule.loops, entries, rule.apart, 0 if stage.operation else rule.direction))
        if stage.operation:
            found[stage] = through_inverse(stage, spread, adjoint=False)
    return found[target]
