"""`loraga init`: check everything cheap, then load the model, initialise and save."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from loraga.api import init, report
from loraga.checkpoint.locations import new_folder
from loraga.data.encoding import Encoder, Tokens
from loraga.data.examples import Example, is_template, world_size
from loraga.errors import LoraGAError, warn
from loraga.jobs import loading
from loraga.jobs.config import Job
from loraga.statistics.batches import IGNORED_LABEL


def initialise(job: Job, examples: list[Example], *, check_only: bool = False) -> None:
    lora_config, device = loading.lora_config(job), loading.choose_device(job)
    model_config, tokenizer = loading.load_description(job)
    encoder = Encoder(tokenizer, job.max_length, model_config.is_encoder_decoder)
    encoded = _encode(job, encoder, examples)
    if check_only:
        print(_preview(encoder, encoded))
        return

    lora_config.task_type = lora_config.task_type or (
        "SEQ_2_SEQ_LM" if encoder.encoder_decoder else "CAUSAL_LM"
    )
    rank = int(os.environ.get("RANK", 0))
    batches = list(encoder.batches(encoded, job.batch_size))[rank :: world_size()]
    with _process_group(device):
        base = loading.load_model(job, encoder.encoder_decoder, device)
        model = init(base, batches, lora_config=lora_config, **job.init)
    if rank == 0:
        with new_folder(Path(job.output).expanduser()) as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
        print(report(model))
        print(f"Wrote {job.output}. Train it with: model = loraga.resume(base_model, {job.output!r})")


def _encode(job: Job, encoder: Encoder, examples: list[Example]) -> list[Tokens]:
    data = job.data
    if encoder.encoder_decoder and not data.prompt:
        raise LoraGAError(f"{job.source}: an encoder-decoder model needs data.prompt and data.response.")
    if data.messages and not encoder.tokenizer.chat_template:
        raise LoraGAError(f"{job.source}: data.messages needs a chat template, and {job.model} has none.")
    separator = data.separator
    if separator is None:
        separator = "" if encoder.encoder_decoder or is_template(data.prompt or "") else "\n"
    encoded = []
    for example in examples:
        try:
            if data.prompt:
                encoded.append(encoder.pair(example.parts[0] + separator, example.parts[1]))
            else:
                encoded.append(
                    encoder.chat(*example.parts) if data.messages else encoder.text(*example.parts)
                )
        except LoraGAError as error:
            raise LoraGAError(f"{example.where}: {error}.") from error
    lost = [e.where for e, tokens in zip(examples, encoded, strict=True) if not _learned(tokens)]
    if len(lost) == len(examples):
        raise LoraGAError(f"{job.source}: max_length={job.max_length} cuts off every response. Raise it.")
    if lost:
        warn(f"max_length={job.max_length} cuts off the whole response of {len(lost)} rows, first {lost[0]}.")
    return encoded


def _learned(tokens: Tokens) -> list[int]:
    return [label for label in tokens["labels"] if label != IGNORED_LABEL]


def _preview(encoder: Encoder, encoded: list[Tokens]) -> str:
    read, learned = sum(len(e["input_ids"]) for e in encoded), sum(len(_learned(e)) for e in encoded)
    return (
        f"The config and the data are fine: {len(encoded)} rows, {read} tokens, {learned} in the loss.\n"
        f"First input:  {encoder.tokenizer.decode(encoded[0]['input_ids'])!r}\n"
        f"First target: {encoder.tokenizer.decode(_learned(encoded[0]))!r}"
    )


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if world_size() == 1 or dist.is_initialized():
        yield
        return
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    yield
    dist.destroy_process_group()  # not after an error: that could wait for a rank that has gone
