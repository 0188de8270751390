"""`merge`: a base model's files plus an adapter, streamed into a full model."""

import json
from collections import defaultdict
from pathlib import Path

from loraga.checkpoint.folder import Checkpoint
from loraga.checkpoint.locations import check_vacant, new_folder
from loraga.checkpoint.record import offsets_the_base
from loraga.checkpoint.tensorfile import write_header
from loraga.errors import LoraGAError
from loraga.serving.companions import GENERATION_CONFIG, copy_from_base_and_run, stop_at_the_run_s_end_token
from loraga.serving.mergeplan import MergePlan
from loraga.serving.modelfiles import MODEL_CONFIG, ModelFiles
from loraga.serving.outputs import Output


def merge(base: str | Path, checkpoint: str | Path, out: str | Path) -> Path:
    """Write the full model, in the base's dtype and shards, with its config and tokenizer. Returns `out`.

    `base` is a folder or a Hub id. `checkpoint` is what `resume` takes, or any stock LoRA adapter.
    """
    out = Path(out).expanduser()
    check_vacant(out)
    adapter = Checkpoint.find(checkpoint)
    adapter.check_is_product_of_factors()
    if offsets_the_base(method := adapter.config.get("init_lora_weights")):
        raise LoraGAError(
            f"{adapter.folder} was trained on weights that {method} had changed. Convert it first, with "
            "loraga export --initial."
        )
    if adapter.config.get("layer_replication"):
        raise LoraGAError(
            f"{adapter.folder} uses layer_replication, which only PEFT's merge_and_unload merges."
        )
    files = ModelFiles.find(base)
    plan = MergePlan(files, adapter)

    with new_folder(out) as folder:
        _write_weights(list(plan.outputs.values()), folder, files.single_file)
        copy_from_base_and_run(files.folder, adapter.run_folder, folder)
        if plan.config != files.config:
            (folder / MODEL_CONFIG).write_text(json.dumps(plan.config, indent=2), encoding="utf-8")
        if plan.generation and not (adapter.run_folder / GENERATION_CONFIG).exists():
            (folder / GENERATION_CONFIG).write_text(json.dumps(plan.generation, indent=2), encoding="utf-8")
        stop_at_the_run_s_end_token(adapter.run_folder, folder)
    return out


def _write_weights(outputs: list[Output], folder: Path, single: str) -> None:
    shards = defaultdict(list)
    for output in outputs:
        shards[output.shard].append(output)
    for name, members in shards.items():
        with (folder / name).open("wb") as file:
            write_header(file, ((each.key, each.like.dtype, each.shape, each.size) for each in members))
            for output in members:
                file.writelines(output.chunks())
    if list(shards) != [single]:
        index = {
            "metadata": {"total_size": sum(output.size for output in outputs)},
            "weight_map": {output.key: output.shard for output in outputs},
        }
        (folder / f"{single}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
