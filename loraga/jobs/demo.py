"""`loraga demo`: `loraga train` on a small task, beside plain LoRA at several rates."""

import json
import shutil
import tempfile
from pathlib import Path

from peft import PeftModel

from loraga.checkpoint.locations import writing
from loraga.errors import LoraGAError
from loraga.jobs import loading
from loraga.jobs.config import TrainJob, read_job
from loraga.jobs.demo_data import docstring_rows
from loraga.jobs.progress import Curves, plot
from loraga.jobs.train import Run, fit

BATCH_SIZE = 16
HELD_OUT_ROWS = 32
MOST_STEPS = 10_000
LORA_RATES = (1.5e-3, 3e-3, 6e-3)


def demo(name: str, steps: int, out: Path) -> None:
    if not 1 <= steps <= MOST_STEPS:
        raise LoraGAError(f"--steps must be from 1 to {MOST_STEPS}, not {steps}.")
    rows, data = docstring_rows(HELD_OUT_ROWS + BATCH_SIZE * steps), out / "docstrings.jsonl"
    print(f"The task, from Python's own library: {rows[0]['prompt']!r} -> {rows[0]['response']!r}")
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:

        def job(folder: str, *overrides: str) -> TrainJob:
            keys = {"model": name, "data.path": str(data), "output": f"{scratch}/{folder}"}
            # Just under the share, since it is rounded up.
            sizes = f"held_out={(HELD_OUT_ROWS - 0.5) / len(rows)}", f"batch_size={BATCH_SIZE}"
            quick = "train.save_strategy='no'", "train.eval_steps=0.25", f"train.max_steps={steps}"
            init = f"init.iters={min(4, steps)}", "init.progress=false"
            return read_job(None, [*sizes, *quick, *init, *overrides], TrainJob, **keys)

        print(f"loraga train --model {name} --data {data}")
        ours = fit(Run(job("ours")))
        with writing(out):
            shutil.copytree(
                f"{scratch}/ours",
                out / "adapter",
                dirs_exist_ok=True,
                ignore=shutil.ignore_patterns("checkpoints", "train.yaml", "data.sha256"),
            )
        curves = {"loraga, first try": ours.held_out}
        for rate in LORA_RATES:
            print(f"Plain LoRA at a rate of {rate:g}, in the same Trainer...", flush=True)
            run = Run(job(f"plain {rate}", f"train.learning_rate={rate}", "train.warmup_steps=1"))
            (trainer := run.trainer(run.model(), [])).train()
            if steps not in Curves.of(trainer).held_out:
                trainer.evaluate()
            curves[f"plain LoRA, lr {rate:g}"] = Curves.of(trainer).held_out
        base = loading.load_model(run.job, run.encoder, run.device, run.rows.longest)
        trainer.model = trainer.model_wrapped = PeftModel.from_pretrained(base, out / "adapter")
        stock = trainer.evaluate()["eval_loss"]

    print(f"Held-out loss at step 0 and at step {steps}:")
    for label, curve in curves.items():
        print(f"  {label:<24}{curve[0]:.3f} -> {curve[steps]:.3f}")
    if plot(curves, out / "loss.png", "held-out loss"):
        print(f"Saved {out / 'loss.png'}.")
    live = ours.held_out[steps]
    print(f"Saved {out / 'adapter'}. Held-out loss: live {live:.4f}, reloaded by stock PEFT {stock:.4f}")
    if not abs(live - stock) < 1e-3:
        raise LoraGAError("The reloaded adapter differs from the live one. This is a bug in loraga.")
