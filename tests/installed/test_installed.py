"""The package as a user gets it: from a git URL, in a new environment outside the checkout, with no Node."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dashboard.pages import Page
from tests.dashboard.servers import chromium, tensorboard, wait_for_report

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The programs of an environment that has no framework."""
    home = tmp_path_factory.mktemp("user")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{CHECKOUT.as_uri()}", cwd=home)
    succeed(sys.executable, "-m", "venv", "venv", cwd=home)
    succeed(home / "venv/bin/python", "-m", "pip", "install", "--no-compile", *home.glob("*.whl"), cwd=home)
    return home / "venv/bin"


@pytest.fixture(scope="module")
def demo_runs(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("demo")
    succeed(sys.executable, "demo", "--no-tensorboard", "--logdir", logdir, cwd=CHECKOUT)
    return logdir


def test_the_command_reports_on_the_demo(installed, demo_runs):
    done = run(installed / "tb-nanplugin", "report", demo_runs, "--json", cwd=demo_runs)
    assert done.returncode == 1
    runs = {run["run"]: run for run in json.loads(done.stdout)["runs"]}
    origins = {
        name: run["origin"] and (run["origin"]["tensor"], run["origin"]["device"], run["origin"]["op"])
        for name, run in runs.items()
        if name.startswith("keras/")
    }
    assert origins == {
        "keras/annealed-attention": ("attention", "CPU:0", "Exp"),
        "keras/two-replicas": ("log_prices", "CPU:1", "Log"),
        "keras/missing-label": ("y", "CPU:0", None),
        "keras/baseline": None,
    }
    assert runs["pytorch"]["status"] == "failed"
    (separation,) = json.loads(done.stdout)["separations"]
    assert separation["conditions"] == [{"key": "lr", "relation": "≥", "value": 0.4}]
    assert separation["rate_without"] == 0 < separation["rate_with"] < 1


def test_the_tab_shows_the_demo(installed, demo_runs, monkeypatch):
    monkeypatch.chdir(demo_runs)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(installed / "python"))
        with tensorboard("--logdir", demo_runs) as server, chromium() as browser:
            wait_for_report(server, demo_runs)
            tab = browser.new_page()
            Page.in_tensorboard(tab, server, run="keras/two-replicas")
            page = tab.frame_locator("iframe")
            page.get_by_text("return tf.math.log(prices)").first.wait_for()
            assert "step 83 in log_prices (forward) on CPU:1" in page.locator("body").inner_text()
