"""Some elements' rows of [J r], as one dense matrix."""

from __future__ import annotations  # noqa: I001

from caspar.backends.cpu.native import Indices, Indices32, filled32, native
from caspar.linalg.sparse.incremental.fields import (
    DOF, ELEMENT, END_SLOT, FIRST_SLOT, HEAD, HEIGHT, NEXT, NUMBERS, OWNER, SLOT, VERTEX, WIDTH,
)  # fmt: skip

#: The bits of -0.0, plus one.
NEGATIVE_ZERO = 1 - 2**63


@native
def gather(
    question: Indices, held: Indices32, elements: Indices32, slots: Indices32, vertices: Indices32,
    numbers: Indices, out: Indices,
) -> int:  # fmt: skip
    """The numbers go as their bits, and `out` is zeros by columns. Returns the rows that it needs.

    `question` has a range of elements; three counts; and then so many columns of three kinds. The elements that have
    any of the first kind are taken too. `out` has the second kind, and then r. The third are left out. If an entry in
    any other is not zero, `question` then starts with its column, and else with -1.
    """
    second = 5 + question[2]
    third = second + question[3]
    height = len(out) // (question[3] + 1)
    place = filled32(len(vertices) // VERTEX, -1)
    chosen = filled32(len(elements) // ELEMENT, 0)
    for column in question[third : third + question[4]]:
        place[column] = -2
    for k in range(question[3]):
        place[question[third - 1 - k]] = question[3] - 1 - k  # one that is listed again stays zero
    for e in range(question[0], question[1]):
        chosen[e] = held[elements[ELEMENT * e + FIRST_SLOT]] >= 0
    for column in question[5:second]:
        slot = vertices[VERTEX * column + HEAD]
        while slot >= 0:
            chosen[slots[SLOT * slot + OWNER]], slot = 1, slots[SLOT * slot + NEXT]
    row, question[0] = 0, -1
    for e in range(len(chosen)):
        for k in range(elements[ELEMENT * e + HEIGHT] if chosen[e] else 0):
            at = elements[ELEMENT * e + NUMBERS] + k * elements[ELEMENT * e + WIDTH]
            for v in held[elements[ELEMENT * e + FIRST_SLOT] : elements[ELEMENT * e + END_SLOT]]:
                for column in range(v, v + vertices[VERTEX * v + DOF]):
                    if numbers[at] != 0 and numbers[at] >= NEGATIVE_ZERO:
                        if place[column] >= 0 and row < height:
                            out[place[column] * height + row] = numbers[at]
                        if place[column] == -1:
                            question[0] = column
                    at += 1
            if row < height:
                out[question[3] * height + row] = numbers[at]
            row += 1
    return row
