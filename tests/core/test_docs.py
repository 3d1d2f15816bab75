"""The pages say what the code does."""

import dataclasses
import re
import typing

import pytest

from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._records.model import Record
from tb_nanplugin._surfaces.report import Report
from tests.manual import CHECKOUT, examples, page, run

PAGES = ["README.md", *sorted(path.name for path in (CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["report.md", "compare.md"])
def test_the_example_prints_what_the_page_shows(name, tmp_path, monkeypatch, capsys):
    (source,), (output,) = examples(name), examples(name, "text")
    monkeypatch.chdir(tmp_path)
    run(source)
    assert capsys.readouterr().out == output


def test_the_example_with_notes(tmp_path, monkeypatch):
    (source,) = examples("watching.md")
    monkeypatch.chdir(tmp_path)
    assert run(source)["tb_nanplugin"].report("logs").runs[0].origin.device == "node3"


def test_every_page_with_an_example_has_a_test_that_runs_it():
    files = [*CHECKOUT.glob("tests/*/test_manual.py"), CHECKOUT / "tests/on_torch/test_run.py"]
    tests = "".join(path.read_text(encoding="utf-8") for path in files)
    here = ["compare.md", "report.md", "watching.md"]
    assert [name for name in PAGES if examples(name) and f'examples("{name}")' not in tests] == here


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    path = CHECKOUT / ("" if name == "README.md" else "docs") / name
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page(name)):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def field_names(annotation):
    if dataclasses.is_dataclass(annotation):
        for name, hint in typing.get_type_hints(annotation).items():
            yield from [name] * (not name.startswith("_"))
            yield from field_names(hint)
    for argument in typing.get_args(annotation):
        yield from field_names(argument)


def test_every_field_of_the_report_is_explained():
    text = page("report.md") + page("compare.md") + page("unwatched.md")
    assert [name for name in (*field_names(Report), *field_names(UnwatchedRun)) if f"`{name}`" not in text] == []


def test_every_type_of_record_is_explained():
    assert [kind for kind in typing.get_args(Record) if f"| `{kind.__name__}` |" not in page("format.md")] == []
