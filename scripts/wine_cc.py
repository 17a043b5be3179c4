"""A C compiler for Python under Wine: Linux's zig, building for Windows. Wine lacks calls that Windows' zig makes.

Wine can start a Linux program, but cannot wait for one. So that leaves its status in a file.
"""

import ctypes
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

on_linux = ctypes.windll.kernel32.wine_get_unix_file_name
on_linux.restype = ctypes.c_char_p
here = on_linux(os.getcwd()).decode()
script, output, status = (Path(f"cc-{os.getpid()}.{suffix}") for suffix in ("sh", "txt", "status"))
zig, *arguments = (word.replace("\\", "/") for word in sys.argv[1:])
command = f"cd {shlex.quote(here)}; {shlex.join([zig, 'cc', '-target', 'x86_64-windows-gnu', *arguments])}"
script.write_bytes(f"{command} >{output} 2>&1; echo $? >{script}.end; mv {script}.end {status}".encode())
subprocess.run(["start.exe", "/unix", "/bin/sh", f"{here}/{script}"], check=True)
while not status.exists():
    time.sleep(0.05)
sys.stderr.buffer.write(output.read_bytes())
code = int(status.read_bytes())
for file in (script, output, status):
    file.unlink()
sys.exit(code)
