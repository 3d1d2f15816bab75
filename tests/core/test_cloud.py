"""s3:// logdirs, against an S3-compatible server on loopback."""

import io
import os
import uuid
from pathlib import Path

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

from tb_nanplugin._records.model import Replay
from tb_nanplugin._surfaces.cli import main
from tests.core.helpers import DEAD, Training, only_run, record_run, run_python, spreading, warnings, where
from tests.dashboard.servers import eventually, tensorboard


@pytest.fixture(scope="module")
def client():
    """With its own endpoint and made-up credentials, so that no client looks for real ones anywhere.

    They are never taken back: a watcher that a failing test leaves open uploads again when the process exits.
    """
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        S3_ENDPOINT=endpoint,  # TensorBoard's name for it.
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    yield boto3.client("s3", endpoint_url=endpoint)
    server.stop()


@pytest.fixture
def bucket(client):
    client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    return name


def uploads(client, bucket):
    """The key of every upload, as often as it was uploaded."""
    return sorted(version["Key"] for version in client.list_object_versions(Bucket=bucket).get("Versions", []))


def test_a_verdict_is_in_the_store_when_the_step_returns_and_nothing_is_uploaded_twice(client, bucket, caplog):
    training = Training(f"s3://{bucket}/logs/größe 1/").train(1000).train(1, spreading("head"))
    run = only_run(f"s3://{bucket}/logs")
    assert (run.run, where(run), len(warnings(caplog))) == ("größe 1", (1000, "head", "CPU:0"), 1)
    assert training.train(1000, DEAD).finish().attempts[0].last_step == 2000
    keys = uploads(client, bucket)
    assert 2 < len(keys) == len(set(keys)) < 12


def test_restarts_and_workers_are_one_run_in_the_order_that_tensorboard_reads(client, bucket):
    logdir = f"s3://{bucket}/run"
    Training(logdir, rank=0).train(3).train(1, spreading("head")).close()
    first = uploads(client, bucket)
    workers = [Training(logdir, rank=rank).train(5) for rank in range(2)]
    for worker in workers:
        worker.close()
    assert uploads(client, bucket)[: len(first)] == first
    assert [(a.status, len(a.writers)) for a in only_run(logdir).attempts] == [("failed", 1), ("finite", 2)]


def test_a_part_that_is_missing_is_damage(client, bucket):
    record_run(f"s3://{bucket}", 9, bad_from=5)
    client.delete_object(Bucket=bucket, Key=uploads(client, bucket)[0])
    assert any("1 of its parts is missing" in fault for fault in only_run(f"s3://{bucket}").damage)


def test_a_bucket_that_appears_late_gets_everything(client, caplog):
    bucket = uuid.uuid4().hex
    training = Training(f"s3://{bucket}/run").train(3).train(1, spreading("head"))
    assert bucket not in [entry["Name"] for entry in client.list_buckets()["Buckets"]]
    client.create_bucket(Bucket=bucket)
    run = training.finish()
    assert (where(run), run.damage) == ((3, "head", "CPU:0"), [])
    assert sum("cannot be written" in message for message in warnings(caplog)) == 1


def test_a_capsule_goes_to_the_store(client, bucket):
    training = Training(f"s3://{bucket}/run", capsule=True)
    name = training.train(1, spreading("x"), replay=lambda spell: Replay("reproduced")).finish().origin.capsule
    body = client.get_object(Bucket=bucket, Key=f"run/{name}")["Body"].read()
    assert np.load(io.BytesIO(body))["batch/x"].tolist() == [0, 1, 2]


def test_exit_without_close_uploads_the_rest(bucket):
    source = """
        import sys
        import tb_nanplugin

        watcher = tb_nanplugin.watch(sys.argv[1])
        for step in range(50):
            watcher.record("u", float("nan") if step == 5 else 1.0)
    """
    result = run_python(source, f"s3://{bucket}/run")
    assert (result.returncode, result.stderr.count("tb_nanplugin:")) == (0, 1), result.stderr
    assert only_run(f"s3://{bucket}/run").attempts[0].last_step == 49


def test_the_command_reads_a_store_and_says_when_there_is_nothing(bucket, capsys, tmp_path):
    record_run(Path(f"s3://{bucket}/run"), 3, bad_from=1)
    assert main(["report", f"s3://{bucket}", "--html", str(tmp_path / "report.html")]) == 1
    assert "run [failed]: first NaN at step 1" in capsys.readouterr().out
    for missing in (f"s3://{bucket}/ru", "s3://no-such-bucket/run"):
        assert main(["report", missing]) == 2
        assert "does not exist" in capsys.readouterr().err


def shows(board, status, last_step):
    rows = [(name, row["status"], row["spans"][0]["last"]) for name, row in board.runs().items()]
    assert rows == [("run", status, last_step)]
    return True


def test_tensorboard_follows_a_live_run_in_the_store(bucket):
    training = Training(f"s3://{bucket}/logs/run").train(3).train(1, spreading("head"))
    with tensorboard(f"--logdir=s3://{bucket}/logs", live=True) as board:
        eventually(lambda: shows(board, "failed", 3))
        training.train(4).close()
        eventually(lambda: shows(board, "recovered", 7))


def test_the_fast_loader_reads_a_run_that_is_in_parts(client, bucket, tmp_path):
    Training(f"s3://{bucket}/run").train(3).train(1, spreading("head")).train(4).close()
    (tmp_path / "run" / "nan").mkdir(parents=True)
    for key in uploads(client, bucket):
        client.download_file(bucket, key, tmp_path / key)
    with tensorboard(f"--logdir={tmp_path}", "--load_fast=true") as board:
        eventually(lambda: shows(board, "recovered", 7))


def test_a_missing_driver_is_named_before_training_starts():
    source = """
        import sys
        import tb_nanplugin

        sys.modules["gcsfs"] = None
        tb_nanplugin.watch("gs://bucket/run")
    """
    assert run_python(source).stderr.endswith("pip install gcsfs\n")
