"""Generated code under AddressSanitizer and UBSan, and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = [sys.executable, str(Path(__file__).parents[1] / "helpers" / "sanitized.py")]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("names", [[], ["planted"]], ids=["solvers", "planted"])
def test_c(names, tmp_path):
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs libasan")
    checks = "-O0 -fsanitize=address,undefined -fno-sanitize-recover"  # last, as optimising them takes a minute
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec gcc "$@" {checks}\n')
    compiler.chmod(0o755)
    options = "detect_leaks=0:detect_stack_use_after_return=0"  # its fake stack misaligns AVX-512 vectors in GCC 13
    settings = {"CC": str(compiler), "LD_PRELOAD": runtime, "ASAN_OPTIONS": options}
    done = subprocess.run([*SCRIPT, "cpu", *names], env=os.environ | settings, capture_output=True, text=True)
    assert ("out of bounds" in done.stderr) if names else (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", ["schur", "interior_point", "dense", "grid", "descent"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_cuda(tool, name):
    names = ["without_graphs", name]
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    done = subprocess.run([*command, *SCRIPT, "cuda", *names], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and " 0 errors" in done.stdout.replace("(", " "), done.stdout[-3000:] + done.stderr
