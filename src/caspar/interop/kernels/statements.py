"""The statements of a kernel's source. A helper function is translated anew where it is called.

In straight code a name is just a node. One that a branch or a loop assigns gets a `Cell` around it. `break`, `continue`
and `return` set a mode, and whatever follows them runs only while that is RUNNING.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.interop.kernels import tiles, vectors
from caspar.interop.kernels.calls import Calls
from caspar.interop.kernels.cells import Cell, kind_of
from caspar.interop.kernels.expressions import loaded
from caspar.interop.kernels.intrinsics import items_of
from caspar.interop.kernels.sharing import is_shared, named
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import ArrayView, Record, Unsupported, Vector, frozen, is_sequence, pick, whole
from caspar.ir.program.language import Local, as_long_as, serial, tentatively, when
from caspar.ir.scalar.integers import bounds
from caspar.ir.scalar.node import BOOL, INT, Node, is_number, maximum, select

RUNNING, CONTINUING, BREAKING, RETURNING = range(4)


@lru_cache(256)
def _tree(code: Any, file: str) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(code)
        tree = ast.parse("if 1:\n" + textwrap.indent("".join(lines), " ")).body[0].body[0]  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        tree = None
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise ModelError(f"The source of {code.co_name} cannot be read. Define it with `def`, in a file or a notebook")
    return ast.increment_lineno(tree, first - 2)


def _holds(statements: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for statement in statements for node in ast.walk(statement))


def _has_array(x: Any) -> bool:
    return isinstance(x, ArrayView) or (is_sequence(x) and any(map(_has_array, x)))


class Translator(Calls):
    def __init__(self, thread: Thread, function: Any) -> None:
        super().__init__(thread, function)
        self._tree = _tree(function.__code__, function.__code__.co_filename)
        self._mode, self._result = Local(INT), self.cell("return")
        self._cells: dict[str, Cell] = {}
        #: What is set at each `break` of the innermost loop; and whether each `return` so far had a value.
        self._breaks: list[set[str]] = []
        self._returns: set[bool] = set()
        self._plain: Any = None

    def run(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        try:
            try:
                given = inspect.signature(self.function).bind(*args, **keywords)
            except TypeError as error:
                raise Unsupported(f"{self.function.__name__} was given the wrong arguments: {error}") from None
            given.apply_defaults()
            self.names = {name: named(self.thread, name, frozen(value)) for name, value in given.arguments.items()}
            if self.block(self._tree.body):
                self._returns.add(False)
            if len(self._returns) > 1:
                raise Unsupported(f"{self.function.__name__} returns a value on some paths and none on others")
            return self._plain if self._plain is not None or self._returns != {True} else self._result.get()
        except Unsupported as error:
            raise ModelError(str(error), self.thread.place) from None

    def inline(self, function: Any, args: list[Any], keywords: dict[str, Any], site: ast.AST) -> Any:
        if site in self.thread.calls:
            raise Unsupported(f"{function.__name__} calls itself, which a kernel cannot do")
        self.thread.calls.append(site)
        place = self.thread.place
        result = Translator(self.thread, function).run(args, keywords)
        self.thread.calls.pop()
        self.thread.place = place
        return result

    def block(self, body: Sequence[ast.stmt]) -> bool:
        """Whether its end can be reached."""
        for k, statement in enumerate(body):
            self.at_line(statement.lineno)
            if (method := getattr(self, f"_do_{type(statement).__name__.lower()}", None)) is None:
                raise Unsupported(f"`{ast.unparse(statement).splitlines()[0]}` is not supported in a kernel")
            jumps: tuple[type, ...] = ast.Return, ast.Break, ast.Continue
            if isinstance(statement, ast.For | ast.While):
                self.thread.loops, jumps = True, (ast.Return,)
                if statement.orelse:
                    raise Unsupported("A loop's `else` is not supported in a kernel")
            writes = self.thread.writes
            if method(statement) is False:
                return False
            for name, cell in self._cells.items() if self.thread.writes > writes else ():
                if _has_array(value := self.names.get(name)):  # which may have changed
                    cell.set(vectors.as_value(self.thread, value))
            if body[k + 1 :] and _holds([statement], *jumps):
                with when(self._mode.eq(RUNNING)):
                    return self.block(body[k + 1 :])
        return True

    # Assignments

    def _store(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value = named(self.thread, target.id, value)
            if target.id in self._cells:
                self._cells[target.id].set(vectors.as_value(self.thread, value))
        elif isinstance(target, ast.Tuple | ast.List):
            if len(items := items_of(value)) != len(target.elts):
                raise Unsupported(f"{len(items)} values cannot be unpacked into {len(target.elts)} names")
            for inner, item in zip(target.elts, items):
                self._store(inner, item)
        else:
            self._write(self._target(target), value)

    def _target(self, target: ast.expr) -> Any:
        if isinstance(target, ast.Subscript):
            return self.part(self.value(target.value), self.value(target.slice))
        owner = self.value(target.value) if isinstance(target, ast.Attribute) else None
        if isinstance(target, ast.Attribute) and isinstance(owner, Record) and not owner.cls:
            return self.part(owner, target.attr)
        raise Unsupported(f"A kernel cannot assign to `{ast.unparse(target)}`")

    def _write(self, part: Any, value: Any) -> None:
        """All values are read before any is written."""
        stores: list[tuple[ArrayView, Any]] = []
        for view, x in part.pairs(value) if isinstance(part, Record) else [(part, value)]:
            if isinstance(x, tiles.Tile) or isinstance(view, tiles.Tile):
                raise Unsupported("A tile is written by tile_store, and is not changed in place")
            places = vectors.places_of(self.thread, vectors.need_array(view))
            stores += np.broadcast(places, vectors.fitted(vectors.entries_of(self.thread, x), places.shape))
        with nullcontext() if all(place.buffer.scope for place, _ in stores) else self.thread.once():
            for place, x in stores:
                place.store(x)
        self.thread.writes += 1

    def _do_assign(self, node: ast.Assign) -> None:
        value = tiles.kept(self.value(node.value))
        for target in node.targets:
            self._store(target, value)

    def _do_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._store(node.target, tiles.kept(self.value(node.value)))

    def _do_augassign(self, node: ast.AugAssign) -> None:
        """As in NumPy, an array changes in place."""
        is_name = isinstance(node.target, ast.Name)
        part = self.value(node.target) if is_name else self._target(node.target)
        value = self.operate(type(node.op), loaded(part), self.value(node.value))
        if not isinstance(node.target, ast.Name) or isinstance(part, ArrayView):
            return self._write(part, value)
        if isinstance(part, Vector) and is_shared(self.thread, node.target.id, part):
            plainly = ast.unparse(ast.BinOp(node.target, node.op, node.value))
            raise Unsupported(
                f"In NumPy this would also change another array, which shares {node.target.id!r}. In a kernel it is a "
                f"vector, and cannot. Write `{node.target.id} = {plainly}`, or make that array with numpy.array"
            )
        self._store(node.target, tiles.kept(value))

    def _do_expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _do_pass(self, node: ast.Pass) -> None:
        pass

    def _do_assert(self, node: ast.Assert) -> None:
        holds = self.truth(node.test)
        self.fail(~(holds if isinstance(holds, Node) else whole(holds, "").eq(1)), AssertionError, ast.unparse(node))

    # Jumps

    def _do_break(self, node: ast.Break) -> bool:
        self._mode.set(BREAKING)
        self._breaks.append(self._numbers())
        return False

    def _do_continue(self, node: ast.Continue) -> bool:
        self._mode.set(CONTINUING)
        return False

    def _do_return(self, node: ast.Return) -> bool:
        value = None if node.value is None else self.value(node.value)
        by_cell = value is not None and (self._returns or node not in self._tree.body)
        if by_cell and kind_of(value := self.carried(value)) is None:
            raise Unsupported("From a branch or a loop, a function can return only numbers, vectors, tiles and tuples")
        self._plain = value if node in self._tree.body and not self._returns else None
        self._returns.add(value is not None)
        if value is not None and self._plain is None:
            self._result.set(value)
        self._mode.set(RETURNING)
        return False

    # Branches and loops

    def _numbers(self) -> set[str]:
        with tentatively():
            return {
                name
                for name, x in self.names.items()
                if vectors.is_small(x) or kind_of(vectors.as_value(self.thread, x)) is not None
            }

    @contextmanager
    def _varying(self, node: ast.stmt) -> Iterator[Callable[[set[str]], None]]:
        """Gives cells to what a statement assigns. Yields how to go on with those of them that are surely set."""
        updates = {x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign)}
        stores = (
            x.id
            for x in ast.walk(node)
            if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
            if x not in updates or not isinstance(self.names.get(x.id), ArrayView)  # that changes in place
        )
        assigned, outer, before = list(dict.fromkeys(stores)), self._cells, dict(self.names)
        self._cells = dict(outer)
        for name in (name for name in assigned if name not in outer):
            self._cells[name] = self.cell(node, name)
            if name in before:
                self._cells[name].set(vectors.as_value(self.thread, before[name]))

        def resume(surely: set[str]) -> None:
            self.names = {name: value for name, value in before.items() if name not in assigned}
            self.names |= {
                name: named(self.thread, name, self._cells[name].get()) for name in assigned if name in surely
            }

        yield resume
        self._cells = outer

    def _do_if(self, node: ast.If) -> bool:
        if not isinstance(truth := self.truth(node.test), Node):
            return self.block(node.body if truth else node.orelse)
        before, ends = dict(self.names), []
        with self._varying(node) as resume:
            for condition, body in ((truth, node.body), (~truth, node.orelse)):
                self.names = dict(before)
                with when(condition):
                    ends += [self._numbers()] if self.block(body) else []
            resume(set.intersection(*ends) if ends else set())
        return bool(ends)

    def _repeat(self, node: ast.For | ast.While, test: Callable[[], Any], begin: Callable[[], None]) -> bool:
        """A loop that may end anywhere. `begin` starts a trip."""
        before, outer, mode, fault, self._breaks = self._numbers(), self._breaks, self._mode, self.thread.fault, []
        with self._varying(node) as resume:
            going = Local(BOOL, first := test())
            self.thread.places[going], self.thread.modes[going] = self.thread.place, mode
            with as_long_as(going):
                resume(before)
                begin()
                self.block(node.body)
                going.set((mode <= CONTINUING) & fault.eq(0))
                mode.set(select(mode.eq(RETURNING), RETURNING, RUNNING))
                with when(going):
                    resume(before)
                    self.at_line(node.lineno)
                    going.set(last := test())
            endless, breaks, self._breaks = first is True and last is True, self._breaks, outer
            resume(set.intersection(*breaks) if endless and breaks else before)
        return bool(breaks) or not endless

    def _do_while(self, node: ast.While) -> bool:
        return self._repeat(node, lambda: self.truth(node.test), lambda: None)

    def _do_for(self, node: ast.For) -> bool:
        count, item, limit = self._sequence(node.iter)
        if _holds(node.body, ast.Break, ast.Return):
            done = Local(INT)

            def begin() -> None:
                self._store(node.target, item(done.node()))
                done.set(done + 1)

            return self._repeat(node, lambda: done < count, begin)
        before = self._numbers()
        with self._varying(node) as resume:
            with serial(0, count) as trip:
                resume(before)
                self.thread.places[trip] = self.thread.place
                self.thread.limits |= {} if limit is None else {limit[0](trip): limit[1]}
                self._store(node.target, item(trip))
                reaches_end = self.block(node.body) and not _holds(node.body, ast.Continue)
                self._mode.set(RUNNING)
            resume(before | (self._numbers() if reaches_end and bounds(count)[0] > 0 else set()))
        return True

    def _sequence(
        self, node: ast.expr
    ) -> tuple[Node, Callable[[Node], Any], tuple[Callable[[Node], Node], Node] | None]:
        """The number of trips, and each one's item; and perhaps an index that stays from zero to below a limit."""
        function = self.value(node.func) if isinstance(node, ast.Call) else None
        if function is enumerate and isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            count, item, limit = self._sequence(node.args[0])
            return count, lambda k: (k, item(k)), limit
        if function is range and isinstance(node, ast.Call) and 1 <= len(node.args) <= 3:
            ends = [whole(self.value(arg), "An argument of range") for arg in node.args]
            start, stop, step = [whole(0, ""), *ends, whole(1, "")] if len(ends) == 1 else [*ends, whole(1, "")][:3]
            self.fail(step.eq(0), ValueError, "The step of a range is zero")
            count = maximum(-((start - stop) // step), 0) if not is_number(step, 1) else stop - start

            def index(k: Node) -> Node:
                return start + k * step

            return count, index, (index, stop) if bounds(start)[0] >= 0 and bounds(step)[0] > 0 else None
        if isinstance(items := self.value(node), ArrayView):
            return items.shape[0], items.item, None
        if isinstance(items, Record) and items.ndim:
            return self.shape_of(items)[0], lambda k: self.part(items, k), None
        return whole(len(items_of(items)), ""), lambda k: pick(k, items) if items else 0, None
