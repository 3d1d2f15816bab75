"""The user's settings: none can break the training, and no credential is written or shown."""

import argparse
import dataclasses
import json
import zlib

import pytest

import tb_nanplugin
from tb_nanplugin._diagnosis.compare.settings import setting_differences
from tb_nanplugin._records import model
from tb_nanplugin._records.read.files import read_entries
from tb_nanplugin._records.settings import HIDDEN, is_secret
from tb_nanplugin._watch.protocol import TrainingSetting
from tests.core.helpers import Training, only_run, record_run


@pytest.mark.parametrize(
    "name",
    "api_key apiKey OPENAI_API_KEY hub_token token push_to_hub_token wandb.key wandb_key db.password client_secret "  # noqa: SIM905
    "aws_access_key_id aws_secret_access_key credentials.file auth.user accessToken slack_webhook".split(),
)
def test_a_name_like_a_credentials_is_secret(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    "lr max_tokens pad_token eos_token_id tokenizer key_dim num_key_value_heads rng_key sort_key author "  # noqa: SIM905
    "tokens_per_step loss_per_token keep_prob passes".split(),
)
def test_a_models_own_words_are_not(name):
    assert not is_secret(name)


@dataclasses.dataclass(slots=True)
class Store:
    url: str = "s3://me:sk-123@bucket/data"
    secret: str = "sk-123"


def test_a_credential_is_never_written(tmp_path):
    hparams = argparse.Namespace(lr=0.1, api_key="sk-123", use_auth_token=True, store=Store(), mirrors=[Store()])
    record_run(tmp_path, 2, hparams=hparams)
    bodies = [entry.head[8:] for entry in read_entries(str(tmp_path), "nan") if entry.plugin == "nan" and entry.head]
    written = b"".join(body if body.startswith(b"{") else zlib.decompress(body) for body in bodies)
    assert (b"bucket/data" in written, b"sk-123" in written) == (True, False)
    shown = {"lr": 0.1, "api_key": HIDDEN, "use_auth_token": True, "store.url": f"s3://me:{HIDDEN}@bucket/data"}
    assert only_run(tmp_path).hparams.items() >= shown.items()


def test_a_credential_in_an_older_log_is_hidden(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("tb_nanplugin._watch.plain.without_secrets", dict)
        record_run(tmp_path, 2, hparams={"hub_token": "sk-123"})
    assert "sk-123" not in json.dumps(tb_nanplugin.report(tmp_path).to_json())


class Unspeakable:
    def __str__(self):
        raise RuntimeError


def test_no_hparam_breaks_the_training(tmp_path):
    hparams = {"lr": 0.1, "odd": Unspeakable()}
    hparams["parent"] = hparams
    record_run(tmp_path / "a", 2, hparams=hparams)
    record_run(tmp_path / "b", 2, hparams=Store("file"))
    assert only_run(tmp_path / "a").hparams == {"lr": 0.1, "odd": "<Unspeakable>", "parent": "<dict>"}
    assert only_run(tmp_path / "b").hparams == {"url": "file", "secret": HIDDEN}


def test_an_older_log_keeps_its_spelling_and_still_compares(tmp_path, monkeypatch):
    written = {"framework": "torch", "optimizer": "adam", "replicas": 4, "batch_size": 8}
    with monkeypatch.context() as older:
        older.setattr(model, "REVISION", 0)
        older.setattr("tb_nanplugin._watch.session.setting_values", lambda setting: written)
        training = Training(tmp_path / "old")
        training.session.describe(TrainingSetting())
        old = training.train(2).finish()
    training = Training(tmp_path / "new")
    training.session.describe(TrainingSetting("torch", optimizer="adam", replicas=4, rows_per_replica=8))
    new = training.train(2).finish()
    assert old.setting.items() >= written.items()
    assert (new.setting["optimizer"], new.setting["batch_size"], setting_differences(old, new)) == ("Adam", 32, [])
