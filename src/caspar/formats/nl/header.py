"""The ten lines of text that start an AMPL .nl file of either form."""

from __future__ import annotations

from caspar.formats.nl.records import BINARY_FORMS, BYTE_ORDERS, Lines

#: How many counts each line after the second has at least.
LEAST_COUNTS = (2, 2, 2, 2, 2, 2, 2, 5)


class Opening:
    """The first two lines. A .sol file repeats them, even if it is to refuse the rest."""

    def __init__(self, lines: Lines) -> None:
        self.form = lines.next_key().lower()
        if self.form != "g" and self.form not in BINARY_FORMS:
            raise lines.refusal("an AMPL .nl file starts with g or b" if self.form else "the file is empty")
        count, *words = lines.words("the header") or ["0"]
        #: For the modelling system's own use, and to be given back. A tolerance may follow them.
        self.options, self.tolerance = words[: lines.whole(count)], words[lines.whole(count) :][:1]
        self.unknowns, self.rows, self.objectives, *more = _counts(lines, 3)
        self.logical = any(more[2:3])


class NlHeader(Opening):
    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        if not self.unknowns:
            raise lines.refusal("the problem has no variables")
        if self.logical:
            raise lines.refusal("logical constraints are not supported")
        counts = {}
        for line, least in enumerate(LEAST_COUNTS, 3):
            counts[line] = found = _counts(lines, least)
            if line == 3 and any(found[2:4]):
                raise lines.refusal("complementarity constraints are not supported")
            if line == 6 and self.form != "g" and sum(found[2:3]) not in BYTE_ORDERS:
                raise lines.refusal('its numbers are not IEEE 754. Write text, as AMPL\'s "write gSTUB" does')
            if line == 7 and any(found):
                raise lines.refusal(f"integer variables are not supported, and {sum(found):,} are integer or binary")
        self.arithmetic, self.nonzeros, self.defined = sum(counts[6][2:3]), counts[8], sum(counts[10])


def _counts(lines: Lines, least: int) -> list[int]:
    if len(found := [lines.whole(word) for word in lines.words("the header")]) < least:
        raise lines.refusal(f"this line of the header needs {least} counts, and has {len(found)}")
    return found
