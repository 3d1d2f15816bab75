"""Files that are cut, corrupted, crafted or from the future: all that is readable shows, and the rest is reported."""

import io
import json
import os
import random
import struct
import tracemalloc
import zlib

import google_crc32c
import pytest
from tensorboard.compat.proto import event_pb2

import tb_nanplugin
from tb_nanplugin._diagnosis.compare.sweep import compare_runs
from tb_nanplugin._diagnosis.results import to_json
from tb_nanplugin._diagnosis.verdict.runs import diagnose
from tb_nanplugin._records import codec, model
from tb_nanplugin._records.framing import frame, read_frames
from tb_nanplugin._records.history.windows import unpack
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.read.files import read_directory, read_entries
from tb_nanplugin._records.read.logs import DirectoryLog, assemble
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, Entry, to_summary
from tb_nanplugin._surfaces.text import render_report
from tb_nanplugin._watch.protocol import TrainingSetting
from tests.core.helpers import DEAD, NAN, Training, event_files, only_run, passing, record_run, spreading, where


def sealed(body, version=1):
    return b"NaN" + struct.pack("<BI", version, google_crc32c.value(body)) + body


def body_of(record):
    body = record[8:]
    return json.loads(body if body.startswith(b"{") else zlib.decompress(body))


def append_record(logdir, head):
    event = event_pb2.Event(wall_time=1, summary=to_summary([Entry(PLUGIN, "_nan/other/1", head)]))
    with event_files(logdir)[-1].open("ab") as file:
        file.write(frame(event.SerializeToString()))


def frames_and_faults(data):
    faults = []
    return list(read_frames(io.BytesIO(data), faults.append)), faults


def header_claiming(length):
    packed = struct.pack("<Q", length)
    return packed + frame(packed)[-4:]  # A frame ends with the checksum of its data.


def test_a_file_cut_anywhere_is_never_finite_for_steps_that_it_lost(tmp_path):
    record_run(tmp_path, 12, bad_from=8)
    (file,) = event_files(tmp_path)
    whole, statuses = file.read_bytes(), set()
    boundaries = {0}
    for data in frames_and_faults(whole)[0]:
        boundaries.add(max(boundaries) + len(frame(data)))
    for size in sorted(boundaries | set(range(0, len(whole), 23))):
        file.write_bytes(whole[:size])
        run = only_run(tmp_path)
        statuses.add(run.status)
        assert run.damage or size in boundaries
        if run.status == "finite":  # Cut between events, a file is that of a run that is still going.
            assert (run.damage, run.attempts[0].last_step < 8, run.attempts[0].ended) == ([], True, None)
    assert statuses == {"unknown", "finite", "failed"}


def test_a_flipped_bit_anywhere_is_reported_and_never_gives_a_wrong_origin(tmp_path):
    record_run(tmp_path, 12, bad_from=8)
    (file,) = event_files(tmp_path)
    whole, rng, found = file.read_bytes(), random.Random(0), 0
    for position in rng.sample(range(len(whole)), 200):
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << rng.randrange(8)]) + whole[position + 1 :])
        run = only_run(tmp_path)
        assert run.damage
        assert run.status == "unknown" or where(run) == (8, "x", "CPU:0")
        found += run.status == "failed"
    assert found > 100


@pytest.mark.parametrize("seed", range(5))
def test_every_frame_that_is_intact_is_read_whatever_lies_between(seed):
    rng = random.Random(seed)
    data, intact = b"", []
    for _ in range(60):
        event = event_pb2.Event(wall_time=1, graph_def=rng.randbytes(rng.choice([1, 50, 5000]))).SerializeToString()
        framed, cut = frame(event), rng.randrange(1, len(event))
        faulty = [framed[:cut], framed[cut:], bytes(cut * 9), rng.randbytes(cut), header_claiming(2**62)]
        data += framed if (whole := rng.random() < 0.5) else rng.choice(faulty)
        intact += [event] * whole
    frames, faults = frames_and_faults(data)
    assert (frames, bool(faults)) == (intact, True)


def test_a_file_of_nothing_but_false_headers_is_read_only_a_few_times_over():
    class Counting(io.BytesIO):
        total = 0

        def read(self, size):
            data = super().read(size)
            self.total += len(data)
            return data

    data = (header_claiming(300_000) + b"\x09") * 100_000
    file = Counting(data)
    assert list(read_frames(file, lambda fault: None)) == []
    assert file.total < 100 * len(data)


def test_damage_in_one_run_does_not_touch_another(tmp_path):
    for name in "abc":
        record_run(tmp_path / name, 5, 2)
    event_files(tmp_path / "a")[0].write_bytes(random.Random(0).randbytes(5000))
    os.mkfifo(tmp_path / "c" / "nan" / "events.out.tfevents.9.pipe")
    runs = tb_nanplugin.report(tmp_path).runs
    assert [(run.run, run.status, len(run.damage)) for run in runs] == [
        ("b", "failed", 0),
        ("c", "failed", 1),
        ("a", "unknown", 1),
    ]


def test_a_users_own_file_whose_only_record_of_ours_is_damaged_is_reported(tmp_path):
    (tmp_path / "events.out.tfevents.1.host").touch()
    append_record(tmp_path, codec.encode(model.Start(1.0, "host", own_directory=False)))
    (file,) = event_files(tmp_path)
    file.write_bytes(file.read_bytes()[:-2])
    assert only_run(tmp_path).status == "unknown"


@pytest.mark.parametrize("record", [sealed(b"\0anything", version=2), sealed(b'{"Premonition":{}}')])
def test_a_newer_format_says_upgrade(tmp_path, record):
    record_run(tmp_path, 3)
    append_record(tmp_path, record)
    run = only_run(tmp_path)
    assert run.status == "unknown"
    assert "upgrade tb_nanplugin" in str(tb_nanplugin.report(tmp_path))


def test_a_field_from_a_later_release_is_passed_over():
    assert codec.decode(sealed(b'{"Start":{"time":1,"host":"h","colour":[]}}')) == model.Start(1.0, "h")


@pytest.mark.parametrize("magnitude", [None, 0.0, 1e-320, 1.25, 1e300])
def test_the_quick_encoding_of_a_reading_is_the_ordinary_one(magnitude):
    assert codec.encode_reading(7, 3, magnitude, 5) == codec.encode(model.Reading(7, 3, magnitude, 5))


def test_a_field_that_has_its_default_is_not_written_and_comes_back():
    start = model.Start(1.0, "host", rank=0, own_directory=False)
    assert body_of(codec.encode(start)) == {"Start": {"time": 1.0, "host": "host", "rank": 0, "own_directory": False}}
    assert codec.decode(codec.encode(start)) == start


def test_the_quick_encoding_of_progress_decodes_alike():
    assert codec.decode(codec.encode_progress(1.5, 0, 9, 4)) == model.Progress(1.5, 0, 9, tensors=4)


def test_absurd_sizes_are_refused_within_the_stated_limit(tmp_path):
    record_run(tmp_path, 3)
    deflater = zlib.compressobj(1)
    bomb = b"".join(deflater.compress(bytes(1 << 20)) for _ in range(4 * codec.MAX_RECORD_BYTES >> 20))
    append_record(tmp_path, sealed(bomb + deflater.flush()))
    with event_files(tmp_path)[0].open("ab") as file:
        file.write(header_claiming(2**40) + b"\x09")
    tracemalloc.start()
    try:
        damage = " ".join(only_run(tmp_path).damage)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "more than its limit" in damage
    assert "cut short" in damage
    assert peak < 3 * codec.MAX_RECORD_BYTES


HOSTILE = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63 - 1,
    -(2**63),
    2**64,
    0.0,
    -1.5,
    1e308,
    5e-324,
    "",
    "x",
    "\ud800",
    "AAAA",
]
HOSTILE += ["validation", "logged", "metric", "differs", [], [0], [-5, 2**62], [2**62] * 40, [[1, 2]], [1.0, 0.0], {}]


def mutated(rng, value):
    """One place of parsed JSON is replaced or removed. The record's checksum is then made right again."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice([item for item in HOSTILE if type(item) is type(value) or rng.random() < 0.1] or HOSTILE)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def mutated_record(rng, record):
    ((name, fields),) = body_of(record).items()
    for _ in range(rng.randint(1, 2)):
        fields = mutated(rng, fields)
    return sealed(json.dumps({name: fields}).encode())


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A logdir with every type of record, over two attempts."""
    logdir = tmp_path_factory.mktemp("eventful")
    source = model.Source("model.py", 3, "call", "log(p)", ("a", "b"), 2)

    def replay(spell):
        operands = (model.Operand("float32", "0.0", 1.0),)
        return model.Replay("reproduced", op="Log", source=source, measurement=spell.measurement, operands=operands)

    for _ in range(2):
        training = Training(logdir, hparams={"lr": 0.1})
        training.session.describe(TrainingSetting(replicas=2, epsilon=1e-7))
        for step in range(14):
            training.train(1, {"y": NAN}, sizes={"w_dense": 100.0**step, "dense": 10.0**step})
        training.session.note({"ids": [1, 2, 3, 4]})
        training.train(1, passing("x"), epoch=1, batch=15).train(1).validate(1, passing("x"))
        training.train(1, spreading("dense"), replay=replay).train(2, DEAD).close()
    return str(logdir)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "3"))))
def test_records_that_are_wrong_but_well_sealed_never_break_the_verdict(eventful, seed):
    rng, series, refused = random.Random(seed), read_directory(eventful, "nan").series, 0
    assert {next(iter(body_of(entry.head))) for entry in series} >= {"Spell", "Replay", "Notes", "Forecast", "Harmless"}
    for _ in range(trials := 250):
        changed = list(series)
        for index in rng.sample(range(len(series)), rng.randint(1, 3)):
            head, point = series[index].head, series[index].point
            if point and rng.random() < 0.4:
                point = mutated_record(rng, point)
            else:
                head = mutated_record(rng, head)
            changed[index] = Entry(PLUGIN, series[index].tag, head, point)
        runs = [diagnose(log) for log in assemble([DirectoryLog("nan", changed)])]  # Without the safety net.
        comparison = compare_runs(runs)
        json.dumps(to_json([runs, comparison]), allow_nan=False)
        render_report(runs, comparison).encode()
        refused += any(run.damage for run in runs)
    assert 0 < refused < trials


def test_the_bulk_decoders_raise_nothing_but_their_own_error(eventful):
    rng, refused = random.Random(0), 0
    blobs = [entry.point for entry in read_entries(eventful, "nan") if entry.plugin == BULK_PLUGIN]
    for _ in range(trials := 1500):
        blob = rng.choice(blobs)
        cut = rng.randrange(8, len(blob))
        noisy = sealed(blob[8:cut] + rng.randbytes(2) + blob[cut + rng.randrange(4) :])
        try:
            record = codec.decode(noisy if rng.random() < 0.3 else mutated_record(rng, blob))
            if isinstance(record, model.History):
                assert unpack(record).magnitudes.shape == unpack(record).kinds.shape
            for finding in record.findings if isinstance(record, model.Findings) else ():
                if mask := finding.measurement.mask:
                    assert mask_cells(mask).shape == mask.shape
        except codec.DamagedRecordError:
            refused += 1
    assert 0 < refused < trials
