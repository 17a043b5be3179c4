"""Which CUDA suits which card and driver, with both played by stand-ins."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import caspar as cp
from caspar.backends import choose
from caspar.backends.cuda import driver

#: From NVIDIA's release notes.
ARCHITECTURES = {
    (12, 4): [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90],
    (12, 9): [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 120],
    (13, 0): [75, 80, 86, 87, 89, 90, 100, 120],
}


@pytest.mark.parametrize(
    ("card", "newest", "nvrtc", "advice"),
    [
        (90, 13000, (13, 0), None),
        (61, 13000, (12, 9), None),
        (90, 12040, (12, 9), None),
        (70, 13000, (13, 0), "`cuda12`"),
        (90, 12080, (13, 0), "`cuda12`"),
        (120, 13000, (12, 4), "`cuda13`"),
        (52, 12080, (12, 9), "Pascal"),
    ],
)
def test_auto_takes_only_a_gpu_that_can_run(card, newest, nvrtc, advice, monkeypatch):
    prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
    calls = SimpleNamespace(
        CUdevice_attribute=SimpleNamespace(**{prefix + "MAJOR": 0, prefix + "MINOR": 1}),
        cuDeviceGet=lambda index: (0, index),
        cuDeviceGetAttribute=lambda kind, device: (0, divmod(card, 10)[kind]),
        cuDriverGetVersion=lambda: (0, newest),
    )
    answers = {"start": calls, "device_names": ["a"], "nvrtc_version": nvrtc, "architectures": ARCHITECTURES[nvrtc]}
    for name, answer in answers.items():
        monkeypatch.setattr(driver, name, lambda answer=answer: answer)
    if advice is None:
        assert choose.has_gpu()
        return
    with pytest.warns(cp.CasparWarning, match=advice):
        assert choose.backend_for("auto", 0, {}, large=True).name == "cpu"
    with pytest.raises(cp.DeviceError, match=advice):
        choose.backend_for("cuda", 0, {}, large=True)


@pytest.mark.lowest
def test_nvrtc_lists_its_architectures():
    pytest.importorskip("cuda.bindings.nvrtc")
    assert 90 in driver.architectures()


@pytest.mark.parametrize(
    ("cards", "version", "extra"),
    [
        ("9.0", "13.0", "cuda13"),
        ("12.0", "13.1", "cuda13"),
        ("7.5", "13.0", "cuda13"),
        ("9.0", "12.8", "cuda12"),
        ("12.0 6.1", "13.0", "cuda12"),
        ("7.0", "13.0", "cuda12"),
        ("5.2", "12.8", ""),
    ],
)
def test_the_scripts_choose_the_extra(cards, version, extra, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\n[ $# = 0 ] && echo '| CUDA Version: {version} |' || printf '%s\\n' {cards}\n")
    tool.chmod(0o755)
    setup, env = Path(__file__).parents[2] / "scripts/setup.sh", {"PATH": f"{tmp_path}:{os.defpath}", "CC": "cc"}
    found = subprocess.run(["sh", "-c", '. "$0"; machine_extras', setup], env=env, capture_output=True, text=True)
    assert found.stdout.strip() == extra


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["handle", "attribute"])
def test_a_stream_in_a_fresh_thread(kind):
    """An older PyTorch's stream has only the attribute."""
    from concurrent.futures import ThreadPoolExecutor

    import cupy

    own, x = cupy.cuda.Stream(non_blocking=True), cp.Symbol("x")
    stream = own.ptr if kind == "handle" else SimpleNamespace(cuda_stream=own.ptr)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(cp.Problem((x - 2) ** 2).solve, target="cuda", options={"stream": stream}).result()
    assert result.success and result[x] == pytest.approx(2)
