import argparse
import base64
import json
import zlib

import numpy as np
import pytest

from tb_nanplugin._diagnosis.verdict import runs
from tb_nanplugin._records import series
from tb_nanplugin._records.history.files import FileSource
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._surfaces.plugin import SAMPLES, NanLoader, library
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.resources import RESOURCES
from tb_nanplugin._surfaces.plugin.scope import HARMLESS
from tests.dashboard.servers import eventually, tensorboard
from tests.dashboard.simulated import FIRST_INDEX, GROWING_STEPS, MASKED, ORIGIN, SHAPE, places, simulate
from tests.dashboard.sweep import MARKUP, write_arrays

KEY = f"{ORIGIN}@output"
SCOPE = {"run": "sweep/fp16-0", "attempt": 1, "split": "train"}
ROW = {**SCOPE, "tensor": KEY}


def from_files(logdir, cache=None):
    source, cache = FileSource(str(logdir)), cache or library.Library()
    return lambda name, **given: RESOURCES[name](Query(cache, source, {key: str(given[key]) for key in given}))


def test_the_grid_is_in_execution_order_and_shows_one_device(server):
    steps, kinds = server.grid("sweep/fp16-0", device="GPU:2")
    assert list(kinds) == [f"{name}@{role}" for name, role, _ in places(3)]
    at_origin = [key for key, row in kinds.items() if row[steps == 412] in (NAN, POSINF)]
    assert at_origin[0] == KEY
    assert not any((row[steps < 412] & HARMLESS != HARMLESS) @ row[steps < 412] for row in kinds.values())
    assert server.grid("sweep/fp16-0", device="GPU:0")[1][KEY][steps == 412] == 0
    assert server.grid("sweep/fp16-0")[1][KEY][steps == 412] == POSINF


def test_a_mask_that_was_always_there_is_harmless_even_in_the_failing_step(server):
    steps, kinds = server.grid("sweep/fp16-0", device="GPU:2")
    assert set(kinds[f"{MASKED}@output"][steps <= 412]) == {NEGINF | HARMLESS}
    assert set(kinds[f"{MASKED}@output"][steps > 412]) == {NAN}


def test_findings_carry_counts_and_the_mask(server):
    finding = server.ask("findings", **ROW, device="GPU:2")["findings"][0]
    assert (finding["step"], finding["counts"]) == (412, {"nan": 0, "+inf": 10, "-inf": 0})
    cells = np.frombuffer(zlib.decompress(base64.b64decode(finding["mask"]["cells"])), np.uint8).reshape(SHAPE)
    assert tuple(np.argwhere(cells)[0]) == FIRST_INDEX


def test_workers_are_in_their_natural_order_each_with_its_first_bad_step(server):
    devices = server.ask("devices", **ROW | {"run": "odd/workers"})["devices"]
    assert [device["device"] for device in devices] == [f"worker{rank}/GPU:0" for rank in range(64)]
    assert [device["first_bad"][0] for device in devices] == [30 + (rank != 37) for rank in range(64)]


def test_two_runs_part_well_before_the_failure_and_renamed_layers_are_matched(server):
    parting = server.ask("parting", run="sweep/fp16-0", other="sweep/fp32-0")
    step = 412 - GROWING_STEPS + 1
    assert [(departure["key"], departure["steps"]) for departure in parting["departures"]] == [(KEY, [step, step])]
    assert ["block0/mlp/dense@output", "block0/mlp/dense_2@output"] in parting["renamed"]
    assert server.ask("parting", run="sweep/fp32-1", other="sweep/fp32-2")["departures"] == []
    assert "no tensor in common" in server.ask("parting", run="sweep/fp32-1", other="odd/finite")["text"]


@pytest.mark.parametrize(
    ("resource", "parameters", "name"),
    [
        ("runs", {"page": 9}, "page"),
        ("run", {}, "run"),
        ("run", {"run": MARKUP + "\r\nX-Forged: 1"}, "run"),
        ("grid", SCOPE | {"attempt": 2}, "attempt"),
        ("grid", SCOPE | {"attempt": "²"}, "attempt"),
        ("grid", SCOPE | {"attempt": "1" * 5000}, "attempt"),
        ("grid", SCOPE | {"split": "test"}, "split"),
        ("grid", SCOPE | {"page": -1}, "page"),
        ("devices", SCOPE, "tensor"),
        ("devices", ROW | {"tensor": "nothing@output"}, "tensor"),
        ("findings", ROW, "device"),
        ("findings", ROW | {"device": "GPU:9"}, "device"),
        ("findings", ROW | {"device": "GPU:2", "tensor": "nothing"}, "tensor"),
        ("parting", {"run": "sweep/fp16-0", "other": "nothing"}, "other"),
    ],
)
def test_a_bad_parameter_gets_a_400_that_names_it(server, resource, parameters, name):
    status, headers, body = server.fetch(f"data/plugin/nan/{resource}", **parameters)
    assert status == 400
    assert body.decode().startswith(f"the parameter {name} ")
    assert headers.get_content_type() == "text/plain"
    assert b"\n" not in body
    assert "X-Forged" not in headers


@pytest.mark.parametrize("path", ["__init__.py", "../package.json", "%2e%2e/package.json", "views", ""])
def test_only_the_pages_own_files_are_served(server, path):
    assert server.fetch(f"data/plugin/nan/static/{path}")[0] == 404


def test_logdir_spec(tmp_path):
    write_arrays(tmp_path / "one", bad_step=4)
    write_arrays(tmp_path / "many" / "inner")
    file = next((tmp_path / "many" / "inner" / "nan").glob("*tfevents*"))
    file.write_bytes(file.read_bytes().replace(b"Catalogue", b"catalogue"))
    with tensorboard(f"--logdir_spec=a:{tmp_path / 'one'},b:{tmp_path / 'many'}/") as server:
        eventually(
            lambda: {r: row["status"] for r, row in server.runs().items()} == {"a": "failed", "b/inner": "unknown"}
        )
        steps, kinds = server.grid("a")
        assert steps[kinds["pressure@logged"].argmax()] == 4


def test_tensorboard_starts_even_if_the_plugin_cannot(tmp_path):
    with tensorboard("--logdir", tmp_path, preamble="import sys; sys.modules['google_crc32c'] = None; ") as server:
        listing = server.json("data/plugins_listing")
    assert "scalars" in listing
    assert "nan" not in listing


def test_the_users_sampling_wins_over_ours():
    flags = argparse.Namespace(samples_per_plugin={"scalars": 7, series.READINGS_PLUGIN: 3})
    NanLoader().fix_flags(flags)
    assert flags.samples_per_plugin == {"scalars": 7, series.READINGS_PLUGIN: 3, series.PLUGIN: 1}
    assert set(SAMPLES) == {series.PLUGIN, series.READINGS_PLUGIN}


def test_a_run_that_cannot_be_diagnosed_does_not_take_the_others_down(logdir, monkeypatch):
    def diagnose(log, real=runs.diagnose):
        if log.name == "fp16-1" and log.streams:
            raise IndexError("planted")
        return real(log)

    monkeypatch.setattr(runs, "diagnose", diagnose)
    ask = from_files(logdir / "sweep")
    statuses = {row["run"]: row["status"] for row in ask("runs")["runs"]}
    assert (statuses["fp16-0"], statuses["fp16-1"]) == ("failed", "unknown")
    assert "planted" in ask("run", run="fp16-1")["damage"][0]


def test_a_large_grid_comes_in_pages_under_2_mb_from_a_cache_that_it_does_not_fit(tmp_path):
    simulate(tmp_path, 600, blocks=150, fail_at=590)
    ask = from_files(tmp_path, library.Library(cache_bytes=100_000))
    scope = {"run": ".", "attempt": 1, "split": "train"}
    pages = [ask("grid", **scope, page=page) for page in range(ask("grid", **scope)["pages"])]
    assert len(pages) > 1
    assert max(len(json.dumps(page)) for page in pages) < 2_000_000
    assert [row["name"] for page in pages for row in page["rows"]] == [name for name, _, _ in places(150)]


def test_the_cache_forgets_what_exceeds_its_budget():
    cache, made = library.Library(cache_bytes=2500), []
    for key in "ababcba":
        cache.cached(key, lambda key=key: made.append(key) or np.zeros(1000, np.uint8))
    assert made == list("abca")
