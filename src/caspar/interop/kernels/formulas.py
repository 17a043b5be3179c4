"""A kernel's function as part of a model. Its statements are run on symbols: a branch becomes a choice between its two
ends, and a loop is written out. What is left is a formula, with all derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import reduce
from itertools import permutations
from operator import or_
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.interop.kernels.statements import BREAKING, Translator
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import ArrayView, Record, Unsupported, Vector, frozen, is_number, is_sequence, pick
from caspar.interop.kernels.vectors import entries_of
from caspar.ir.program import statements as st
from caspar.ir.program.language import Buffer, Local, Program
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import (
    BOOL,
    F64,
    FALSE,
    INT,
    TRUE,
    Node,
    building,
    cast,
    const,
    intern,
    leaf,
    node_of,
    select,
)
from caspar.model import shaping
from caspar.model.elementwise import ceil, floor, where
from caspar.model.expr import Expr, Wrapper, apply, asexpr, is_symbolic
from caspar.model.lookup import entry

#: The most trips of a loop that may end early; and of all loops together.
MOST_TRIPS, MOST_IN_ALL = 1000, 100_000
_POWERS = {"square": 2, "reciprocal": -1, "rsqrt": -0.5}
State = dict[Any, Node]


def has_expressions(args: Sequence[Any]) -> bool:
    parts = (
        [getattr(x, f.name) for f in fields(x)] if is_dataclass(x) and not isinstance(x, type) else [x] for x in args
    )
    return any(is_symbolic(x) for values in parts for x in values)


@building()
def formula(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    guesses, before = dict[Any, Any](), None
    while guesses != before:
        before = dict(guesses)
        with Program(1) as program:
            thread = Thread(None, guesses)
            given, named = [_argument(thread, x) for x in args], {k: _argument(thread, x) for k, x in keywords.items()}
            result = _loaded(thread, Translator(thread, function).run(given, named), function)
            fault = thread.fault.node()
    (run := _Run(thread)).block(program.body)
    expressions = _Expressions({buffer: array for array, buffer in thread.tables.items()}, function)
    (failed,) = run.values([fault > 0])

    def checked(x: Node) -> Node:
        """A model holds integers as floats, whose last digits a remainder would bring out."""
        sizes = [abs(y.args[0] + 0.0) for y in walk.nodes([x]) if y.op == "mod" and y.type == INT]
        return select(reduce(or_, ((size > 2**53) & (size < math.inf) for size in sizes), failed), math.nan, x)

    def expression(x: Any) -> Any:
        if isinstance(x, Vector):
            stacked = shaping.stack([*map(expression, x)])
            return x.group(stacked) if x.group else stacked
        if isinstance(x, tuple):
            return tuple(map(expression, x))
        return expressions.of(checked(run.values([node_of(x)])[0]))

    return expression(result)


def _argument(thread: Thread, x: Any) -> Any:
    if isinstance(x, Wrapper):
        return Vector.of(entries_of(thread, _argument(thread, x.data)), type(x))
    if is_dataclass(x) and not isinstance(x, type):
        return Record(type(x), {field.name: _argument(thread, getattr(x, field.name)) for field in fields(x)})
    if isinstance(x, tuple):
        return tuple(_argument(thread, item) for item in x)
    if isinstance(x, np.ndarray | list) and not is_symbolic(x) and isinstance(small := frozen(np.asarray(x)), Vector):
        return small
    if not isinstance(x, Expr | np.ndarray | list):
        return x
    if not (e := asexpr(x)).ndim:
        return cast(leaf(F64, e), BOOL) if e.boolean else leaf(F64, e)
    if None in e.shape:
        raise ModelError("A kernel's function takes arrays of known length. To go over rows, use vmap")
    return ArrayView("an argument", thread.table(e), tuple(map(const, e.shape)), const(0), TRUE)


def _loaded(thread: Thread, x: Any, function: Any) -> Any:
    if is_sequence(x):
        return tuple(_loaded(thread, item, function) for item in x)
    try:
        return x if is_number(x) or isinstance(x, Vector) else Vector.of(entries_of(thread, x))
    except Unsupported as error:
        raise ModelError(f"{function.__name__} must return numbers. {error}", _place(function)) from None


def _place(function: Any) -> tuple[str, int]:
    return function.__code__.co_filename, function.__code__.co_firstlineno


class _Run:
    """The state has a formula for each variable and each entry of a local array."""

    def __init__(self, thread: Thread) -> None:
        self._places, self._modes, self._trips = thread.places, thread.modes, 0
        self._state: State = {}
        #: What each load, each variable's value and each loop's index were when they were last taken.
        self._taken: dict[Node, Node] = {}

    def values(self, nodes: Sequence[Node]) -> list[Node]:
        return walk.substitute(nodes, {x: self._taken[x] for x in walk.nodes(nodes, self._taken) if x in self._taken})

    def block(self, body: Sequence[st.Statement], staying: Local | None = None) -> None:
        """With the mode of a loop as `staying`, a branch that leaves the loop counts as not taken."""
        for s in body:
            match s:
                case st.Let(node):
                    self._taken[node] = self._state[node.value] if node.op == "get" else self._load(node)
                case st.Assign(local, value):
                    self._state[local] = self.values([value])[0]
                case st.Store(buffer, index, (value,)):
                    index, value = self.values([index, value])
                    for k in [index.value] if index.op == "const" else range(buffer.size.value):
                        self._state[buffer, k] = select(index.eq(k), value, self._state.get((buffer, k), value))
                case st.When():
                    if (condition := self.values([s.condition])[0]).op != "const" or condition.value:
                        before = {} if condition.op == "const" else dict(self._state)
                        self._assume(s.condition)
                        self.block(s.body, staying)
                        mode = self._state.get(staying)
                        if before and mode is not None and mode.op == "const" and mode.value >= BREAKING:
                            self._state = before
                        self._merge(condition, before)
                case st.Serial():
                    self._count(s)
                case st.AsLongAs():
                    self._repeat(s)

    def _load(self, node: Node) -> Node:
        buffer, (index,) = node.value, self.values(node.args)
        if not buffer.scope:
            return intern("load", (index,), node.type, buffer)
        if index.op == "const":
            return self._state[buffer, index.value]
        return pick(index, tuple(self._state[buffer, k] for k in range(buffer.size.value)))

    def _assume(self, condition: Node) -> None:
        """Under `mode == RUNNING`, the mode is known again."""
        for variable, value in permutations(condition.args) if condition.op == "eq" else ():
            is_whole = variable.op == "get" and variable.type == INT and value.op == "const"
            if is_whole and self._state[variable.value] is self._taken[variable]:
                self._state[variable.value] = value

    def _merge(self, condition: Node, otherwise: State) -> None:
        for key, old in otherwise.items():
            if self._state[key] is not old:
                self._state[key] = select(condition, self._state[key], old)

    def _count(self, s: st.Serial) -> None:
        start, stop = self.values([s.start, s.stop])
        if start.op != "const" or stop.op != "const":
            self._refuse(s.index, "The number of this loop's trips depends on the model")
        for k in range(start.value, stop.value):
            self._taken[s.index] = const(k)
            self._trip(s, s.index)

    def _repeat(self, s: st.AsLongAs) -> None:
        """Each trip starts from what the last would leave if the loop went on. So a counter stays a constant."""
        exits, onward = list[tuple[Node, State]](), self._state
        while FALSE not in (going := self._state[s.going], onward[s.going]):
            if going is not TRUE:
                exits.append((going, self._state))
            if len(exits) > MOST_TRIPS:
                self._refuse(s.going, f"This loop may go on for over {MOST_TRIPS:,} trips")
            self._state = dict(start := onward)
            self._trip(s, s.going, self._modes.get(s.going))
            onward, self._state = self._state, dict(start)
            self._trip(s, s.going)
        for going, before in reversed(exits):
            self._merge(going, before)

    def _trip(self, s: st.Block, key: Any, staying: Local | None = None) -> None:
        self._trips += 1
        if self._trips > MOST_IN_ALL:
            self._refuse(key, f"The loops have over {MOST_IN_ALL:,} trips in all")
        self.block(s.body, staying)

    def _refuse(self, key: Any, cause: str) -> None:
        advice = "so it cannot be written out and differentiated. Loop over a constant range, and `break` from that"
        raise ModelError(f"{cause}, {advice}", self._places.get(key))


class _Expressions:
    def __init__(self, arrays: dict[Buffer, Expr], function: Any) -> None:
        self._arrays, self._function, self._made = arrays, function, dict[Node, Any]()

    def of(self, root: Node) -> Expr:
        for node in walk.nodes([root], self._made):
            if node not in self._made:
                self._made[node] = self._one(node, [self._made[arg] for arg in node.args])
        return asexpr(self._made[root])

    def _one(self, node: Node, args: list[Any]) -> Any:
        if node.op in ("const", "leaf"):
            return asexpr(node.value)
        if node.op == "load":
            array = self._arrays[node.value]
            flat = array if array.ndim == 1 else array.ravel()
            return flat[node.args[0].value] if node.args[0].op == "const" else entry(flat, args[0])
        if node.op == "cast" and node.type == INT and node.args[0].type > INT:
            # A NaN counts as 0, so that no index is out of range.
            return where(args[0] > 0, floor(args[0]), where(args[0] < 0, ceil(args[0]), 0))
        if node.op == "cast":
            return where(args[0], 1, 0) if node.args[0].type == BOOL else args[0]
        if node.op in _POWERS:
            return args[0] ** _POWERS[node.op]
        if node.op.startswith("bitwise") or node.op.endswith("shift"):
            raise ModelError("A function of a model cannot work on the bits of its arguments", _place(self._function))
        return apply(node.op, *args)
