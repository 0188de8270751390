"""What is compared. Each takes a fresh model and returns the work to be measured."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, LoraGAConfig, get_peft_model
from peft.tuners.lora.loraga import preprocess_loraga

import loraga
from benchmarks.workloads import Batch, Workload

Work = Callable[[], Any]


def train(model: Any, batches: list[Batch], *, our_optimizer: bool = False) -> Work:
    optimizer: Any = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    if our_optimizer:
        # The costliest steps: early ones at the chosen rate, which may still rise.
        optimizer, _ = loraga.create_optimizer(model, 1000)

    def work() -> None:
        for batch in batches:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return work


def frozen_passes(model: Any, batches: list[Batch], _: Workload) -> Work:
    """The floor: a backward pass as far as the first projections' outputs, with no weight gradient."""
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            module.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())

    def work() -> None:
        for batch in batches:
            model(**batch).loss.backward()

    return work


def lora_steps(model: Any, batches: list[Batch], workload: Workload) -> Work:
    """Like the inits, it includes wrapping the model."""
    return lambda: train(get_peft_model(model, workload.lora()), batches)()


@dataclass
class _Loader:
    """It has a length, as a DataLoader has."""

    batches: list[Batch]
    before_each: Callable[[int], Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(self.batches):
            self.before_each(number)
            yield batch


def loraga_init(
    model: Any,
    batches: list[Batch],
    workload: Workload,
    before_each: Callable[[int], Any] = lambda _: None,
    **options: Any,
) -> Work:
    return lambda: loraga.init(
        model,
        _Loader(batches, before_each),
        len(batches),
        lora_config=workload.lora(),
        recipe=workload.recipe,
        progress=False,
        **options,
    )


def loraga_steps(model: Any, batches: list[Batch], workload: Workload) -> Work:
    return train(loraga_init(model, batches[:1], workload)(), batches, our_optimizer=True)


def peft_init(model: Any, batches: list[Batch], workload: Workload) -> Work:
    return lambda: with_peft_lora_ga(model, workload.lora, (model(**batch).loss for batch in batches))


def with_peft_lora_ga(model: Any, lora: Callable[..., LoraConfig], losses: Iterable[torch.Tensor]) -> Any:
    """`losses` must be lazy: PEFT prepares the model before the first pass."""

    def passes() -> None:
        for loss in losses:
            loss.backward()

    config = lora(init_lora_weights="lora_ga", lora_ga_config=LoraGAConfig())
    preprocess_loraga(model, config, passes)
    return get_peft_model(model, config)


CONTENDERS = {
    "frozen": frozen_passes,
    "lora": lora_steps,
    "loraga": loraga_init,
    "loraga steps": loraga_steps,
    "peft": peft_init,
}
