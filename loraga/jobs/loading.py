"""From a config's keys to PEFT's and transformers' objects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
import transformers
from peft import LoraConfig

from loraga.errors import LoraGAError, import_extra
from loraga.jobs.config import Job, check_keys, typed
from loraga.model import refusals
from loraga.settings import PAPER_LORA

_NUMBERS = {"r": int, "lora_alpha": float, "lora_dropout": float}


def lora_config(job: Job) -> LoraConfig:
    """The paper's adapter, with the config's `lora` keys on top."""
    defaults = {field.name: field.default for field in fields(LoraConfig) if field.init}
    try:
        check_keys(job.lora, list(defaults), "lora.")
        values = PAPER_LORA | {key: value for key, value in job.lora.items() if value is not None}
        for key, value in values.items():
            if key in _NUMBERS:
                values[key] = typed(value, _NUMBERS[key], f"lora.{key}")
            elif isinstance(defaults[key], bool) and key != "init_lora_weights":
                typed(value, bool, f"lora.{key}")
            elif key in ("modules_to_save", "target_parameters"):
                typed(value, list, f"lora.{key}")
        if values["r"] < 1 or not values["lora_alpha"] > 0 or not 0 <= values.get("lora_dropout", 0) < 1:
            raise LoraGAError("lora.r and lora.lora_alpha must be above 0, and lora.lora_dropout in [0, 1).")
        config = LoraConfig(**values)
        refusals.check_config(config)
    except LoraGAError as error:
        raise LoraGAError(f"{job.source}: {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise LoraGAError(f"{job.source}: lora: {error}") from error
    return config


def choose_device(job: Job) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if job.device == "auto" else torch.device(job.device)
    except RuntimeError as error:
        raise LoraGAError(f"{job.source}: device must be auto, cpu or a name such as cuda:0.") from error
    if device.type == "cpu":
        return device
    if accelerator is None or device.type != accelerator.type:
        raise LoraGAError(f"{job.source}: device is {job.device}, and this machine has none.")
    return torch.device(device.type, int(os.environ.get("LOCAL_RANK", device.index or 0)))


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise LoraGAError(f"Cannot load the model {name!r}: {error}") from error


def load_description(job: Job) -> tuple[Any, Any]:
    """The model's config and tokenizer."""
    with loading(job.model):
        config = transformers.AutoConfig.from_pretrained(job.model, trust_remote_code=job.trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            job.model, trust_remote_code=job.trust_remote_code
        )
    return config, tokenizer


def load_model(job: Job, encoder_decoder: bool, device: torch.device) -> Any:
    # Half precision is slow on most CPUs, so there "auto" does not follow the checkpoint.
    name = "float32" if (job.dtype, device.type) == ("auto", "cpu") else job.dtype
    quantization = None
    if job.quantization != "none":
        import_extra("bitsandbytes", "bnb")
        four_bits = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": job.quantization,
            "bnb_4bit_compute_dtype": "bfloat16" if name == "auto" else name,
        }
        options = {"load_in_8bit": True} if job.quantization == "int8" else four_bits
        quantization = transformers.BitsAndBytesConfig(**options)
    cls = transformers.AutoModelForSeq2SeqLM if encoder_decoder else transformers.AutoModelForCausalLM
    with loading(job.model):
        model = cls.from_pretrained(
            job.model,
            dtype=name,
            device_map={"": device},
            quantization_config=quantization,
            trust_remote_code=job.trust_remote_code,
        )
        if job.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = False
    return model
