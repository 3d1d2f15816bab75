"""What may import what."""

import ast
from pathlib import Path

import pytest

import tb_nanplugin
from tests.core.helpers import run_python

PACKAGE = Path(tb_nanplugin.__file__).parent
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "torch", "jax", "flax", "optax", "transformers", "lightning"}


def imports_of(layer):
    files = sorted((PACKAGE / layer).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import, which this test cannot follow"
                yield from ((file.name, [*node.module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("_records", {"_diagnosis", "_watch", "_adapters", "_surfaces"}),
        ("_diagnosis", {"_watch", "_adapters", "_surfaces"}),
        ("_watch", {"_adapters", "_surfaces"}),
        ("_adapters", {"_surfaces"}),
        ("_surfaces", {"_watch", "_adapters"}),
    ],
)
def test_imports_flow_one_way(layer, forbidden):
    assert [
        (file, name) for file, name in imports_of(layer) if name[0] == "tb_nanplugin" and name[1] in forbidden
    ] == []


@pytest.mark.parametrize("layer", ["_records", "_diagnosis", "_watch", "_surfaces"])
def test_only_an_adapter_imports_a_framework(layer):
    assert [(file, name) for file, name in imports_of(layer) if name[0] in FRAMEWORKS] == []


def test_recording_and_reporting_import_no_framework(tmp_path):
    result = run_python(
        """
        import sys
        import tb_nanplugin
        from tb_nanplugin._surfaces.cli import main

        with tb_nanplugin.watch(sys.argv[1]) as watcher:
            watcher.record("u", float("nan"))
        assert main(["report", sys.argv[1]]) == 1
        print(*sys.modules)
        """,
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert "tb_nanplugin" in result.stdout.split()
    assert FRAMEWORKS.isdisjoint(result.stdout.splitlines()[-1].split())
