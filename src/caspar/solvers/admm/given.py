"""The terms whose proximal operators the user has given, and a test that each operator belongs to its value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from caspar.compiler.codegen.point import Point
from caspar.ir.program.language import Buffer, Local, Procedure, Var, clear, lanes, loop, parallel, serial, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, F64, INT, Node, cast, const, finite, maximum, select, sqrt
from caspar.ir.stages import Source, rewrite, runtime_size
from caspar.model.expr import Expr
from caspar.solvers.admm.groups import Groups
from caspar.solvers.admm.splitting import Splitting
from caspar.solvers.common.termination import ROUNDING, ratio

#: Rounding may leave a projection outside its set. It is then moved inwards by this share of its length.
INWARDS = 1e-13
#: Rivals lie along so many directions, at so many distances, each half of the last.
DIRECTIONS, DISTANCES = 4, 15
#: An indicator may allow for rounding, so a rival of the same value must be nearer by this share.
LEEWAY = 1e-3
#: The relative step of a difference of the operator.
DIFFERENCE = 1e-6


class GivenTerms:
    """They are the last groups. `v` and `z` have the rows of all groups."""

    def __init__(self, split: Splitting, point: Point, groups: Groups, v: Buffer, z: Buffer) -> None:
        self._split, self._point, self._groups, self._v, self._z = split, point, groups, v, z
        count, rows = split.steps.size, split.points.size
        self._count, self._before = runtime_size(count), runtime_size(len(split.kinds) - count)
        self._rows, self._start = runtime_size(rows), runtime_size(int(split.first[-1]) - rows)
        #: Σ w·value(z); and the result of `test`.
        self.cost, self.wrong = Var(), Var()
        self._argument, self._value = Buffer("argument", F64, v.size), Buffer("value", F64, self._count)
        self._trial_value = Buffer("trial_value", F64, self._count)
        self._apply, self._evaluate = Procedure(self._apply_operators), Procedure(self._evaluate_values)

    def update(self) -> None:
        """z = prox(v), and the cost there. A value that is not finite counts as 0, and is left for `test` to find."""
        v, z, argument, outside = self._v, self._z, self._argument, Var()
        with self._each_row() as i:
            argument[i] = v[i]
        self._apply()
        self._evaluate()
        clear(outside, self.cost)
        with self._each_row() as i:
            z[i] = argument[i]
        with lanes(self._count) as k:
            self._value[k] = value = self._trial_value[k]
            outside.raise_to(~finite(value))
        with when(outside > 0):
            self._move_inside()
        with lanes(self._count) as k:
            self.cost.add(select(finite(self._value[k]), self._groups.weight[self._before + k] * self._value[k], 0.0))

    def _move_inside(self) -> None:
        v, z, argument = self._v, self._z, self._argument
        with self._each_group() as (k, first, last):
            length, distance = Local(F64), Local(F64)
            with serial(first, last) as i:
                length.set(length + z[i] ** 2 + v[i] ** 2)
                distance.set(distance + (z[i] - v[i]) ** 2)
            with serial(first, last) as i:
                argument[i] = z[i] + INWARDS * sqrt(length) * ratio(z[i] - v[i], sqrt(distance))
        self._evaluate()
        with self._each_group() as (k, first, last), when(~finite(self._value[k]) & finite(self._trial_value[k])):
            self._value[k] = self._trial_value[k]
            with serial(first, last) as i:
                z[i] = argument[i]

    def find_smooth_rows(self, smooth: Buffer, scale: Buffer) -> None:
        """1 where the operator only shifts v, as it does away from any kink or boundary; otherwise 0."""
        with self._each_row() as i:
            self._argument[i] = self._v[i] + DIFFERENCE * scale[i] * irregular(i)
        self._apply()
        with self._each_row() as i:
            slope = (self._argument[i] - self._z[i]) / (DIFFERENCE * scale[i] * irregular(i))
            smooth[i] = select(abs(slope - 1) < 1e-3, 1.0, 0.0)

    def test(self, allowance: Callable[[], Node], scale: Buffer) -> None:
        """Set `wrong` if rivals of z lower w·value(z) + ρ/2·‖z - v‖² beyond the allowance, or a value is infinite.

        They are points beside z, and the operator's own answers beside v, which keep to its kinks. A value that is 0
        everywhere stands for the indicator of those answers, so only they count against it.
        """
        n, own, lost = Var(INT), Var(BOOL), Var()
        by_own, by_others, varies = (Buffer(name, F64, self._count) for name in ("gain", "gain", "varies"))
        clear(n, lost, self.wrong)
        with lanes(self._count) as k:
            by_own[k], by_others[k], varies[k] = 0.0, 0.0, 0.0
        with loop(lambda: n < 4 * DIRECTIONS * DISTANCES):
            own.set((n % 2).eq(0))
            self._place_rivals(n.node() // 2, own, scale)
            with when(own):
                self._apply()
            self._evaluate()
            with self._each_group() as (k, first, last):
                gain = self._gain(k, first, last)
                by_own[k] = select(own & (gain > by_own[k]), gain, by_own[k])
                by_others[k] = select(gain > by_others[k], gain, by_others[k])
                varies[k] = select(self._trial_value[k].eq(0), varies[k], 1.0)
            n.set(n + 1)
        with lanes(self._count) as k:
            lost.add(select(varies[k] > 0, by_others[k], by_own[k]))
            self.wrong.raise_to(~finite(self._value[k]))
        # An error e in the slope shows as e²/2ρ, so a high ρ must not hide it.
        self.wrong.set((self.wrong > 0) | (lost * maximum(self._groups.factor[0], 1.0) > allowance()))

    def _place_rivals(self, n: Node, own: Var, scale: Buffer) -> None:
        """Along v - z, its greatest entries, z, or no direction in particular."""
        v, z, direction, length = self._v, self._z, Var(INT), Var()
        direction.set(n // 2 % DIRECTIONS)
        length.set(select((n % 2).eq(0), 2.0, -2.0) * const(0.5) ** cast(n // (2 * DIRECTIONS), F64))
        with self._each_group() as (_, first, last):
            greatest = Local(F64)
            with serial(first, last) as i:
                greatest.set(maximum(greatest, abs(v[i] - z[i])))
            with serial(first, last) as i:
                pull = v[i] - z[i]
                choices = pull, pull * ratio(pull, greatest) ** 32, z[i]
                move = scale[i] * irregular(i, length)
                for number, choice in enumerate(choices):
                    move = select(direction.eq(number), choice, move)
                self._argument[i] = select(own, v[i], z[i]) + length * move

    def _gain(self, k: Node, first: Node, last: Node) -> Node:
        """Of a group's rival, beyond rounding."""
        v, z, rival = self._v, self._z, self._argument
        rho, weight = self._groups.rho(self._before + k), self._groups.weight[self._before + k]
        nearer, square, size = Local(F64), Local(F64), Local(F64)
        with serial(first, last) as i:
            nearer.set(nearer + (z[i] - rival[i]) * (z[i] + rival[i] - 2 * v[i]))
            square.set(square + (z[i] - v[i]) ** 2)
            size.set(size + v[i] ** 2)
        value, other = weight * self._value[k], weight * self._trial_value[k]
        noise = 100 * ROUNDING * (abs(value) + abs(other)) + 10 * INWARDS * rho * sqrt(square * size)
        return value - other + 0.5 * rho * (nearer - select(value.eq(other), LEEWAY * square, 0.0)) - noise

    def _apply_operators(self) -> None:
        """To the argument, in place."""
        nearest = self._run(self._split.operators)
        with self._each_row() as i:
            self._argument[i] = nearest[i - self._start]

    def _evaluate_values(self) -> None:
        values = self._run(self._split.values)
        with lanes(self._count) as k:
            self._trial_value[k] = values[k]

    def _run(self, formulas: Sequence[Expr]) -> Buffer:
        model, points, steps = self._point.model, Source(self._rows), Source(self._count)
        inputs = {model.step(self._split.points): points, model.step(self._split.steps): steps}
        stage = rewrite([model.stage(formulas)], lambda x: inputs.get(x.value, x.value).read(x.args[0]))
        loaders = {
            points: lambda i: self._argument[self._start + i],
            steps: lambda k: self._groups.weight[self._before + k] / self._groups.rho(self._before + k),
        }
        return self._point.evaluate(stage, loaders)[0]

    @contextmanager
    def _each_row(self) -> Iterator[Node]:
        with lanes(self._rows) as i:
            yield self._start + i

    @contextmanager
    def _each_group(self) -> Iterator[tuple[Node, Node, Node]]:
        with parallel(self._count, self._rows) as k:
            yield k, *self._groups.span(self._before + k)
