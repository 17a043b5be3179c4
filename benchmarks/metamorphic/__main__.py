"""python -m benchmarks.metamorphic [NAME ...] [--method M] [--draws N] [--seed S] [--no-peers] [--list]

A NAME is a family, a problem, or a case as `--list` prints it. A case is solved alone, with its iterations shown.
"""

import argparse

import numpy as np

from benchmarks import metamorphic
from benchmarks.measuring import cell
from benchmarks.metamorphic import Case, Caspar, all_peers, cases, rows


def show(case, caspar):
    instance, change = case.instance, case.transformation
    with np.printoptions(precision=6, linewidth=120, threshold=40):
        print(*(f"{name}: {value}" for name, value in vars(change).items()), sep="\n")
        result = caspar.solve(case, verbose=True)
        x = change.back(result.x)
        print(f"In the original units:\nfound  {x}, cost {instance.cost(x):.12g}")
        print(f"answer {instance.answer}, cost {instance.optimum:.12g}\n{caspar.record(case, result)}")


def main():
    parser = argparse.ArgumentParser(
        usage=__doc__, description=metamorphic.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--method", action="append", default=[], help="may be repeated; default: all")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--draws", type=int, default=66, help="for each problem and method")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole-suites", action="store_true", help="all of Hock-Schittkowski and NIST")
    parser.add_argument("--no-peers", action="store_true", help="leave out Ipopt and SciPy")
    parser.add_argument("--list", action="store_true", help="print each case that is false or unsolved")
    args = parser.parse_intermixed_args()
    caspar = Caspar(args.target)
    if args.names and all(":" in name for name in args.names):
        for name in args.names:
            show(Case.named(name), caspar)
        return
    if not (chosen := cases(args.names, args.method, args.draws, args.seed, args.whole_suites)):
        parser.error("no problem has these names and methods; hs and nist need $CASPAR_DATA")

    def seen(record):
        if args.list and record.outcome != "solved":
            print("   ", record)

    for k, row in enumerate(rows(chosen, caspar, () if args.no_peers else all_peers(), seen)):
        widths = [14, 14, *map(len, list(row)[2:])]
        for cells in [row] * (k == 0) + [map(cell, row.values())]:
            print(*map(str.ljust, cells, widths), sep="  ", flush=True)


if __name__ == "__main__":
    main()
