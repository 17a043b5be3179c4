"""Control flow and vector operations of the staged language, against the same programs in Python."""

import numpy as np

from caspar.execution.setup import Setup
from caspar.ir.program.language import Program, Var, break_if, clear, loop, otherwise, parallel, pause_if, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import INT, const


def bound(program, backend):
    return Setup([]).bind(backend.load(backend.compile(program)), {}).space


def test_break_and_otherwise(backend):
    with Program(backend.lanes) as program:
        n, steps, odd, x = Var(INT), Var(INT), Var(), Vector.new("x", 5)
        clear(steps, odd)
        with loop():  # Collatz's sequence
            break_if(n.eq(1))
            with when((n % 2).eq(0)):
                n.set(n // 2)
                with loop(lambda: n > 100):
                    break_if()
            with otherwise():
                with parallel(3):
                    odd.add(1.0)
                n.set(3 * n + 1)
                break_if(n > 1000)
            x.assign(x + 1.0)
            steps.set(steps + 1)
        largest = Var()
        largest.set(x[const(0)])
    space = bound(program, backend)
    for start, expected in ((1, [1, 0, 0, 0]), (6, [1, 8, 6, 8]), (401, [1204, 0, 3, 8])):
        space[n] = start
        space.run()
        assert [space[v] for v in (n, steps, odd, largest)] == expected


def test_a_pause_resumes_where_it_was(backend):
    with Program(backend.lanes) as program:
        before, after = Var(), Var()
        with loop(lambda: after < 5):
            with parallel(1):
                before.add(1.0)
            pause_if((before % 2).eq(0))
            after.set(after + 1)
    space, seen = bound(program, backend), []
    for _ in range(3):
        space.run()
        seen.append((space[before], space[after]))
    assert seen == [(2, 1), (4, 3), (5, 5)]


def test_vector_operations(backend):
    with Program(backend.lanes) as program:
        x, y, alpha = Vector.new("x", 37), Vector.new("y", 37), Var()
        alpha.set(3)
        x.assign(Vector(37, lambda j: j * 0.5))
        y.assign(x * x - x * alpha + 1.0)
        results = y.dot(x), (y - x).dot(y)
    space = bound(program, backend)
    space.run()
    a = np.arange(37) / 2
    b = a * a - 3 * a + 1
    np.testing.assert_allclose([space[v] for v in results], [a @ b, (b - a) @ b])
