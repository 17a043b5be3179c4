"""A case is one seeded solve: a problem, a method, and the number of a draw."""

import zlib
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from benchmarks.metamorphic.model import Problem
from benchmarks.metamorphic.problems import problems
from benchmarks.metamorphic.transformation import Transformation, with_inactive_row

#: So many draws in a row share an instance. The first of them leaves it in its original units.
GROUP = 6
#: Methods and families whose solves are slow get one draw in so many.
THINNED = {"cobyla": 6, "chain": 2}


def _generator(name, *numbers):
    return np.random.default_rng([zlib.crc32(name.encode()), *numbers])


@cache
def _instance(problem, seed, group):
    return problem.instance(_generator(problem.name, seed, group))


@dataclass(frozen=True)
class Case:
    problem: Problem
    #: A method's name, with "+" if an inactive inequality is added.
    variant: str
    draw: int
    seed: int = 0

    def __str__(self):
        return f"{self.problem.name}:{self.variant}:{self.draw}:{self.seed}"

    @classmethod
    def named(cls, text):
        name, variant, draw, seed = text.split(":")
        return cls({problem.name: problem for problem in problems(True)}[name], variant, int(draw), int(seed))

    @property
    def method(self):
        return self.variant.rstrip("+")

    @property
    def group(self):
        return self.draw // GROUP

    @property
    def scaled(self):
        return self.draw % GROUP > 0

    @cached_property
    def instance(self):
        plain = _instance(self.problem, self.seed, self.group)
        rng = _generator(self.problem.name, self.seed, self.draw, 1)
        return plain if self.variant == self.method else with_inactive_row(plain, rng)

    @cached_property
    def transformation(self):
        rng = _generator(self.problem.name, self.seed, self.draw, 2)
        return Transformation.draw(self.instance, rng) if self.scaled else Transformation.identity(self.instance)


def cases(names=(), methods=(), draws=66, seed=0, whole_suites=False):
    """`names` are those of families or problems. A method's name picks it with and without the inactive inequality."""
    chosen = [p for p in problems(whole_suites) if not names or {p.family, p.name} & set(names)]
    return [
        Case(problem, variant, draw, seed)
        for problem in chosen
        for variant in problem.methods.split()
        if not methods or {variant, variant.rstrip("+")} & set(methods)
        for draw in range(max(draws // THINNED.get(variant, THINNED.get(problem.family, 1)), min(draws, GROUP)))
    ]
