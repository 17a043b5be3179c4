"""Stages that estimate sizes: of curvature, of rounding, and of the effect of a move. All follow a change of units."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from caspar.graph import derive, walk
from caspar.graph.node import ONE, ZERO, Node, const, make, select, total
from caspar.terms.chain import Derivatives
from caspar.terms.stage import Rule, Source, Stage, runtime_size, stages

#: Past this argument, an exponential's tail has all but lost its slope.
TAIL = 12.0


def curvature_and_magnitude(derivatives: Derivatives, cost: Stage) -> tuple[Stage, Stage]:
    """The size of each entry on the Hessian's diagonal, and that of the numbers whose rounding the cost inherits.

    This is Becker and LeCun's reverse sweep, which drops the cross terms between a template's reads. Where paths
    cancel, as in Gaussian elimination, the diagonal can be too high by any factor.
    """
    moving = [stage for stage in stages([cost]) if derivatives.moves(stage)]
    first, second = ({x: Stage(x.size) for x in (derivatives.step, *moving)} for _ in range(2))
    magnitude = Stage(runtime_size(1))
    for stage in reversed(moving):
        for rule in reversed(stage.rules):
            sent: dict[Stage, list[tuple[Node, Node]]] = {}
            for index, read, slope in derivatives.entries(rule):
                weight, bend = (ONE, ZERO) if stage is cost else (first[stage].read(index), second[stage].read(index))
                own = make("gate", derive.forward([slope], {read: ONE})[0], weight)
                sent.setdefault(first[read.value], []).append((read.args[0], make("gate", slope, weight)))
                sent.setdefault(second[read.value], []).append((read.args[0], abs(own) + make("gate", slope**2, bend)))
            for to, entries in sent.items():
                recurs = to in (first[stage], second[stage])
                back = Rule.of(rule.loops, entries, rule.apart if recurs else ())
                to.rules += [replace(back, direction=-rule.direction if recurs else 0)] if back.values else []
            weights = [ONE if stage is cost else abs(first[stage].read(index)) for index in rule.indices]
            sizes = total(make("gate", size, w) for size, w in zip(_uncancelled(rule.values), weights))
            magnitude.rules.append(Rule(rule.loops, (const(0),), (sizes * ONE,)))
    return second[derivatives.step], magnitude


def _uncancelled(roots: tuple[Node, ...]) -> list[Node]:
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
        depths = [depth for x in walk.nodes(rule.values) if (depth := depth_in_tail(x)) is not None]
        rules += [Rule(rule.loops, (const(0),), (select(d > TAIL, make("log", d), 0.0),)) for d in depths]
    return Stage(runtime_size(1), rules)


def depth_in_tail(x: Node) -> Node | None:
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
    return None


def variance(derivatives: Derivatives, target: Stage, of_step: Callable[[Node], Node]) -> Stage:
    """Σⱼ Jᵢⱼ² · of_step(j) for each entry i, as if the paths through the stages were independent."""
    found: dict[Source, Stage] = {x: Stage(x.size) for x in stages([target]) if derivatives.moves(x) or x is target}
    for stage, spread in found.items():
        assert isinstance(stage, Stage)
        for rule in stage.rules:
            entries = [
                (index, make("gate", slope**2, (found[x.value].read if x.value in found else of_step)(x.args[0])))
                for index, x, slope in derivatives.entries(rule)
            ]
            if entries:
                spread.rules.append(replace(Rule.of(rule.loops, entries, rule.apart), direction=rule.direction))
    return found[target]
