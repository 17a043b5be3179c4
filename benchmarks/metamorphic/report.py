"""From records to the rows of a table."""

from statistics import median


def false_verdicts(records):
    return [record for record in records if record.outcome == "false"]


def comparable(records):
    """The transformed solves of instances that the same method solves in their original units."""

    def key(case):
        return case.problem.name, case.method, case.seed, case.group

    solved = {key(r.case) for r in records if not r.case.scaled and r.outcome == "solved"}
    return [r for r in records if r.case.scaled and key(r.case) in solved]


def share_solved(records):
    outcomes = [record.outcome for record in comparable(records)]
    return outcomes.count("solved") / len(outcomes) if outcomes else None


def _percent(records):
    return "" if (share := share_solved(records)) is None else f"{100 * share:.1f}%"


def _iterations(records, scaled):
    counts = [r.iterations for r in records if r.case.scaled == scaled and r.outcome == "solved"]
    return round(median(counts)) if counts else ""


def row(family, method, records, peers):
    """`peers` holds each other solver's records of the same cases."""
    cells = {
        "Family": family,
        "Method": method,
        "Solves": len(records),
        "False": len(false_verdicts(records)),
        "Solved": _percent(records),
        "Iterations, unscaled": _iterations(records, False),
        "Iterations, scaled": _iterations(records, True),
    }
    for name, theirs in peers.items():
        cells |= {f"{name} false": len(false_verdicts(theirs)) if theirs else "", f"{name} solved": _percent(theirs)}
    return cells
