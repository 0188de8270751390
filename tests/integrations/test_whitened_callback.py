"""The whole recipe from one callback."""

import warnings

import pytest
import torch
from accelerate import ParallelismConfig
from datasets import Dataset, IterableDataset
from peft import get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

import loraga
from tests import oracle, tiny
from tests.integrations.test_trainers import PROMPTS
from tests.trainers import QUIET, ROWS

STEPS = QUIET | {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}


class InOrder(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from ROWS


class Once(InOrder):
    def __init__(self):
        self.rows = iter(ROWS)

    def __iter__(self):
        yield from self.rows


def make_trainer(folder, data=ROWS, options=None, lora=None, optimizers=(None, None), **changes):
    callback = loraga.LoraGACallback(**{"iters": 4, "recipe": "whitened"} | (options or {}))
    model = get_peft_model(tiny.llama(), tiny.lora(**lora or {}))
    arguments = TrainingArguments(folder, **STEPS | changes)
    return Trainer(model, arguments, train_dataset=data, callbacks=[callback], optimizers=optimizers)


def trained(*args, **kwargs):
    (trainer := make_trainer(*args, **kwargs)).train()
    return trainer


def peaks(trainer):
    return [group["initial_lr"] for group in trainer.optimizer.param_groups]


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_it_trains_as_init_and_create_optimizer_do(recipe, tmp_path):
    options = {"recipe": recipe, "lr": None if recipe == "whitened" else "auto"}
    trainer = trained(tmp_path, InOrder(), options, max_grad_norm=1e9)
    data = [trainer.data_collator(ROWS[first : first + 2]) for first in range(0, 8, 2)]
    model = tiny.initialised(data=data, recipe=recipe)
    optimizer, schedule = loraga.create_optimizer(model, 4)
    optimizer.param_groups[0]["max_grad_norm"] = None
    oracle.assert_same_tensors(trainer.model, tiny.train_with(model, data, optimizer, schedule), 1e-4)


def test_a_resumed_run_is_exact(tmp_path):
    lora = {"modules_to_save": ["lm_head"], "lora_dropout": 0.1, "lora_alpha": 1}
    whole = trained(tmp_path, lora=lora, weight_decay=0.1)
    assert peaks(whole)[0] > peaks(whole)[-1] == 3e-4
    again = make_trainer(tmp_path / "again", lora=lora, weight_decay=0.1)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    oracle.assert_same_tensors(again.model, whole.model)
    for name in ("loraga.json", "loraga.tensors"):
        assert (tmp_path / "again/checkpoint-4" / name).read_bytes() == (
            tmp_path / "checkpoint-4" / name
        ).read_bytes()


def test_a_classifier_s_rate_falls_in_a_line_and_resumes_on_it(tmp_path):
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(ROWS)]

    def shares(resume=None):
        model = get_peft_model(tiny.bert(), tiny.lora(target_modules=["query", "value"], task_type="SEQ_CLS"))
        arguments = TrainingArguments(tmp_path, **STEPS | {"logging_steps": 1, "logging_strategy": "steps"})
        callbacks = [loraga.LoraGACallback(4, recipe="whitened")]
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=resume)
        return [entry["learning_rate"] / peaks(trainer)[0] for entry in trainer.state.log_history[:4]]

    # Behind a head, the warm-up is two of the four steps.
    assert shares() == pytest.approx([1 / 3, 2 / 3, 1, 1 / 2])
    assert shares(str(tmp_path / "checkpoint-2")) == pytest.approx([1 / 3, 2 / 3, 1, 1 / 2])


def test_a_run_that_is_resumed_with_more_steps_spreads_its_whitening_over_them(tmp_path):
    trained(tmp_path)
    longer = make_trainer(tmp_path / "longer", max_steps=6, lr_scheduler_type="constant")
    longer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert [group["steps"] for group in longer.optimizer.param_groups] == [6]


def test_a_plain_lora_s_checkpoint_is_refused(tmp_path):
    plain = get_peft_model(tiny.llama(), tiny.lora())
    Trainer(plain, TrainingArguments(tmp_path, **STEPS), train_dataset=ROWS).train()
    with pytest.raises(loraga.LoraGAError, match="not a run of this recipe|another optimizer's"):
        make_trainer(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_a_run_with_a_stock_optimizer_is_refused(tmp_path):
    model = tiny.initialised(recipe="whitened")
    Trainer(model, TrainingArguments(tmp_path, **STEPS), train_dataset=ROWS).train()
    with pytest.raises(loraga.LoraGAError, match="another optimizer's"):
        make_trainer(tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("options", [{}, {"lr": 1e-3}, {"recipe": "lora-ga", "lr": "auto"}])
def test_a_checkpoint_without_an_optimizer_gets_the_run_s_rate_and_betas(options, tmp_path):
    first = trained(tmp_path, options=options, save_only_model=True)
    again = make_trainer(tmp_path / "again", options=options, save_only_model=True)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert peaks(again) == peaks(first) and peaks(first)[0] != first.args.learning_rate
    assert again.optimizer.param_groups[0]["betas"] == (0.6, 0.95)


def test_a_new_rate_that_the_checkpoint_overrides_is_named(tmp_path, recwarn):
    trained(tmp_path, options={"lr": 1e-3})
    for lr, warns in ((1e-3, False), (1e-4, True)):
        again = make_trainer(tmp_path / "again", options={"lr": lr})
        again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert peaks(again) == [1e-3]
        assert any("checkpoint's rate of 0.001" in str(each.message) for each in recwarn) == warns


def test_our_optimizer_without_its_schedule_gets_it_back(tmp_path):
    def rates(with_schedule):
        model = tiny.initialised(recipe="whitened")
        optimizer, schedule = loraga.create_optimizer(model, 4)
        handed = {"optimizers": (optimizer, schedule if with_schedule else None)}
        arguments, callbacks = TrainingArguments(tmp_path, **STEPS), [loraga.LoraGACallback()]
        (trainer := Trainer(model, arguments, train_dataset=ROWS, callbacks=callbacks, **handed)).train()
        return [entry["learning_rate"] for entry in trainer.state.log_history[:4]]

    assert rates(with_schedule=False) == pytest.approx(rates(with_schedule=True))


class OneStep(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = True


def choices(trainer):
    trainer.add_callback(OneStep)
    trainer.train()
    return [trainer.optimizer.param_groups[0][name] for name in ("initial_lr", "betas", "pace")]


def test_a_second_train_call_chooses_for_its_own_length(tmp_path):
    tried = trained(tmp_path)
    tried.args.max_steps = 600
    assert choices(tried) == choices(make_trainer(tmp_path, max_steps=600))


def test_the_rate_is_for_the_batch_that_auto_find_batch_size_ends_with(tmp_path):
    def room_for_two_rows_after_the_init(model, _, batch):
        if len(batch["input_ids"]) > 2 and not model.peft_config["default"].pending:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    settings = {"per_device_train_batch_size": 4, "auto_find_batch_size": True, "max_steps": -1}
    trainer = make_trainer(tmp_path, ROWS * 10, num_train_epochs=2, **settings)
    trainer.model.register_forward_pre_hook(room_for_two_rows_after_the_init, with_kwargs=True)
    found = choices(trainer)
    optimizer, _ = loraga.create_optimizer(trainer.model, 10 * len(ROWS), batches_per_step=0.5)
    assert found == [optimizer.param_groups[0][name] for name in ("initial_lr", "betas", "pace")]


def test_what_the_user_has_set_wins(tmp_path):
    trainer = trained(tmp_path, learning_rate=1e-3, adam_beta1=0.8, lr_scheduler_type="constant")
    (group,) = trainer.optimizer.param_groups
    assert (group["lr"], group["betas"]) == (1e-3, (0.8, 0.999))
    assert peaks(trained(tmp_path, options={"lr": 5e-5})) == [5e-5]


def test_with_another_optimizer_the_init_alone_applies_and_it_says_so(tmp_path):
    with pytest.warns(loraga.LoraGAWarning, match="SGD, so only the whitened init applies"):
        trainer = trained(tmp_path, optim="sgd", learning_rate=0.1)
    assert (tiny.logits(trainer.model.eval()) - tiny.logits(tiny.llama())).abs().max() > 1e-3


def test_trl_s_sft_trainer(model_folder, tmp_path):
    data, callbacks = Dataset.from_dict({"text": PROMPTS}), [loraga.LoraGACallback(2, recipe="whitened")]
    options = {"train_dataset": data, "peft_config": tiny.lora(), "callbacks": callbacks}
    trainer = SFTTrainer(str(model_folder), SFTConfig(tmp_path, **STEPS), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", loraga.LoraGAWarning)
        trainer.train()
    chosen = loraga.create_optimizer(trainer.model, 4)[0].defaults["lr"]
    assert peaks(trainer) == [chosen] and chosen != SFTConfig.learning_rate
    assert all("basis" in state for state in trainer.optimizer.state.values())


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_a_stream_that_can_be_read_once_trains_on_every_row(recipe, tmp_path):
    stream = Once()
    once, again = (trained(tmp_path, data, {"recipe": recipe}) for data in (stream, InOrder()))
    oracle.assert_same_tensors(once.model, again.model)
    assert type(stream) is Once
    rows = iter(ROWS)
    hosted = IterableDataset.from_generator(lambda: (row for row in rows)).with_format("torch")
    oracle.assert_same_tensors(trained(tmp_path, hosted, {"recipe": recipe}).model, again.model)


def test_a_model_from_model_init_gets_the_whole_recipe(tmp_path):
    expected = make_trainer(tmp_path)
    trainer = Trainer(
        args=expected.args,
        train_dataset=ROWS,
        model_init=lambda: get_peft_model(tiny.llama(), tiny.lora()),
        callbacks=[loraga.LoraGACallback(4, recipe="whitened")],
    )
    for each in (expected, trainer):
        each.train()
    oracle.assert_same_tensors(trainer.model, expected.model)


def test_under_data_parallel_the_init_takes_one_devices_share_and_the_rate_is_for_all(tmp_path):
    """With no GPU, torch's DataParallel hands the whole batch to the model."""
    trainer, rows = make_trainer(tmp_path, InOrder(), max_steps=2), []
    trainer.args._n_gpu, trainer._train_batch_size = 2, 4
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    assert rows == [2, 2, 2, 2, 4, 4]
    whole = trained(tmp_path / "whole", InOrder(), {"iters": 2}, max_steps=2, per_device_train_batch_size=4)
    assert peaks(trainer) == pytest.approx(peaks(whole), rel=0.05)


@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_sequences_that_are_cut_up_over_ranks_are_refused(size, tmp_path, monkeypatch):
    class Declares(TrainerCallback):
        """accelerate builds such a mesh only on several accelerators."""

        def on_train_begin(self, *_, **__):
            layout = ParallelismConfig(**{size: 2})
            monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", layout)

    trainer = make_trainer(tmp_path)
    trainer.callback_handler.callbacks.insert(0, Declares())
    with pytest.raises(loraga.LoraGAError, match="context or Ulysses"):
        trainer.train()
