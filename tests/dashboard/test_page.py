"""The page inside TensorBoard, in Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import tb_nanplugin
from tests.dashboard.pages import Page
from tests.dashboard.servers import eventually, tensorboard, wait_for_report
from tests.dashboard.simulated import ORIGIN
from tests.dashboard.sweep import MARKUP, MARKUP_RUN, MARKUP_TENSOR

FAILED = "sweep/fp16-0"
AT_ORIGIN = f"{ORIGIN} (output), step 412, GPU:2: +Inf"


def test_the_answer_needs_no_click(tab, logdir):
    with tensorboard("--logdir", logdir / "sweep") as server:
        wait_for_report(server, logdir / "sweep")
        page = Page.at(tab, server.url)

        expect(page.headline).to_have_text(f"first +Inf at step 412 in {ORIGIN} (forward) on GPU:2")
        expect(page.verdict.locator("mark")).to_have_text("88weights = tf.exp(scores)")
        for text in (
            "model.py:88",
            "tf.matmul(q, k",
            "Exp made +Inf from 11.6",
            "rows 2 and 3",
            "exp overflows above 11.1",
        ):
            expect(page.verdict).to_contain_text(text)
        expect(page.runs.first).to_have_text(f"fp16-0412{ORIGIN}GPU:2")
        expect(page.run_names).to_have_text(
            [*(f"fp16-{n}" for n in range(4)), *(f"fp32-{n}" for n in range(5)), "short"]
        )
        expect(page.runs.last).to_contain_text("only up to step 49")
        expect(page.frame.get_by_role("note")).to_contain_text("4 of 4 runs with dtype_policy = mixed_float16 failed")
        expect(page.cell).to_have_text(AT_ORIGIN)
        expect(page.frame.locator(".line.selected")).to_have_text("scores")
        expect(page.devices.locator("tbody tr")).to_have_text(
            ["GPU:0finite413", "GPU:1finite413", "GPU:210 +Inf412", "GPU:3finite413"]
        )
        expect(page.mask).to_contain_text("first at [2, 5, 3, 6]")
        expect(page.trend).to_contain_text("float16 limit")
        assert page.pixels("posinf") > 50
        assert page.pixels("ink") > 50, "the origin's ring"
        assert page.frame.evaluate("document.documentElement.scrollHeight <= innerHeight"), "it fits one screen"


def test_the_keys_move_one_selection(show):
    page = show(run=FAILED)
    for keys, text in [
        (["ArrowLeft"], f"{ORIGIN} (output), step 411, GPU:2: finite, RMS"),
        (["Shift+ArrowLeft", "ArrowUp"], "block1/attn/mask (output), step 401, GPU:2: finite"),
        (["o"], AT_ORIGIN),
        (["."], "block1/attn/probs (output), step 412, GPU:2: NaN"),
        ([","], AT_ORIGIN),
        (["]"], f"{ORIGIN} (output), step 412, GPU:3: finite"),
        (["n"], f"{ORIGIN} (output), step 431, GPU:2: +Inf"),
        (["p"], AT_ORIGIN),
    ]:
        expect(page.devices.locator("tbody tr")).to_have_count(4)
        page.press(*keys)
        expect(page.cell).to_contain_text(text)

    page.press("?")
    expect(page.frame.get_by_role("dialog")).to_contain_text("Back to the origin")
    page.tab.keyboard.press("Escape")
    page.press("/")
    expect(page.frame.get_by_role("searchbox", name="Filter tensors")).to_be_focused()
    page.tab.keyboard.type("no")
    expect(page.cell).to_have_text(AT_ORIGIN)


def test_each_panel_is_a_tab_stop_with_a_visible_focus(show):
    page = show(run="odd/workers")
    expect(page.devices.locator(".chips button")).to_have_count(64)
    page.frame.get_by_role("searchbox", name="Filter runs").focus()
    stops = []
    while not stops or "Next bad slice" not in stops[-1][0]:
        page.tab.keyboard.press("Tab")
        stops.append(
            page.frame.evaluate("""() => {
              const focused = document.activeElement, ringed = focused.closest(".run") ?? focused;
              return [focused.ariaLabel ?? focused.textContent, getComputedStyle(ringed).outlineStyle];
            }""")
        )
        assert len(stops) < 64, "a device or a cell must not be a stop each"
    assert sum(name.startswith(("odd/", "sweep/")) for name, _ in stops) == 1, "nor must a run"
    assert {outline for _, outline in stops} == {"solid"}


def test_a_link_opens_the_same_cell(show, tab):
    page = show(run=FAILED)
    page.press("ArrowRight", "ArrowDown", "+")
    page.click("GPU:1")
    selected = "block1/attn/probs (output), step 413, GPU:1: NaN"
    expect(page.cell).to_have_text(selected)
    tab.wait_for_url(re.compile("GPU%3A1"))
    ticks = page.frame.locator(".ticks").text_content()

    other_tab = tab.context.new_page()
    other_tab.goto(tab.url)
    colleague = Page(other_tab, other_tab.main_frame)
    expect(colleague.cell).to_have_text(selected)
    expect(colleague.frame.locator(".ticks")).to_have_text(ticks)


def test_the_link_outlives_a_visit_to_another_tab(show_in_tensorboard, tab):
    page = show_in_tensorboard(run=FAILED, step=400)
    page.press("ArrowLeft")
    tab.wait_for_url(re.compile("step=399"))
    tab.get_by_role("tab", name="Scalars").click()
    tab.wait_for_url(re.compile("#scalars"))
    tab.get_by_role("tab", name="NaN").click()
    tab.wait_for_url(re.compile("#nan.*step=399"))
    expect(page.cell).to_contain_text("step 399")


def test_a_mangled_link_still_opens(show):
    page = show(
        run=FAILED, attempt=7, split="x", tensor="gone", step="NaN", to=3, tab="x", other="gone", **{"from": 900}
    )
    expect(page.cell).to_contain_text("step 412")
    expect(show(run="gone", step=1).verdict).to_contain_text("the link names the run gone")


def test_zoom_and_pan_never_average_a_bad_cell_away(show, tab):
    page = show(run=FAILED)
    ticks = page.frame.locator(".ticks > *")
    page.press(*"++++++")
    expect(ticks).to_have_text(["412"])
    page.press("0")
    expect(ticks.first).to_have_text("0")
    assert page.pixels("posinf") > 0

    page.click("Fit")
    expect(ticks.first).to_have_text("375")
    box = page.canvas.bounding_box()
    tab.mouse.move(box["x"] + 20, box["y"] + 40)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 720, box["y"] + 40, steps=3)
    tab.mouse.up()
    eventually(lambda: page.pixels("nan") == 0)
    expect(page.cell).to_have_text(AT_ORIGIN)


def test_a_click_selects_the_cell_under_it(show):
    page = show(run="odd/arrays")
    expect(page.cell).to_contain_text("pressure, step 12")
    page.canvas.click(position={"x": 10, "y": 8})
    expect(page.cell).to_have_text("velocity, step 0, CPU:0: finite, RMS 1")
    expect(page.mask).to_contain_text("Every element is finite")


def test_modules_fold_and_tensors_filter(show):
    page = show(run=FAILED)
    page.press("Enter")
    expect(page.frame.locator(".line.selected")).to_have_text("attn(5)")
    assert page.pixels("posinf") > 50, "a folded module shows its earliest bad value"
    page.press("Enter")
    expect(page.frame.locator(".line.selected")).to_have_text("scores")

    search = page.frame.get_by_role("searchbox", name="Filter tensors")
    search.fill("block2.*(qkv|gelu)$")
    expect(page.lines).to_have_text(["block2/attn/qkv", "block2/mlp/gelu"])
    search.fill("")
    page.frame.get_by_label("Phase", exact=True).select_option("loss")
    expect(page.lines).to_have_text(["loss"])
    search.fill("(")
    expect(page.frame.locator(".notice")).to_have_text("No tensor matches the filter.")


def test_the_mask_opens_on_the_first_bad_slice_and_steps_through_any_axis(show):
    page = show(run=FAILED)
    picture = page.mask.get_by_role("img")
    expect(picture).to_have_accessible_name("Slice [2, 5, :, :]: 9 of 192 cells are not finite")
    page.click("Next on axis 1")
    expect(picture).to_have_accessible_name("Slice [2, 6, :, :]: 0 of 192 cells are not finite")
    page.click("Next bad slice (2)")
    expect(picture).to_have_accessible_name("Slice [3, 1, :, :]: 1 of 192 cells are not finite")
    page.mask.get_by_label("Axis down").select_option("0")
    expect(picture).to_have_accessible_name("Slice [:, 1, 0, :]: 1 of 64 cells are not finite")


def test_one_bad_element_in_nine_million_shows(show):
    page = show(run="odd/arrays")
    expect(page.mask).to_contain_text("Each cell stands for")
    assert page.pixels("nan", page.mask.get_by_role("img")) > 0


def test_64_devices_are_all_in_view(show):
    page = show(run="odd/workers")
    expect(page.devices).to_contain_text("First on worker37/GPU:0 at step 30; 63 more from step 31.")
    expect(page.devices.locator(".chips .bad")).to_have_text(["37"])
    expect(page.devices.locator(".chips button").last).to_be_in_viewport(ratio=1)
    page.devices.get_by_text("5", exact=True).click()
    expect(page.cell).to_contain_text("step 30, worker5/GPU:0: finite")


def test_the_run_table_sorts_filters_and_groups(show):
    page = show(run=FAILED)
    page.frame.get_by_role("searchbox", name="Filter runs").fill(r"fp(16|32)-[01]$")
    expect(page.run_names).to_have_text(["sweep/fp16-0", "sweep/fp16-1", "sweep/fp32-0", "sweep/fp32-1"])
    page.click("Step")
    expect(page.run_names.first).to_have_text("sweep/fp16-1")
    page.frame.get_by_label("Status").select_option("benign")
    page.click("Run")
    expect(page.run_names).to_have_text(["sweep/fp32-0", "sweep/fp32-1"])
    page.frame.get_by_label("Status").select_option("")
    page.frame.get_by_label("Group by origin").check()
    expect(page.frame.locator("tr.group")).to_have_text([re.compile(rf"\d+ runs: Exp in {ORIGIN}"), "2 runs: benign"])


def test_two_runs_side_by_side(show):
    page = show(run=FAILED)
    page.click("Side by side", "tab")
    page.frame.get_by_role("combobox", name="Compare with").select_option("sweep/fp32-0")
    expect(page.frame.locator(".parting")).to_contain_text(f"They part at step 389 in {ORIGIN}")
    expect(page.frame.get_by_label("Settings that differ").locator("tbody tr")).to_have_text(
        ["dtype_policymixed_float16float32"]
    )
    page.click(f"{ORIGIN} (output)")
    expect(page.cell).to_contain_text("step 389")
    expect(page.trend.locator(".series.other")).to_have_attribute("d", re.compile("L"))


def test_an_abandoned_attempts_failure_stays_visible(show):
    page = show(run="odd/restarted")
    attempts = page.frame.get_by_role("region", name="Attempts").get_by_role("button")
    expect(attempts).to_contain_text(["failed at step 150, abandoned", "steps 100–299"])
    attempts.first.click()
    expect(page.cell).to_have_text(f"{ORIGIN} (output), step 150, GPU:0: +Inf")
    page.click("Incidents", "tab")
    expect(page.frame.locator(".incidents h2")).to_contain_text("abandoned attempt 1")
    expect(page.frame.get_by_label("Harmless values")).to_contain_text("block0/attn/mask")


def test_the_table_is_a_text_alternative_to_the_canvas(show):
    page = show(run=FAILED, tab="table")
    rows = page.frame.get_by_role("table", name="Affected tensors").locator("tbody tr")
    expect(rows.first).to_contain_text(f"{ORIGIN}forward, output+Inf412")
    page.click("loss")
    expect(page.cell).to_contain_text("loss, step 412")


def test_healthy_runs_say_what_was_checked_and_what_is_coming(show):
    page = show(run="odd/finite")
    expect(page.headline).to_have_text("no NaN or Inf in 2 tensors over steps 0 to 29")
    expect(page.cell).to_contain_text("step 29")
    page.click("odd/growing")
    expect(page.verdict.locator(".warning")).to_contain_text("total will overflow float32 at about step 43")
    expect(page.runs.filter(has_text="odd/growing")).to_contain_text("will overflow at about step 43")
    expect(page.cell).to_contain_text("total")


def test_the_users_text_stays_text(show, tab):
    page = show(run=f"odd/{MARKUP_RUN}")
    expect(page.headline).to_contain_text(MARKUP_TENSOR)
    expect(page.cell).to_contain_text(MARKUP_TENSOR)
    for name in ("Affected tensors", "Incidents", "Side by side"):
        page.click(name, "tab")
        expect(page.frame.get_by_role("tabpanel")).to_contain_text(MARKUP)
        expect(page.frame.locator("img")).to_have_count(0)
    page.click("Copy as Markdown")
    expect(page.verdict).to_contain_text("Copied")
    markdown = tab.evaluate("navigator.clipboard.readText()")
    assert f"\n````text\nfirst NaN at step 3 in {MARKUP_TENSOR} on CPU:0\n" in markdown
    page.click("odd/odd-source")
    expect(page.verdict.locator("mark")).to_contain_text(MARKUP_TENSOR)
    expect(page.frame.locator("img")).to_have_count(0)


def test_it_follows_tensorboards_theme_and_font(show_in_tensorboard, tab):
    page = show_in_tensorboard(run=FAILED)
    expect(page.cell).to_have_text(AT_ORIGIN)
    for theme, background in [("Dark", "rgb(48, 48, 48)"), ("Light", "rgb(255, 255, 255)")]:
        tab.get_by_label("Menu for changing light or dark theme").click()
        tab.get_by_role("menuitem", name=theme).click()
        expect(page.frame.locator("body")).to_have_css("background-color", background)
        eventually(lambda: page.pixels("nan") > 1000)
    assert page.frame.evaluate("[...document.fonts].some((face) => face.family === 'Roboto')")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_there_is_no_serious_accessibility_fault(show, tab, theme):
    tab.emulate_media(color_scheme=theme)
    page = show(run=FAILED, other="sweep/fp32-0", grouped="true", runs="p32-0|p16-0|workers|restarted|growing|twice")
    expect(page.cell).to_have_text(AT_ORIGIN)
    assert page.accessibility_faults() == []
    for name in ("Affected tensors", "Side by side", "Incidents"):
        page.click(name, "tab")
        assert page.accessibility_faults(".tabs") == []
    for run, part in [("odd/workers", ".chips"), ("odd/restarted", ".attempts"), ("odd/growing", ".remarks.warning")]:
        page.click(run)
        expect(page.frame.locator(part).first).to_be_visible()
        assert page.accessibility_faults(part) == []


def test_a_failed_request_keeps_what_is_shown_and_offers_to_retry(show, tab):
    page = show(run=FAILED)
    expect(page.cell).to_have_text(AT_ORIGIN)
    tab.route("**/data/plugin/nan/runs*", lambda route: route.abort())
    page.click("Reload")
    expect(page.frame.get_by_role("alert")).to_contain_text("TensorBoard does not answer")
    expect(page.cell).to_have_text(AT_ORIGIN)
    tab.unroute_all()
    page.click("Retry")
    expect(page.frame.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_from_an_empty_logdir_to_a_live_failure(tab, tmp_path):
    with tensorboard("--logdir", tmp_path, live=True) as server, tb_nanplugin.watch(tmp_path / "live") as watcher:
        page = Page.in_tensorboard(tab, server)
        expect(page.frame.locator(".welcome")).to_contain_text("tb_nanplugin.NanCallback(logdir)")
        assert page.accessibility_faults() == []

        def record(name, steps, bad_from):
            for step in steps:
                watcher.record(name, np.nan if step >= bad_from else 1.0, step=step)
            wait_for_report(server, tmp_path)

        record("early", range(6), bad_from=5)
        page.click("Look again")
        page.press("ArrowLeft", "ArrowLeft")
        expect(page.cell).to_have_text("early, step 3, CPU:0: finite, RMS 1")
        expect(page.verdict).to_contain_text(re.compile("no end recorded; last record .* ago"))
        freshness = page.frame.locator(".freshness")
        expect(freshness).to_contain_text("auto-reload is off")

        record("late", range(6, 20), bad_from=19)
        with tb_nanplugin.watch(tmp_path / "newcomer") as other:
            other.record("x", np.inf, step=0)
        wait_for_report(server, tmp_path)
        page.reload_data()
        expect(page.run_names).to_have_text(["newcomer", "live"])
        expect(page.lines).to_have_text(["early", "late"])
        expect(page.cell).to_have_text("early, step 3, CPU:0: finite, RMS 1")

        tab.locator("settings-button button").click()
        tab.get_by_label("Reload data").check()
        expect(freshness).not_to_contain_text("auto-reload is off")


def test_a_narrow_window_needs_no_sideways_scrolling(show, tab):
    tab.set_viewport_size({"width": 420, "height": 800})
    page = show(run=FAILED)
    expect(page.mask.get_by_role("img")).to_be_attached()
    assert page.frame.evaluate("[...document.querySelectorAll('html, main')].every((e) => e.scrollWidth <= innerWidth)")
