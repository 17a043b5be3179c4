"""What an .nl file says, checked against its header. The format is that of "Writing .nl Files" (Gay, 2005)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from caspar.formats.nl.expressions import Token, read_tokens
from caspar.formats.nl.header import NlHeader
from caspar.formats.nl.records import Records
from caspar.formats.numbers import quoted

SOS_SUFFIXES = ("sos", "sosno", "sosref")
#: The bit in a suffix's kind which says that its values are not integers.
REAL_VALUED = 4
#: Modelling systems write such numbers for "no limit".
INFINITE = 1e20


@dataclass
class Body:
    """A constraint's, an objective's or a defined variable's value: an expression plus a linear part."""

    tokens: list[Token] = field(default_factory=list)
    linear: dict[int, float] = field(default_factory=dict)
    name: str = ""
    line: int | None = None
    maximize: bool = False


class Segments:
    """Everything grows as its records arrive, whatever the header promises."""

    def __init__(self, header: NlHeader, records: Records) -> None:
        self.header, self._records, self._variables = header, records, header.unknowns + header.defined
        self.constraints: dict[int, Body] = {}
        self.objectives: dict[int, Body] = {}
        self.defined: dict[int, Body] = {}
        self.start: dict[int, float] = {}
        self.bounds: list[tuple[float, float]] = []
        self.ranges: list[tuple[float, float]] = []
        readers: dict[str, Callable[[], object]] = {
            "C": self._constraint,
            "O": self._objective,
            "V": self._definition,
            "J": lambda: self._linear(self.constraints, "a constraint", header.rows),
            "G": lambda: self._linear(self.objectives, "an objective", header.objectives),
            "b": lambda: self.bounds.extend(self._each_limit("the bounds", header.unknowns)),
            "r": lambda: self.ranges.extend(self._each_limit("the ranges", header.rows)),
            "x": lambda: self.start.update(self._pairs(records.integer("a count"), "the start", header.unknowns)),
            "d": lambda: self._pairs(records.integer("a count"), "the starting duals", header.rows),
            **dict.fromkeys(
                "kK", lambda: [records.integer("a column count") for _ in range(records.integer("a count"))]
            ),
            "S": self._suffix,
        }
        while key := records.next_key():
            if key == "F":
                name = records.fields("iiiw", "an imported function")[-1]
                raise records.refusal(f"the imported function {quoted(name)} is not supported")
            if key == "L":
                raise records.refusal("logical constraints are not supported")
            if key not in readers:
                raise records.refusal(f"{quoted(key)} starts no segment: is the count of the one before it wrong?")
            readers[key]()
        self._check_counts()

    def _constraint(self) -> None:
        row = self._records.integer("a constraint", self.header.rows)
        self._expression(self.constraints.setdefault(row, Body()), f"C{row}", self._variables)

    def _objective(self) -> None:
        number, sense = self._records.fields("ii", "an objective")
        body = self.objectives.setdefault(self._records.whole(number, "an objective", self.header.objectives), Body())
        body.maximize = self._records.whole(sense, "a sense", 2) == 1
        self._expression(body, f"O{number}", self._variables)

    def _definition(self) -> None:
        word, count, _ = self._records.fields("iii", "a defined variable")
        if (number := self._records.whole(word, "a defined variable", self._variables)) < self.header.unknowns:
            raise self._records.refusal(f"variable {number} is an unknown, and cannot be defined")
        body = self.defined.setdefault(number, Body())
        body.linear = self._pairs(self._records.whole(count), "a linear part", number)
        self._expression(body, f"V{number}", number)

    def _expression(self, body: Body, segment: str, variables: int) -> None:
        if body.tokens:
            raise self._records.refusal(f"the segment {segment} is repeated")
        body.name, body.line = self._records.comment.strip() or segment, self._records.line
        body.tokens = read_tokens(self._records, variables)

    def _linear(self, bodies: dict[int, Body], what: str, total: int) -> None:
        number, count = self._records.fields("ii", "a linear part")
        body = bodies.setdefault(self._records.whole(number, what, total), Body())
        if body.linear:
            raise self._records.refusal("this linear part is repeated")
        body.linear = self._pairs(self._records.whole(count), "a linear part", self.header.unknowns)

    def _pairs(self, count: int, what: str, below: int, kinds: str = "in", finite: bool = True) -> dict[int, float]:
        records, pairs = self._records, {}
        for _ in range(count):
            word, value = records.fields(kinds, what)
            if (index := records.whole(word, f"an index in {what}", below)) in pairs:
                raise records.refusal(f"the index {index} is repeated in {what}")
            pairs[index] = records.number(value, finite)
        return pairs

    def _each_limit(self, what: str, count: int) -> list[tuple[float, float]]:
        self._records.fields("", what)
        return [self._limits(what) for _ in range(count)]

    def _limits(self, what: str) -> tuple[float, float]:
        """By the key: 0 both limits, 1 an upper, 2 a lower, 3 none, 4 equal."""
        records = self._records
        if (kind := records.whole(records.key(what), f"a kind of limit in {what}", 6)) == 5:
            raise records.refusal("complementarity constraints are not supported")
        values = [records.number(word, finite=False) for word in records.fields("n" * (2, 1, 1, 0, 1)[kind], what)]
        lower = values[0] if kind in (0, 2, 4) else -math.inf
        upper = values[-1] if kind in (0, 1, 4) else math.inf
        if lower == math.inf or upper == -math.inf:
            raise records.refusal("no finite number is within these limits")
        if lower == upper:
            return lower, upper
        return lower if lower > -INFINITE else -math.inf, upper if upper < INFINITE else math.inf

    def _suffix(self) -> None:
        records = self._records
        kind, count, name = records.fields("iiw", "a suffix")
        if name in SOS_SUFFIXES:
            raise records.refusal(f"special ordered sets (SOS, the suffix {name}) are not supported")
        kinds = "in" if records.whole(kind, "a kind of suffix") & REAL_VALUED else "ii"
        self._pairs(records.whole(count), "a suffix", 2**31, kinds, finite=False)

    def _check_counts(self) -> None:
        header, constraints, objectives = self.header, self.constraints.values(), self.objectives.values()
        for what, found, promised in (
            ("constraints", sum(bool(body.tokens) for body in constraints), header.rows),
            ("objectives", sum(bool(body.tokens) for body in objectives), header.objectives),
            ("defined variables", len(self.defined), header.defined),
            ("bounds", len(self.bounds), header.unknowns),
            ("ranges", len(self.ranges), header.rows),
            ("nonzeros in the Jacobian", sum(len(body.linear) for body in constraints), header.nonzeros[0]),
            ("nonzeros in the gradients", sum(len(body.linear) for body in objectives), header.nonzeros[1]),
        ):
            if found != promised:
                cause = f"the header counts {promised:,} {what}, and the file has {found:,}"
                raise self._records.refusal(f"{cause}: it is cut short, or its counts are wrong")
