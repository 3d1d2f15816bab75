"""The pages about the core say what the code does."""

import dataclasses
import re
import typing
from pathlib import Path

import pytest

from tb_nanplugin._records.model import Record
from tb_nanplugin._surfaces.report import Report

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["report.md", "compare.md"])
def test_the_example_prints_what_the_page_shows(name, tmp_path, monkeypatch, capsys):
    ((source, output),) = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page(name), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(source, {})
    assert capsys.readouterr().out == output


def field_names(annotation):
    if dataclasses.is_dataclass(annotation):
        for name, hint in typing.get_type_hints(annotation).items():
            yield name
            yield from field_names(hint)
    for argument in typing.get_args(annotation):
        yield from field_names(argument)


def test_every_field_of_the_report_is_explained():
    text = page("report.md") + page("compare.md")
    assert [name for name in field_names(Report) if f"`{name}`" not in text] == []


def test_every_type_of_record_is_explained():
    assert [kind for kind in typing.get_args(Record) if f"| `{kind.__name__}` |" not in page("format.md")] == []
