"""A small run of the real Trainer."""

from transformers import Trainer, TrainingArguments

from tests import tiny

ROWS = [{key: value[0] for key, value in batch.items()} for batch in tiny.batches(8, rows=1)]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "bf16": False}


def trainer_for(model, folder, callbacks=None, **changes):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    arguments = TrainingArguments(folder, **QUIET | settings | changes)
    return Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=callbacks)
