"""WebGPU beside CUDA on one card: the same iterations from the same start."""

from benchmarks import bundle_adjustment
from examples import image_alignment

ITERATIONS, REPEATS = 12, 3


def problems(pixels, observations):
    """Each with its start. That of the images is off by a tenth, as after a coarser level."""
    first, second, truth = image_alignment.images(*pixels)
    problem, flow = image_alignment.model(first, second)
    yield f"Image alignment, {first.size / 1e6:.0f} megapixels", problem, {flow: 0.9 * truth}
    bal = bundle_adjustment.read("Ladybug-49", observations)
    yield f"Bundle adjustment, {len(bal.pixels) / 1e6:.0f} million observations", bundle_adjustment.model(bal)[0], None


def quickest(problem, start, target):
    """The first solve also builds the shaders."""
    solver = problem.compile(target=target, dtype="float32")
    results = [solver.solve(start, max_iter=ITERATIONS) for _ in range(1 + REPEATS)]
    return min(results, key=lambda result: result.seconds.solve)


def beside_cuda(target, pixels=(3000, 4000), observations=(1778, 5_000_000)):
    for name, problem, start in problems(pixels, observations):
        ours, theirs = (quickest(problem, start, x) for x in ("webgpu", target))
        yield {
            "Problem": name,
            "WebGPU, ms": 1e3 * ours.seconds.solve,
            "CUDA, ms": 1e3 * theirs.seconds.solve,
            "Ratio": ours.seconds.solve / theirs.seconds.solve,
            "Costs differ by": f"{abs(ours.cost / theirs.cost - 1):.0e}",
        }
