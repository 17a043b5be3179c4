"""Derivatives. Forward mode builds a graph that is linear in the seeds; reverse mode transposes that graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from caspar.ir.scalar.node import (
    ONE,
    OPS,
    REAL,
    TRUE,
    ZERO,
    Node,
    cast,
    has_tangent,
    is_number,
    leaf,
    make,
    remake,
    select,
)
from caspar.ir.scalar.overflow import stable_forms
from caspar.ir.scalar.pinned import SINGULAR, Pins
from caspar.ir.scalar.walk import dependents, nodes, postorder


def forward(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node]:
    """J·v: the tangents of the outputs, given those of some nodes."""
    tangents = dict(seeds)
    order = nodes(outputs, seeds)
    stable = stable_forms(order, seeds)
    pins = Pins(tangents, seeds.keys() | stable.keys())

    def arguments(node: Node) -> Sequence[Node]:
        if node in seeds or not has_tangent(node):
            return ()
        return [stable[node]] if node in stable else node.args

    for node in postorder(outputs, arguments) if stable else order:
        if node in stable:
            if stable[node] in tangents:
                tangents[node] = tangents[stable[node]]
            continue
        if node in tangents or node.type < REAL or tangents.keys().isdisjoint(node.args):
            continue
        rule = OPS[node.op].tangent if node.op in OPS else None
        if rule is not None:
            tangent = rule(node, *node.args, *[tangents.get(arg, ZERO) for arg in node.args])
            if not is_number(tangent, 0):
                tangents[node] = pins.mend(node, tangent) if node.op in SINGULAR else tangent
    return [tangents.get(output, ZERO) for output in outputs]


class Linear:
    """Tangents as linear functions of `inputs`, which may be any nodes that cut the graph below them."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        self.outputs, self.inputs = list(outputs), list(inputs)
        self._cut = set(inputs)
        self._linear = dependents(nodes(outputs, self._cut), self._cut.__contains__)

    def transpose(self, weights: Sequence[Node]) -> list[Node]:
        """Jᵀ·u: the weight that reaches each input."""
        reached = self._pull(list(zip(self.outputs, weights, strict=True)))
        return [reached.get(x, ZERO) for x in self.inputs]

    def row(self, k: int) -> dict[Node, Node]:
        """The partial derivatives of output k that are not identically zero."""
        return self._pull([(self.outputs[k], ONE)])

    def columns(self) -> list[list[Node]]:
        """For each input, the slopes of all outputs by it. Each pass visits only what that input reaches."""
        reached: list[list[Node]] = [[] for _ in self.inputs]
        by = {x: {a} for a, x in enumerate(self.inputs)}
        for node in nodes(self.outputs, self._cut):
            if node in self._linear and node not in self._cut:
                by[node] = set().union(*(by.get(arg, ()) for arg in node.args))
                for a in by[node]:
                    reached[a].append(node)
        zeros, columns = dict.fromkeys(by, ZERO), []
        for x, order in zip(self.inputs, reached):
            slopes = zeros | {x: ONE}
            for node in order:
                slopes[node] = remake(node, [slopes.get(arg, arg) for arg in node.args])
            columns.append([slopes.get(output, output) for output in self.outputs])
        return columns

    def _pull(self, weighted: list[tuple[Node, Node]]) -> dict[Node, Node]:
        # A weight travels with the condition under which it counts, and is cut to zero only after it has met the
        # slopes below a branch. So a branch that is not taken adds 0, not 0 · NaN.
        weights: dict[Node, tuple[Node, Node]] = {}

        def send(node: Node, weight: Node, condition: Node) -> None:
            if node not in self._linear:
                return
            if node in weights:
                earlier, when = weights[node]
                if when is not condition:
                    earlier, weight = select(when, earlier, 0.0), select(condition, weight, 0.0)
                weight, condition = earlier + weight, when | condition
            weights[node] = weight, condition

        for output, weight in weighted:
            send(output, weight, TRUE)
        reached: dict[Node, Node] = {}
        gated: dict[Node, Node] = {}
        for node in reversed(postorder(list(weights), self._linear_arguments)):
            weight, condition = weights[node]
            if node in self._cut:
                reached[node] = select(condition, cast(weight, max(weight.type, REAL)), 0.0)
            elif node.op == "select":
                send(node.args[1], weight, condition & node.args[0])
                send(node.args[2], weight, condition & ~node.args[0])
            elif node.op == "gate" and node.args[0] in self._linear:  # a condition would cut higher derivatives too
                for x, slope in self._pull([(node.args[0], ONE)]).items():
                    gated[x] = gated.get(x, ZERO) + select(condition, make("gate", slope, node.args[1] * weight), 0.0)
            elif node.op in ("mul", "gate"):
                a, b = node.args if node.args[0] in self._linear else node.args[::-1]
                send(a, b * weight, condition)
            else:
                for arg, sign in zip(node.args, {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]):
                    send(arg, weight if sign > 0 else -weight, condition)
        reached |= {x: reached.get(x, ZERO) + slope for x, slope in gated.items()}
        return {x: slope for x, slope in reversed(reached.items()) if not is_number(slope, 0)}

    def _linear_arguments(self, node: Node) -> list[Node]:
        args = () if node in self._cut else node.args[1:] if node.op == "gate" else node.args
        return [arg for arg in args if arg in self._linear]


def partials(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[dict[Node, Node]]:
    """The sparse Jacobian: for each output, its slope by each input on which it depends."""
    seeds = {x: leaf(x.type) for x in inputs}
    input_of = {seed: x for x, seed in seeds.items()}
    tangents = Linear(forward(outputs, seeds), list(input_of))
    return [{input_of[seed]: slope for seed, slope in tangents.row(k).items()} for k in range(len(outputs))]


def derivative(y: Node, x: Node) -> Node:
    """dy/dx, where x may be any node within y."""
    return partials([y], [x])[0].get(x, ZERO)
