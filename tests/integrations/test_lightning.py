import lightning
import pytest
import torch
from peft import get_peft_model
from torch.utils.data import DataLoader

import loraga
from loraga.integrations.lightning import LoraGAMixin
from tests import oracle, tiny
from tests.trainers import ROWS

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Module(LoraGAMixin, lightning.LightningModule):
    def __init__(self, recipe="whitened"):
        super().__init__()
        self.model = get_peft_model(tiny.llama(), tiny.lora())
        self.loraga_options = {"recipe": recipe, "iters": 4}

    def training_step(self, batch, number):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss


class WithHooks(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1


class Task(Module):
    pass


class Combined(Task, WithHooks):
    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["mine"] == 1


def fitted(module, loaders, checkpoint=None, epochs=2, **options):
    options |= {"enable_checkpointing": "callbacks" in options}
    lightning.Trainer(max_epochs=epochs, **QUIET | options).fit(module, loaders, ckpt_path=checkpoint)
    return module.model


def loader(batches, **options):
    return DataLoader(batches, batch_size=None, **options)


def by_a_plain_loop(batches, recipe="whitened"):
    model = tiny.initialised(data=batches, recipe=recipe)
    return tiny.train_with(model, batches * 2, *loraga.create_optimizer(model, 8))


@pytest.mark.parametrize("cls", [Module, Combined])
@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_it_trains_as_a_plain_loop_does_and_resumes(cls, recipe, batches, tmp_path):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    expected = by_a_plain_loop(batches, recipe)
    oracle.assert_same_tensors(fitted(cls(recipe), loader(batches), callbacks=[saver]), expected)
    resumed = fitted(cls(recipe), loader(batches), tmp_path / "epoch=0.ckpt")
    oracle.assert_same_tensors(resumed, expected)
    resumed.save_pretrained(tmp_path / "run")
    assert loraga.report(loraga.resume(tiny.llama(), tmp_path / "run")).batches_used == 4


def test_an_optimizer_of_the_module_s_own_still_gets_the_init(batches):
    class WithSGD(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    expected = tiny.train(tiny.initialised(recipe="whitened"), batches * 2)
    oracle.assert_same_tensors(fitted(WithSGD(), loader(batches)), expected)


def test_the_init_sees_batches_as_the_hooks_leave_them(batches):
    class Labelling(Module):
        def on_before_batch_transfer(self, batch, _):
            return {"input_ids": batch}

        def on_after_batch_transfer(self, batch, _):
            return batch | {"labels": batch["input_ids"]} if self.trainer.training else None

    model = fitted(Labelling(), loader([batch["input_ids"] for batch in batches]))
    oracle.assert_same_tensors(model, by_a_plain_loop(batches))


def test_a_step_without_a_number_that_logs_the_rate_and_has_two_loaders(batches):
    class Unusual(Module):
        def training_step(self, batch):
            rates = self.trainer.optimizers[0], self.optimizers()
            self.log("lr", min(each.param_groups[0]["lr"] for each in rates))
            self.log("last", self.lr_schedulers().get_last_lr()[0])
            return self.model(batch["input_ids"], labels=batch["labels"]).loss

    loaders = {key: loader([batch[key] for batch in batches]) for key in ("input_ids", "labels")}
    oracle.assert_same_tensors(fitted(Unusual(), loaders), by_a_plain_loop(batches))


def test_persistent_workers_lose_no_batch_to_the_init(batches):
    model = fitted(Module(), loader(batches, num_workers=1, persistent_workers=True))
    oracle.assert_same_tensors(model, by_a_plain_loop(batches))


def test_a_frozen_teacher_stays_in_eval_mode_and_its_norms_do_not_count_as_training(batches):
    class Taught(Module):
        def training_step(self, batch, number):
            with torch.no_grad():
                weight = teacher(batch["input_ids"].float()).exp().mean()
            return weight * super().training_step(batch, number)

    teacher = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Dropout(), torch.nn.Tanh())
    inside, outside = Taught(), Taught()
    inside.teacher = teacher.requires_grad_(False).eval()
    oracle.assert_same_tensors(*(fitted(module, loader(batches)) for module in (inside, outside)))


def test_accumulation_beyond_an_epoch_adds_nothing(batches):
    fitted(module := Module(), loader(batches), accumulate_grad_batches=16)
    expected = loraga.create_optimizer(module, 2, batches_per_step=4)[0].defaults["lr"]
    assert module.trainer.optimizers[0].defaults["lr"] == expected


def test_manual_optimisation_is_refused_unless_the_model_is_initialised(batches):
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, number):
            self.manual_backward(self.model(**batch).loss)
            for each in (self.optimizers(), self.lr_schedulers()):
                each.step()
            self.zero_grad()

    with pytest.raises(loraga.LoraGAError, match="before fit"):
        fitted(module := Manual(), loader(batches))
    loraga.init(module.model, batches, 4, recipe="whitened")
    oracle.assert_same_tensors(fitted(module, loader(batches)), by_a_plain_loop(batches))


def test_a_run_of_unknown_length_is_refused_by_name(batches):
    with pytest.raises(loraga.LoraGAError, match="max_steps"):
        fitted(Module(), loader(batches), epochs=-1)


@pytest.mark.parametrize("epochs", [2, -1])
def test_the_rate_follows_a_batch_size_that_is_changed_after_the_init(epochs):
    """As the Tuner's `scale_batch_size` does."""
    module = Module()
    fitted(module, DataLoader(ROWS, 2), max_steps=1)
    expected = loraga.create_optimizer(module, 4, batches_per_step=2)[0].defaults["lr"]
    fitted(module, DataLoader(ROWS, 4), epochs=epochs, max_steps=4)
    assert module.trainer.optimizers[0].defaults["lr"] == expected
