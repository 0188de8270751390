"""`loraga demo`: LoRA-GA beside plain LoRA on a small task, then a save that stock PEFT reloads."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from loraga.api import init, report
from loraga.data.encoding import Encoder
from loraga.errors import LoraGAError, import_extra, warn
from loraga.jobs.demo_data import delivery_notes
from loraga.jobs.loading import loading
from loraga.settings import PAPER_LORA
from loraga.statistics.batches import moved

RATE = 1e-4
BATCH_SIZE = 4
HELD_OUT_ROWS = 16
INIT_BATCHES = 8
MOST_STEPS = 10_000
Curve = dict[int, float]  # held-out loss by step


def demo(name: str, steps: int, out: Path) -> None:
    if not 1 <= steps <= MOST_STEPS:
        raise LoraGAError(f"--steps must be from 1 to {MOST_STEPS}, not {steps}.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LoraGAError(f"Cannot create {out}: {error.strerror}.") from error
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def base() -> Any:
        torch.manual_seed(0)
        with loading(name):
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        return model.to(device)

    with loading(name):
        encoder = Encoder(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    rows = delivery_notes(HELD_OUT_ROWS + BATCH_SIZE * steps)
    examples = [encoder.pair(f"{row['note']}\n", row["record"]) for row in rows]
    held_out = moved(next(encoder.batches(examples, HELD_OUT_ROWS)), device)
    batches = [moved(batch, device) for batch in encoder.batches(examples[HELD_OUT_ROWS:], BATCH_SIZE)]
    print(f"The task, on generated data: {rows[0]['note']!r} -> {rows[0]['record']!r}")

    model = init(base(), batches, iters=min(INIT_BATCHES, steps))
    print(report(model).summary())
    curves = {f"LoRA-GA, lr {RATE:g}": _train(model, RATE, batches, held_out)}
    # Plain LoRA usually wants a higher rate, so one rate alone would flatter LoRA-GA.
    for rate in (RATE, 10 * RATE):
        plain = get_peft_model(base(), LoraConfig(**PAPER_LORA))
        curves[f"plain LoRA, lr {rate:g}"] = _train(plain, rate, batches, held_out)
    print(f"Held-out loss at step 0 and at step {steps}:")
    for label, curve in curves.items():
        print(f"  {label:<24}{curve[0]:.3f} -> {curve[steps]:.3f}")
    _plot(curves, out / "loss.png")

    model.save_pretrained(out / "adapter", save_embedding_layers=False)
    reloaded = PeftModel.from_pretrained(base(), out / "adapter")
    live, stock = _loss(model, held_out), _loss(reloaded, held_out)
    print(f"Saved {out / 'adapter'}. Held-out loss: live {live:.4f}, reloaded by stock PEFT {stock:.4f}")
    if not abs(live - stock) < 1e-3:
        raise LoraGAError("The reloaded adapter differs from the live one. This is a bug in loraga.")


@torch.no_grad()
def _loss(model: Any, batch: Any) -> float:
    return float(model.eval()(**batch).loss)


def _train(model: Any, rate: float, batches: list[Any], held_out: Any) -> Curve:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0)
    curve = {0: _loss(model, held_out)}
    for step, batch in enumerate(batches, start=1):
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(4, len(batches) // 6) == 0 or step == len(batches):
            curve[step] = _loss(model, held_out)
            print(".", end="", flush=True)
    print()
    return curve


def _plot(curves: dict[str, Curve], path: Path) -> None:
    try:
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(6, 4), layout="constrained")
    except LoraGAError as error:
        warn(f"No plot is drawn. {error}")
        return
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=label)
    axes.set(xlabel="training step", ylabel="held-out loss", yscale="log")
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"Saved {path}.")
