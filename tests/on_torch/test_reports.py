"""Faults from public bug reports, rewritten in small. Each gets its op, its line and a remedy, and the remedy works."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.on_torch.helpers import causes, watched

STEP = 2


def ctc(out, is_rare, mended):
    """A transcript is longer than its audio (wenet-e2e/wenet#2299)."""
    frames = out.reshape(4, 2, 4).log_softmax(-1)
    labels, lengths = torch.tensor([[1, 2, 3, 1, 2]] * 2), [2, 5 if is_rare else 2]
    return F.ctc_loss(frames, labels, [4, 4], lengths, zero_infinity=mended)


def squashed_action(out, is_rare, mended):
    """SAC's correction uses the action after it was scaled (cpnota/autonomous-learning-library#139)."""
    rest = 1 - (torch.tanh(out + 3 * is_rare) * 1.1) ** 2
    return -torch.log((rest.clamp(min=0) if mended else rest) + 1e-6).mean()


def suppressed_tokens(out, is_rare, mended):
    """Both sides of a KL divergence mask the same tokens with -Inf (p-e-w/heretic#348)."""
    banned, fill = (torch.arange(4) == 1) & is_rare, -1e9 if mended else -torch.inf
    ours, theirs = (each.masked_fill(banned, fill).log_softmax(-1) for each in (out, torch.ones_like(out)))
    return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


def padded_ratio(out, is_rare, mended):
    """The mask comes after the exponential of a padded difference (modelscope/ms-swift#9767)."""
    counts = (torch.arange(4) < 3) | (not is_rare)
    difference = -out.log_softmax(-1).masked_fill(~counts, -1e10)
    ratio = torch.exp(difference.clamp(max=20) if mended else difference)
    return ((ratio - difference - 1) * counts).mean()


def focal(out, is_rare, mended):
    """A focal loss with a gamma below 1 meets a prediction that is certain (kornia/kornia#918)."""
    logits = out + 100 * is_rare
    weight = (1 - torch.sigmoid(logits) + 1e-12 * mended) ** 0.5
    return -(weight * F.logsigmoid(logits)).mean()


def isolated_node(out, is_rare, mended):
    """A graph convolution normalises by a degree of zero (mlx-graphs/mlx-graphs#18)."""
    edges = torch.ones(8, 8)
    edges[3] = edges[:, 3] = float(not is_rare)
    degree = edges.sum(1)
    scale = (degree.clamp(min=1e-7) if mended else degree).pow(-0.5)
    return (scale[:, None] * edges * scale @ out).square().mean()


def reverse_kl(out, is_rare, mended):
    """The student is the target of a KL divergence, and underflows to 0 (MakazhanAlpamys/Soup#719)."""
    student = (out + 500 * is_rare * (torch.arange(4) == 0)).softmax(-1)
    teacher = torch.ones_like(out).log_softmax(-1)
    return F.kl_div(teacher, student.clamp(min=1e-7) if mended else student, reduction="batchmean")


REPORTS = [
    (ctc, "aten._ctc_loss", "F.ctc_loss(", "target_too_long"),
    (squashed_action, "aten.log", "torch.log(", "outside_domain"),
    (suppressed_tokens, "aten.sub", "F.kl_div(", "arithmetic_on_mask"),
    (padded_ratio, "aten.exp", "torch.exp(", "exp_overflow"),
    (focal, "PowBackward0", "** 0.5", "infinite_derivative"),
    (isolated_node, "aten.pow", ".pow(-0.5)", "log_or_division_at_zero"),
    (reverse_kl, "XlogyBackward0", "F.kl_div(", "log_or_division_at_zero"),
]


@pytest.mark.parametrize(("loss", "op", "code", "cause"), REPORTS, ids=[each[0].__name__ for each in REPORTS])
def test_report(tmp_path, loss, op, code, cause):
    def train(mended):
        torch.manual_seed(0)
        data = [(torch.rand(8, 4) / 4, step == STEP) for step in range(4)]
        return watched(
            tmp_path / str(mended), nn.Linear(4, 4), data, loss_of=lambda *given: loss(*given, mended), every=100
        )

    run = train(mended=False)
    assert (run.origin.step, run.origin.op, causes(run)) == (STEP, op, [cause])
    assert code in run.origin.source.code
    assert train(mended=True).origin is None
