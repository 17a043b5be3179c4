"""Changes to a problem that leave its answer as it is."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from benchmarks.metamorphic.model import Rows

#: Factors reach so many decades either way: one of these is drawn for the cost, the rows and the unknowns each.
DECADES = (0, 2, 4, 8, 8)


@dataclass
class Transformation:
    """The unknowns are y = unit · (x + origin), the cost is weight · (f + constant), and each row has a factor."""

    unit: np.ndarray
    origin: np.ndarray
    weight: float
    constant: float
    factors: np.ndarray

    @classmethod
    def identity(cls, instance):
        n = len(instance.start)
        return cls(np.ones(n), np.zeros(n), 1.0, 0.0, np.ones(len(instance.equal)))

    @classmethod
    def draw(cls, instance, rng):
        def factors(count):
            shared = rng.random() < 0.25  # all large or all small, which independent draws seldom are
            return np.resize(10 ** (rng.choice(DECADES) * rng.uniform(-1, 1, 1 if shared else count)), count)

        def offsets(size, decades):
            reach = 10 ** rng.uniform(0, decades) * (rng.random() < 0.5)
            return reach * size * rng.uniform(-1, 1, np.shape(size))

        unit, (weight,), rows = factors(len(instance.start)), factors(1), factors(len(instance.equal))
        return cls(unit, offsets(instance.size, 4), weight, offsets(instance.scale, 6), rows)

    def forward(self, x):
        return self.unit * (x + self.origin)

    def back(self, y):
        return y / self.unit - self.origin

    def cost(self, model, y, data, library):
        return self.weight * model.cost(self.back(y), data, library) + self.weight * self.constant

    def rows(self, model, y, data, library):
        first = 0
        for value, equal, cone in model.rows(self.back(y), data, library):
            shape = getattr(value, "shape", ())
            count = int(np.prod(shape))
            factor = self.factors[first : first + count].reshape(shape) if shape else self.factors[first]
            yield Rows(factor * value, equal, None if cone is None else factor[..., None] * cone)
            first += count


@cache
def _with_row(model):
    def rows(x, data, library):
        a = data["inactive"]
        return [*model.rows(x, data, library), Rows((a[:2] * x[[0, -1]]).sum(keepdims=True) - a[2])]

    return replace(model, rows=rows)


def with_inactive_row(instance, rng):
    """The same with a linear inequality that holds at the start and at the answer, with a little room or a lot."""
    ends = [0, -1]
    a = rng.normal(size=2) / instance.size[ends]
    if instance.ray is not None and a @ instance.ray[ends] > 0:
        a = -a
    points = np.clip(instance.start, instance.lower, instance.upper), instance.answer
    limit = max(a @ x[ends] for x in points) + 10 ** rng.uniform(0, 6)
    return replace(instance, model=_with_row(instance.model), data=instance.data | {"inactive": np.r_[a, limit]})
