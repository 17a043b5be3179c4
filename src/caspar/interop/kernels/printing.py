"""`print` in a kernel. Threads add numbers to a log, and the host writes the lines once the launch has ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from caspar.backends.workspace import Workspace
from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import ArrayView, Record, Unsupported, Vector
from caspar.interop.kernels.vectors import entries_of
from caspar.ir.program.language import Buffer, when
from caspar.ir.scalar.node import DTYPES, F32, F64, INT, Node, Type

#: The log's length. A call takes two places, and one for each number.
CAPACITY = 1 << 16


@dataclass
class Formatted:
    """An f-string: each part is a value with its format."""

    parts: list[tuple[Any, str]]


class Log:
    def __init__(self, position: Node) -> None:
        self._position, self._calls = position, list[tuple[Any, str, str]]()
        self.buffers: list[Buffer] = []

    def add(self, thread: Thread, *args: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
        if not self.buffers:
            self.buffers = [Buffer("log", INT, n, dtype=np.int64) for n in (1, CAPACITY)] + [
                Buffer("log", F64, CAPACITY)
            ]
        (used, wholes, reals), numbers = self.buffers, list[Node]()

        def template(x: Any) -> Any:
            """With each number's type in its place."""
            if isinstance(x, Node):
                numbers.append(x)
                return x.type
            if isinstance(x, ArrayView):
                return template(Vector.of(entries_of(thread, x)))
            if isinstance(x, Formatted):
                return Formatted([(template(value), spec) for value, spec in x.parts])
            if isinstance(x, Record):
                return {name: template(field) for name, field in x.fields.items()}
            if not isinstance(x, tuple | str | int | float | None):
                raise Unsupported(f"A kernel cannot print a {type(x).__name__}")
            return type(x)(map(template, x)) if isinstance(x, tuple) else x

        self._calls.append((template(args), sep, end))
        try:
            self._line(len(self._calls) - 1, ((0, 0.0) for _ in numbers))
        except (TypeError, ValueError) as error:
            raise Unsupported(f"This cannot be printed: {error}") from None
        with thread.once():
            at = used.atomic("add", 0, 2 + len(numbers))
            with when(at + 2 + len(numbers) <= CAPACITY):
                wholes[at], wholes[at + 1] = len(self._calls), self._position
                for k, x in enumerate(numbers, 2):
                    (wholes if x.type <= INT else reals)[at + k] = x

    def clear(self, space: Workspace) -> None:
        for buffer in self.buffers[:2]:
            with space.memory.active():
                space.memory.write(space.arrays[buffer], 0)

    def write(self, space: Workspace) -> None:
        """In the order of the threads."""
        if not self.buffers:
            return
        with space.memory.active():
            (used,), wholes, reals = (space.get(buffer).tolist() for buffer in self.buffers)
        places, lines = zip(wholes, reals), []
        while call := next(places, (0,))[0]:
            lines.append((next(places)[0], self._line(call - 1, places)))
        print(end="".join(line for _, line in sorted(lines, key=lambda pair: pair[0])))
        if used > CAPACITY:
            print(f"... and more. A launch prints at most {CAPACITY:,} numbers, less two for each call")

    def _line(self, call: int, places: Iterator[tuple[int, float]]) -> str:
        def filled(x: Any) -> Any:
            if isinstance(x, Type):
                value = DTYPES[x](next(places)[x > INT])
                return value if x == F32 else value.item()
            if isinstance(x, Formatted):
                return "".join(format(filled(value), spec) for value, spec in x.parts)
            if isinstance(x, dict):
                return {name: filled(field) for name, field in x.items()}
            return (np.array if isinstance(x, Vector) else tuple)([*map(filled, x)]) if isinstance(x, tuple) else x

        args, sep, end = self._calls[call]
        return sep.join(map(str, filled(args))) + end
