"""`merge`: a base model's files plus an adapter, streamed into a full model."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

from loraga.checkpoint.folder import Checkpoint, only_one
from loraga.checkpoint.locations import check_vacant, new_folder
from loraga.checkpoint.record import offsets_the_base
from loraga.checkpoint.tensorfile import write_header
from loraga.errors import LoraGAError, listed
from loraga.serving.companions import GENERATION_CONFIG, copy_from_base_and_run, stop_at_the_run_s_end_token
from loraga.serving.mergeplan import MergePlan
from loraga.serving.modelfiles import (
    MODEL_CONFIG,
    PIPELINE_INDEX,
    ModelFiles,
    base_folder,
    is_pipeline,
    pipeline_parts,
)
from loraga.serving.outputs import Output


def merge(base: str | Path, checkpoint: str | Path, out: str | Path) -> Path:
    """Write the full model, in the base's dtype and shards, with its config and tokenizer. Returns `out`.

    `base` is a folder or a Hub id, of a model or a diffusers pipeline. `checkpoint` is what `resume` takes,
    or any stock LoRA adapter.
    """
    out = Path(out).expanduser()
    check_vacant(out)
    adapters = Checkpoint.find_each(checkpoint)
    for adapter in adapters:
        _check_can_merge(adapter)
    root = base_folder(base)
    if is_pipeline(root):
        by_part = {_part_for(adapter, root): adapter for adapter in adapters}
    else:
        by_part = {"": only_one(adapters, "Pass the whole pipeline as the base.")}
    plans = {part: MergePlan(ModelFiles.read(root / part), adapter) for part, adapter in by_part.items()}

    with new_folder(out) as folder:
        for part, plan in plans.items():
            _write_model(plan, folder / part)
        if is_pipeline(root):
            shutil.copyfile(root / PIPELINE_INDEX, folder / PIPELINE_INDEX)
            for part in {*pipeline_parts(root)} - {*plans}:
                shutil.copytree(root / part, folder / part, copy_function=shutil.copyfile)
    return out


def _check_can_merge(adapter: Checkpoint) -> None:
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


def _part_for(adapter: Checkpoint, pipeline: Path) -> str:
    """A model that saves its own adapter does not say which part it is."""
    parts = pipeline_parts(pipeline)
    if adapter.component in parts:
        return adapter.component
    if adapter.component:
        raise LoraGAError(
            f"{adapter.folder} is for {adapter.component}, and the pipeline has {listed(parts, 12)}."
        )
    fitting = [part for part in parts if _may_fit(adapter, pipeline / part)]
    if len(fitting) != 1:  # a ControlNet has the UNet's layers, and starts with its weights
        raise LoraGAError(
            f"{adapter.folder} does not say which model it is for, and may fit {listed(fitting) or 'none'} "
            "of the pipeline's. Pass the folder of the model that trained."
        )
    return fitting[0]


def _may_fit(adapter: Checkpoint, part: Path) -> bool:
    try:
        files = ModelFiles.read(part)
    except LoraGAError:
        return (part / MODEL_CONFIG).exists()
    return files.match_by_name([f"{pair.path}.weight" for pair in adapter.pairs]) is not None


def _write_model(plan: MergePlan, folder: Path) -> None:
    files, run = plan.files, plan.adapter.run_folder
    folder.mkdir(exist_ok=True)
    _write_weights(list(plan.outputs.values()), folder, files.single_file)
    copy_from_base_and_run(files.folder, run, folder)
    if plan.config != files.config:
        (folder / MODEL_CONFIG).write_text(json.dumps(plan.config, indent=2), encoding="utf-8")
    if plan.generation and not (run / GENERATION_CONFIG).exists():
        (folder / GENERATION_CONFIG).write_text(json.dumps(plan.generation, indent=2), encoding="utf-8")
    stop_at_the_run_s_end_token(run, folder)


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
