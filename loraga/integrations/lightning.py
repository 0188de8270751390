"""A base class for a LightningModule that holds a model with a fresh LoRA adapter."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from loraga.adapter import install
from loraga.adapter.whitening import Whitening
from loraga.api import init
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import check_same_size
from loraga.checkpoint.record import Record
from loraga.distributed.team import Team
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import open_subject
from loraga.optim.create import create_optimizer
from loraga.planning import preflight
from loraga.settings import Settings


class LoraGAMixin:
    """List it before `LightningModule`. It initialises from `training_step`, and brings the optimizer."""

    loraga_options: Mapping[str, Any] = {"recipe": "whitened", "iters": 8}  # those of `init`, and `lr`

    def configure_optimizers(self: Any) -> dict[str, Any]:
        options, trainer = dict(self.loraga_options), self.trainer
        lr, steps = options.pop("lr", None), trainer.estimated_stepping_batches  # which sets up the loader
        if not install.is_initialised(open_subject(self, None, None)):
            with trainer.precision_plugin.train_step_context():
                init(self, trainer.train_dataloader, loss_fn=_training_loss, **options)
        batches = trainer.accumulate_grad_batches * trainer.world_size
        optimizer, schedule = create_optimizer(self, steps, lr=lr, batches_per_step=batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        config = open_subject(self, None, None).config
        checkpoint["loraga"] = {"record": asdict(config.record), "whitening": dict(config.whitening)}

    def on_load_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        """Gets the adapter ready for the state dict, which Lightning loads next."""
        subject, saved = open_subject(self, None, None), Record.of(checkpoint["loraga"]["record"])
        with restored_on_error(self) as undo:
            ours = preflight.new_record(subject, Settings(recipe=saved.recipe), Team())
            check_same_size(saved.saved_sizes, ours.saved_sizes, "The checkpoint")
            if not install.is_initialised(subject):
                check_same_base(saved.fingerprint, ours.fingerprint, "The checkpoint")
                install.attach(subject, saved.continued("adapter"), undo)
            subject.config.whitening = Whitening(checkpoint["loraga"]["whitening"])
            subject.config.pending = False


def _training_loss(module: Any, batch: Any) -> Tensor:
    # Lightning allows no logging yet. The init puts the module's attributes back afterwards.
    module.log = module.log_dict = lambda *_, **__: None
    result = module.training_step(batch, 0)
    return result["loss"] if isinstance(result, Mapping) else result
