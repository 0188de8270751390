"""From a config's keys to PEFT's and transformers' objects."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from typing import Any, get_args

import torch
import transformers
from peft import LoraConfig
from pydantic import create_model
from safetensors import SafetensorError

from loraga.compat import torch_versions
from loraga.data.encoding import Encoder
from loraga.data.spec import Flag, Number, Section, Whole
from loraga.errors import LoraGAError, import_extra, suggest, warn
from loraga.jobs.config import Job, checked
from loraga.model import refusals
from loraga.model.default_config import cannot_be_adapted
from loraga.settings import PAPER_LORA

# Fields whose annotation says too little, or too much.
_KINDS = {"lora_alpha": Number, "modules_to_save": list, "target_parameters": list, "init_lora_weights": Any}
_POSITIONS = re.compile(r"(wpe|embed_positions|position_embeddings?)$")


def typed_like(cls: Any, values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`values` as arguments of a library's dataclass, which does not check their types itself."""
    known: Any = {
        field.name: (_KINDS.get(field.name, _kind(field)), None) for field in fields(cls) if field.init
    }
    section = checked(create_model(cls.__name__, __base__=Section, **known), values, prefix)
    return {name: getattr(section, name) for name in section.model_fields_set}


def _kind(field: Field[Any]) -> Any:
    """By its annotation where that names one type, since a default of 0 or None says too little."""
    kinds: dict[Any, Any] = {bool: Flag, int: Whole, float: Number}
    named = set(get_args(field.type) or [field.type]) - {type(None)}
    if len(named) == 1 and (kind := kinds.get(named.pop())):
        return kind
    is_either = type(field.default) is int and "float" in str(field.type)
    return Number if is_either else kinds.get(type(field.default), Any)


def lora_config(job: Job) -> LoraConfig:
    """The paper's adapter, with the config's `lora` keys on top."""
    try:
        values = PAPER_LORA | typed_like(LoraConfig, job.lora, "lora.")
        if values["r"] < 1 or not values["lora_alpha"] > 0 or not 0 <= values.get("lora_dropout", 0) < 1:
            raise LoraGAError("lora.r and lora.lora_alpha must be above 0, and lora.lora_dropout in [0, 1).")
        if values.get("bias", "none") not in ("none", "all", "lora_only") or values.get("inference_mode"):
            raise LoraGAError("lora.bias must be none, all or lora_only, and lora.inference_mode false.")
        if values.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise LoraGAError("lora.task_type names a head, and the command trains none. Use the API for it.")
        config = LoraConfig(**values)
        refusals.check_config(config)
    except LoraGAError as error:
        raise LoraGAError(f"{job.source}: {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise LoraGAError(f"{job.source}: lora: {error}") from error
    return config


def for_model(config: LoraConfig, model: Any) -> LoraConfig:
    if config.target_modules == "all-linear":
        config.exclude_modules = config.exclude_modules or cannot_be_adapted(model)
    config.task_type = config.task_type or (
        "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    )
    return config


def choose_device(job: Job) -> torch.device:
    accelerator = torch_versions.accelerator()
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
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        raise LoraGAError(f"Cannot load the model {name!r}: {error}") from error


def load_encoder(job: Job) -> Encoder:
    """The first thing that is loaded, so it also quietens the libraries."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with loading(job.model):
        config = transformers.AutoConfig.from_pretrained(job.model, trust_remote_code=job.trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            job.model, trust_remote_code=job.trust_remote_code
        )
    return Encoder(tokenizer, job.max_length, config.is_encoder_decoder)


def load_model(job: Job, encoder: Encoder, device: torch.device | None, longest_row: int) -> Any:
    """With no device, an engine will place the model."""
    # Half precision is slow on most CPUs, so there "auto" does not follow the checkpoint.
    name = "float32" if (job.dtype, (device or choose_device(job)).type) == ("auto", "cpu") else job.dtype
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
    cls = transformers.AutoModelForSeq2SeqLM if encoder.encoder_decoder else transformers.AutoModelForCausalLM
    with loading(job.model):
        model = cls.from_pretrained(
            job.model,
            dtype=name,
            device_map=device and {"": device},
            quantization_config=quantization,
            trust_remote_code=job.trust_remote_code,
        )
        if job.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = False
    _warn_of_unknown_modules(job, model)
    # Rotary and relative positions go on past their trained length. A table of positions ends.
    has_table = any(_POSITIONS.search(path) and hasattr(m, "weight") for path, m in model.named_modules())
    if has_table and longest_row > (most := getattr(model.config, "max_position_embeddings", longest_row)):
        raise LoraGAError(
            f"{job.source}: a row has {longest_row} tokens, and {job.model} has only {most} positions. Set "
            f"max_length to {most}."
        )
    return model


def _warn_of_unknown_modules(job: Job, model: Any) -> None:
    """PEFT says nothing as long as one target is found."""
    paths = [path for path, _ in model.named_modules()]
    ends = sorted({path.rpartition(".")[2] for path in paths if path[-1:].isalpha()})
    for key in ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "alpha_pattern"):
        given = job.lora.get(key)
        # A regular expression is left to PEFT.
        names = (
            [n for n in given if re.fullmatch(r"[\w.]+", str(n))] if isinstance(given, list | dict) else []
        )
        unknown = [name for name in names if not any(f".{path}".endswith(f".{name}") for path in paths)]
        if unknown and not (key == "target_modules" and unknown == given):
            warn(
                f"lora.{key} has {unknown[0]!r}, which is no module of the model: {suggest(unknown[0], ends)}"
            )
