"""Recover the smooth warp between two images: Σ (I₁(x + u, y + v) - I₀(x, y))² + λ·(‖∇u‖² + ‖∇v‖²), coarse to fine.

python examples/image_alignment.py [--size HEIGHT WIDTH] [--plot PNG]
"""

import argparse

import numpy as np
from scipy import ndimage

import caspar as cp

#: λ, for images whose slopes are about 0.1 a pixel.
SMOOTHNESS = 0.2


def model(first, second):
    """The problem and its flow, which holds v and u for each pixel."""
    height, width = first.shape
    flow = cp.Symbol("flow", (height, width, 2))
    y, x = np.arange(height)[:, None] + flow[..., 0], np.arange(width) + flow[..., 1]
    inside = (y > 0) & (y < height - 1) & (x > 0) & (x < width - 1)
    data = cp.where(
        inside, cp.interpolate(cp.Parameter("second", value=second), y, x) - cp.Parameter("first", value=first), 0
    )
    smooth = cp.Sum(cp.diff(flow, axis=0) ** 2) + cp.Sum(cp.diff(flow, axis=1) ** 2)
    return cp.Problem(cp.Sum(data**2) + SMOOTHNESS * smooth), flow


def enlarged(array, shape, order=1):
    return ndimage.zoom(array, np.divide(shape, array.shape), order=order, mode="nearest", grid_mode=True)


def images(height, width):
    """Two images with detail at all scales, and the flow between them, which reaches 1% of the width."""
    rng, shape = np.random.default_rng(0), (height, width)
    scales = 2 ** np.arange(2, np.log2(height) - 1).astype(int)
    second = (
        sum(enlarged(rng.normal(size=(height // s + 1, width // s + 1)), shape, 3 if s < 8 else 1) for s in scales) / 3
    )
    y, x = np.mgrid[:height, :width]
    truth = 0.01 * width * np.stack([np.sin(5 * x / width + 1) * np.cos(3 * y / height), np.cos(4 * y / height)], -1)
    return (
        ndimage.map_coordinates(second, [y + truth[..., 0], x + truth[..., 1]], order=1, mode="nearest"),
        second,
        truth,
    )


def align(first, second, target, report=lambda result: None):
    start = np.zeros((*first.shape, 2))
    if first.shape[1] > 100:
        coarse = align(
            *(enlarged(ndimage.gaussian_filter(x, 1), np.array(x.shape) // 2) for x in (first, second)), target, report
        )
        start = np.stack(
            [enlarged(coarse[..., k], first.shape) * first.shape[k] / coarse.shape[k] for k in range(2)], -1
        )
    problem, flow = model(first, second)
    report(result := problem.solve({flow: start}, target=target, max_iter=12, options={"linear_solver": "pcg"}))
    return result[flow]


def draw(path, first, flow, errors):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.4), layout="constrained")
    shown = {"The first image": (first, "gray"), "Flow (pixels)": (np.hypot(*flow.T).T, "viridis")}
    for axes, (title, (image, colours)) in zip(
        figure.subplots(1, 3), (shown | {"Error (pixels)": (errors, "magma")}).items()
    ):
        figure.colorbar(axes.imshow(image, colours))
        axes.set(title=title)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=(120, 160))
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    first, second, truth = images(*args.size)
    flow = align(first, second, args.target)
    errors = np.linalg.norm(flow - truth, axis=-1)
    print(f"The flow is off by {errors.mean():.3f} pixels on average")
    if args.plot:
        draw(args.plot, first, flow, errors)
    assert errors.mean() < 0.1


if __name__ == "__main__":
    main()
