"""A new head under the callback."""

import pytest
import torch
import transformers as hf
from peft import get_peft_model

import loraga
from tests import oracle, tiny
from tests.optim.test_head import classifier, config, labelled, peaks
from tests.recipes.test_whitened import WHITENED
from tests.trainers import QUIET


class RowsInOrder(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        for batch in self.data:
            yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def trainer_on(data, folder, **arguments):
    usual = {"max_steps": 4, "per_device_train_batch_size": 4}
    arguments = hf.TrainingArguments(folder, **QUIET | usual | arguments)
    model, callbacks = get_peft_model(classifier(), config()), [loraga.LoraGACallback(4, **WHITENED)]
    return hf.Trainer(model, arguments, train_dataset=RowsInOrder(data), callbacks=callbacks)


def test_the_callback_trains_it_as_create_optimizer_does_and_resumes(tmp_path):
    data = labelled(4)
    (trainer := trainer_on(data, tmp_path, max_grad_norm=1e9, save_steps=2)).train()
    model = tiny.initialised(classifier(), data, config(), **WHITENED)
    optimizer, schedule = loraga.create_optimizer(model, 4)
    optimizer.param_groups[0]["max_grad_norm"] = None
    oracle.assert_same_tensors(trainer.model, tiny.train_with(model, data, optimizer, schedule), 1e-4)
    again = trainer_on(data, tmp_path / "again", max_grad_norm=1e9)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    oracle.assert_same_tensors(again.model, trainer.model)


@pytest.mark.parametrize(
    ("arguments", "shares"), [({}, [0.25, 0.5, 0.75] + [1] * 7), ({"learning_rate": 1e-3}, [1] * 10)]
)
def test_only_a_chosen_rate_keeps_its_warm_up_under_the_user_s_schedule(arguments, shares, tmp_path):
    arguments = arguments | {"max_steps": 10, "lr_scheduler_type": "constant", "logging_steps": 1}
    (trainer := trainer_on(labelled(10), tmp_path, save_steps=2, **arguments)).train()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    assert [each / rates[-1] for each in rates] == pytest.approx(shares)
    again = trainer_on(labelled(10), tmp_path / "again", **arguments)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    oracle.assert_same_tensors(again.model, trainer.model)


def test_a_model_from_model_init_gets_it_too(tmp_path):
    expected = trainer_on(labelled(4), tmp_path)
    trainer = hf.Trainer(
        args=expected.args,
        train_dataset=expected.train_dataset,
        model_init=lambda: get_peft_model(classifier(), config()),
        callbacks=[loraga.LoraGACallback(4, **WHITENED)],
    )
    for each in (expected, trainer):
        each.train()
    oracle.assert_same_tensors(trainer.model, expected.model)


def test_a_stock_optimizer_does_not_get_the_whitened_head_s_rate(tmp_path):
    trainer = trainer_on(labelled(4), tmp_path)
    trainer.optimizer_cls_and_kwargs = torch.optim.Adam, {"lr": trainer.args.learning_rate}
    with pytest.warns(loraga.LoraGAWarning, match="only the whitened init applies"):
        trainer.train()
    assert trainer.args.learning_rate < max(peaks(trainer.optimizer)) <= 3e-4
