"""Run benchmarks beside their peers, and write their tables into docs/performance.md.

    python -m benchmarks [--target cpu|cuda] [NAME ...]

The page lists them: `<!-- module.function target -->` opens a table, whose rows that function yields. A NAME picks
those that contain it. Each runs in a process of its own. If one fails, its table stays as it was.
"""

import argparse
import multiprocessing
import os
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measuring import table
from caspar.outputs import file_aside

PAGE = Path(__file__).parents[1] / "docs/performance.md"
TABLE = re.compile(r"<!-- ([\w.]+) (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    args, failed = parser.parse_args(), []
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
    known = [name for name, target in TABLE.findall(PAGE.read_text("utf-8")) if target == args.target]
    if unknown := [part for part in args.names if not any(part in name for name in known)]:
        parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    for name in dict.fromkeys(name for part in args.names or [""] for name in known if part in name):
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                text = process.submit(table, name, args.target).result()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        before, opening, rest = PAGE.read_text("utf-8").partition(f"<!-- {name} {args.target} -->\n")
        with file_aside(PAGE) as aside:
            aside.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}", "utf-8")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
