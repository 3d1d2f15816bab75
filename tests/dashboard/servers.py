"""A real `tensorboard` process, and a real browser."""

import base64
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from pathlib import Path

import numpy as np

import tb_nanplugin

PATIENCE_SECONDS = 120

# `tensorboard` imports TensorFlow where it is installed, which takes longer than all that these tests then do.
_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import run_main; sys.exit(run_main())"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(check, seconds=PATIENCE_SECONDS):
    """The first true value of `check`, which may also fail an assertion while it waits."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, "it never came true"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


class TensorBoard:
    def __init__(self, url, pid):
        self.url, self.pid = url, pid

    def fetch(self, path, **parameters):
        """The status, the headers and the body."""
        try:
            response = _DIRECT.open(f"{self.url}{path}?{urllib.parse.urlencode(parameters)}", timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def json(self, path, **parameters):
        status, _, body = self.fetch(path, **parameters)
        assert status == 200, body
        return json.loads(body)

    def ask(self, resource, **parameters):
        return self.json(f"data/plugin/nan/{resource}", **parameters)

    def grid(self, run, attempt=1, split="train", device=""):
        """The first step of each column, and each row's kinds by its key."""
        scope = {"run": run, "attempt": attempt, "split": split, "device": device}
        pages = [self.ask("grid", **scope)]
        pages += [self.ask("grid", **scope, page=page) for page in range(1, pages[0]["pages"])]
        kinds = {}
        for page in pages:
            cells = np.frombuffer(zlib.decompress(base64.b64decode(page["cells"])), np.uint8)
            planes = cells.reshape(3, len(page["rows"]), len(page["first"]))
            kinds |= {row["key"]: row_kinds for row, row_kinds in zip(page["rows"], planes[2], strict=True)}
        return np.array(pages[0]["first"]), kinds

    def runs(self):
        return {row["run"]: row for row in self.ask("runs")["runs"]}


@contextlib.contextmanager
def tensorboard(*flags, preamble="", live=False):
    """Unless `live`, it reads the logdir once and then leaves the cores to the tests."""
    flags = (f"--reload_interval={1 if live else 3600}", *flags)
    program = ["-c", preamble + _WITHOUT_TENSORFLOW]
    command = [sys.executable, *program, "--host=127.0.0.1", "--port=0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:

            def address():
                if process.poll() is not None:
                    raise RuntimeError(f"tensorboard did not start:\n{log.read_text()}")
                return re.search(r"TensorBoard \S+ at (http://\S+)", log.read_text())

            try:
                yield TensorBoard(eventually(address)[1], process.pid)
            finally:
                process.terminate()


def wait_for_report(server, logdir):
    """Until the plugin says of every run what `report` says from the files."""
    expected = {run.run: run for run in tb_nanplugin.report(logdir).runs}

    def agrees():
        assert list(server.runs()) == list(expected)
        for name, run in expected.items():
            shown = server.ask("run", run=name)
            assert (shown["status"], shown["verdict"], shown["facts"]) == (run.status, run.verdict, run.facts)
            assert [(a["last"], a["ended"]) for a in shown["attempts"]] == [
                (a.last_step, a.ended) for a in run.attempts
            ]
        return server.ask("runs")["settled"]

    eventually(agrees)


@contextlib.contextmanager
def chromium():
    """The system's, or else Playwright's own."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=["--disable-gpu"]) as browser,
    ):
        yield browser
