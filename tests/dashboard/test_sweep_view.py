"""The sweep view, and links that hold how the page is arranged."""

import re

import pytest
from playwright.sync_api import expect

from tb_nanplugin._surfaces.saved_page.page import render_page
from tests.dashboard.awkward import PREFIX, write_noisy_sweep
from tests.dashboard.pages import Page


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("noisy")
    write_noisy_sweep(logdir)
    file = logdir / "report.html"
    file.write_text(render_page(str(logdir), budget=100_000), encoding="utf-8")
    return file.as_uri()


def test_from_the_finding_to_the_plot_to_a_run(tab, saved):
    page = Page.at(tab, saved)
    expect(page.run_names.first).to_have_text("…lr=3.0_width=16_seed=0")
    expect(page.run_names.first).to_have_attribute("title", f"{PREFIX}lr=3.0_width=16_seed=0")
    expect(page.frame.get_by_role("note")).to_contain_text("7 of 8 runs with lr = 3 failed; 0 of the other 16")

    page.click("Plot")
    expect(page.verdict).to_be_hidden()
    expect(page.frame.locator(".wide thead th").nth(3)).to_have_text("lr")
    expect(page.frame.locator(".plot .rate")).to_have_text(["0 of 8 failed", "0 of 8 failed", "7 of 8 failed"])
    early, late = (page.points.filter(has_text=f"at step {step} ").bounding_box() for step in (8, 14))
    assert late["y"] < early["y"] - 50

    page.frame.get_by_label("Vertical axis").select_option("width")
    expect(page.points.locator("text")).to_have_text([str(step) for step in range(8, 15)])
    assert page.accessibility_faults() == []
    page.points.filter(has_text="at step 13 ").click()
    expect(page.verdict.locator(".run-name")).to_have_text("…lr=3.0_width=32_seed=1failed")
    expect(page.headline).to_contain_text("step 13")


def test_settings_filter_and_sort_and_a_link_holds_that(tab, saved):
    page = Page.at(tab, saved)
    page.press("s", "/")
    tab.keyboard.type("lr>=0.01 width=32 seed>1")
    expect(page.points).to_have_count(4)
    page.click("seed")
    page.click("seed")
    page.frame.get_by_label("Group by origin").check()
    names = [f"…lr={lr}_width=32_seed={seed}" for lr, seed in [(3.0, 2), (0.03, 3), (3.0, 3), (0.03, 2)]]
    expect(page.run_names).to_have_text(names)

    tab.wait_for_url(re.compile("grouped"))
    page = Page.at(tab, tab.url)
    expect(page.run_names).to_have_text(names)
    expect(page.frame.locator("tr.group")).to_have_count(2)
    search = page.frame.get_by_role("searchbox", name="Filter runs")
    expect(search).to_have_value("lr>=0.01 width=32 seed>1")
    search.fill("depth=3")
    expect(page.frame.get_by_role("status")).to_contain_text("No setting called depth varies")


def test_a_link_that_is_copied_before_any_click_names_the_run(tab, saved):
    Page.at(tab, saved)
    tab.wait_for_url(re.compile(f"#run={PREFIX}lr%3D3.0_width%3D16_seed%3D0&attempt=1$"))
