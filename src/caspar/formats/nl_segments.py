"""What a text .nl file says, checked against its header. The format is that of "Writing .nl Files" (Gay, 2005)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from caspar.formats.nl_expressions import Token, read_tokens
from caspar.formats.nl_lines import Lines
from caspar.formats.numbers import quoted

#: How many counts each line of the header after the first has at least.
HEADER = (3, 2, 2, 2, 2, 2, 2, 2, 5)
SOS_SUFFIXES = ("sos", "sosno", "sosref")
#: Modelling systems write such numbers for "no limit".
INFINITE = 1e20


@dataclass
class Body:
    """A constraint's, an objective's or a defined variable's value: an expression plus a linear part."""

    tokens: list[Token] = field(default_factory=list)
    linear: dict[int, float] = field(default_factory=dict)
    name: str = ""
    line: int = 0
    maximize: bool = False


class Segments:
    """Everything grows as its lines arrive, whatever the header promises."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._header()
        self.constraints: dict[int, Body] = {}
        self.objectives: dict[int, Body] = {}
        self.defined: dict[int, Body] = {}
        self.start: dict[int, float] = {}
        self.bounds: list[tuple[float, float]] = []
        self.ranges: list[tuple[float, float]] = []
        readers: dict[str, Callable[[str], object]] = {
            "C": self._constraint,
            "O": self._objective,
            "V": self._definition,
            "J": lambda text: self._linear(text, self.constraints, "a constraint", self.rows),
            "G": lambda text: self._linear(text, self.objectives, "an objective", self._goals),
            "b": lambda text: self.bounds.extend(self._limits("the bounds") for _ in range(self.unknowns)),
            "r": lambda text: self.ranges.extend(self._limits("the ranges") for _ in range(self.rows)),
            "x": lambda text: self.start.update(self._pairs(text, "the start", self.unknowns)),
            "d": lambda text: self._pairs(text, "the starting duals", self.rows),
            "k": lambda text: [lines.whole(lines.take("the column counts")) for _ in range(lines.whole(text))],
            "S": self._suffix,
        }
        for text in lines:
            if text[0] == "F":
                raise lines.refusal(f"the imported function {quoted(text.split()[-1])} is not supported")
            if text[0] == "L":
                raise lines.refusal("logical constraints are not supported")
            if text[0] not in readers:
                raise lines.refusal(f"{quoted(text)} starts no segment: is the count of the one before it wrong?")
            readers[text[0]](text[1:])
        self._check_counts()

    def _header(self) -> None:
        lines = self._lines
        first = next(lines, "")
        if first[:1] == "b":
            raise lines.refusal('binary .nl files are not supported. Write text, as Pyomo and AMPL\'s "write gSTUB" do')
        if first[:1] != "g":
            raise lines.refusal("an AMPL .nl file starts with g and its options" if first else "the file is empty")
        count, *words = first[1:].split() or ["0"]
        #: For the modelling system's own use, and to be given back. A tolerance may follow them.
        self.options, self.tolerance = words[: lines.whole(count)], words[lines.whole(count) :][:1]
        counts = []
        for k, least in enumerate(HEADER):
            counts.append(found := [lines.whole(word) for word in lines.take("the header").split()])
            if len(found) < least:
                raise lines.refusal(f"this line of the header needs {least} counts, and has {len(found)}")
            if k == 0 and not found[0]:
                raise lines.refusal("the problem has no variables")
            if k == 0 and any(found[5:6]):
                raise lines.refusal("logical constraints are not supported")
            if k == 1 and any(found[2:4]):
                raise lines.refusal("complementarity constraints are not supported")
            if k == 5 and any(found):
                raise lines.refusal(f"integer variables are not supported, and {sum(found):,} are integer or binary")
        self.unknowns, self.rows, self._goals = counts[0][:3]
        self._nonzeros, self._variables = counts[6], self.unknowns + sum(counts[8])

    def _constraint(self, text: str) -> None:
        row = self._lines.whole(text, "a constraint", self.rows)
        self._expression(self.constraints.setdefault(row, Body()), f"C{row}", self._variables)

    def _objective(self, text: str) -> None:
        number, sense = self._lines.words(text, 2, "an objective")
        body = self.objectives.setdefault(self._lines.whole(number, "an objective", self._goals), Body())
        body.maximize = self._lines.whole(sense, "a sense", 2) == 1
        self._expression(body, f"O{number}", self._variables)

    def _definition(self, text: str) -> None:
        word, count, _ = self._lines.words(text, 3, "a defined variable")
        if (number := self._lines.whole(word, "a defined variable", self._variables)) < self.unknowns:
            raise self._lines.refusal(f"variable {number} is an unknown, and cannot be defined")
        body = self.defined.setdefault(number, Body())
        body.linear = self._pairs(count, "a linear part", number)
        self._expression(body, f"V{number}", number)

    def _expression(self, body: Body, segment: str, variables: int) -> None:
        if body.tokens:
            raise self._lines.refusal(f"the segment {segment} is repeated")
        body.name, body.line = self._lines.comment.strip() or segment, self._lines.line
        body.tokens = read_tokens(self._lines, variables)

    def _linear(self, text: str, bodies: dict[int, Body], what: str, total: int) -> None:
        number, count = self._lines.words(text, 2, "a linear part")
        body = bodies.setdefault(self._lines.whole(number, what, total), Body())
        if body.linear:
            raise self._lines.refusal("this linear part is repeated")
        body.linear = self._pairs(count, "a linear part", self.unknowns)

    def _pairs(self, count: str, what: str, below: int, finite: bool = True) -> dict[int, float]:
        lines, pairs = self._lines, {}
        for _ in range(lines.whole(count)):
            word, value = lines.words(lines.take(what), 2, what)
            if (index := lines.whole(word, f"an index in {what}", below)) in pairs:
                raise lines.refusal(f"the index {index} is repeated in {what}")
            pairs[index] = lines.number(value, finite)
        return pairs

    def _limits(self, what: str) -> tuple[float, float]:
        """By the first word: 0 both limits, 1 an upper, 2 a lower, 3 none, 4 equal."""
        lines = self._lines
        text = lines.take(what)
        if (kind := lines.whole(text.split()[0], f"a kind of limit in {what}", 6)) == 5:
            raise lines.refusal("complementarity constraints are not supported")
        values = [lines.number(word, finite=False) for word in lines.words(text, (3, 2, 2, 1, 2)[kind], what)[1:]]
        lower = values[0] if kind in (0, 2, 4) else -math.inf
        upper = values[-1] if kind in (0, 1, 4) else math.inf
        if lower == math.inf or upper == -math.inf:
            raise lines.refusal("no finite number is within these limits")
        if lower == upper:
            return lower, upper
        return lower if lower > -INFINITE else -math.inf, upper if upper < INFINITE else math.inf

    def _suffix(self, text: str) -> None:
        _, count, name = self._lines.words(text, 3, "a suffix")
        if name in SOS_SUFFIXES:
            raise self._lines.refusal(f"special ordered sets (SOS, the suffix {name}) are not supported")
        self._pairs(count, "a suffix", 2**31, finite=False)

    def _check_counts(self) -> None:
        constraints, objectives = self.constraints.values(), self.objectives.values()
        for what, found, promised in (
            ("constraints", sum(bool(body.tokens) for body in constraints), self.rows),
            ("objectives", sum(bool(body.tokens) for body in objectives), self._goals),
            ("defined variables", len(self.defined), self._variables - self.unknowns),
            ("bounds", len(self.bounds), self.unknowns),
            ("ranges", len(self.ranges), self.rows),
            ("nonzeros in the Jacobian", sum(len(body.linear) for body in constraints), self._nonzeros[0]),
            ("nonzeros in the gradients", sum(len(body.linear) for body in objectives), self._nonzeros[1]),
        ):
            if found != promised:
                cause = f"the header counts {promised:,} {what}, and the file has {found:,}"
                raise self._lines.refusal(f"{cause}: it is cut short, or its counts are wrong")
