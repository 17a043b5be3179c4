"""`caspar demo`: a bundle adjustment whose right answer is known."""

from __future__ import annotations

from time import perf_counter

import typer

from caspar.cli import flags, report
from caspar.formats.bal.synthetic import NOISE, noise_left, scene

#: The estimate of the noise has a standard error of 0.9%.
TOLERANCE = 0.03


def demo(target: flags.Target = None, dtype: flags.Dtype = None, as_json: flags.Json = False) -> None:
    """Solve a made-up bundle adjustment, and check that only the noise that was planted is left."""
    began = perf_counter()
    model = scene()
    made_seconds = perf_counter() - began
    if not as_json:
        print(f"Bundle adjustment: {model}, with {NOISE} px of noise", flush=True)
    result = model.problem.solve(**flags.given(target=target, dtype=dtype), verbose=report.wants_progress(as_json))
    found = noise_left(model, result.cost)
    passed = result.success and abs(found / NOISE - 1) <= TOLERANCE
    if as_json:
        report.print_json(result, made_seconds, check={"planted_noise": NOISE, "found_noise": found, "passed": passed})
    else:
        print(result)
        print(f"Check {'passed' if passed else 'FAILED'}: {found:.3f} px of noise is left, and {NOISE} px was planted")
    raise typer.Exit(0 if passed else 1)
