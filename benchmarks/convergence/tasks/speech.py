"""A task on speech."""

import random
import string
import wave
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCTC

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.task import Task, supervised_tokens
from benchmarks.workloads import Batch
from loraga.statistics.batches import IGNORED_LABEL, moved

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ALPHABET = f"_{string.ascii_lowercase}"  # the first is CTC's blank


class SpokenDigits(Task):
    """A new CTC head spells each recording. `longest` counts frames. The test is the data set's own."""

    model_class = AutoModelForCTC
    FRAME, TEST_TAKES = 320, 5  # samples at 16 kHz; and how many of each speaker's takes of a digit

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        paths = sorted((data / "fsdd" / "recordings").glob("*.wav"))
        random.Random(0).shuffle(paths)
        train: list[tuple[Tensor, Tensor]] = []
        test: list[tuple[Tensor, Tensor]] = []
        for path in paths:
            digit, _, take = path.stem.split("_")
            letters = torch.tensor([ALPHABET.index(letter) for letter in WORDS[int(digit)]])
            if len(sound := _sound(path)) <= setting.longest * self.FRAME:
                (test if int(take) < self.TEST_TAKES else train).append((sound, letters))
        super().__init__(setting, device, train, test)

    def batches(self, rows: list[Any]) -> list[Batch]:
        by_length, size = sorted(rows, key=lambda row: len(row[0])), self.setting.micro_batch
        parts = (by_length[start : start + size] for start in range(0, len(rows), size))
        return [moved(_batch(part), torch.device(self.device)) for part in parts]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss / supervised_tokens(batch)

    def _pretrained(self, **options: Any) -> Any:
        head = {"vocab_size": len(ALPHABET), "pad_token_id": 0, "ignore_mismatched_sizes": True}
        # A word is shorter than SpecAugment's masks.
        training = {"ctc_loss_reduction": "sum", "apply_spec_augment": False, "layerdrop": 0.0}
        model = super()._pretrained(**head, **training, **options)
        model.freeze_feature_encoder()
        return model


def _sound(path: Path) -> Tensor:
    """From 16 bits at 8 kHz, to twice that rate and a variance of 1."""
    with wave.open(str(path)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16).float()
    doubled = 2 * torch.fft.irfft(torch.fft.rfft(samples), 2 * len(samples))
    return (doubled - doubled.mean()) / doubled.std()


def _batch(rows: list[tuple[Tensor, Tensor]]) -> Batch:
    sounds, letters = map(list, zip(*rows, strict=True))
    return {"input_values": pad_sequence(sounds, True), "labels": pad_sequence(letters, True, IGNORED_LABEL)}
