"""The callbacks for the Hugging Face Trainer, on a pretrained distilgpt2, and for Lightning."""

import copy
import importlib.util

import pytest
import pytorch_lightning
import torch
import transformers
from torch.nn import functional as F

import tb_nanplugin
import tb_nanplugin.huggingface
import tb_nanplugin.lightning
from tests.on_torch.helpers import (
    DEVICE,
    NAN,
    Net,
    adam,
    assert_same,
    batches,
    causes,
    leftovers,
    place,
    run_in,
    state_of,
)

# The oldest environment has Lightning under its older name alone.
lightning = importlib.import_module("lightning") if importlib.util.find_spec("lightning") else pytorch_lightning

SENTENCES = [f"On day {day} the loss of the model went down a little more." for day in range(10, 22)]


@pytest.fixture(scope="module")
def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.fixture
def examples():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(SENTENCES)["input_ids"]]


def tiny_gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *dataset):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_trainer(tmp_path, model, examples, options=None, callbacks=(), kind=InOrder, watcher=None, **arguments):
    arguments = {"num_train_epochs": 1, "save_strategy": "no", "per_device_train_batch_size": 2} | arguments
    arguments = transformers.TrainingArguments(
        str(tmp_path / "out"),
        use_cpu=DEVICE == "cpu",
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    callback = (watcher or tb_nanplugin.huggingface.NanCallback)(tmp_path / "logs", **options or {})
    return kind(model, arguments, train_dataset=examples, eval_dataset=examples[:2], callbacks=[callback, *callbacks])


def divide_by_token(module, embedding, token):
    """Plants a fault that the replay can meet again: it depends on the batch alone."""
    seen = {}
    embedding.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    module.register_forward_hook(lambda _, args, out: out / (seen["ids"] != token)[..., None])


def test_a_healthy_fine_tune_raises_no_alarm(tmp_path, pretrained, examples, said):
    model = copy.deepcopy(pretrained)
    options = {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2}
    make_trainer(tmp_path, model, examples, {"on_nan": "raise"}, **options).train()
    run = run_in(tmp_path / "logs")
    assert (run.status, run.attempts[0].last_step, run.forecasts, said("")) == ("finite", 2, [], [])
    assert not leftovers(model)


def test_a_planted_fault_is_found_though_the_log_hides_it(tmp_path, pretrained, examples):
    model = copy.deepcopy(pretrained)
    divide_by_token(model.transformer.h[3].mlp, model.transformer.wte, examples[5]["input_ids"][2])
    trainer = make_trainer(tmp_path, model, examples[:8], logging_steps=1, gradient_checkpointing=True)
    trainer.train()
    assert all(entry["loss"] == entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    run = run_in(tmp_path / "logs")
    assert (run.status, place(run.origin)) == ("failed", (2, "forward", "transformer.h.3.mlp", "aten.div"))
    assert (run.origin.rows, run.origin.epoch, run.origin.source.file) == ([1], 1, __file__)


def test_a_batch_without_labels_in_a_model_that_computes_its_own_loss(tmp_path, examples):
    for example in examples[4:6]:
        example["labels"] = [-100] * len(example["labels"])
    make_trainer(tmp_path, tiny_gpt2(), examples).train()
    run = run_in(tmp_path / "logs")
    assert (run.origin.step, causes(run)) == (2, ["log_or_division_at_zero"])
    assert "transformers" in run.origin.source.file


@pytest.mark.parametrize(("on_nan", "global_step"), [("stop", 3), ("raise", 3), ("skip", 6)])
def test_on_nan_under_the_trainer(tmp_path, examples, on_nan, global_step):
    model = tiny_gpt2()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[5]["input_ids"][2])
    trainer = make_trainer(tmp_path, model, examples, {"on_nan": on_nan})
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else torch.enable_grad():
        trainer.train()
    assert (trainer.state.global_step, run_in(tmp_path / "logs").origin.step) == (global_step, 2)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_resume_after_ctrl_c_goes_on_from_the_global_step(tmp_path, examples, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Or Transformers 4.46 cannot read its own checkpoint.

    class Interrupt(transformers.TrainerCallback):
        def on_save(self, args, state, control, **parts):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_trainer(
            tmp_path, tiny_gpt2(), examples, callbacks=[Interrupt()], save_strategy="steps", save_steps=3
        ).train()
    model = tiny_gpt2()
    model.transformer.ln_f(torch.ones(8))
    assert not leftovers()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[9]["input_ids"][2])
    make_trainer(tmp_path, model, examples).train(resume_from_checkpoint=True)
    run = run_in(tmp_path / "logs")
    assert ([attempt.first_step for attempt in run.attempts], run.origin.step) == ([0, 3], 4)


def test_a_subclass_of_the_callback_that_calls_super(tmp_path, examples):
    class Own(tb_nanplugin.huggingface.NanCallback):
        def on_train_begin(self, *args, **kwargs):
            super().on_train_begin(*args, **kwargs)

    model = tiny_gpt2()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[5]["input_ids"][2])
    make_trainer(tmp_path, model, examples[:6], watcher=Own).train()
    assert place(run_in(tmp_path / "logs").origin) == (2, "forward", "transformer.ln_f", "aten.div")


@pytest.mark.parametrize("guilty", ["model", "ref_model"])
def test_a_reference_model_that_the_trainer_keeps(tmp_path, examples, guilty):
    class Preference(InOrder):
        def compute_loss(self, model, inputs, **unused):
            with torch.no_grad():
                reference = self.ref_model(**inputs).logits
            return (model(**inputs).logits - reference).square().mean()

    trainer = make_trainer(tmp_path, tiny_gpt2(), examples[:6], kind=Preference)
    trainer.ref_model = tiny_gpt2().to(DEVICE).eval()
    inner = getattr(trainer, guilty).transformer
    divide_by_token(inner.ln_f, inner.wte, examples[5]["input_ids"][2])
    trainer.train()
    name = "transformer.ln_f" if guilty == "model" else "ref_model.transformer.ln_f"
    assert place(run_in(tmp_path / "logs").origin) == (2, "forward", name, "aten.div")


def test_an_attach_that_fails_leaves_nothing_behind(tmp_path, examples, said, monkeypatch, caplog):
    def refuse(optimizer, hook):
        raise RuntimeError("no hooks here")

    monkeypatch.setattr(torch.optim.Optimizer, "register_step_pre_hook", refuse)
    trainer = make_trainer(tmp_path, tiny_gpt2(), examples[:4], {"on_nan": "raise"})
    trainer.train()
    (warning,) = said("")
    assert "on_nan does not protect it (RuntimeError: no hooks here)" in warning
    assert (trainer.state.global_step, run_in(tmp_path / "logs").status) == (2, "unknown")
    assert not leftovers(trainer.model)
    caplog.clear()


@pytest.mark.parametrize(
    ("method", "labelled", "on_nan", "batch"),
    [("evaluate", True, "skip", 1), ("evaluate", True, "raise", 3), ("predict", False, "stop", 2)],
)
def test_the_trainer_evaluates_without_training(tmp_path, examples, method, labelled, on_nan, batch):
    model = tiny_gpt2()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[2 * batch - 1]["input_ids"][2])
    data = [{key: row[key] for key in row if labelled or key != "labels"} for row in examples[:8]]
    trainer = make_trainer(tmp_path, model, data, {"on_nan": on_nan}, per_device_eval_batch_size=2)
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else torch.enable_grad():
        result = getattr(trainer, method)(data)
    run = run_in(tmp_path / "logs")
    assert (run.status, place(run.origin)[1:]) == ("failed", ("forward", "transformer.ln_f", "aten.div"))
    assert (run.origin.batch, run.origin.rows) == (batch, [1])
    assert on_nan != "stop" or len(result.predictions) == 2 * batch


def test_an_evaluation_after_the_training_keeps_its_verdict(tmp_path, examples):
    model = tiny_gpt2()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[3]["input_ids"][2])
    trainer = make_trainer(tmp_path, model, examples[:8], {"on_nan": "skip"})
    trainer.train()
    trainer.evaluate()
    run = run_in(tmp_path / "logs")
    assert (run.status, run.origin.step, len(run.attempts)) == ("recovered", 1, 2)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    validation_step = test_step = training_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return adam(self)


def fit(logdir, data, held_out=None, options=None, module=None, **arguments):
    torch.manual_seed(0)
    callbacks = [tb_nanplugin.lightning.NanCallback(logdir, **options or {})] if logdir else []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=DEVICE, callbacks=callbacks, **quiet, **{"max_epochs": 1} | arguments)
    loaders = [torch.utils.data.DataLoader(part, batch_size=None) for part in (data, held_out) if part]
    trainer.fit(module or Module(), *loaders)
    return trainer


def test_lightning_is_bit_identical_and_finite(tmp_path):
    watched, plain = (fit(logdir, batches(), batches(2), max_epochs=2) for logdir in (tmp_path, None))
    assert_same(state_of(watched.model), state_of(plain.model))
    assert ((run := run_in(tmp_path)).status, run.attempts[0].last_step) == ("finite", 11)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_passes_on_its_global_step(tmp_path, precision):
    fit(tmp_path, batches(12, mine_at=7), accumulate_grad_batches=3, gradient_clip_val=1.0, precision=precision)
    assert place(run_in(tmp_path).origin) == (2, "forward", "net.mine", "aten.log")


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_both_trainers_as_a_tripwire(tmp_path, examples, on_nan):
    options = {"every": 10**6, "on_nan": on_nan}
    fit(tmp_path / "lightning", batches(12, mine_at=7), options=options, accumulate_grad_batches=3, gradient_clip_val=1)
    assert place(run_in(tmp_path / "lightning").origin) == (2, "forward", "net.mine", "aten.log")
    model = tiny_gpt2()
    divide_by_token(model.transformer.ln_f, model.transformer.wte, examples[5]["input_ids"][2])
    make_trainer(tmp_path, model, examples, options).train()
    assert place(run_in(tmp_path / "logs").origin) == (2, "forward", "transformer.ln_f", "aten.div")
    assert all(weight.isfinite().all() for weight in model.parameters()) == (on_nan == "skip")


def test_lightning_s_validation(tmp_path):
    held_out = batches(2)
    held_out[1][1][3] = NAN
    trainer = fit(tmp_path, batches(), held_out)
    trainer.test(trainer.model, torch.utils.data.DataLoader(batches(2), batch_size=None))  # It absolves nothing.
    origin = run_in(tmp_path).origin
    assert (origin.step, origin.split, origin.tensor, origin.rows) == (6, "validation", "target", [3])


@pytest.mark.parametrize("on_nan", ["stop", "raise", "skip"])
def test_on_nan_under_lightning(tmp_path, on_nan):
    data = batches(mine_at=3)
    expected = state_of(fit(None, data[:3] + data[4:] * (on_nan == "skip")).model)
    torch.manual_seed(0)
    module = Module()
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else torch.enable_grad():
        fit(tmp_path, data, options={"on_nan": on_nan}, module=module)
    assert_same(state_of(module), expected)
    assert not leftovers(module)


def test_two_optimizers_under_lightning_make_one_exact_step(tmp_path):
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.other, self.automatic_optimization = Net(), False

        def training_step(self, batch):
            for net, optimizer in zip((self.net, self.other), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(F.mse_loss(net(batch[0]), batch[1]))
                optimizer.step()

        def configure_optimizers(self):
            return [adam(self.net), adam(self.other)]

    fit(tmp_path, batches(mine_at=3), module=Manual())
    assert run_in(tmp_path).origin.step_range == [6, 6]


@pytest.mark.parametrize("minimum", [{"min_epochs": 2}, {"min_steps": 10}])
def test_stop_overrides_lightning_s_minimum(tmp_path, minimum):
    trainer = fit(tmp_path, batches(mine_at=3), options={"on_nan": "stop"}, max_epochs=3, **minimum)
    assert trainer.global_step == 4
    assert {name: getattr(trainer, name) for name in minimum} == minimum


def test_an_optimizer_that_steps_past_lightning_s_count(tmp_path):
    class Bare(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(F.mse_loss(self.net(batch[0]), batch[1]))
            if index % 2:
                optimizer = self.optimizers(use_pl_optimizer=False)
                optimizer.step()
                optimizer.zero_grad()

    assert fit(tmp_path, batches(8, mine_at=6), module=Bare()).global_step == 0
    assert place(run_in(tmp_path).origin) == (3, "forward", "net.mine", "aten.log")


def test_a_subclass_of_the_callback_under_lightning_s_other_name(tmp_path):
    class Own(tb_nanplugin.lightning.NanCallback):
        def on_train_start(self, *args):
            super().on_train_start(*args)

    class Older(pytorch_lightning.LightningModule):
        training_step, configure_optimizers = Module.training_step, Module.configure_optimizers

    module, quiet = Older(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module.net = Net()
    trainer = pytorch_lightning.Trainer(accelerator=DEVICE, callbacks=Own(tmp_path), max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batches(mine_at=3), batch_size=None))
    assert place(run_in(tmp_path).origin) == (3, "forward", "net.mine", "aten.log")


@pytest.mark.parametrize(("method", "on_nan"), [("validate", "raise"), ("test", "stop"), ("predict", "stop")])
def test_lightning_evaluates_without_a_fit(tmp_path, method, on_nan):
    callback, module, calls = tb_nanplugin.lightning.NanCallback(tmp_path, on_nan=on_nan), Module(), []
    module.on_before_batch_transfer = lambda batch, index: calls.append(index) or batch
    trainer = lightning.Trainer(accelerator=DEVICE, callbacks=callback, logger=False, enable_progress_bar=False)
    with pytest.raises(tb_nanplugin.NonFiniteError) if on_nan == "raise" else torch.enable_grad():
        getattr(trainer, method)(module, torch.utils.data.DataLoader(bad_rows_in(2), batch_size=None))
    origin = run_in(tmp_path).origin
    assert (origin.batch, origin.phase, origin.tensor, origin.rows) == (3, "input", "x", [4])
    assert len(calls) <= 4


def bad_rows_in(index):
    data = batches()
    data[index][0][4] = NAN
    return data


def test_an_exception_under_lightning_leaves_nothing_behind(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        fit(tmp_path, [*batches(2), (torch.ones(8, 5), torch.ones(8, 1))])
    assert run_in(tmp_path).attempts[0].ended == "interrupted"
