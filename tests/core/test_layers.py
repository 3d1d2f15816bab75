"""What may import what, and where a framework's private API may stand. docs/architecture.md gives the reasons."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import tb_nanplugin
from tests.core.helpers import run_python

PACKAGE = Path(tb_nanplugin.__file__).parent
FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "torch", "jax", "flax", "optax", "transformers", "lightning"}
SKELETON = {
    "adapter.py",
    "internals.py",
    "names.py",
    "steps.py",
    "guard.py",
    "setting.py",
    "observe",
    "screen",
    "replay",
}

OPEN_TO_ADAPTERS = {
    "_watch": {"protocol", "imports", "patching", "probes", "replay.lineage", "replay.source"},
    "_records": {"kinds", "model", "step", "measure", "masks", "slabs"},
}
OPEN_TO_CALLBACKS = {"_watch.options", "_watch.attach"}
CALLBACKS = {"keras/callback.py", "torch/trainers.py"}
SAME_JOB_IN_EACH_ADAPTER = {
    "NanCallback",
    "StepReporter",
    "StepReplayer",
    "OpTracer",
    "Inventory",
    "Variables",
    "Listener",
    "Tape",
    "TapedCall",
    "Plan",
    "Sites",
    "TensorElements",
    "VariableCopies",
}
PUBLIC_WITH_UNDERSCORE = {"_replace", "_asdict", "_fields", "_getframe", "_current_frames"}


def modules(layer=""):
    files = sorted((PACKAGE / layer).rglob("*.py"))
    assert files
    return [
        (file.relative_to(PACKAGE / layer).as_posix(), ast.parse(file.read_text(encoding="utf-8"))) for file in files
    ]


def adapter_modules():
    """The summary op is no adapter: it has no watcher, and records into the user's own writer."""
    return [(file, tree) for file, tree in modules("_adapters") if "/summary/" not in file]


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "this test cannot follow a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imports_of(layer):
    return [(file, name) for file, tree in modules(layer) for name in imports_in(tree)]


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("_records", {"_diagnosis", "_watch", "_adapters", "_surfaces"}),
        ("_diagnosis", {"_watch", "_adapters", "_surfaces"}),
        ("_watch", {"_adapters", "_surfaces"}),
        ("_adapters", {"_surfaces"}),
        ("_checkpoints", {"_watch", "_adapters", "_surfaces"}),
        ("_surfaces", {"_watch", "_adapters"}),
        ("_run", {"_records", "_diagnosis", "_surfaces"}),
    ],
)
def test_imports_flow_one_way(layer, forbidden):
    assert [
        (file, name) for file, name in imports_of(layer) if name[0] == "tb_nanplugin" and name[1] in forbidden
    ] == []


@pytest.mark.parametrize("layer", ["_records", "_diagnosis", "_watch", "_surfaces"])
def test_only_an_adapter_imports_a_framework(layer):
    assert [(file, name) for file, name in imports_of(layer) if name[0] in FRAMEWORKS] == []


def test_an_adapter_sees_only_the_protocol():
    def is_open(file, name):
        allowed = {f"{layer}.{module}" for layer, some in OPEN_TO_ADAPTERS.items() for module in some}
        allowed |= {"_adapters", *(OPEN_TO_CALLBACKS if file in CALLBACKS else ())}
        return any(f"{'.'.join(name[1:])}.".startswith(f"{module}.") for module in allowed)

    ours = [(file, name) for file, tree in adapter_modules() for name in imports_in(tree) if name[0] == "tb_nanplugin"]
    assert [(file, ".".join(name)) for file, name in ours if not is_open(file, name)] == []


def test_an_adapter_makes_no_verdict_and_edits_no_reading():
    def is_policy(node):
        if isinstance(node, ast.Call):
            return getattr(node.func, "id", None) in ("Replay", "Spell", "Lineage")
        is_zeroing = isinstance(node, ast.Assign) and getattr(node.value, "value", None) == 0
        return is_zeroing and any(re.search(r"(?<!self)\.kinds$|^kinds\[", ast.unparse(each)) for each in node.targets)

    assert [(file, node.lineno) for file, tree in adapter_modules() for node in ast.walk(tree) if is_policy(node)] == []


@pytest.mark.parametrize("framework", ["tensorflow", "torch", "jax"])
def test_the_adapters_share_one_skeleton(framework):
    assert SKELETON - {path.name for path in (PACKAGE / "_adapters" / framework).iterdir()} == set()
    assert all((PACKAGE / "_adapters" / framework / "replay" / name).exists() for name in ("replayer.py", "tracer.py"))


def test_no_class_name_means_two_things():
    homes = defaultdict(list)
    for file, tree in modules():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(file)
    assert {
        name: files for name, files in homes.items() if len(files) > 1 and name not in SAME_JOB_IN_EACH_ADAPTER
    } == {}


def test_every_class_says_what_it_is():
    classes = [(file, node) for file, tree in modules() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [(file, node.name) for file, node in classes if not ast.get_docstring(node)] == []


def private_uses(tree):
    def is_private(name):
        return isinstance(name, str) and re.fullmatch(r"_[^_]\w*", name) and name not in PUBLIC_WITH_UNDERSCORE

    for name in imports_in(tree):
        is_inner = name[1:2] in (["src"], ["python"], ["compiler"]) and name[0] in ("keras", "tf_keras", "tensorflow")
        if name[0] in FRAMEWORKS and (is_inner or any(map(is_private, name))):
            yield ".".join(name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (is_private(node.attr) or node.attr == "__internal__"):
            if getattr(node.value, "id", None) not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.Constant) and is_private(node.value):  # As for `getattr`, `vars` or `patched`.
            yield node.value


def test_private_api_stands_in_the_internals_modules():
    outside = [(file, tree) for file, tree in modules("_adapters") if not file.endswith("internals.py")]
    outside += [(file, tree) for file, tree in modules() if file in ("huggingface.py", "lightning.py")]
    assert [(file, use) for file, tree in outside for use in private_uses(tree)] == []


@pytest.mark.parametrize(
    "source",
    ["model._x", 'getattr(model, "_x")', "from jax._src import core", "import keras.src.ops", "tf.__internal__.x"],
)
def test_a_private_use_is_recognised(source):
    assert len(list(private_uses(ast.parse(source)))) == 1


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
