"""Which checkpoints are condemned, and which is the last finite one."""

import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tb_nanplugin._checkpoints.stored import BFLOAT16_BITS, slabs
from tb_nanplugin._checkpoints.tally import Tally
from tb_nanplugin._records.model import Counts

NAN, INF = float("nan"), float("inf")
CAUSAL = np.triu(np.full((4, 4), -INF), 1)


def save(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.savez(file, weight=[0.5, value])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, "f4", "f8"]),
    arrays.array_shapes(min_dims=0, min_side=0),
    st.integers(8, 64),
    st.data(),
)
def test_counts_of_any_bits_in_any_chunks_are_numpys(dtype, shape, slab_bytes, data):
    bits = data.draw(arrays.arrays(f"i{np.dtype(dtype).itemsize}", shape))
    stored = BFLOAT16_BITS if dtype is ml_dtypes.bfloat16 and data.draw(st.booleans()) else dtype
    tally = sum(map(Tally.of, slabs(bits.view(stored).T, slab_bytes=slab_bytes)), Tally())
    with np.errstate(invalid="ignore"):
        flat = bits.view(dtype).T.astype(np.float64).ravel()
    finite = np.isfinite(flat)
    assert tally.counts == Counts(np.isnan(flat).sum(), np.isposinf(flat).sum(), np.isneginf(flat).sum())
    assert tally.first_bad == (None if finite.all() else np.argmin(finite))
    assert tally.largest == (np.abs(flat[finite]).max() if finite.any() else None)


def test_a_tensor_of_many_chunks(scan):
    import safetensors.numpy

    big = np.ones((3, 900_001), np.float32)
    big[1, 899_999], big[2, -1], big[2, 7] = NAN, -INF, 7
    safetensors.numpy.save_file({"a": np.zeros(3, np.float16), "big": big}, "m.safetensors")
    np.save("m.npy", big)
    result = scan()
    assert [(bad["counts"], bad["first_index"]) for bad in result.bad.values()] == [
        ({"nan": 1, "+inf": 0, "-inf": 1}, [1, 899_999])
    ] * 2
    assert [checkpoint["largest_magnitude"] for checkpoint in result.checkpoints.values()] == [7, 7]


@pytest.mark.parametrize(
    ("name", "value", "harmful"),
    [
        ("best_loss", INF, False),
        ("early_stopping/bestScore", [-INF], False),
        ("min_val_loss", INF, False),
        ("attn.mask", CAUSAL, False),
        ("padding_mask", [1, -INF], False),
        ("h.0.attn.bias", CAUSAL[None, None], False),
        ("layers/attention/vars/0", CAUSAL, False),
        ("layers/tracker/vars/0", INF, False),
        ("observer.min_val", [INF, INF], False),
        ("observer.max_val", [-INF, 3], False),
        ("best_loss", NAN, True),
        ("attn.mask", [0, -INF, NAN], True),
        ("mask_head.weight", [0, -INF], True),
        ("mask_token", [0, -INF], True),
        ("best_model.fc.bias", [INF], True),
        ("best_model.norm.running_var", [1, INF], True),
        ("dense/kernel", CAUSAL, True),
        ("w", np.diag([0, 0, -INF]), True),
        ("logit_scale", INF, True),
        ("loss", INF, True),
        ("state.0.max_exp_avg_sq", [INF], True),
        ("optimizer/vars/3", INF, True),
        ("layers/dense/vars/1", [INF], True),
    ],
)
def test_values_that_are_infinite_by_design_are_listed_but_do_not_condemn(name, value, harmful, scan):
    np.savez("m.npz", **{name: value})
    result = scan()
    assert (result.bad[name]["harmful"], result.code) == (harmful, int(harmful))
    assert result.statuses == {"m.npz": "failed" if harmful else "benign"}
    assert name in result.text and ("harmless" in result.text) != harmful


def test_python_numbers_beside_the_weights(scan):
    weights = {"w": torch.ones(2)}
    torch.save(weights | {"best": INF, "groups": [{"max_norm": INF}], "hyper_parameters": {"fill": NAN}}, "fine.pt")
    torch.save(weights | {"loss": INF}, "inf.pt")
    torch.save(weights | {"history": [1.0, NAN]}, "nan.pt")
    assert scan().statuses == {"fine.pt": "benign", "inf.pt": "failed", "nan.pt": "failed"}


def test_a_fresh_lightning_checkpoint_is_not_condemned(scan):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
            self.observer = torch.ao.quantization.MinMaxObserver()

    callbacks = [lightning.pytorch.callbacks.EarlyStopping("loss")]
    trainer = lightning.Trainer(callbacks=callbacks, logger=False, accelerator="cpu")
    trainer.strategy.connect(Model())
    trainer.save_checkpoint("m.ckpt")
    result = scan()
    assert result.statuses == {"m.ckpt": "benign"} and len(result.bad) >= 4


def test_the_user_may_name_more(scan):
    np.savez("m.npz", **{"table.padding": [NAN], "odd[0]": [NAN]})
    assert scan(".", "--expected", "*.padding").code == 1
    assert scan(".", "--expected", "*.padding", "--expected", "odd[0]").code == 0


def test_counters_and_masks_do_not_hide_the_weights_magnitude(scan):
    bookkeeping = {"state.0.step": 5000.0, "loss_scale": 65536.0, "attn.mask": [0, -3e38], "best_loss": 1e9}
    np.savez("m.npz", weight=[-40.0], temperature=2.0, **bookkeeping)
    assert "largest magnitude 40 in weight" in scan().text


@pytest.mark.parametrize(
    "names",
    [
        ["ckpt-8.npz", "ckpt-9.npz", "ckpt-10.npz"],
        ["8.npz", "9.npz", "10.npz"],
        ["weights.08-0.91.h5.npz", "weights.09-12.50.h5.npz", "weights.10-nan.h5.npz"],
        ["epoch=1-step=8.ckpt", "epoch=1-step=9.ckpt", "epoch=2-step=10.ckpt"],
        ["loss=0.9-epoch=8.ckpt", "loss=0.2-epoch=9.ckpt", "loss=inf-epoch=10.ckpt"],
        ["resnet50_8.pth.tar", "resnet50_9.pth.tar", "resnet50_10.pth.tar"],
    ],
    ids=lambda names: names[0],
)
def test_the_last_finite_one_in_step_order(names, scan):
    for name, value in zip(names, [1, 2, NAN], strict=True):
        save(name, value)
    for result in (scan(), scan(*reversed(names))):
        assert result.series == [
            {"checkpoints": names, "last_finite": names[1], "first_failed": names[2], "recovered": False}
        ]
        assert [(item["step"], item["largest_magnitude"]) for item in result.checkpoints.values()] == [
            (8, 1),
            (9, 2),
            (10, 0.5),
        ]
        assert f"last finite: {names[1]} (largest magnitude 2)" in result.text and "warning" not in result.text


def test_a_directory_is_as_bad_as_its_worst_file(scan):
    for step, slots in [(500, 1), (1000, 1), (1500, INF)]:
        save(f"checkpoint-{step}/model.npz", 1)
        save(f"checkpoint-{step}/optimizer_0.pt", slots)
    (series,) = scan().series
    assert (series["last_finite"], series["first_failed"]) == ("checkpoint-1000", "checkpoint-1500")


def test_runs_and_models_are_series_of_their_own(scan):
    for stem, bad in [("run1/a50_", 2), ("run1/a18_", 3), ("run2/a50_", 1)]:
        for step in (1, 2, 3):
            save(f"{stem}{step}.npz", NAN if step >= bad else 1)
    save("run1/best.npz", 1)
    save("run2/best.npz", 1)
    os.symlink("a50_1.npz", "run1/a0_latest.npz")
    os.symlink("..", "run1/loop")
    result = scan()
    assert [series["last_finite"] for series in result.series] == ["run1/a18_2.npz", "run1/a50_1.npz", None]
    assert len(result.checkpoints) == 11 and "no checkpoint is known to be finite" in result.text


def test_an_unreadable_checkpoint_is_never_the_last_finite_one(scan):
    save("ckpt-1.npz", 1)
    Path("ckpt-2.npz").touch()
    assert (scan().code, scan().series[0]["last_finite"]) == (2, "ckpt-1.npz")
    save("ckpt-3.npz", NAN)
    assert scan().code == 1


def test_finite_is_not_yet_healthy(scan):
    for step, value in enumerate([1, 2, 1e5, 1e20, INF]):
        save(f"ckpt-{step}.npz", value)
    assert "its largest magnitude is 5e+19× that of ckpt-1.npz" in scan().text


def test_fail_on_failed_lets_a_series_that_recovered_pass(scan):
    for step, value in enumerate([1, NAN, 1]):
        save(f"ckpt-{step}.npz", value)
    assert (scan().code, scan(".", "--fail-on", "failed").code) == (1, 0)
    save("ckpt-3.npz", NAN)
    assert scan(".", "--fail-on", "failed").code == 1


def test_a_name_cannot_move_the_cursor(scan):
    np.savez("m.npz", **{"a\x1b[2J\nb": [NAN]})
    assert "a\\x1b[2J\\nb" in scan().text


def test_a_terminal_gets_a_progress_bar_and_numpy_files_import_no_framework(tmp_path):
    save(tmp_path / "m.npz", 1)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    program = "import sys; from tb_nanplugin._surfaces.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, "scan", tmp_path], stderr=terminal, text=True)
    os.close(terminal)
    assert b"scanning:" in os.read(screen, 4096)
    os.close(screen)
    assert "[finite]" in printed and {"tensorflow", "torch", "keras", "h5py"}.isdisjoint(printed.split())
