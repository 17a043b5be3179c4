"""Generated code under AddressSanitizer and UBSan, and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = [sys.executable, str(Path(__file__).with_name("sanitized.py"))]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("names", [[], ["planted"]], ids=["solvers", "planted"])
def test_c(names):
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs libasan")
    # Checks as calls take a fraction of the time to compile.
    compiler = "gcc -fsanitize=address,undefined -fno-sanitize-recover"
    compiler += " --param=asan-instrumentation-with-call-threshold=0"
    settings = {"CC": compiler, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([*SCRIPT, "cpu", *names], env=os.environ | settings, capture_output=True, text=True)
    assert ("out of bounds" in done.stderr) if names else (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", ["schur", "interior_point", "dense", "grid", "descent"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_cuda(tool, name):
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    done = subprocess.run([*command, *SCRIPT, "cuda", name], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and " 0 errors" in done.stdout.replace("(", " "), done.stdout[-3000:] + done.stderr
