"""Real DeepSpeed on the CPU, and `tb-nanplugin run` under torchrun."""

import json
import os
import subprocess
import sys

import pytest

from tests.manual import CHECKOUT
from tests.on_torch.helpers import place, run_in

FORWARD, BACKWARD = (2, "forward", "Model", "aten.log"), (2, "backward", "Model", "SqrtBackward0")
# The status, the origin, how `train` ends, the updates that the optimizer has counted, and whether all stays finite.
EXPECTED = {
    "bf16-forward-run": ("failed", FORWARD, "raised", 2, True),
    "fp32-none-raise": ("finite", None, "returned", 4, True),
    "fp16-backward-raise": ("benign", None, "returned", 3, True),
    "bf16-backward-continue": ("failed", BACKWARD, "returned", 4, False),
    "bf16-backward-skip": ("recovered", BACKWARD, "returned", 3, True),
    "bf16-forward-stop": ("failed", FORWARD, "returned", 2, True),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deepspeed")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += ["-m", "tb_nanplugin", "run", "--logdir", str(directory / next(iter(EXPECTED))), "--on-nan", "raise"]
    launch += ["-m", "tests.on_torch.under_deepspeed", str(directory), *EXPECTED]
    # torchrun's store listens on every interface, so the ranks get a network that has nothing but loopback.
    isolated = ["unshare", "-rn", sys.executable, "-m", "tests.on_torch.loopback", *launch]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(isolated, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=450)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "training goes on (" not in done.stderr
    return directory


@pytest.mark.parametrize("scenario", EXPECTED)
def test_the_trainer_under_zero_2(directory, scenario):
    status, origin, ending, updates, is_finite = EXPECTED[scenario]
    run = run_in(directory / scenario)
    assert (run.status, run.origin and place(run.origin)) == (status, origin)
    assert origin is None or run.origin.devices == ["worker1/CPU:0"]
    for rank in range(2):
        left = json.loads((directory / f"{rank}.json").read_text())[scenario]
        assert left == {"ending": ending, "updates": updates, "is_finite": is_finite, "is_hooked": False}
