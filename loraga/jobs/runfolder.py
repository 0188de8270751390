"""The output folder of `loraga train`, which the same command can pick up again after a kill."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loraga.checkpoint.folder import TRAINER_STATE, trainer_steps
from loraga.checkpoint.locations import check_vacant, move_up, new_folder
from loraga.checkpoint.record import CONFIG_FILE, RECORD_FILE, Record, read_json
from loraga.distributed.team import processes
from loraga.errors import LoraGAError, listed
from loraga.jobs.config import TrainJob
from loraga.jobs.progress import Curves, peak_rate, plot
from loraga.jobs.yamlfile import read_yaml, write_yaml
from loraga.serving.merging import merge
from loraga.settings import PAPER_LORA

JOB_FILE = "train.yaml"
DIGEST_FILE = "data.sha256"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self._is_new = False

    @property
    def is_finished(self) -> bool:
        return (self.path / CONFIG_FILE).exists()

    def check_usable(self) -> None:
        if not (self.path / JOB_FILE).exists():
            check_vacant(self.path)

    def start(self, job: TrainJob, digest: str) -> None:
        if not (self.path / JOB_FILE).exists():
            with new_folder(self.path) as folder:
                (folder / DIGEST_FILE).write_text(digest, encoding="ascii")
                write_yaml(_resolved(job), folder / JOB_FILE)
            self._is_new = True

    def release_if_empty(self) -> None:
        """After a failure with nothing to carry on from, so that a corrected command may have the folder."""
        own = [self.path / JOB_FILE, self.path / DIGEST_FILE]
        if self._is_new and {path for path in self.path.rglob("*") if path.is_file()} == set(own):
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            for path in own:
                path.unlink()

    def check_is_this_run(self, job: TrainJob, digest: str) -> None:
        if not (self.path / JOB_FILE).exists():
            return
        resolved = _resolved(job)
        earlier, digest_file = read_yaml(self.path / JOB_FILE), self.path / DIGEST_FILE
        # The data is judged by its tokens, so it may have moved.
        changed = [
            key
            for key in resolved
            if key not in ("output", "merge", "data") and resolved[key] != earlier.get(key)
        ]
        changed += ["data"] * (digest_file.exists() and digest_file.read_text(encoding="ascii") != digest)
        earlier_processes = self._processes_so_far() or processes()
        # Other processes would make other steps of the same rows.
        changed += ["number of processes"] * (earlier_processes != processes() and not self.is_finished)
        if changed:
            launcher = f"torchrun --nproc-per-node {earlier_processes} -m " * (earlier_processes > 1)
            raise LoraGAError(
                f"{self.path} holds a run with other {listed(changed)}, and nothing is overwritten. Choose a "
                f"new output, or carry that run on with: {launcher}loraga train {self.path / JOB_FILE}"
            )

    def _processes_so_far(self) -> int:
        """Zero before the first checkpoint."""
        checkpoint = self.last_checkpoint()
        record = Record.read(Path(checkpoint)) if checkpoint else None
        return record.terrain.processes if record and record.terrain else 0

    def last_checkpoint(self) -> str | None:
        for step in trainer_steps(self.checkpoints) if self.checkpoints.exists() else []:
            try:
                read_json(step / TRAINER_STATE)  # Trainer writes it last
                read_json(step / RECORD_FILE)  # a sharded checkpoint gets it only then
            except LoraGAError:
                continue
            return str(step)
        return None

    def finish(self, trainer: Any, job: TrainJob, curves: Curves) -> None:
        """On every rank, since saving a sharded model is a collective."""
        partial = self.path / ".partial-00000000"
        if trainer.is_fsdp_enabled:  # with a sharded state dict, Trainer would save nothing
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        trainer.save_model(str(partial))
        if trainer.args.should_save:
            (partial / "training_args.bin").unlink(missing_ok=True)  # a pickle, which servers have no use for
            plotted = plot({"training": curves.training, "held out": curves.held_out}, partial / "loss.png")
            (partial / "README.md").write_text(_card(trainer, job, curves, plotted), encoding="utf-8")
            move_up(partial)
            shutil.rmtree(partial)
        trainer.accelerator.wait_for_everyone()

    def merged(self, base: str) -> Path:
        out = self.path / "merged"
        return out if out.exists() else merge(base, self.path, out)


def _resolved(job: TrainJob) -> dict[str, Any]:
    resolved = job.model_dump() | {"init": asdict(job.settings), "lora": PAPER_LORA | job.lora}
    if "iters" not in job.init:
        del resolved["init"]["iters"]  # by default it follows the data and the accumulation
    return resolved


def _card(trainer: Any, job: TrainJob, curves: Curves, plotted: bool) -> str:
    facts = {
        "Base model": job.model,
        "Data": ", ".join(Path(name).name for name in job.data.path),
        "Recipe": job.settings.recipe,
        "Steps": trainer.state.global_step,
        "Peak learning rate": f"{peak_rate(trainer.optimizer, trainer.args):.2g}",
    }
    if losses := list(curves.held_out.values()):
        facts["Held-out loss"] = f"{losses[0]:.4f} at first, {losses[-1]:.4f} at the end"
    # The Hub rejects a card whose base_model is not one of its own.
    base = "" if Path(job.model).exists() else f"base_model: {job.model}\n"
    lines = [
        f"---\n{base}library_name: peft\ntags: [lora, loraga]\n---\n",
        f"# A LoRA adapter for {Path(job.model).name}\n",
        f"Trained with `loraga train {JOB_FILE}`. Load it with `peft.AutoPeftModel.from_pretrained`.\n",
        *(f"- {name}: {fact}" for name, fact in facts.items()),
    ]
    return "\n".join(lines) + "\n" + "\n![The loss by step](loss.png)\n" * plotted
