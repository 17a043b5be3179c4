"""Which derivatives of a solution are wanted."""

from typing import NamedTuple

from caspar.model.expr import Expr
from caspar.model.symbols import Named


class Tested(NamedTuple):
    """The slacks, which are the problem's last symbol, whose ties are errors; and their rows."""

    first_entry: int
    first_constraint: int
    last_rows_omitted: int


class Question(NamedTuple):
    outputs: tuple[Expr, ...]
    parameters: tuple[Named, ...]
    #: "forward": a row for each entry of the one parameter. "reverse": a row for each entry of the outputs.
    #: "pullback": one row, for the weights in the memory's "seed". Only this sees a manifold's points as numbers.
    #: "jacobian" and "curvature" are not of a solution but of the model at a point: see `Partials`.
    mode: str
    slacks: Tested | None = None
    #: The problem's rows in the form to differentiate by the parameters, if that is another.
    rows: tuple[Expr, ...] = ()
