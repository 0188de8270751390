"""What a subclass of Trainer or an unusual setting asks for wins over the callback."""

import pytest
import torch
import transformers as hf
from peft import get_peft_model

import loraga
from tests import tiny
from tests.trainers import QUIET, ROWS

pytestmark = pytest.mark.filterwarnings("ignore:.*only the whitened init applies")


def trained(cls, folder, lr=None, **changes):
    arguments = hf.TrainingArguments(folder, **QUIET, max_steps=4, per_device_train_batch_size=4, **changes)
    callback = loraga.LoraGACallback(2, recipe="whitened", lr=lr)
    model = get_peft_model(tiny.llama(), tiny.lora())
    (trainer := cls(model, arguments, train_dataset=ROWS, callbacks=[callback])).train()
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def test_its_groups_keep_their_rates_and_betas(tmp_path):
    class Grouped(hf.Trainer):
        def create_optimizer(self, *_):
            named = list(self.model.named_parameters())
            rates = {"lora_A": 0.0, "lora_B": 1e-4}
            groups = [{"params": [p for n, p in named if side in n], "lr": lr} for side, lr in rates.items()]
            self.optimizer = torch.optim.AdamW(groups, self.args.learning_rate, betas=(0.8, 0.9))
            return self.optimizer

    groups = trained(Grouped, tmp_path).optimizer.param_groups
    assert [(group["initial_lr"], group["betas"]) for group in groups] == [
        (0, (0.8, 0.9)),
        (1e-4, (0.8, 0.9)),
    ]


def test_rates_that_it_gives_to_the_whitened_step_stay(tmp_path):
    class Slower(hf.Trainer):
        def create_optimizer(self, *args):
            for group in super().create_optimizer(*args).param_groups:
                group["lr"] = 1e-6
            return self.optimizer

    assert max(logged(trained(Slower, tmp_path), "learning_rate")) == 1e-6


def test_its_optimizer_class_and_its_schedule_stay(tmp_path):
    class Plain(hf.Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return torch.optim.SGD, {"lr": 1e-2}

        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler, self._created_lr_scheduler = hf.get_constant_schedule(self.optimizer), True
            return self.lr_scheduler

    trainer = trained(Plain, tmp_path)
    assert isinstance(trainer.optimizer.optimizer, torch.optim.SGD)
    assert logged(trainer, "learning_rate") == [1e-2] * 4


def test_its_loss_may_divide_by_the_count_and_log(tmp_path):
    counts = []

    class Dividing(hf.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch):
            logits, labels = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
            counts.append(int(num_items_in_batch))
            self.log({"count": counts[-1]})
            total = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="sum")
            return total / num_items_in_batch

    assert logged(trained(Dividing, tmp_path), "count") == [60] * 4
    assert counts == [4 * 15] * (2 + 4)  # the init's batches too


def test_a_rate_that_is_kept_in_a_tensor_is_set(tmp_path):
    trainer = trained(hf.Trainer, tmp_path, lr=1e-3, optim="adamw_torch_8bit")
    assert logged(trainer, "learning_rate") == pytest.approx([5e-4, 1e-3, 2e-3 / 3, 1e-3 / 3])


def test_a_floor_that_moves_with_the_rate_is_named(tmp_path):
    floor = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}
    with pytest.warns(loraga.LoraGAWarning, match="ends at 0.0002 and not 1e-05"):
        trainer = trained(hf.Trainer, tmp_path, lr=1e-3, **floor)
    assert trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(2e-4)


def test_one_whose_loss_is_in_its_training_step_is_refused_by_name(tmp_path):
    class Online(hf.Trainer):
        def get_train_dataloader(self):
            return [{"prompt": ["a"]}] * 4

        def training_step(self, model, prompts, *more):
            return super().training_step(model, tiny.batches(1)[0], *more)

    with pytest.raises(loraga.LoraGAError, match="Online has a training_step of its own.*loss_fn"):
        trained(Online, tmp_path)
