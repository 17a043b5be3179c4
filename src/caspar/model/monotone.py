"""The parts of a cost or a constraint with which it rises, whichever side they are written on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from itertools import chain, repeat

from caspar.ir.scalar.walk import postorder
from caspar.model.duplicates import merge_duplicates
from caspar.model.expr import PICKING, Constant, Expr, Formula, apply
from caspar.model.norms import square_of_norm
from caspar.model.reductions import as_greatest
from caspar.model.signs import NOT_NEGATIVE, POSITIVE, SignAnalysis, Signs, direction
from caspar.model.symbols import Parameter, named
from caspar.model.traversal import parts_of

#: An expression, and whether the whole that it is in rises (1) or falls (-1) with it. With 0 it is left as it is.
Place = tuple[Expr, int]
#: In place of 1, for what is squared. The square of a norm or of a hinge has no kink of its own.
SQUARED = 2
_RISING = ("exp", "expm1", "sinh", "asinh", "logaddexp", "tanh", "atan", "erf", "logistic")


def is_kink(e: Expr) -> bool:
    """Whether it is an absolute value, a norm, a maximum or a minimum."""
    if e.op == "apply" and e.attr in ("abs", "hypot", "maximum", "minimum"):
        return True
    return as_greatest(e) is not None or square_of_norm(e) is not None


class Monotone:
    """Finds kinks that some formulas are strictly monotone in, and replaces them.

    A function that is only weakly monotone, as min(t, 1), is not passed: it would give t local minima that the formula
    does not have. With `linear`, only sums with weights are passed.
    """

    def __init__(self, unknowns: Collection[Expr], linear: bool = False) -> None:
        self.signs, self._linear, self._moving = SignAnalysis(), linear, set(unknowns)
        self._kinked, self._seen = set[Expr](), set[Expr]()
        #: The wanted places, inner ones first, each with the places under it.
        self.terms: dict[Place, Sequence[Place]] = {}
        #: Whether some weight is only taken to have a sign. Where it has the other, `rewritten` gives NaN.
        self.has_guesses = False

    def search(self, roots: Sequence[Expr], wanted: Callable[[Place], Sequence[Place] | None]) -> None:
        """`wanted` is asked about each kink. It gives the places under it to go on with, or None to pass it over.

        Two kinks of one argument may cancel, as in max(z, 0) + log(1 + exp(-|z|)). If one were replaced alone, it could
        hold a point at which the whole is smooth and has a slope. So then both are left.
        """
        self._search(roots, wanted)
        if self.terms and (left := self._kinks_left()):
            kinks = [*left, *(e for e, _ in self.terms)]
            switches = [self._switch(e) for e in kinks]
            merged = iter(merge_duplicates([arg for args in switches for arg in args]))
            switch = {e: frozenset(next(merged) for _ in args) for e, args in zip(kinks, switches)}
            shared = {switch[e] for e in left}
            self._search(roots, lambda place: None if switch.get(place[0]) in shared else wanted(place))

    def _kinks_left(self) -> list[Expr]:
        """Those that stay as written somewhere, other than under a square or in a condition."""
        passed = [e for e, sign in self._order if abs(sign) == 1 and (e, sign) not in self.terms]
        whole = postorder([e for e, sign in self._order if not sign], lambda e: e.args * (not e.boolean))
        return [e for e in (*passed, *whole) if self.has_kinks(e) and is_kink(e)]

    def _switch(self, kink: Expr) -> list[Expr]:
        """The arguments that decide its branch."""
        return [self.unscaled(arg) for arg in kink.args if (arg.op, arg.attr) != ("number", 0)]

    def unscaled(self, e: Expr) -> Expr:
        """Without its sign, and any factors that no unknown reaches."""
        while e.op == "apply" and e.attr in ("mul", "div", "neg", "opaque"):
            moving = [arg for arg in e.args if self.moves(arg)]
            if len(moving) != 1 or moving[0].shape != e.shape or (e.attr == "div" and moving[0] is not e.args[0]):
                break
            e = moving[0]
        return e

    def _search(self, roots: Sequence[Expr], wanted: Callable[[Place], Sequence[Place] | None]) -> None:
        self._roots, self._under, found = roots, dict[Place, Sequence[Place]](), set[Place]()

        def places_under(place: Place) -> Sequence[Place]:
            e, sign = place
            if not sign or not self.has_kinks(e):
                under: Sequence[Place] | None = ()
            elif abs(sign) == SQUARED:
                under = self._under_square(e, sign)
            elif is_kink(e) and (under := wanted(place)) is not None:
                found.add(place)
            else:
                under = self._arguments(e, sign)
            self._under[place] = under or ()
            return self._under[place]

        self._order = postorder([(root, 1) for root in roots], places_under)
        self.terms = {place: self._under[place] for place in self._order if place in found}

    def terms_of_first_root(self) -> set[Place]:
        return self.terms.keys() & postorder([(self._roots[0], 1)], self._under.__getitem__)

    def moves(self, e: Expr) -> bool:
        self.has_kinks(e)
        return e in self._moving

    def has_kinks(self, root: Expr) -> bool:
        """Whether the unknowns reach one in it."""
        for e in () if root in self._seen else postorder([root], lambda e: () if e in self._seen else e.args):
            if e not in self._seen and not self._moving.isdisjoint(e.args):
                self._moving.add(e)
                self._kinked.update([e] if not self._kinked.isdisjoint(e.args) or is_kink(e) else [])
            self._seen.add(e)
        return root in self._kinked

    def rises_in_size(self, e: Expr, signs: Signs = NOT_NEGATIVE) -> int:
        """1 if e has kinks, and no other signs than these for any values of the parameters. Otherwise 0."""
        return int(self.has_kinks(e) and self.signs[e] <= signs and e not in self.signs.guessed)

    def rewritten(self, substitute: Callable[[Place, list[Expr]], Expr], but_unweighted: bool = False) -> list[Expr]:
        """The roots, with each term replaced. `substitute` is given the rewritten form of the places under it.

        With `but_unweighted`, a product stays as written wherever a weight with parameters is zero.
        """
        new: dict[Place, Expr] = {}
        for place in self._order:
            e, under = place[0], self._under[place]
            args = [new[inner] for inner in under]
            if place in self.terms:
                new[place] = substitute(place, args)
            elif under and under[0][0] is e:
                new[place] = args[0]
            elif any(a is not b for a, b in zip(args, e.args)):
                new[place] = Formula(e.op, self._checked(e, args), e.attr, e.axes)
                for weight in e.args if but_unweighted and (e.op, e.attr) == ("apply", "mul") else ():
                    if weight not in self._moving and named([weight]):
                        new[place] = apply("select", weight == 0, e, new[place])
            else:
                new[place] = e
        return [new[root, 1] for root in self._roots]

    def _arguments(self, e: Expr, sign: int) -> list[Place]:
        return [(arg, sign * slope) for arg, slope in zip(e.args, chain(self._slopes(e), repeat(0)))]

    def _under_square(self, e: Expr, sign: int) -> Sequence[Place]:
        if e.op in PICKING or e.op == "concatenate" or e.attr in ("opaque", "neg", "mul", "div"):
            return self._arguments(e, sign)
        if e.attr in ("maximum", "minimum") and any((arg.op, arg.attr) == ("number", 0) for arg in e.args):
            # It is level only where it is least. And past a limit, a norm is far from its kink.
            limits = (arg for arg in e.args if arg.attr == "sub" and not all(map(self.moves, arg.args)))
            soft_limit = any(square_of_norm(side) is not None for arg in limits for side in arg.args)
            return () if soft_limit else [(arg, sign // SQUARED) for arg in e.args]
        return () if square_of_norm(e) is not None else [(e, sign // SQUARED)]

    def _slopes(self, e: Expr) -> tuple[int, ...]:
        """For the first arguments, whether e rises or falls with each. Zero if that is not known."""
        if e.op != "apply":
            adds = e.op in ("segment_sum", "buffer") or (e.op in ("reduce", "scan") and e.attr[1] == "add")
            return (1,) * (len(e.args) if e.op == "concatenate" else adds or e.op in PICKING)
        a, b = e.args[0], e.args[-1]
        match e.attr:
            case "add" | "opaque":
                return 1, 1
            case "sub" | "neg":
                return (1, -1)[-len(e.args) :]
            case "mul" | "div":
                by_b = self._sign_of_factor(a, b) if e.attr == "mul" else 0
                return self._sign_of_factor(b, a), by_b
            case "select":
                return () if a in self._moving else (0, 1, 1)
            case "pow" if b.op == "number" and b.attr == 1:
                return (1,)
        return () if self._linear else self._nonlinear_slopes(e)

    def _nonlinear_slopes(self, e: Expr) -> tuple[int, ...]:
        """A domain must hold for any value that a substitute can take, not only for the right one."""
        a, b = e.args[0], e.args[-1]
        match e.attr:
            case "abs" | "sqrt" | "root" | "log1p" | "hypot":
                return tuple(map(self.rises_in_size, e.args))
            case "log" | "log10":
                return (self.rises_in_size(a, POSITIVE),)
            case "pow" if b.op == "number" and b.attr > 0:
                return (self.rises_in_size(a) * (SQUARED if b.attr >= 2 else 1),)
        return (1, 1) if e.attr in _RISING else ()

    def _sign_of_factor(self, factor: Expr, other: Expr) -> int:
        if other not in self._kinked:
            return 0
        if factor in self._moving:  # at a zero, the slope by the factor would be that of any value of the substitute
            strict = not self._linear and self.signs[factor] in ({1}, {-1}) and factor not in self.signs.guessed
            return direction(self.signs[factor]) if strict else 0
        return direction(self.signs[factor]) or int(self._is_guess(factor))

    def _is_guess(self, weight: Expr) -> bool:
        """Whether its sign shows only in a solve, as that of a parameter or of 1 - p does."""
        if direction(self.signs[weight]):
            return weight in self.signs.guessed
        parts = parts_of([weight])
        data = [x for x in parts if isinstance(x, Constant) and not x.integer]
        return any(isinstance(x, Parameter) for x in parts) or all(direction(self.signs[x]) for x in data)

    def _checked(self, e: Expr, args: list[Expr]) -> list[Expr]:
        if e.op == "apply" and e.attr in ("mul", "div"):
            for k, weight in enumerate(e.args):
                if weight not in self._moving and self._is_guess(weight):
                    self.has_guesses = True
                    args[k] = apply("select", (direction(self.signs[weight]) or 1) * weight >= 0, weight, math.nan)
        return args
