"""The BAL solver of the Caspar inside SymForce 0.12.0, built from cold.

Needs symforce, pybind11, CMake, ninja and nvcc.
"""

import importlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.peers import bal_data

MODULE = "symforce_bal_solver"
DAMPINGS = (1.0, 1e-2, 1e-4)


@dataclass
class Build:
    folder: tempfile.TemporaryDirectory
    dtype: str
    seconds: float


def _apart(function: Any, *arguments: Any) -> Any:
    """In a process of its own: SymForce's settings are global, and a crash must not take the others' figures."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def built(dtype: str) -> Build:
    import cupy

    folder = tempfile.TemporaryDirectory()
    seconds = _apart(generate, Path(folder.name), dtype)
    return Build(folder, dtype, seconds + build(Path(folder.name), cupy.cuda.Device().compute_capability))


def generate(folder: Path, dtype: str) -> float:
    """Write the solver's sources into `folder`. Returns the seconds taken, imports excluded."""
    import symforce

    single = dtype == "float32"
    symforce.set_epsilon_to_number(1e-6 if single else 1e-15)  # must precede the symbolic imports

    import symforce.symbolic as sf
    from symforce.caspar import CasparLibrary, memory

    # The generated methods are named after these classes, the residual and its parameters.
    @dataclass
    class Camera:
        pose: sf.Pose3
        lens: sf.V3

    class Landmark(sf.V3): ...

    class Measurement(sf.V2): ...

    def view(
        camera: Annotated[Camera, memory.TunableShared],
        landmark: Annotated[Landmark, memory.TunableShared],
        measured: Annotated[Measurement, memory.ConstantSequential],
    ) -> sf.V2:
        x, y, z = camera.pose * landmark
        focal, k1, k2 = camera.lens
        ray = sf.V2(-x / z, -y / z)
        n = ray.dot(ray)
        return ray * (focal * (1 + n * (k1 + n * k2))) - measured

    began = time.perf_counter()
    library = CasparLibrary(MODULE, memory.DType.FLOAT if single else memory.DType.DOUBLE)
    library.add_factor(view)
    library.generate(folder)
    return time.perf_counter() - began


def build(folder: Path, architecture: str) -> float:
    """Configure and compile on all cores, for this interpreter and with no download. Returns the seconds taken."""
    import pybind11

    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_ARCHITECTURES": f"{architecture}-real",
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "PYBIND11_FINDPYTHON": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    began = time.perf_counter()
    for arguments in (["-G", "Ninja", "-B", "build", *options], ["--build", "build"]):
        result = subprocess.run(["cmake", *arguments], cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"CMake failed:\n{result.stdout}{result.stderr}")
    return time.perf_counter() - began


def solve(
    module: ModuleType, bal: Any, dtype: str, damping: float, enough: float, iterations: int = 50
) -> dict[str, Any]:
    """One solve, down to a cost of `enough`, with the PCG limits of the hand-written baseline.

    `costs` are the solver's own, at the start and after each iteration.
    """
    import cupy

    quaternions = Rotation.from_rotvec(bal.cameras[:, :3]).as_quat()
    cameras = np.hstack([quaternions, bal.cameras[:, 3:]])
    cameras, points, pixels = (np.array(array, dtype, order="C") for array in (cameras, bal.points, bal.pixels))
    camera_index, point_index = (np.ascontiguousarray(index, np.int32) for index in (bal.camera_index, bal.point_index))
    options = module.SolverParams()
    options.diag_init, options.solver_iter_max, options.score_exit_value = damping, iterations, enough
    options.pcg_iter_max, options.pcg_rel_error_exit = 20, 1e-2

    cupy.cuda.Device().synchronize()
    began = time.perf_counter()
    solver = module.GraphSolver(
        options, Camera_num_max=len(cameras), Landmark_num_max=len(points), view_num_max=len(pixels)
    )
    solver.set_Camera_nodes_from_stacked_host(cameras)
    solver.set_Landmark_nodes_from_stacked_host(points)
    solver.set_view_camera_indices_from_host(camera_index)
    solver.set_view_landmark_indices_from_host(point_index)
    solver.set_view_measured_data_from_stacked_host(pixels)
    solver.finish_indices()
    cupy.cuda.Device().synchronize()
    setup = time.perf_counter() - began

    result = solver.solve(verbose_logging=True)
    cupy.cuda.Device().synchronize()  # raises a kernel's fault, which the solver itself ignores
    if not result.initial_score > 0:
        raise RuntimeError(f"The initial cost is {result.initial_score}: the solver's kernels did not run properly.")

    steps = result.iterations
    return {
        "damping": damping,
        "device_bytes": solver.get_allocation_size(),
        "setup_seconds": setup,
        "seconds": result.runtime,
        "cg_iterations": sum(step.pcg_iter + 1 for step in steps),
        "costs": [result.initial_score, *(step.score_best for step in steps)],
        "times": [0.0, *(step.dt_tot for step in steps)],
    }


def measure(folder: str, arrays: tuple[np.ndarray, ...], dtype: str, enough: float) -> list[dict[str, Any]]:
    """Solve one problem from each initial damping, after a short solve that loads the kernels."""
    sys.path.append(folder)
    module, bal = importlib.import_module(MODULE), bal_data().Bal(*arrays)
    solve(module, bal, dtype, DAMPINGS[0], enough, iterations=1)
    return [solve(module, bal, dtype, damping, enough) for damping in DAMPINGS]


def measure_apart(build: Build, bal: Any, enough: float) -> list[dict[str, Any]]:
    return _apart(measure, build.folder.name, tuple(bal), build.dtype, enough)
