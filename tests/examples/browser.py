"""Serves the JavaScript example on loopback, and reads what its page shows in headless Chromium."""

import functools
import http.server
import os
import queue
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlencode

from tests.bundles import scratch_folder
from tests.install.prerequisites import missing

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# Added to the page as it is served, to send back its text, or whatever kept it from having any.
_REPORTER = """<script>
const report = (body) => fetch("/", { method: "POST", body });
const shown = document.querySelector("output");
shown.addEventListener("change", () => report(shown.value));
addEventListener("error", (event) => report(`uncaught: ${event.message}`), true);
</script>"""


def text_on_the_page(example, bundle, **query):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not browser:
        missing("Chromium is not installed")
    site, reports = scratch_folder(), queue.SimpleQueue()
    for name in "model.js", "node_modules":
        (site / name).symlink_to(example / name)
    if bundle:
        (site / "bundle").symlink_to(bundle.folder)
    (site / "index.html").write_bytes(Path(example, "index.html").read_bytes() + _REPORTER.encode())

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            reports.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    handler = functools.partial(Handler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/?{urlencode(query)}"
        as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # it won't start as root otherwise
        command = [browser, *_FLAGS, *as_root, f"--user-data-dir={scratch_folder()}", address]
        environment = os.environ | {"TMPDIR": str(scratch_folder())}  # a kill leaves its files
        with subprocess.Popen(command, env=environment, start_new_session=True) as process:
            try:
                return reports.get(timeout=120)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
                server.shutdown()
