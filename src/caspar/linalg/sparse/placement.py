"""Factorising on the host, for a program that runs elsewhere.

A graph cannot call the host. So it leaves its matrix and a request in mapped memory, and goes round a loop until a
thread of the host has answered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from caspar.execution.binding import Binding
from caspar.execution.setup import Setup, found_size
from caspar.ir.program.language import Buffer, Procedure, Program, Var, current, loop, parallel, when
from caspar.ir.scalar.node import F64, FALSE, INT, Node
from caspar.ir.stages import Stored
from caspar.linalg.sparse.block import Block
from caspar.linalg.sparse.ldl import SparseLdl
from caspar.linalg.sparse.setup import Pattern

FACTOR, SOLVE = 1, 2


def sparse_ldl(
    size: Node,
    count: Node,
    setup: Setup,
    pattern: Callable[[Binding], Pattern],
    needs: Iterable[Stored],
    definite: bool = False,
    dense: Block | None = None,
) -> SparseLdl | HostLdl:
    if not current().host:
        return SparseLdl(size, count, setup, pattern, needs, definite, dense)
    assert not dense, "the host is sent only the entries that are listed"
    return HostLdl(size, count, setup, pattern, needs, definite)


class HostLdl:
    """As `SparseLdl`. The mailbox holds the request, its setting, `positive`, `negative` and `residual`.
    A definite matrix has no residual, and sends the inverse of its least pivot there.

    The host finishes each factorisation that it begins.
    """

    def __init__(
        self,
        size: Node,
        count: Node,
        setup: Setup,
        pattern: Callable[[Binding], Pattern],
        needs: Iterable[Stored],
        definite: bool,
    ) -> None:
        self.entries, self.rhs, self.solution = (Buffer("host", F64, n) for n in (count, size, size))
        self.tolerance, self.positive, self.negative, self.residual = Var(), Var(INT), Var(INT), Var()
        self.regularisation, self.cut_short = Var(), FALSE
        self.interrupted: Callable[[], Node] = lambda: FALSE
        self._mailbox, self._matrix, self._vector = (Buffer("mail", F64, n, mapped=True) for n in (5, count, size))
        self.factor, self.solve = (Procedure(partial(self._ask, request)) for request in (FACTOR, SOLVE))
        self._backend, self._setup, self._sizes = current().host, Setup(()), (found_size(), found_size())
        with Program(self._backend.lanes) as self._program:
            self._setup.step(self._set_sizes)
            self._request, ldl = Var(), SparseLdl(*self._sizes, self._setup, lambda _: self._pattern, (), definite)
            self._answers, self._ldl = [Var() for _ in range(4)], ldl
            for request, setting, work in ((FACTOR, ldl.regularisation, ldl.factor), (SOLVE, ldl.tolerance, ldl.solve)):
                with when(self._request.eq(request)):
                    setting.set(self._answers[0])
                    work()
            last = ldl.inverse_of_least_pivot() if definite else ldl.residual
            for answer, own in zip(self._answers[1:], (ldl.positive, ldl.negative, last)):
                answer.set(own)
        self._module = self._backend.load(self._backend.compile(self._program))
        setup.step(lambda bound: self._bind(bound, pattern(bound)), needs, structural=True)

    def inverse_of_least_pivot(self) -> Node:
        return self.residual.node()

    def _ask(self, request: int) -> None:
        source, sent = (self.entries, self._matrix) if request == FACTOR else (self.rhs, self._vector)
        with parallel(sent.size) as i:
            sent[i] = source[i]
        self._mailbox[1] = self.regularisation if request == FACTOR else self.tolerance
        with parallel(1):  # a kernel of its own, so that the host sees all of the last one first
            self._mailbox[0] = request
        with loop(lambda: self._mailbox[0] > 0):
            pass
        for k, variable in enumerate((self.positive, self.negative, self.residual), 2):
            variable.set(self._mailbox[k])
        if request == SOLVE:
            with parallel(self.solution.size) as i:
                self.solution[i] = self._vector[i]

    def _set_sizes(self, bound: Binding) -> None:
        for size, value in zip(self._sizes, (self._pattern.size, len(self._pattern.rows))):
            bound.set_size(size, value)

    def _bind(self, outer: Binding, pattern: Pattern) -> None:
        self._pattern, self._setup.binding = pattern, None
        inner = self._setup.bind(self._module, {})
        outer.factorised = inner.factorised
        outer.space.server = partial(self._serve, outer.space.arrays, inner.space)

    def _serve(self, arrays: dict[Buffer, Any], space: Any) -> None:
        """Answer the request that waits, if one does."""
        mailbox, ldl = arrays[self._mailbox], self._ldl
        if request := mailbox[0]:
            try:
                source, to = (self._matrix, ldl.entries) if request == FACTOR else (self._vector, ldl.rhs)
                space.arrays[to][:], space[self._request], space[self._answers[0]] = arrays[source], request, mailbox[1]
                space.run()
                arrays[self._vector][:], mailbox[1:] = space.arrays[ldl.solution], [space[x] for x in self._answers]
            finally:
                mailbox[0] = 0
