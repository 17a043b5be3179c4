"""Headless Chromium on a folder that is served to it alone. It is driven through its DevTools pipe."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --remote-debugging-pipe --no-first-run --disable-quic --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --disable-gpu-watchdog "
    "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader"
)
#: Seconds after which a browser that says nothing is taken to hang.
PATIENCE = 600


class Page:
    def __init__(self, process, address):
        self._process, self._address, self._session, self._unread, self._count = process, address, {}, b"", 0
        target = self._call("Target.createTarget", url="about:blank")
        self._session = {"sessionId": self._call("Target.attachToTarget", **target, flatten=True)["sessionId"]}
        self._call("Page.enable")
        self._call("Emulation.setDeviceMetricsOverride", width=390, height=844, deviceScaleFactor=2, mobile=True)

    def _wait(self, wanted):
        while True:
            while b"\0" not in self._unread:
                ready = select.select([self._process.stdout], [], [], PATIENCE)[0]
                received = ready and self._process.stdout.read(1 << 20)
                assert received, "Chromium has ended, or hangs"
                self._unread += received
            text, _, self._unread = self._unread.partition(b"\0")
            if wanted(message := json.loads(text)):
                return message

    def _send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")

    def _call(self, method, **params):
        self._send(method, **params)
        reply = self._wait(lambda message: message.get("id") == self._count)
        assert "result" in reply, reply
        return reply["result"]

    def open(self, path, before=""):
        """`before` is a script that runs ahead of the page's own."""
        script = self._call("Page.addScriptToEvaluateOnNewDocument", source=before)
        self._send("Page.navigate", url=f"{self._address}/{path}")
        self._wait(lambda message: message.get("method") == "Page.frameNavigated" and path in str(message))
        self._wait(lambda message: message.get("method") == "Page.loadEventFired")
        self._call("Page.removeScriptToEvaluateOnNewDocument", **script)

    def run(self, body):
        """What the body of an asynchronous function returns."""
        reply = self._call(
            "Runtime.evaluate", expression=f"(async () => {{{body}}})()", awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def until(self, condition):
        self.run(f"while (!({condition})) await new Promise((wake) => setTimeout(wake, 100));")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def browser(folder):
    """Yields a page of a phone's size."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, **pipes, start_new_session=True) as process:
            try:
                yield Page(process, f"http://127.0.0.1:{server.server_port}")
            finally:
                os.killpg(process.pid, signal.SIGKILL)
                server.shutdown()
