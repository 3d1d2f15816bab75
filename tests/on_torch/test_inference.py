"""A model that is only called: evaluation loops, caches of keys and values, and `generate`."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import tb_nanplugin
from tests.on_torch.helpers import DEVICE, assert_same, causes, run_in
from tests.on_torch.test_replay import Formula

PRETRAINED = "distilbert/distilgpt2"
CALL = 38


def overflowing_head(*layers):
    head = nn.Linear(4, 2).half()
    nn.init.constant_(head.weight, 100)
    return nn.Sequential(head, *layers)


def inputs(call):
    x = torch.ones(3, 4).half()
    x[1] *= 500 if call == CALL else 1
    return x


WAYS = {
    "no_grad": (torch.no_grad, lambda model: model.eval()),
    "inference_mode": (torch.inference_mode, lambda model: model.eval()),
    "with gradients": (contextlib.nullcontext, lambda model: model.eval()),
    "train mode": (torch.no_grad, lambda model: model),
    "frozen": (contextlib.nullcontext, lambda model: model.eval().requires_grad_(False)),
}


@pytest.mark.parametrize("every", ["auto", 1])
@pytest.mark.parametrize("way", WAYS)
def test_the_verdict_is_on_disk_when_the_call_returns(tmp_path, way, every):
    context, prepare = WAYS[way]
    model = prepare(overflowing_head(nn.Softmax(-1)))
    with tb_nanplugin.watch(tmp_path, model, every=every) as watcher, context():
        for call in range(1, 51):
            watcher.note(request=call)
            model(inputs(call)).argmax(-1).tolist()
            if call == CALL:
                early = run_in(tmp_path).origin
    run = run_in(tmp_path)
    assert (run.status, run.attempts[0].calls) == ("failed", 50)
    for origin in (early, run.origin):
        assert (origin.batch, origin.tensor, origin.op, origin.rows) == (CALL, "0", "aten.addmm", [1])
        assert origin.notes == {"request": CALL}


def test_calls_that_were_only_journalled_are_counted(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := overflowing_head().eval()), torch.no_grad():
        for call in range(30):
            model(inputs(call))
    assert "over 30 calls; read in full: 6 calls" in run_in(tmp_path).verdict


def test_passes_in_train_mode_and_with_gradients_are_calls_if_nothing_is_trained(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := overflowing_head()):
        for call in range(1, 41):
            model(inputs(call))
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.kind, origin.op, origin.inference) == (CALL, "+inf", "aten.addmm", True)


def test_stop_leaves_the_block_before_the_loop_has_the_result(tmp_path):
    results = []
    with tb_nanplugin.watch(tmp_path, model := overflowing_head().eval(), on_nan="stop"), torch.no_grad():
        results.extend(model(inputs(call)) for call in range(1, 51))
    assert len(results) == CALL - 1


def test_a_result_that_the_loss_leaves_out_is_harmless(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := overflowing_head().eval(), on_nan="raise", every=1), torch.no_grad():
        for call in range(1, 41):
            model(inputs(call))[0].mean().item()
    assert run_in(tmp_path).status == "benign"


def test_a_value_that_the_next_model_mends_is_no_result(tmp_path):
    models = [overflowing_head().eval(), nn.Sequential(nn.Tanh()).eval()]
    with tb_nanplugin.watch(tmp_path, models, on_nan="raise"), torch.no_grad():
        for call in range(1, 41):
            models[1](models[0](inputs(call)))
    run = run_in(tmp_path)
    assert (run.status, run.attempts[0].calls) == ("benign", 40)


def test_a_steady_mask_is_tried_once(tmp_path):
    passes = []
    model = nn.Sequential(Formula(lambda h: passes.append(1) or h.masked_fill(h > 1, -torch.inf))).eval()
    with tb_nanplugin.watch(tmp_path, model), torch.no_grad():
        for _ in range(20):
            model(torch.arange(4.0)[None])
    assert (run_in(tmp_path).status, len(passes)) == ("benign", 21)


class Cache:
    def __init__(self, keys):
        self.keys, self.filled = keys, torch.zeros((), dtype=torch.long)


def append(cache, key):
    cache.keys = torch.cat([cache.keys, key])


def slide(cache, key):
    cache.keys = torch.cat([cache.keys[-3:], key])


def overwrite(cache, key):
    cache.keys += key / len(cache.keys)


@pytest.mark.parametrize("update", [append, slide, overwrite])
def test_the_replay_sees_a_cache_as_it_was_and_leaves_it_as_it_is(tmp_path, update):
    class Decoder(nn.Module):
        def forward(self, x, cache):
            update(cache, x)
            cache.filled += 1
            return x / (cache.keys.sum() - fatal[0]) / (cache.filled != 0)

    def decode(model, calls=12):
        cache = Cache(torch.zeros(2, 1))
        for call in range(calls):
            model(torch.full((1, 1), float(call + 1)), cache)
        return vars(cache)

    fatal, model = [-1.0], nn.Sequential(Decoder())[0].eval()
    fatal[0] = decode(model, 11)["keys"].sum().item()
    with tb_nanplugin.watch(tmp_path, model), torch.no_grad():
        left = decode(model)
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.op, origin.replay) == (11, "aten.div", "reproduced")
    assert_same(left, decode(model))


def test_a_growing_cache_is_not_held_twice(tmp_path):
    class Decoder(nn.Module):
        def forward(self, x, cache):
            append(cache, x)
            return x

    cache = Cache(torch.zeros(1, 13))
    with tb_nanplugin.watch(tmp_path, model := Decoder().eval()), torch.no_grad():
        for _ in range(7):
            model(torch.ones(1, 13), cache)
        held = [each.shape for each in gc.get_objects() if type(each) is torch.Tensor and each.shape[1:] == (13,)]
    assert [rows for rows, _ in held if rows > 1] == [8]


@pytest.fixture(scope="module")
def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float16).to(DEVICE)
    return model, transformers.AutoTokenizer.from_pretrained(PRETRAINED)("The cat sat", return_tensors="pt").to(DEVICE)


def generate(model, prompt, samples):
    torch.manual_seed(0)
    return model.generate(**prompt, max_new_tokens=4, do_sample=samples, pad_token_id=0)


@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "sampled"])
def test_a_healthy_generate_is_finite_and_unchanged(tmp_path, pretrained, samples):
    with tb_nanplugin.watch(tmp_path, pretrained[0], on_nan="raise"):
        tokens = generate(*pretrained, samples)
    run = run_in(tmp_path)
    assert (run.status, run.attempts[0].calls) == ("finite", 4)
    assert_same(tokens, generate(*pretrained, samples))


@pytest.mark.parametrize(("samples", "on_nan"), [(False, "raise"), (True, "continue")], ids=["greedy", "sampled"])
def test_an_overflow_in_generate_has_its_call_position_and_line(tmp_path, monkeypatch, pretrained, samples, on_nan):
    model, prompt = pretrained
    positions = model.transformer.wpe.weight.detach().clone()
    positions[5] = torch.finfo(torch.float16).max  # Finite, until a layer adds to it.
    monkeypatch.setitem(model.transformer.wpe._parameters, "weight", nn.Parameter(positions))
    error = tb_nanplugin.NonFiniteError if on_nan == "raise" else RuntimeError  # `multinomial` refuses NaN.
    with (
        pytest.raises(error),
        tb_nanplugin.watch(tmp_path, model, on_nan=on_nan),
    ):
        generate(model, prompt, samples)
    run = run_in(tmp_path)
    origin = run.origin
    assert (run.status, origin.batch, origin.rows, origin.position) == ("failed", 4, [0], 5)
    assert (origin.tensor.startswith("transformer.h."), origin.kind, origin.replay) == (True, "+inf", "reproduced")
    assert (origin.library_source or origin.source).file.endswith("modeling_gpt2.py")
    assert "float16_range" in causes(run)


class Estimate:
    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale

    def log_prob(self, value):
        return -((value - self.loc) / self.scale).square()


class Returning(nn.Linear):
    def __init__(self, pack):
        super().__init__(4, 2)
        self.pack, self.last = pack, nn.Tanh()

    def forward(self, x):
        return self.pack(self.last(super().forward(x) * x[:, :1].sqrt()))


def gaussian(h):
    return torch.distributions.Independent(torch.distributions.Normal(h, 1.0, validate_args=False), 1, False)


def signed(call):
    x = torch.ones(3, 4)
    x[1] *= -1 if call == CALL else 1
    return x


@pytest.mark.parametrize("pack", [gaussian, lambda h: Estimate(h, 2.0), lambda h: h.argmax(1), torch.Tensor.numpy])
def test_a_result_that_is_no_floating_point_tensor(tmp_path, pack):
    with tb_nanplugin.watch(tmp_path, model := Returning(pack).eval()), torch.no_grad():
        for call in range(1, 41):
            model(signed(call))
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.op, origin.rows) == (CALL, "aten.sqrt", [1])


@pytest.mark.parametrize("pack", [gaussian, lambda h: Estimate(h, 2.0)])
def test_a_loss_from_a_returned_object_is_traced_into_the_model(tmp_path, pack):
    optimizer = torch.optim.SGD((model := Returning(pack)).parameters())
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for call in range(1, 41):
            optimizer.zero_grad()
            model(signed(call)).log_prob(torch.ones(3, 2)).mean().neg().backward()
            optimizer.step()
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.phase, origin.op) == (CALL - 1, "forward", "aten.sqrt")


def test_an_overflow_in_the_sampling_is_not_taken_for_the_mask_beside_it(tmp_path):
    model = overflowing_head().eval()
    with pytest.raises(RuntimeError, match="probability"), tb_nanplugin.watch(tmp_path, model), torch.no_grad():
        scores = model(inputs(1)).masked_fill(torch.tensor([True, False]), -torch.inf)
        torch.multinomial((scores / 1e-4).softmax(-1), 1)
    origin = run_in(tmp_path).origin
    assert (origin.tensor, origin.phase, origin.op) == ("postprocessing", "forward", "aten.div")


def test_a_call_on_another_thread_narrows_the_all_clear(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := overflowing_head().eval()), ThreadPoolExecutor() as pool:
        model(inputs(1))
        pool.submit(model, inputs(CALL)).result()
    assert "another thread" in run_in(tmp_path).limits[0]


def test_a_weight_that_the_loop_spoils_between_calls_makes_no_step(tmp_path):
    with tb_nanplugin.watch(tmp_path, model := overflowing_head().eval()), torch.no_grad():
        for call in range(1, 6):
            model[0].weight.mul_(1000 if call == 4 else 1)
            model(inputs(call))
    (incident,) = run_in(tmp_path).incidents
    assert (incident.origin.inference, incident.origin.batch, incident.origin.tensor) == (True, 4, "0.weight")
