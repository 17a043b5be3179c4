"""One update of the forest: detach the fronts that a change reaches, and attach new ones in their place."""

from __future__ import annotations  # noqa: I001

from caspar.backends.cpu.native import Indices, Indices32, filled, filled32, native
from caspar.linalg.sparse.fronts import PANEL, cost, list_borders, row_offset
from caspar.linalg.sparse.incremental.analysis import adjacency, find_order, group_vertices
from caspar.linalg.sparse.incremental.fields import (
    BANDS, BASE, BORN, CHANGED, CHILDREN, CLASS, CLASSES, COST, DOF, ELEMENT, ELEMENTS, END_SLOT, FIRST_SLOT, FREE,
    FRONT, HEAD, HOME, INVERSES, JOINS, KEPT, LIST, LIST_CLASS, LISTED, LIVE, MADE, NEXT, NOTE, OWNER, PANELS, PARENT,
    PIVOTS, PLACES, RECORD, ROWS, SLOT, STORED, UPDATES, VERTEX,
)  # fmt: skip

#: The vertices of changed elements are ordered last, as the next change is likely to be near, unless they are more.
#: More would make the root dense.
MOST_LAST = 4
TILE = PANEL * PANEL
#: What `update` returns, if not 0: that the tables have no room.
FULL = 1


@native
def update(
    changed: Indices, wanted: Indices32, held: Indices32, afresh: int, counters: Indices, pending: Indices32,
    elements: Indices32, slots: Indices32, vertices: Indices32, fronts: Indices32, lists: Indices32,
    places: Indices32, sequence: Indices32,
) -> int:  # fmt: skip
    """The `changed` slots get the vertices that are `wanted`, or none for -1. With `afresh`, no front is kept."""
    counters[UPDATES] += 1
    count = _exchange(changed, wanted, held, counters[UPDATES], pending, elements, slots, vertices, fronts)
    count = _detach(count, afresh, counters, pending, elements, vertices, fronts, lists, sequence)

    # The cliques are the pending elements, and the borders of the pending fronts.
    ends = filled(count + 1, 0)
    none = filled(0, 0)
    pairs = 0
    for c in range(count):
        size = _list_clique(pending[c], held, elements, vertices, fronts, lists, none, 0)
        ends[c + 1], pairs = ends[c] + size, pairs + size * size
    members = filled(ends[count], 0)
    for c in range(count):
        _list_clique(pending[c], held, elements, vertices, fronts, lists, members, ends[c])
    top = filled(len(members), 0)
    kinds = filled(4, 0)
    _number(members, counters[UPDATES], vertices, top, kinds)

    n = kinds[3]
    starts = filled(n + 1, 0)
    neighbours = filled32(pairs, 0)
    weights = filled(n, 0)
    order = filled(n, 0)
    front = filled(n, 0)
    parent = filled(n, 0)
    pivots = filled(n, 0)
    border = filled(n, 0)
    for i in range(n):
        weights[i] = vertices[VERTEX * top[i] + DOF]
    adjacency(ends, members, starts, neighbours)
    find_order(starts, neighbours, weights, kinds[1], kinds[2], order)
    made = group_vertices(starts, neighbours, weights, order, front, parent, pivots, border)
    if made < 0:
        return made

    pivot_starts = filled(made + 1, 0)
    border_starts = filled(made + 1, 0)
    above = filled(made, 0)
    for f in range(made):
        pivot_starts[f + 1], border_starts[f + 1] = pivot_starts[f] + pivots[f], border_starts[f] + border[f]
        above[f] = parent[f]
    rows = filled(border_starts[made], 0)
    unused = filled(len(rows), 0)
    list_borders(starts, neighbours, weights, order, front, above, pivot_starts, border_starts, rows, unused)
    columns = filled(pivot_starts[made], 0)
    row = 0
    for i in order[0:n]:
        for k in range(weights[i]):
            columns[row], row = top[i] + k, row + 1

    # A clique goes to the first front that has one of its vertices.
    home = filled(count, made)
    children = filled(made + 1, 0)
    own = filled(made, 0)
    for c in range(count):
        for i in members[ends[c] : ends[c + 1]]:
            home[c] = min(home[c], front[i])
        if pending[c] < 0:
            children[home[c]] += 1
        else:
            own[home[c]] += 1
    record = filled(made + 1, 0)
    for f in range(made):
        children[parent[f]] += 1
        record[f] = _allocate(pivots[f], border[f], children[f] + own[f], counters, fronts, lists)
        if record[f] == 0:
            return FULL
        at = fronts[RECORD * record[f] + LIST]
        for k in range(pivots[f]):
            lists[at + k] = columns[pivot_starts[f] + k]
            vertices[VERTEX * lists[at + k] + FRONT] = record[f]
        for k in range(border[f]):
            lists[at + pivots[f] + k] = columns[rows[border_starts[f] + k]]
        sequence[counters[LIVE]] = record[f]
        counters[LIVE] += 1

    for f in range(made):
        _adopt(record[parent[f]], -record[f], elements, fronts, lists)
    for c in range(count):
        if pending[c] < 0:
            _adopt(record[home[c]], pending[c], elements, fronts, lists)
    for c in range(count):
        if pending[c] >= 0:
            _adopt(record[home[c]], pending[c], elements, fronts, lists)
    for f in record[0:made]:
        _place(f, held, elements, vertices, fronts, lists, places)
    return 0


def _exchange(
    changed: Indices, wanted: Indices32, held: Indices32, now: int, pending: Indices32,
    elements: Indices32, slots: Indices32, vertices: Indices32, fronts: Indices32,
) -> int:  # fmt: skip
    """Give elements their new vertices, and condemn the fronts on the way from either to the root.

    Returns the number of those that have any, which are then pending.
    """
    count, last, unlinked = 0, -1, 0
    for slot in changed[0 : len(changed)]:
        e = slots[SLOT * slot + OWNER]
        if e == last:
            continue
        last, home = e, elements[ELEMENT * e + HOME]
        _condemn(home, fronts)
        for s in range(elements[ELEMENT * e + FIRST_SLOT], elements[ELEMENT * e + END_SLOT]):
            if held[s] >= 0:
                vertices[VERTEX * held[s] + CHANGED], vertices[VERTEX * held[s] + HEAD], unlinked = now, -1, 1
            held[s] = wanted[s]
            if held[s] >= 0:
                vertices[VERTEX * held[s] + CHANGED] = now
                _condemn(vertices[VERTEX * held[s] + FRONT], fronts)
                _link(s, held, slots, vertices)
        elements[ELEMENT * e + HOME] = 0
        if wanted[slot] >= 0:
            pending[count], count = e, count + 1
    if unlinked:
        for v in held[0 : len(held)]:
            if v >= 0:
                vertices[VERTEX * v + HEAD] = -1
        for s in range(len(held)):
            if held[s] >= 0:
                _link(s, held, slots, vertices)
    return count


def _link(slot: int, held: Indices32, slots: Indices32, vertices: Indices32) -> None:
    slots[SLOT * slot + NEXT], vertices[VERTEX * held[slot] + HEAD] = vertices[VERTEX * held[slot] + HEAD], slot


def _condemn(f: int, fronts: Indices32) -> None:
    while f > 0 and fronts[RECORD * f + BORN] > 0:
        fronts[RECORD * f + BORN], f = 0, fronts[RECORD * f + PARENT]


def _detach(
    count: int, afresh: int, counters: Indices, pending: Indices32,
    elements: Indices32, vertices: Indices32, fronts: Indices32, lists: Indices32, sequence: Indices32,
) -> int:  # fmt: skip
    """Free the condemned fronts. Their elements are then pending, and so is each child that stays, as its negative."""
    live = 0
    for f in sequence[0 : counters[LIVE]]:
        at = RECORD * f
        if fronts[at + BORN] > 0 and not afresh:
            sequence[live], live = f, live + 1
            if fronts[at + PARENT] > 0 and fronts[RECORD * fronts[at + PARENT] + BORN] == 0:
                pending[count], count = -f, count + 1
            continue
        start, first = fronts[at + LIST], _members_of(f, fronts) + fronts[at + CHILDREN]
        for e in lists[first : first + fronts[at + ELEMENTS]]:
            if elements[ELEMENT * e + HOME] == f:
                pending[count], count = e, count + 1
        for column in lists[start : start + fronts[at + PIVOTS]]:
            vertices[VERTEX * column + FRONT] = 0
        _account(f, -1, counters, fronts)
        storage, listing = FREE + fronts[at + CLASS], FREE + CLASSES + fronts[at + LIST_CLASS]
        fronts[at + PARENT], counters[storage] = counters[storage], f
        lists[start], counters[listing] = counters[listing], start
    counters[LIVE] = live
    return count


def _members_of(f: int, fronts: Indices32) -> int:
    """Where a front's list has its children, and then its elements."""
    rows = fronts[RECORD * f + ROWS]
    return fronts[RECORD * f + LIST] + rows + 2 * (rows - fronts[RECORD * f + PIVOTS] + 1)


def _account(f: int, sign: int, counters: Indices, fronts: Indices32) -> None:
    pivots = fronts[RECORD * f + PIVOTS]
    counters[COST] += sign * cost(pivots, fronts[RECORD * f + ROWS] - pivots)
    counters[PANELS] += sign * ((pivots + PANEL - 1) // PANEL)


def _list_clique(
    item: int, held: Indices32, elements: Indices32, vertices: Indices32, fronts: Indices32, lists: Indices32,
    members: Indices, start: int,
) -> int:  # fmt: skip
    """Returns the number of its vertices. They are listed from `start` on, if `members` has any room."""
    size, at = 0, -RECORD * item
    first = elements[ELEMENT * item + FIRST_SLOT] if item >= 0 else fronts[at + LIST] + fronts[at + PIVOTS]
    end = elements[ELEMENT * item + END_SLOT] if item >= 0 else fronts[at + LIST] + fronts[at + ROWS]
    while first < end:
        v = held[first] if item >= 0 else lists[first]
        if len(members) > 0:
            members[start + size] = v
        size, first = size + 1, first + (1 if item >= 0 else vertices[VERTEX * v + DOF])
    return size


def _number(members: Indices, now: int, vertices: Indices32, top: Indices, kinds: Indices) -> None:
    """List the members' vertices in `top`, and put their numbers there in their place.

    Those to be ordered freely come first, then those to go last, and then those in so many cliques that ordering them
    would take quadratic time. `kinds` gets where each kind starts, and the end.
    """
    found = filled(len(members), 0)
    n, changed = 0, 0
    for v in members[0 : len(members)]:
        vertices[VERTEX * v + NOTE] = 0
    for v in members[0 : len(members)]:
        if vertices[VERTEX * v + NOTE] == 0:
            found[n], n, changed = v, n + 1, changed + (vertices[VERTEX * v + CHANGED] == now)
        vertices[VERTEX * v + NOTE] += 1
    for kind in range(3):
        kinds[kind + 1] = kinds[kind]
        for v in found[0:n]:
            cliques, last = vertices[VERTEX * v + NOTE], changed <= MOST_LAST and vertices[VERTEX * v + CHANGED] == now
            if kind == (2 if cliques * cliques > 100 * n + 10_000 else last):
                top[kinds[kind + 1]] = v
                kinds[kind + 1] += 1
    for i in range(n):
        vertices[VERTEX * top[i] + NOTE] = i
    for k in range(len(members)):
        members[k] = vertices[VERTEX * members[k] + NOTE]


def _allocate(pivots: int, border: int, members: int, counters: Indices, fronts: Indices32, lists: Indices32) -> int:
    """A front with storage and a list, each rounded up by at most a quarter so that they can be used again; or 0."""
    bands, panels = (pivots + border + PANEL) // PANEL, (pivots + PANEL - 1) // PANEL
    values, kept = bands * (bands + 1) // 2, panels * bands - panels * (panels - 1) // 2
    storage, tiles = 0, 1
    while tiles < values + kept + (bands + PANEL - 1) // PANEL:
        storage, tiles = storage + 1, tiles + max(tiles // 4, 1)
    listing, length = 0, PANEL
    while length < pivots + 3 * border + 2 + members:
        listing, length = listing + 1, length + length // 4

    f, start = counters[FREE + storage], counters[FREE + CLASSES + listing]
    if f > 0:
        counters[FREE + storage] = fronts[RECORD * f + PARENT]
    else:
        f = counters[MADE] + 1
        if RECORD * (f + 1) > len(fronts) or counters[STORED] + TILE * tiles > 2_147_483_647:
            return 0
        counters[MADE], fronts[RECORD * f + BASE] = f, counters[STORED]
        counters[STORED] += TILE * tiles
    if start > 0:
        counters[FREE + CLASSES + listing] = lists[start]
    else:
        start = counters[LISTED] + 1
        if start + length > len(lists):
            return 0
        counters[LISTED] += length

    at = RECORD * f
    fronts[at + KEPT], fronts[at + INVERSES] = (
        fronts[at + BASE] + TILE * values,
        fronts[at + BASE] + TILE * (values + kept),
    )
    fronts[at + BANDS], fronts[at + PIVOTS], fronts[at + ROWS] = bands, pivots, pivots + border
    fronts[at + BORN], fronts[at + LIST], fronts[at + CHILDREN], fronts[at + ELEMENTS] = counters[UPDATES], start, 0, 0
    fronts[at + CLASS], fronts[at + LIST_CLASS] = storage, listing
    _account(f, 1, counters, fronts)
    return f


def _adopt(f: int, item: int, elements: Indices32, fronts: Indices32, lists: Indices32) -> None:
    """Add a child, as its negative, or an element. All children must come first."""
    if item < 0:
        fronts[-RECORD * item + PARENT] = f
    else:
        elements[ELEMENT * item + HOME] = f
    if f > 0:
        lists[_members_of(f, fronts) + fronts[RECORD * f + CHILDREN] + fronts[RECORD * f + ELEMENTS]] = max(item, -item)
        fronts[RECORD * f + (CHILDREN if item < 0 else ELEMENTS)] += 1


def _place(
    f: int, held: Indices32, elements: Indices32, vertices: Indices32, fronts: Indices32, lists: Indices32,
    places: Indices32,
) -> None:  # fmt: skip
    """Tell a front's children and elements where it has their rows."""
    start, rows, first = fronts[RECORD * f + LIST], fronts[RECORD * f + ROWS], _members_of(f, fronts)
    for row in range(rows):
        vertices[VERTEX * lists[start + row] + NOTE] = row
    for child in lists[first : first + fronts[RECORD * f + CHILDREN]]:
        own = fronts[RECORD * child + LIST]
        at = own + fronts[RECORD * child + ROWS]
        for column in lists[own + fronts[RECORD * child + PIVOTS] : at]:
            at = _put_place(lists, at, vertices[VERTEX * column + NOTE])
        _put_place(lists, at, rows)
    first += fronts[RECORD * f + CHILDREN]
    last = first + fronts[RECORD * f + ELEMENTS] - 1
    for item in range(first, last + 1):
        e = lists[item]
        elements[ELEMENT * e + JOINS] = item < last and _are_alike(e, lists[item + 1], held, elements)
        if elements[ELEMENT * e + JOINS]:
            continue
        at = elements[ELEMENT * e + PLACES]
        for v in held[elements[ELEMENT * e + FIRST_SLOT] : elements[ELEMENT * e + END_SLOT]]:
            for k in range(vertices[VERTEX * v + DOF]):
                at = _put_place(places, at, vertices[VERTEX * v + NOTE] + k)
        _put_place(places, at, rows)


def _are_alike(a: int, b: int, held: Indices32, elements: Indices32) -> int:
    """Whether two elements have the same vertices, in the same order."""
    first, other = elements[ELEMENT * a + FIRST_SLOT], elements[ELEMENT * b + FIRST_SLOT]
    count = elements[ELEMENT * a + END_SLOT] - first
    if count != elements[ELEMENT * b + END_SLOT] - other:
        return 0
    while count > 0 and held[first + count - 1] == held[other + count - 1]:
        count -= 1
    return count == 0


def _put_place(table: Indices32, at: int, row: int) -> int:
    table[at], table[at + 1] = row_offset(row), PANEL * row
    return at + 2
