"""`sharpness_callback` under Hugging Face's real `Trainer`."""

import copy
import itertools
import os

import numpy as np
import pytest
import torch

import hvp
from tests.oracles import error
from tests.torch_models.test_tracker import dense, top

hf, peft = (
    __import__(name) if os.environ.get("HVP_REQUIRE_TORCH") else pytest.importorskip(name)
    for name in ("transformers", "peft")
)
pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:'pin_memory'")]

DATA = [{"input_ids": np.random.default_rng(i).integers(1, 20, 4 + i % 5)} for i in range(12)]


def padded(examples):
    rows = [torch.tensor(x["input_ids"]) for x in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def with_lora():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 20}
    config = hf.GPT2Config(**sizes, initializer_range=0.4, bos_token_id=0, eos_token_id=0)
    lora = peft.LoraConfig(r=1, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(hf.GPT2LMHeadModel(config), lora)


def trainer_with(folder, *callbacks, kind=hf.Trainer, data=DATA, **options):
    defaults = {"max_steps": 6, "learning_rate": 0.05, "logging_steps": 2, "save_steps": 4}
    args = hf.TrainingArguments(
        folder, per_device_train_batch_size=3, use_cpu=True, disable_tqdm=True, **defaults | options
    )
    return kind(with_lora(), args, padded, data, callbacks=list(callbacks))


def logged(trainer, name="sharpness"):
    return {x["step"]: x[name] for x in trainer.state.log_history if name in x}


def plain_loss(model, batch):
    return model(**batch).loss


def hessian_of(trainer, batch, loss=plain_loss):
    return dense(loss, copy.deepcopy(trainer.model).eval(), batch)


class Reporter(hf.TrainerCallback):
    """It stands before the callback, as TensorBoard's does."""

    def __init__(self, compilations):
        self.compilations, self.seen = compilations, {}

    def on_log(self, args, state, control, logs, **others):
        if "sharpness" in logs:
            self.seen[state.global_step] = logs["sharpness"], len(self.compilations)


def test_it_logs_and_resumes_and_changes_nothing(tmp_path, compilations):
    reporter = Reporter(compilations)
    trainer = trainer_with(tmp_path / "a", reporter, hvp.sharpness_callback(every=2, k=2))
    trainer.train()
    found, count = logged(trainer), len(compilations)
    assert list(found) == [2, 4, 6]
    assert reporter.seen == {step: (value, count) for step, value in found.items()}
    last = found[6], logged(trainer, "sharpness_2")[6]
    assert error(last, top(hessian_of(trainer, padded(DATA[:3])), 2)) < 1e-3

    without = trainer_with(tmp_path / "b")
    without.train()
    assert logged(trainer, "loss") == logged(without, "loss")
    weights = trainer.model.state_dict(), without.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    resumed = trainer_with(tmp_path / "a", hvp.sharpness_callback(every=2, k=2))
    resumed.train(str(tmp_path / "a" / "checkpoint-4"))
    assert logged(resumed) == pytest.approx(found, rel=1e-3)


class Counting(hf.Trainer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.calls, self.metrics = 0, {"train": []}

    def compute_loss(self, model, inputs, **options):
        self.calls += 1
        self.metrics["train"].append(inputs.pop("attention_mask").sum().item())
        return 3 * model(**inputs).loss


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def test_the_trainer_s_own_loss_and_optimizer_in_bfloat16_on_a_stream(tmp_path):
    callback = hvp.sharpness_callback(every=3, preconditioned=True)
    options = {"bf16": True, "max_steps": 3}
    trainer = trainer_with(tmp_path, callback, kind=Counting, data=Stream(DATA), **options)
    trainer.model.activation_checkpointing_enable()
    trainer.train()
    assert (trainer.calls, len(trainer.metrics["train"])) == (3, 3)

    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    moments = [trainer.optimizer.state[x] for x in trainer.model.parameters() if x.requires_grad]
    v = np.concatenate([x["exp_avg_sq"].double().ravel() for x in moments]) / (1 - 0.999**3)
    d = (np.sqrt(v) + 1e-8) ** -0.5
    expected = top(3 * d[:, None] * hessian_of(trainer, padded(DATA[:3])) * d)
    assert logged(trainer) == pytest.approx({3: expected[0]}, rel=1e-3)


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"input_ids": self.generator.integers(1, 20, 5)}


def test_a_loss_function_gets_its_count_and_a_data_set_keeps_its_generator(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        return outputs.logits.square().sum() / num_items_in_batch

    def train(*callbacks):
        trainer = trainer_with(tmp_path, *callbacks, data=Augmented(), max_steps=2)
        trainer.compute_loss_func = summed
        trainer.train()
        return trainer

    trainer, batch = (
        train(hvp.sharpness_callback(every=2)),
        padded(itertools.islice(Augmented(), 3)),
    )
    count = trainer.get_batch_samples(iter([batch]), 1, "cpu")[1]
    matrix = hessian_of(trainer, batch, lambda model, x: summed(model(**x), None, count))
    assert logged(trainer) == pytest.approx({2: top(matrix)[0]}, rel=1e-3)
    torch.testing.assert_close(
        trainer.model.state_dict(), train().model.state_dict(), rtol=0, atol=0
    )


def test_a_given_batch_and_loss(tmp_path):
    def loss(model, batch):
        return model(**batch).logits.square().mean()

    batch = padded(DATA[5:7])
    callback = hvp.sharpness_callback(batch, loss=loss, method="pytorch")
    trainer = trainer_with(tmp_path, callback, max_steps=1, logging_first_step=True)
    trainer.train()
    expected = top(hessian_of(trainer, batch, loss))
    assert logged(trainer) == pytest.approx({1: expected[0]}, rel=1e-3)


def test_bad_calls_fail_before_the_first_step(tmp_path):
    with pytest.raises(TypeError, match="evry"):
        hvp.sharpness_callback(evry=3)
    trainer = trainer_with(tmp_path, hvp.sharpness_callback(preconditioned=True), optim="adafactor")
    with pytest.raises(TypeError, match="Adafactor, whose preconditioner is not known"):
        trainer.train()
    once = trainer_with(tmp_path, hvp.sharpness_callback(), data=Stream(iter(DATA)))
    with pytest.raises(ValueError, match="give other examples each time"):
        once.train()
    assert trainer.state.global_step == once.state.global_step == 0
