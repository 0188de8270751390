"""The tasks on speech."""

import random
import string
import wave
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.task import Task, supervised_tokens
from benchmarks.workloads import Batch
from loraga.statistics.batches import IGNORED_LABEL, moved

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ALPHABET = f"_{string.ascii_lowercase}"  # the first is CTC's blank
TEST_TAKES = 5  # of each speaker's takes of a digit: the data set's own split
FRAME = 320  # samples at 16 kHz


class SpokenDigits(Task):
    """A new CTC head spells each recording. `longest` counts frames."""

    model_class = AutoModelForCTC

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        train, test = (
            [(sound, torch.tensor(list(map(ALPHABET.index, word)))) for sound, word in recordings]
            for recordings in _recordings(data, setting.longest)
        )
        super().__init__(setting, device, train, test)

    def batches(self, rows: list[Any]) -> list[Batch]:
        parts = self._parts(sorted(rows, key=lambda row: len(row[0])))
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


class Dictation(Task):
    """Whisper writes down several digits in a row, as words. Its 30 seconds are cut to `longest` frames."""

    model_class = AutoModelForSpeechSeq2Seq
    DIGITS, ROWS = 4, 2000

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        self._processor = AutoProcessor.from_pretrained(setting.model, language="en", task="transcribe")
        chance = random.Random(0)
        train, test = (
            [chance.sample(recordings, self.DIGITS) for _ in range(self.ROWS)]
            for recordings in _recordings(data, setting.longest // self.DIGITS)
        )
        super().__init__(setting, device, train, test)

    def batches(self, rows: list[Any]) -> list[Batch]:
        return [moved(self._batch(part), torch.device(self.device)) for part in self._parts(rows)]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss

    def _batch(self, rows: list[Any]) -> Batch:
        sounds = [torch.cat([0.1 * sound for sound, _ in row]).numpy() for row in rows]
        heard = self._processor.feature_extractor(
            sounds, sampling_rate=16_000, max_length=self.setting.longest * FRAME, return_tensors="pt"
        )
        texts = self._processor.tokenizer(["".join(f" {word}" for _, word in row) for row in rows])
        labels = [torch.tensor(ids[1:]) for ids in texts["input_ids"]]  # the model adds the first itself
        return {
            "input_features": heard["input_features"],
            "labels": pad_sequence(labels, True, IGNORED_LABEL),
        }

    def _pretrained(self, **options: Any) -> Any:
        model, frames = super()._pretrained(**options), self.setting.longest
        encoder = model.get_encoder()
        encoder.config.max_source_positions = frames
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frames])
        return model


def _recordings(data: Path, most_frames: int) -> tuple[list[tuple[Tensor, str]], ...]:
    """For training and for the test."""
    paths = sorted((data / "fsdd" / "recordings").glob("*.wav"))
    random.Random(0).shuffle(paths)
    train: list[tuple[Tensor, str]] = []
    test: list[tuple[Tensor, str]] = []
    for path in paths:
        digit, _, take = path.stem.split("_")
        if len(sound := _sound(path)) <= most_frames * FRAME:
            (test if int(take) < TEST_TAKES else train).append((sound, WORDS[int(digit)]))
    return train, test


def _sound(path: Path) -> Tensor:
    """From 16 bits at 8 kHz, to twice that rate and a variance of 1."""
    with wave.open(str(path)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16).float()
    doubled = 2 * torch.fft.irfft(torch.fft.rfft(samples), 2 * len(samples))
    return (doubled - doubled.mean()) / doubled.std()


def _batch(rows: list[tuple[Tensor, Tensor]]) -> Batch:
    sounds, letters = map(list, zip(*rows, strict=True))
    return {"input_values": pad_sequence(sounds, True), "labels": pad_sequence(letters, True, IGNORED_LABEL)}
