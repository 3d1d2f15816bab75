"""Capsules, as far as no framework is needed: structures, files, and whether a model fits."""

import collections
import dataclasses
import json

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._records.model import Replay
from tb_nanplugin._watch.capsules.manifest import StructureReader, StructureWriter
from tb_nanplugin._watch.capsules.saving import save_capsule
from tb_nanplugin._watch.protocol import Fields, SavedStep, StepContents, Stored
from tests.core.helpers import Training, spreading

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: object


class Cache:
    def __init__(self):
        raise AssertionError("loading must run no constructor")


def saved_and_read(structure, may_build=lambda cls: False):
    text = json.dumps(StructureWriter(lambda value, dtype: "key").write(structure))
    return StructureReader({"key": np.zeros(1)}, {}, lambda stored: stored.device, may_build).read(json.loads(text))


def test_a_structure_comes_back_in_its_own_types():
    def structure(tensor):
        return {"a": (1, [2.5, None, "é"]), 3: Pair(tensor, Batch({(0, 1): True})), "tuple": {"tensor": -np.inf}}

    read = saved_and_read(structure(Stored(np.zeros(1), "cuda:1")))
    assert (read, type(read[3])) == (structure("cuda:1"), Pair)


def test_another_class_is_built_only_where_the_adapter_vouches_for_it():
    assert saved_and_read(Fields(Cache, {"length": 3})) == {"length": 3}
    cache = saved_and_read(Fields(Cache, {"length": 3}), lambda cls: cls is Cache)
    assert (type(cache), cache.length) == (Cache, 3)


def test_what_cannot_be_saved_is_named(tmp_path):
    path, lacks = save_capsule(str(tmp_path), 3, StepContents({}, [], kwargs={"callback": print}))
    capsule = tb_nanplugin.load_capsule(tmp_path / path)
    assert (capsule.step, capsule.lacks) == (3, lacks)
    assert "builtin_function_or_method" in lacks


@pytest.mark.parametrize(
    ("wanted", "complaint"),
    [
        ([("a", [2]), ("c", [3])], "the model has the weight c, and the capsule does not"),
        ([("a", [2])], "the capsule has the weight b, and the model does not"),
        ([("b", [4]), ("a", [5])], r"b has the shape \[4\], and \[3\] in the capsule"),
    ],
)
def test_the_first_mismatch_is_named(wanted, complaint):
    saved = SavedStep("it.npz", {"weights": {"a": np.ones(2), "b": np.ones(3)}}, {}, {})
    with pytest.raises(ValueError, match=complaint):
        saved.fit("weights", wanted)
    assert [len(each) for each in saved.fit("weights", [("a_1", [2]), ("b_1", [3])], renames=True)] == [2, 3]


def test_a_directory_gives_the_capsule_of_its_one_failed_run(tmp_path):
    def fail(name, **options):
        training = Training(tmp_path / name, **options)
        return training.train(1, spreading("x"), replay=lambda spell: Replay("reproduced")).finish()

    path = str(tmp_path / "kept" / fail("kept", capsule=True).origin.capsule)
    assert tb_nanplugin.load_capsule(tmp_path / "kept").path == tb_nanplugin.load_capsule(tmp_path).path == path
    assert "capsule=True" in fail("bare").facts[-1]
    with pytest.raises(FileNotFoundError, match="capsule=True"):
        tb_nanplugin.load_capsule(tmp_path / "bare")
    with pytest.raises(ValueError, match="several failed runs"):
        tb_nanplugin.load_capsule(tmp_path)


def test_a_file_that_is_no_capsule_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", table=np.ones(3))
    np.savez(tmp_path / "pickled.npz", **{"batch/x": np.array([print], object)})
    (tmp_path / "cut.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:100])
    for name in ("other", "pickled", "cut"):
        with pytest.raises(ValueError, match="capsule=True has saved"):
            tb_nanplugin.load_capsule(tmp_path / f"{name}.npz")
