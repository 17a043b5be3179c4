import gc
import os
import shlex
import shutil
import signal
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from caspar.backends import choose
from caspar.backends.cuda import Cuda, driver
from caspar.backends.cuda.batch import source_for, threads_for
from caspar.backends.cuda.launch_tree import BLOCK
from caspar.backends.cuda.source import source_of
from caspar.backends.numpy import Interpreter
from caspar.errors import DeviceError
from caspar.solvers import build

#: The modules whose tests of each target run on WebGPU too, which has only some methods. The second are `slow` there.
ON_WEBGPU = {"test_backends", "test_language", "test_kernels", "test_kernel_language", "test_tiles", "test_volume"}
SLOW_ON_WEBGPU = {
    *("test_special", "test_overflow", "test_solver", "test_solver_geometry", "test_graduation"),
    *("test_sparse_least_squares", "test_dense_least_squares", "test_least_squares_verdicts"),
}
#: In these folders, each case of a test compiles whole solvers.
COMPILING = {"analysis", "api", "execution", "solvers"}
#: CI runs so many of each test's random programs through the compiler.
SEEDS = 20
#: These keep all their cases in CI.
OF_VERDICTS = {"test_false_success", "test_metamorphic", "test_least_squares_verdicts"}


def mark_slow(items):
    """For CI's time: `slow.txt` and late seeds; of those that compile, rehearsals and every other of many cases."""
    listed, cases = set(Path(__file__).with_name("slow.txt").read_text("utf-8").splitlines()), defaultdict(list)
    for item in items:
        seeded = item.path.parent.name == "compiler" and "seed" in item.fixturenames
        if item.nodeid in listed or (seeded and item.callspec.params["seed"] >= SEEDS):
            item.add_marker(pytest.mark.slow)
        stays = item.path.stem in OF_VERDICTS or any(map(item.get_closest_marker, ("cuda", "webgpu", "lowest")))
        if item.path.parent.name in COMPILING and not stays:
            if "[nvrtc" in item.name and item.path.parent.name == "solvers":
                item.add_marker(pytest.mark.slow)
            else:
                cases[item.path, item.originalname].append(item)
    for many in cases.values():
        for item in many[1::2] if len(many) > 3 else ():
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # before tests are picked by their marks
def pytest_collection_modifyitems(items):
    mark_slow(items)
    for item in [x for x in items if x.get_closest_marker("webgpu") and "target" in x.fixturenames]:
        if item.path.stem in SLOW_ON_WEBGPU:
            item.add_marker(pytest.mark.slow)
        elif item.path.stem not in ON_WEBGPU:
            items.remove(item)
    on_gpu = [item for item in items if item.get_closest_marker("cuda")]
    try:
        if on_gpu:
            driver.start()
    except DeviceError as error:
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=str(error)))


def pytest_collection_finish():
    """By now PyTorch and JAX have made half a million objects, which each full collection would walk."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("webgpu"):
        os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa's software driver then builds shaders sooner
        try:
            choose.device_type("webgpu")().adapter.is_software = False  # so that it runs the code of a card
        except DeviceError as error:
            pytest.skip(str(error))


class Rehearsal(Interpreter):
    """CUDA without a GPU: NVRTC compiles the kernels, and the interpreter runs the same launches in warps."""

    lanes, trips = Cuda.lanes, Cuda.trips

    def load(self, code):
        module = super().load(code)
        bind_batch = module.bind_batch

        def build_and_bind(space, ports):
            driver.build(source_for(code.units, space, ports)[1].text, "sm_90", quick=True)
            return bind_batch(space, ports)

        module.bind_batch = build_and_bind
        for unit in [] if self.teams else code.units:
            driver.build(source_of(unit.kernels, BLOCK), "sm_90", quick=True)
        return module

    def for_batches(self, member_bytes, small):
        backend, threads = Rehearsal(self.memory_limit), threads_for(member_bytes)
        backend.lanes, backend.teams, backend.stepwise = min(threads, 32), max(threads // 32, 1), threads == 1
        return backend


@pytest.fixture(
    params=["numpy", "cpu", "nvrtc", *(pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("cuda", "webgpu"))]
)
def target(request, monkeypatch):
    """Each target's name. For "nvrtc" it is "numpy", which then rehearses the CUDA target."""
    if request.param != "nvrtc":
        return request.param
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr("caspar.backends.numpy.Interpreter", Rehearsal)
    return "numpy"


@pytest.fixture
def backend(target):
    return choose.device_type(target)()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache. Workers share one, which CASPAR_TEST_CACHE may name."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        fresh = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
        patch.setenv("CASPAR_CACHE_DIR", os.environ.get("CASPAR_TEST_CACHE", str(fresh)))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_compiler():
    """Compiling C takes more of the tests' time than anything else. Set CC to test with the usual optimisation."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("CC") and sys.platform == "linux" and shutil.which("gcc"):
            patch.setenv("CC", shlex.quote(str(Path(__file__).parent / "helpers" / "quick-cc")))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if "CASPAR_DATA" not in os.environ:
        pytest.skip("CASPAR_DATA is not set")
    return Path(os.environ["CASPAR_DATA"])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CASPAR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def patch_compiler(monkeypatch, request):
    """`monkeypatch.setattr`, for what changes generated code. The cache takes it for an edit of the source."""

    def patch(*arguments):
        monkeypatch.setattr(*arguments)
        edit = f"{build._source_digest()} {request.node.nodeid} {arguments[-2:]}"
        monkeypatch.setattr(build, "_source_digest", lambda: edit)

    return patch


@pytest.fixture
def ctrl_c_after():
    """Presses Ctrl-C after a delay in seconds."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    yield lambda delay: threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
    signal.signal(signal.SIGINT, before)
