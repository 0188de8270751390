import lightning
import pytest
from peft import get_peft_model
from torch.utils.data import DataLoader

import loraga
from loraga.integrations.lightning import LoraGAMixin
from tests import oracle, tiny


class Module(LoraGAMixin, lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.model = get_peft_model(tiny.llama(), tiny.lora())
        self.loraga_options = {"recipe": recipe, "iters": 4}

    def training_step(self, batch, number):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_it_trains_as_a_plain_loop_does_and_resumes(recipe, batches, tmp_path):
    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer, module = (
            lightning.Trainer(max_epochs=2, callbacks=[saver], accelerator="cpu", **quiet),
            Module(recipe),
        )
        trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
        return module.model

    model = tiny.initialised(recipe=recipe)
    tiny.train_with(model, batches * 2, *loraga.create_optimizer(model, 8))
    oracle.assert_same_tensors(fit(), model)
    resumed = fit(tmp_path / "epoch=0.ckpt")
    oracle.assert_same_tensors(resumed, model)
    resumed.save_pretrained(tmp_path / "run")
    assert loraga.report(loraga.resume(tiny.llama(), tmp_path / "run")).batches_used == 4
