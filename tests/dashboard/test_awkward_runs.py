"""The page on runs with long names, many tensors, several attempts, no steps, or nothing readable."""

import re

import pytest
from playwright.sync_api import expect

from tb_nanplugin._surfaces.saved_page.page import render_page
from tests.dashboard.awkward import LONG_RUN, write_unwatched
from tests.dashboard.pages import Page
from tests.dashboard.servers import eventually
from tests.dashboard.simulated import MASKED, ORIGIN

FAILED = "sweep/fp16-0"
TOOLBAR_HEIGHT = 64


def test_a_failed_attempt_has_its_own_verdict_settings_and_markdown(show, tab):
    page = show(run="odd/mended", tab="compare")
    settings = page.frame.get_by_role("table", name="Settings")
    expect(page.headline).to_contain_text("nothing harmful")
    expect(settings).to_contain_text("lr0.01")

    page.frame.locator(".attempts button").first.click()
    expect(page.headline).to_have_text(f"first +Inf at step 20 in {ORIGIN} (forward) on GPU:0")
    expect(page.verdict.locator(".run-name")).to_contain_text("attempt 1 of 2failed")
    expect(page.verdict.locator("mark")).to_contain_text("tf.exp(scores)")
    expect(settings).to_contain_text("lr0.5")
    page.click("Copy as Markdown")
    expect(page.verdict).to_contain_text("Copied")
    markdown = tab.evaluate("navigator.clipboard.readText()")
    assert markdown.startswith("**NaN report** for `odd/mended`, attempt 1: failed")
    assert "lr: 0.5\n" in markdown

    page.frame.get_by_role("combobox", name="Compare with").select_option(label="attempt 2 of this run (benign)")
    differences = page.frame.get_by_label("Settings that differ")
    expect(differences.locator("tr")).to_have_text(["Settingattempt 1attempt 2", "lr0.50.01"])
    expect(page.frame.locator(".parting")).to_contain_text(re.compile(f"{ORIGIN}.*attempt 1"))
    page.click("Back to origin")
    expect(page.cell).to_have_text(f"{ORIGIN} (output), step 20, GPU:0: +Inf")


def test_a_device_that_does_not_exist_lends_its_name_to_no_data(show):
    for run, device, shown in [(FAILED, "GPU:9", "all devices"), ("odd/workers", "worker99/GPU:0", "worker0")]:
        page = show(run=run, device=device)
        expect(page.verdict).to_contain_text(f"this attempt has no device {device}; the heat map shows {shown}")
        expect(page.cell).to_contain_text(f", {shown}: ")


def test_back_to_origin_shows_it_under_a_filter_and_in_the_table(show):
    page = show(run="odd/deep", tensors="mlp", tensor="loss@loss")
    page.click("Back to origin")
    expect(page.frame.locator(".line.selected")).to_contain_text("scores")
    expect(page.frame.get_by_role("searchbox", name="Filter tensors")).to_have_value("mlp")

    page.click("Affected tensors", "tab")
    page.click("perplexity")
    current = page.frame.locator(".facts tr[aria-current]")
    expect(current).to_contain_text("perplexity")
    page.click("Back to origin")
    expect(current).to_contain_text(ORIGIN)
    expect(current).to_be_in_viewport(ratio=0.9)


def test_among_a_thousand_tensors_any_phase_is_one_action_away(show, tab):
    page = show(run="odd/deep")
    page.verdict.get_by_role("link", name="loss").click()
    expect(page.cell).to_have_text("loss, step 9, GPU:0: NaN")
    expect(page.frame.locator(".line.selected .name")).to_have_text("loss")
    tab.keyboard.press("PageDown")
    expect(page.cell).to_contain_text("block49/mlp/dense/bias (gradient)")
    page.click("Go to the update phase")
    expect(page.cell).to_contain_text("block0/attn/qkv/kernel (weight)")
    tab.keyboard.press("l")
    expect(page.cell).to_contain_text("loss, step 9")

    tab.keyboard.press("o")
    expect(page.frame.locator(".line.selected")).to_have_text("scores")
    page.frame.locator(".scroller").evaluate("(map) => { map.scrollTop = 6 * 16; }")
    expect(page.frame.locator(".parents")).to_have_text(re.compile("block1 . attn"))


def test_a_step_in_a_note_is_a_link(show):
    page = show(run="odd/twice")
    page.verdict.get_by_role("link", name="step 80").click()
    expect(page.cell).to_have_text("dense (output), step 80, CPU:0: NaN")


def test_the_keys_work_after_a_click_on_a_control_and_after_a_search(show, tab):
    page = show(run=FAILED)
    controls = [
        page.frame.get_by_role("tab", name="Heat map"),
        page.frame.get_by_label("Affected", exact=True),
        page.frame.get_by_role("button", name="GPU:2", exact=True),
        page.frame.get_by_role("button", name="Zoom in"),
    ]
    for presses, control in enumerate(controls, 1):
        control.click()
        tab.keyboard.press("ArrowRight")
        expect(page.cell).to_contain_text(f"step {412 + presses}, GPU:2")
    tab.keyboard.press("/")
    expect(page.frame.get_by_role("searchbox", name="Filter tensors")).to_be_focused()
    tab.keyboard.type("gelu\n")
    expect(page.cell).to_contain_text("block0/mlp/gelu")
    tab.keyboard.press("ArrowDown")
    expect(page.cell).to_contain_text("block1/mlp/gelu")


def test_a_magnitude_of_zero_has_a_line_of_its_own(show):
    page = show(run="odd/zeros")
    labels = page.trend.locator("text[text-anchor=end]")
    zero, one = (labels.get_by_text(text, exact=True).bounding_box() for text in "01")
    assert zero["y"] > one["y"] + 10
    start = page.trend.locator(".series.ours").get_attribute("d").split()[1]
    rule = page.trend.locator(".rule.zero").get_attribute("d").split()[1]
    assert float(start.split("h")[0]) == float(rule.split("H")[0])


def test_a_harmless_mask_is_pale(show):
    page = show(run="sweep/fp32-0", tensor=f"{MASKED}@output", step=0)
    expect(page.mask).to_contain_text("-Inf (harmless)")
    picture = page.mask.get_by_role("img")
    eventually(lambda: picture.bounding_box()["width"] > 50)
    assert page.pixels("neginf", picture) < picture.evaluate("(canvas) => canvas.width * canvas.height") / 10


def test_a_recovered_run_has_its_own_mark_and_a_short_run_a_readable_bar(show):
    page = show(run="odd/twice")
    row = page.runs.filter(has_text="odd/twice")
    expect(row.locator(".mark.recovered")).to_be_visible()
    expect(page.headline.locator(".mark.recovered")).to_be_visible()
    bar = row.locator(".ran").bounding_box()
    first, second = (harm.bounding_box() for harm in row.locator(".time-line .nan").all())
    assert bar["width"] > 80
    assert [round((harm["x"] - bar["x"]) / bar["width"], 1) for harm in (first, second)] == [0.1, 0.8]
    assert first["width"] == second["width"] == 3


@pytest.mark.parametrize(("width", "height"), [(1024, 640), (960, 900)])
def test_long_names_cut_off_neither_the_blamed_lines_nor_the_step(show, tab, width, height):
    tab.set_viewport_size({"width": width, "height": height - TOOLBAR_HEIGHT})
    page = show(run=f"odd/{LONG_RUN}")
    expect(page.verdict.locator("mark")).to_have_text(["88weights = tf.exp(scores)", "310return torch.exp(scores)"])
    for part in [
        *page.verdict.locator("mark").all(),
        page.cell.get_by_text("step 1,234"),
        page.cell.get_by_text("NaN"),
    ]:
        expect(part).to_be_in_viewport(ratio=0.99)


def test_the_whole_stack_unfolds_and_stays_so_through_a_reload(show, tab):
    page = show(run=f"odd/{LONG_RUN}")
    page.verdict.get_by_text("Stack:").click()
    frames = page.verdict.locator(".stack li:visible")
    expect(frames).to_contain_text(["train.py:12 in <module>main()", "model.py:88", "transformers/modeling.py:310"])
    page.press("Enter")
    folded = page.frame.locator(".line.selected.folded")
    expect(folded).to_be_visible()

    shown = page.headline.element_handle()
    page.click("Reload")
    shown.wait_for_element_state("hidden")
    expect(frames.last).to_be_visible()
    expect(folded).to_be_visible()
    tab.reload()
    expect(frames.last).to_be_visible()


def test_a_run_with_nothing_readable_says_so_and_what_to_do(show):
    page = show(run="odd/garbage")
    expect(page.headline).to_have_text("no step of this run can be read, so nothing is known about it")
    expect(page.verdict.locator(".help")).to_contain_text("copy them again")


def test_inference_is_counted_in_calls_and_speaks_of_no_step_or_loss(show):
    page = show(run="odd/inference")
    expect(page.cell).to_have_text("dense (output), all calls, CPU:0: NaN")
    expect(page.runs.filter(has_text="odd/inference")).to_contain_text("call 3")
    expect(page.mask).to_contain_text("1 NaN of 12")
    for name in ("Heat map", "Affected tensors", "Incidents"):
        page.click(name, "tab")
        assert not re.search(r"(?i)step|loss|validation", page.frame.locator(".dashboard > main").inner_text())


def test_an_unwatched_run_is_marked_so_and_never_called_finite(show):
    page = show(run="stock")
    expect(page.verdict.locator(".run-name")).to_have_text("stockunwatched")
    row = page.runs.filter(has_text="stock")
    for part in (row, page.frame.locator(".dashboard > main")):
        assert not re.search(r"(?<!non-)finite|healthy", part.inner_text())
        expect(part.locator(".mark.finite:visible")).to_have_count(0)

    page.click("odd/unwatched")
    expect(page.headline).to_have_text("loss is NaN from step 35")
    expect(page.verdict.locator(".help code").first).to_contain_text("tb_nanplugin.watch(")
    expect(page.frame.locator(".unwatched tbody tr")).to_have_text(["lossscalarNaN3549yes"])
    assert page.accessibility_faults() == []


def test_a_logdir_with_only_unwatched_runs_shows_them(tab, tmp_path):
    write_unwatched(tmp_path / "old")
    file = tmp_path / "report.html"
    file.write_text(render_page(str(tmp_path)), encoding="utf-8")
    expect(Page.at(tab, file.as_uri()).headline).to_have_text("loss is NaN from step 35")
