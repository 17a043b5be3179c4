"""Are verdicts true in any units? Problems with known answers are transformed, solved, and judged independently.

The cost, each row and each unknown get factors from 1e-8 to 1e8; origins are shifted; a constant is added to the cost,
and an inactive inequality to the constraints. "Solved" is the share of transformed problems that end in the true
verdict, of those that the same method solves in their original units.
"""

from benchmarks.metamorphic.cases import Case, cases
from benchmarks.metamorphic.report import row
from benchmarks.metamorphic.solving import Caspar

__all__ = ["Case", "Caspar", "all_peers", "cases", "rows", "verdicts"]


def rows(chosen, caspar, peers=(), seen=lambda record: None):
    """A row for each family and method, and one for all. `seen` is given each of Caspar's records."""
    groups, ours, theirs = {}, [], {peer.name: [] for peer in peers}
    for case in chosen:
        groups.setdefault((case.problem.family, case.method), []).append(case)
    for (family, method), group in groups.items():
        records = [caspar.run(case) for case in group]
        others = {peer.name: [peer.run(case) for case in group if peer.takes(case)] for peer in peers}
        for record in records:
            seen(record)
        ours += records
        for name in theirs:
            theirs[name] += others[name]
        yield row(family, method, records, others)
    yield row("All", "", ours, theirs)


def all_peers():
    from benchmarks.metamorphic.peers import Ipopt, SciPy  # they need CasADi

    return Ipopt(), SciPy()


def verdicts(target):
    yield from rows(cases(), Caspar(target), all_peers() if target == "cpu" else ())
