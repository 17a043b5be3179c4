"""COLMAP models beside pycolmap's own bundle adjuster, on the CPU.

Each solver gets the time in which it first comes within 0.1% of the least cost, set-up included, as the least of a few
runs. pycolmap has its best linear solver and thread count, and is stopped at just the iteration that suffices.
"""

import os
import tempfile
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np

import caspar as cp

#: Each has 100 images.
SCENES = {
    "One camera": {"num_rigs": 1, "num_frames_per_rig": 100},
    "A camera for each image": {"num_rigs": 100, "num_frames_per_rig": 1},
    "A rig of four": {"num_rigs": 1, "num_cameras_per_rig": 4, "num_frames_per_rig": 25},
}
REPEATS = 3


def scene(database=None, **options):
    """A synthetic model with half a pixel of noise, and a start off the truth."""
    import pycolmap

    pycolmap.set_random_seed(0)
    model = pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(**options), database)
    noise = {"point2D_stddev": 0.5, "point3D_stddev": 0.02}
    noise |= {"rig_from_world_translation_stddev": 0.02, "rig_from_world_rotation_stddev": 0.5}
    pycolmap.synthesize_noise(pycolmap.SyntheticNoiseOptions(**noise), model)
    return model


def cost_of(model):
    """Half the sum of squared errors, by pycolmap's own projection."""
    total = 0.0
    for image in model.images.values():
        seen = image.get_observation_points2D()
        local = image.cam_from_world() * np.array([model.point3D(x.point3D_id).xyz for x in seen])
        total += 0.5 * np.square(image.camera.img_from_cam(local) - [x.xy for x in seen]).sum()
    return total


def adjusted(model, iterations=100, solver=None, threads=1, **settings):
    """A copy after pycolmap's bundle adjustment, and the seconds that took."""
    import pycolmap

    pycolmap.logging.minloglevel = 2
    model, options = pycolmap.Reconstruction(model), pycolmap.BundleAdjustmentOptions(print_summary=False, **settings)
    options.ceres.solver_options.max_num_iterations, options.ceres.solver_options.num_threads = iterations, threads
    options.ceres.min_num_residuals_for_cpu_multi_threading = 0
    if solver:
        options.ceres.auto_select_solver_type = False
        options.ceres.solver_options.linear_solver_type = solver
        options.ceres.solver_options.preconditioner_type = "SCHUR_JACOBI"
    began = perf_counter()
    pycolmap.bundle_adjustment(model, options)
    return model, perf_counter() - began


def measure(name, target):
    start = scene(num_points3D=10_000, track_length=10, **SCENES[name])
    with tempfile.TemporaryDirectory() as folder:
        start.write_binary(folder)
        began = perf_counter()
        model = cp.formats.read(folder)
        reading = perf_counter() - began
    runs = [model.problem.compile(target=target).solve() for _ in range(REPEATS)]
    theirs, whole = adjusted(start, threads=os.cpu_count())
    goal = 1.001 * min(cost_of(theirs), cost_of(model.reconstruction(runs[0])))
    ours = min(r.seconds["setup"] + r.history["seconds"][np.argmax(r.history["cost"] <= goal)] for r in runs)
    times = {}
    for solver, threads in product(("DENSE_SCHUR", "SPARSE_SCHUR", "ITERATIVE_SCHUR"), {1, os.cpu_count()}):
        run = partial(adjusted, start, solver=solver, threads=threads)
        if enough := next((k for k in range(1, 10) if cost_of(run(k)[0]) <= goal), None):
            times[solver] = min(times.get(solver, np.inf), *(run(enough)[1] for _ in range(REPEATS)))
    return {
        "Scene": name,
        "Caspar, ms": 1e3 * ours,
        "pycolmap at its best, ms": 1e3 * min(times.values()),
        "Caspar to convergence, ms": 1e3 * min(r.seconds["setup"] + r.seconds["solve"] for r in runs),
        "pycolmap's defaults, ms": 1e3 * whole,
        "Reading, s": reading,
        "Compile, s": runs[0].seconds["compile"],
    }


def beside_pycolmap(target):
    return (measure(name, target) for name in SCENES)
