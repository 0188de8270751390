"""The models and batches that are measured, and the command-line options that choose them."""

import argparse
import gc
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
)

from loraga.data.encoding import Encoder, Tokens
from loraga.statistics.batches import moved

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Batch = dict[str, torch.Tensor]


def llama_7b(blocks: int, vocabulary: int) -> LlamaConfig:
    """Llama-2-7B has 32 blocks and 32,000 tokens."""
    return LlamaConfig(
        hidden_size=4096,
        intermediate_size=11008,
        num_attention_heads=32,
        num_hidden_layers=blocks,
        vocab_size=vocabulary,
    )


def import_backends() -> None:
    """PEFT imports every installed quantiser when it first wraps a layer, which takes seconds and memory.
    That is no contender's work, so it must be over before anything is measured."""
    get_peft_model(torch.nn.Sequential(torch.nn.Linear(1, 1)), LoraConfig(target_modules=["0"]))


def read_gsm8k(path: Path, encoder: Encoder) -> Iterator[Tokens]:
    with path.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            yield encoder.pair(f"{row['question']}\n", row["answer"])


@dataclass(frozen=True)
class Workload:
    model: str = "smollm2"  # or "wide", random blocks of Llama-2-7B's width, or "smolvlm"
    data: str = ""  # the folder that holds gsm8k/
    device: str = "cpu"
    dtype: str = "float32"
    recipe: str = "lora-ga"
    rank: int = 8
    iters: int = 8
    blocks: int = 2
    vocabulary: int = 1024  # small, so that the head does not hide the blocks' cost
    tokens: int = 256
    nf4: bool = False
    checkpointing: bool = False

    @classmethod
    def parser(cls, description: str | None) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        for field in fields(cls):
            how: Any = {"action": "store_true"} if field.type is bool else {"type": field.type}
            parser.add_argument(f"--{field.name}", default=field.default, **how)
        return parser

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Workload":
        return cls(**{field.name: getattr(arguments, field.name) for field in fields(cls)})

    def lora(self, **more: Any) -> LoraConfig:
        targets = "all-linear" if self.model == "smolvlm" else PROJECTIONS
        return LoraConfig(r=self.rank, lora_alpha=16, use_rslora=True, target_modules=targets, **more)

    def load(self) -> Any:
        import_backends()
        gc.collect()  # an earlier model may still hold the device's memory
        torch.manual_seed(0)
        dtype = getattr(torch, self.dtype)
        if self.model == "wide":
            if self.nf4:
                raise SystemExit("For nf4 at this width, run benchmarks.scale.")
            with torch.device(self.device):
                model = AutoModelForCausalLM.from_config(llama_7b(self.blocks, self.vocabulary), dtype=dtype)
        else:
            nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if self.nf4 else None
            cls, name = (
                (AutoModelForCausalLM, SMOLLM)
                if self.model == "smollm2"
                else (AutoModelForImageTextToText, SMOLVLM)
            )
            model = cls.from_pretrained(name, dtype=dtype, device_map=self.device, quantization_config=nf4)
        model.config.get_text_config().use_cache = False
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train().requires_grad_(False)

    def batches(self) -> list[Batch]:
        make = {"smollm2": self._gsm8k, "wide": self._packed, "smolvlm": self._pictures}[self.model]
        return [moved(batch, torch.device(self.device)) for batch in make()]

    def _gsm8k(self) -> list[Batch]:
        encoder = Encoder(AutoTokenizer.from_pretrained(SMOLLM))
        return list(islice(encoder.batches(self._problems(encoder), 2), self.iters))

    def _packed(self) -> list[Batch]:
        """Four full rows a batch. The tokens are GSM8K's, folded into this model's vocabulary. Without
        `data` they are random, which will do for time and memory."""
        stream = iter(torch.randint(self.vocabulary, (self.iters * 4 * self.tokens,)).tolist())
        if self.data:
            problems = self._problems(Encoder(AutoTokenizer.from_pretrained(SMOLLM)))
            stream = (token % self.vocabulary for problem in problems for token in problem["input_ids"])
        tokens = torch.tensor(list(islice(stream, self.iters * 4 * self.tokens))).view(self.iters, 4, -1)
        return [{"input_ids": ids, "labels": ids} for ids in tokens]

    def _problems(self, encoder: Encoder) -> Iterator[Tokens]:
        if not self.data:
            raise SystemExit("Pass --data, the folder that holds gsm8k/train.jsonl.")
        return read_gsm8k(Path(self.data) / "gsm8k/train.jsonl", encoder)

    def _pictures(self) -> list[Batch]:
        """One picture of coloured noise in each batch, each of another size."""
        processor, random = AutoProcessor.from_pretrained(SMOLVLM), np.random.default_rng(0)
        batches = []
        for _ in range(self.iters):
            height, width = random.integers(100, 500, 2)
            picture = Image.fromarray(random.integers(0, 256, (height, width, 3), dtype=np.uint8))
            text = f"User:<image>How large is it?\nAssistant: {width} by {height} pixels."
            batch = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
            is_picture = batch["input_ids"] == processor.image_token_id
            batches.append({**batch, "labels": batch["input_ids"].masked_fill(is_picture, -100)})
        return batches
