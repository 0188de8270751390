"""`loraga init`: check everything cheap, then load the model, initialise and save."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from loraga.api import init, report
from loraga.checkpoint.locations import new_folder
from loraga.data.layouts import Example
from loraga.jobs import loading
from loraga.jobs.config import Job
from loraga.jobs.encoding import encoded, preview
from loraga.launcher import launched_processes, launched_rank
from loraga.model.subject import open_subject
from loraga.optim.batch import note_batch_size


def initialise(job: Job, examples: list[Example], *, check_only: bool = False) -> None:
    lora_config, device = loading.lora_config(job), loading.choose_device(job)
    encoder = loading.load_encoder(job)
    rows = list(encoded(job, encoder, examples))
    if check_only:
        print(preview(encoder, rows))
        return

    rank = launched_rank()
    batches = list(encoder.batches(rows, job.batch_size))[rank :: launched_processes()]
    with _process_group(device):
        base = loading.load_model(
            job, encoder, device, max(len(part) for row in rows for part in row.values())
        )
        model = init(base, batches, lora_config=loading.for_model(lora_config, base), **job.init)
    note_batch_size(open_subject(model, None, None), job.batch_size)
    if rank == 0:
        with new_folder(Path(job.output).expanduser()) as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
        print(report(model))
        print(f"Wrote {job.output}. Train it with: model = loraga.resume(base_model, {job.output!r})")


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if launched_processes() == 1 or dist.is_initialized():
        yield
        return
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    yield
    dist.destroy_process_group()  # not after an error: that could wait for a rank that has gone
