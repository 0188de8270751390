"""`inspect`: what a checkpoint holds, and what to do with it."""

import math
import shlex
from pathlib import Path

from loraga.checkpoint.folder import Checkpoint
from loraga.checkpoint.record import offsets_the_base
from loraga.errors import listed, readable_size
from loraga.settings import LORA_GA_ONLY


def inspect(checkpoint: str | Path) -> str:
    """A description of a checkpoint folder, a Trainer output folder or a Hub id. No tensor is loaded."""
    return "\n\n".join(map(_described, Checkpoint.find_each(checkpoint)))


def _described(source: Checkpoint) -> str:
    config, record = source.config, source.record
    base = config.get("base_model_name_or_path") or "BASE"
    values = sum(math.prod(entry.shape) for entry in source.entries.values())
    rule = "rsLoRA" if config.get("use_rslora") else "alpha / r"
    roles = sorted({pair.path.rpartition(".")[2] for pair in source.pairs})
    facts = {
        "Checkpoint": str(source.folder) + f", its {source.component}" * bool(source.component),
        "Base model": config.get("base_model_name_or_path") or "not recorded",
        "Saved as": f"stock PEFT LoRA, r={config['r']}, alpha={config['lora_alpha']:g}, {rule}",
        "Layers": f"{len(source.pairs)}: {listed(roles, 12)}",
        "Size": f"{values:,} values, {readable_size(sum(entry.size for entry in source.entries.values()))}",
    }
    for label, name in (("Own rank", "rank_pattern"), ("Own alpha", "alpha_pattern")):
        if pattern := config.get(name):
            facts[label] = listed([f"{layers}={value:g}" for layers, value in pattern.items()], 6)
    if source.others:
        facts["Also holds"] = listed(source.others, 4)
    if record is None:
        facts["Run"] = "no loraga.json; resume tells from the tensors whether it is a LoRA-GA run"
    else:
        trained = record.trained
        facts["Run"] = (
            f"{'LoRA-GA' if record.recipe == 'lora-ga' else record.recipe}, format {record.format_version}, "
            f"r={trained['r']}, alpha={trained['lora_alpha']:g}{', rsLoRA' * trained['use_rslora']}"
        )
        unused = () if record.recipe == "lora-ga" else LORA_GA_ONLY
        facts["Settings"] = ", ".join(f"{k}={v}" for k, v in record.settings.items() if k not in unused)
        if record.report is not None:
            facts["Init"] = record.report.summary().partition("\n")[0]
    quoted = shlex.quote(str(source.folder))
    if offsets_the_base(config.get("init_lora_weights")):
        facts["Run"] = f"{config['init_lora_weights']}: it fits only the base weights that this init changed"
        facts["Convert"] = f"loraga export {quoted} OUT --initial INITIAL_ADAPTER"
    else:
        facts["Resume"] = f"loraga.resume(base_model, {str(source.folder)!r})"
        facts["Serve"] = f"loraga export {quoted} OUT"
        facts["Merge"] = f"loraga merge {shlex.quote(base)} {quoted} OUT"
    return "\n".join(f"{label + ':':<12}{fact}" for label, fact in facts.items())
