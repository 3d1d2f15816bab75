"""A NaN that would end in CUDA's device-side assert is traced first. On a CPU, the tensors pass for CUDA's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tb_nanplugin._adapters.torch.observe import device_asserts
from tests.on_torch.helpers import Net, adam, assert_same, batches, place, run_in, state_of, train, watched

pytestmark = pytest.mark.usefixtures("as_on_cuda")


class OwnLoss(Net):
    def __init__(self):
        super().__init__()
        self.criterion = nn.BCELoss()

    def forward(self, x):
        return self.criterion(super().forward(x).sigmoid(), torch.ones(len(x), 1))


def sampled(out, y):
    shares = torch.cat([out, y], 1).softmax(1)
    return shares.gather(1, torch.multinomial(shares, 1)).mean()


CASES = {
    "function": (Net, lambda out, y: F.binary_cross_entropy(out.sigmoid(), y.sigmoid())),
    "criterion": (Net, lambda out, y: nn.BCELoss()(out.sigmoid(), y.sigmoid())),
    "criterion in the model": (OwnLoss, lambda out, y: out),
    "multinomial": (Net, sampled),
}


@pytest.mark.parametrize("case", CASES)
def test_the_op_is_named_and_the_device_stays_usable(tmp_path, case):
    model, loss_of = CASES[case]
    with pytest.raises(RuntimeError, match="in place of CUDA's device-side assert"):
        watched(tmp_path, model(), batches(mine_at=3), loss_of=loss_of)
    run = run_in(tmp_path)
    assert (run.status, place(run.origin), run.origin.rows) == ("failed", (3, "forward", "mine", "aten.log"), [2])
    assert torch.ones(2).sum().item() == 2


@pytest.mark.parametrize("case", CASES)
def test_a_healthy_run_is_unchanged(tmp_path, case):
    make, loss_of = CASES[case]
    torch.manual_seed(0)
    train(plain := make(), adam(plain), batches(), loss_of)
    torch.manual_seed(0)
    model = make()
    assert watched(tmp_path, model, batches(), loss_of=loss_of).status == "finite"
    assert_same(state_of(model), state_of(plain))


def test_a_criterion_whose_hook_mends_its_input_is_let_through():
    criterion, given = nn.BCELoss(), (torch.tensor([torch.nan]), torch.ones(1))
    with pytest.raises(RuntimeError, match="got NaN"):
        device_asserts.raise_before_module(criterion, given)
    criterion.register_forward_pre_hook(lambda module, args: (args[0].nan_to_num(0.5), args[1]))
    device_asserts.raise_before_module(criterion, given)
