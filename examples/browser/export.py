"""Export image alignment for a browser, with a page that aligns two pictures and shows the motion between them.

python -m examples.browser.export FOLDER [--size HEIGHT WIDTH]
python -m http.server --directory FOLDER --bind 127.0.0.1
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from examples.image_alignment import model


def export(folder, size):
    """The images are parameters, which the page gives. Exporting needs no GPU, and no compiler."""
    problem, _ = model(np.zeros(size), np.zeros(size))
    problem.compile(target="numpy", options={"linear_solver": "pcg"}).export(folder, format="webgpu")
    shutil.copy(Path(__file__).with_name("index.html"), folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--size", type=int, nargs=2, default=(96, 128))
    args = parser.parse_args()
    export(args.folder, args.size)


if __name__ == "__main__":
    main()
