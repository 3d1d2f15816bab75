import pytest
from playwright.sync_api import expect

from tests.dashboard.awkward import write_awkward
from tests.dashboard.pages import Page
from tests.dashboard.servers import PATIENCE_SECONDS, chromium, tensorboard, wait_for_report
from tests.dashboard.sweep import append_events, scalar, write_oddities, write_sweep

expect.set_options(timeout=PATIENCE_SECONDS * 250)


@pytest.fixture(scope="session")
def logdir(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs")
    write_sweep(path / "sweep")
    write_oddities(path / "odd")
    write_awkward(path / "odd")
    append_events(path / "stock" / "events.out.tfevents.1", scalar(0))
    return path


@pytest.fixture(scope="session")
def server(logdir):
    """Under a path prefix, so that every test of the page holds its URLs to that."""
    with tensorboard("--logdir", logdir, "--path_prefix=/behind/proxy") as running:
        wait_for_report(running, logdir)
        yield running


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def tab(browser):
    """A browser tab. Any uncaught error in it fails the test."""
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_SECONDS * 500)
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert not errors


@pytest.fixture
def show(tab, server):
    """Opens the dashboard at a selection."""
    return lambda **choice: Page.alone(tab, server, **choice)


@pytest.fixture
def show_in_tensorboard(tab, server):
    return lambda **choice: Page.in_tensorboard(tab, server, **choice)
