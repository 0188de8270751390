"""The model, data and training loop that the notebooks share. Swap in your own here."""

import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

MODEL = os.environ.get("LORAGA_MODEL", "HuggingFaceTB/SmolLM2-135M")
DATA = Path(__file__).parents[1] / "configs/delivery-notes.jsonl"  # generated; it describes nothing real

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def encode(row):
    prompt = tokenizer(row["note"] + "\n").input_ids
    response = tokenizer(row["record"] + tokenizer.eos_token, add_special_tokens=False).input_ids
    return {"input_ids": prompt + response, "labels": [-100] * len(prompt) + response}


rows = [encode(json.loads(line)) for line in DATA.read_text().splitlines()]
collate = DataCollatorForSeq2Seq(tokenizer)
held_out = collate(rows[:16])
batches = [collate(rows[first : first + 4]) for first in range(16, len(rows), 4)]


def load_base():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.no_grad()
def held_out_loss(model):
    return model.eval()(**held_out).loss.item()


def adamw(model, rate):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0)


def train(model, optimizer, some_batches):
    """Returns each step's training loss."""
    losses = []
    for batch in some_batches:
        loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
