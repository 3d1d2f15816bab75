"""`report --html`, and Jupyter."""

import base64
import contextlib
import itertools
import json
import os
import re
import secrets
import subprocess
import sys
import zlib

import playwright.sync_api
import psutil
from playwright.sync_api import expect

from tb_nanplugin._records.history.files import FileSource
from tb_nanplugin._surfaces.cli import main
from tb_nanplugin._surfaces.plugin.library import Library
from tb_nanplugin._surfaces.plugin.parting_view import parting_view
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.saved_page.answers import Answers
from tb_nanplugin._surfaces.saved_page.page import render_page
from tests.dashboard.pages import Page
from tests.dashboard.servers import PATIENCE_SECONDS, eventually
from tests.dashboard.simulated import ORIGIN, simulate
from tests.dashboard.sweep import MARKUP_RUN, MARKUP_TENSOR, write_markup, write_restarted


def test_the_file_has_the_same_views_and_makes_no_request(tab, logdir, tmp_path):
    file = tmp_path / "report.html"
    assert main(["report", str(logdir / "sweep"), "--html", str(file)]) == 1
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    page = Page.at(tab, file.as_uri())

    expect(page.headline).to_have_text(f"first +Inf at step 412 in {ORIGIN} (forward) on GPU:2")
    expect(page.frame.get_by_role("note")).to_contain_text("mixed_float16")
    expect(page.devices).to_contain_text("GPU:210 +Inf412")
    assert page.pixels("posinf") > 50
    assert page.accessibility_faults() == []
    page.press("]", "ArrowRight")
    expect(page.mask).to_contain_text("6,144 NaN of 6,144")
    page.click("Side by side", "tab")
    page.frame.get_by_role("combobox", name="Compare with").select_option("fp32-0")
    expect(page.frame.locator(".parting")).to_contain_text("They part at step 389")
    expect(page.trend.locator(".series.other")).to_have_attribute("d", re.compile("L"))

    tab.wait_for_url(re.compile("other=fp32-0"))
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    expect(Page.at(tab, tab.url).cell).to_contain_text("step 413, GPU:3")


def test_text_stays_text_in_the_file_and_every_attempt_is_there(tab, tmp_path):
    write_markup(tmp_path)
    write_restarted(tmp_path / "restarted")
    file = tmp_path / "report.html"
    file.write_text(render_page(str(tmp_path)), encoding="utf-8")
    page = Page.at(tab, file.as_uri())

    expect(page.run_names.first).to_have_text(MARKUP_RUN)
    expect(page.cell).to_contain_text(MARKUP_TENSOR)
    expect(page.mask).to_contain_text("first at [7, 11]")
    expect(tab.locator("img")).to_have_count(0)
    assert "<img" not in file.read_text(encoding="utf-8")
    page.click("restarted")
    page.frame.locator(".attempts button").first.click()
    expect(page.cell).to_have_text(f"{ORIGIN} (output), step 150, GPU:0: +Inf")


def saved(logdir, budget):
    """The attempts whose heat maps it holds, and the answers for pairs of them."""
    held, pairs = set(), {}
    for key, answer in Answers(FileSource(str(logdir)), budget).by_request.items():
        resource, *parameters = json.loads(key)
        side = tuple(map(dict(parameters).get, ("run", "attempt")))
        if resource == "grid":
            held.add(side)
        for line in zlib.decompress(base64.b64decode(answer)).splitlines() if resource == "partings" else ():
            other, attempt, parting = json.loads(line)
            pairs[side, (other, str(attempt))] = parting
    return held, pairs


def test_the_file_compares_any_two_attempts_whose_histories_it_holds_as_tensorboard_does(tmp_path):
    for number in range(10):
        simulate(tmp_path / f"run{number}", 40, blocks=2, seed=number % 4, fail_at=30 if number % 3 else None)
    simulate(tmp_path / "run1", 40, blocks=2, seed=1)
    held, pairs = saved(tmp_path, 1 << 20)
    assert len(held) > 8
    assert pairs.keys() >= set(itertools.permutations(held, 2))
    library = Library()
    for ((run, attempt), (other, other_attempt)), answer in pairs.items():
        parameters = {"run": run, "attempt": attempt, "other": other, "other_attempt": other_attempt}
        assert answer == parting_view(Query(library, FileSource(str(tmp_path)), parameters))


def test_past_its_budget_the_file_keeps_every_verdict_and_says_what_is_missing(tab, logdir, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_page(str(logdir / "sweep"), budget=0), encoding="utf-8")
    page = Page.at(tab, file.as_uri())
    page.click("fp16-3")
    expect(page.headline).to_contain_text("step 470")
    expect(page.mask).to_contain_text("first at [2, 5, 3, 6]")
    expect(page.frame.locator(".notice")).to_contain_text("left out to keep the file small")


@contextlib.contextmanager
def jupyter(folder):
    """The address of a notebook server that keeps all its state in `folder`, and its token."""
    token = secrets.token_hex()
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "TMPDIR")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | dict.fromkeys(homes, str(folder)) | {"JUPYTER_TOKEN": token, "PATH": path}
    options = ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", *options]
    process = psutil.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL)
    try:
        info = eventually(lambda: "".join(file.read_text() for file in folder.glob("jpserver-*.json")))
        yield json.loads(info)["url"], token
    finally:
        for member in [*process.children(recursive=True), process]:  # The kernel, and the TensorBoard that it started.
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def ran_all_cells(tab, url):
    """Jupyter now and then loses a request that it gets just after its kernel has started."""
    tab.goto(url)
    with contextlib.suppress(playwright.sync_api.TimeoutError):
        tab.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for(state="attached", timeout=30_000)
        tab.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        tab.locator(".jp-OutputArea-output").first.wait_for(timeout=30_000)
        return True
    return False


def test_a_real_notebook_shows_the_tab_and_the_report(browser, logdir, tmp_path):
    sweep = str(logdir / "sweep")
    sources = [
        f"%load_ext tensorboard\n%tensorboard --logdir {sweep} --host 127.0.0.1 --port 0",
        f"import tb_nanplugin\ntb_nanplugin.report({sweep!r})",
    ]
    cells = [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": None}
        for source in sources
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    (tmp_path / "nan.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 4})
    )

    with jupyter(tmp_path) as (url, token), browser.new_page(viewport={"width": 1366, "height": 2000}) as tab:
        tab.set_default_timeout(PATIENCE_SECONDS * 1000)
        eventually(lambda: ran_all_cells(tab, f"{url}notebooks/nan.ipynb?token={token}"))

        board = tab.frame_locator("iframe[id^=tensorboard-frame]")
        board.get_by_role("tab", name="NaN").wait_for()
        verdict = f"first +Inf at step 412 in {ORIGIN} (forward) on GPU:2"
        expect(board.frame_locator("iframe").locator(".verdict h1")).to_have_text(verdict)
        report = Page(tab, tab.frame_locator("iframe[title='NaN report']"))
        expect(report.headline).to_have_text(verdict)
        report.press("ArrowLeft")
        expect(report.cell).to_contain_text("step 411")
