"""Fit overlapping Voigt peaks on a sloping background to a spectrum of counts, with error bars.

python examples/voigt_spectrum.py [--plot PNG]
"""

import argparse

import numpy as np
from scipy.optimize import curve_fit
from scipy.special import voigt_profile

import caspar as cp

ENERGY = np.linspace(280, 294, 400)  # eV
#: Each peak's area, centre and Lorentzian width; the instrument's Gaussian width; the background's level and slope.
TRUTH = np.array([9000, 3500, 2000, 284.8, 286.3, 288.9, 0.2, 0.3, 0.25, 0.4, 300, 8])
START = np.array([5000, 5000, 1000, 284.5, 286.6, 289.2, 0.3, 0.3, 0.3, 0.5, 200, 0])


def peaks(energy, areas, centres, widths, blur):
    """For numbers and for symbols."""
    return [area * voigt_profile(energy - centre, blur, width) for area, centre, width in zip(areas, centres, widths)]


def spectrum(energy, areas, centres, widths, blur, background):
    return sum(peaks(energy, areas, centres, widths, blur)) + background[0] + background[1] * (energy - 287)


def parts(flat):
    return flat[:3], flat[3:6], flat[6:9], flat[9], flat[10:]


def draw(path, counts, noise, fitted, summary):
    from matplotlib.figure import Figure

    figure, curve = Figure(figsize=(8, 5.5), layout="constrained"), spectrum(ENERGY, *parts(fitted))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.errorbar(ENERGY, counts, noise, fmt=".", color="0.3", markersize=2, linewidth=0.5, label="counts")
    top.plot(ENERGY, curve, color="C3", label="fit")
    for k, peak in enumerate(peaks(ENERGY, *parts(fitted)[:4])):
        centre = summary[f"centre[{k}]"]
        top.fill_between(ENERGY, peak, alpha=0.3, label=f"{centre.value:.3f} ± {centre.error:.3f} eV")
    top.set(title="Three Voigt peaks", ylabel="counts")
    top.legend()
    bottom.plot(ENERGY, (counts - curve) / noise, ".", color="0.3", markersize=3)
    bottom.set(xlabel="energy / eV", ylabel="residual / noise")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    counts = np.random.default_rng(0).poisson(spectrum(ENERGY, *parts(TRUTH)))
    noise = np.sqrt(counts)
    names, lower = ["area", "centre", "width", "blur", "background"], [0, None, 0, 0, None]
    unknowns = [cp.Symbol(name, value=start, lower=low) for name, start, low in zip(names, parts(START), lower)]
    result = cp.Problem(cp.least_squares((spectrum(ENERGY, *unknowns) - counts) / noise)).solve(target=args.target)
    summary, areas = result.summary(absolute_sigma=True), unknowns[0]
    share = result.summary(share=areas[1] / areas.sum(), absolute_sigma=True)["share"]
    print(f"{result}\n\n{summary}\n\nThe second peak has {share.value:.1%} ± {share.error:.1%} of the area")

    theirs, covariance = curve_fit(lambda x, *p: spectrum(x, *parts(p)), ENERGY, counts, START, noise, True)
    errors = np.sqrt(covariance.diagonal())
    apart, unlike = np.max(abs(result.x - theirs) / errors), np.max(abs(summary.errors / errors - 1))
    print(f"SciPy's values are within {apart:.1e} standard errors, and its errors within {unlike:.1e} (relative)")
    if args.plot:
        draw(args.plot, counts, noise, result.x, summary)
    assert result.success and apart < 1e-2 and unlike < 1e-3 and np.all(abs(result.x - TRUTH) < 4 * errors)


if __name__ == "__main__":
    main()
