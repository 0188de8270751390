"""`merge`: a base model's files plus an adapter, streamed into a full model."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

from loraga.checkpoint.folder import CONFIG_FILE, Checkpoint
from loraga.checkpoint.locations import check_vacant, new_folder
from loraga.checkpoint.record import RECORD_FILE, offsets_the_base, read_json
from loraga.checkpoint.tensorfile import write_header
from loraga.errors import LoraGAError
from loraga.serving.mergeplan import MergePlan
from loraga.serving.modelfiles import COMPANION_SUFFIXES, INDEX_FILE, MODEL_CONFIG, SINGLE_FILE, ModelFiles
from loraga.serving.outputs import Output

_TOKENIZER_FILES = (
    "*token*",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
    "*processor_config.json",
)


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
    for field in ("layer_replication", "trainable_token_indices"):
        if adapter.config.get(field):
            raise LoraGAError(f"{adapter.folder} uses {field}, which only PEFT's merge_and_unload can merge.")
    files = ModelFiles.find(base)
    plan = MergePlan(files, adapter)

    with new_folder(out) as folder:
        _write_weights(list(plan.outputs.values()), folder)
        # A tokenizer that was saved with the run may have new tokens or a new chat template.
        from_run = [path for pattern in _TOKENIZER_FILES for path in adapter.folder.glob(pattern)]
        for path in (*files.folder.iterdir(), *from_run):
            stale = path.name.endswith(".index.json") or path.name in (CONFIG_FILE, RECORD_FILE)
            if path.is_file() and path.suffix in COMPANION_SUFFIXES and not stale:
                shutil.copyfile(path, folder / path.name)
        if plan.config != files.config:
            (folder / MODEL_CONFIG).write_text(json.dumps(plan.config, indent=2), encoding="utf-8")
        _stop_at_the_run_s_end_token(adapter.folder, folder)
    return out


def _stop_at_the_run_s_end_token(run: Path, merged: Path) -> None:
    """Chat fine-tunes often change the end token, and the base's generation config would run past it."""
    files = run / "tokenizer_config.json", run / "tokenizer.json", merged / "generation_config.json"
    if not all(map(Path.is_file, files)):
        return
    settings, tokenizer, generation = map(read_json, files)
    known = generation.get("eos_token_id")
    known = known if isinstance(known, list) else [] if known is None else [known]
    ends = [
        token["id"]
        for token in tokenizer.get("added_tokens", [])
        if token["content"] == settings.get("eos_token")
    ]
    if ends and ends[0] not in known:
        files[2].write_text(
            json.dumps(generation | {"eos_token_id": ends + known}, indent=2), encoding="utf-8"
        )


def _write_weights(outputs: list[Output], folder: Path) -> None:
    shards = defaultdict(list)
    for output in outputs:
        shards[output.shard].append(output)
    for name, members in shards.items():
        with (folder / name).open("wb") as file:
            write_header(
                file, ((each.key, each.like.dtype, each.source.shape, each.size) for each in members)
            )
            for output in members:
                file.writelines(output.chunks())
    if list(shards) != [SINGLE_FILE]:
        index = {
            "metadata": {"total_size": sum(output.size for output in outputs)},
            "weight_map": {output.key: output.shard for output in outputs},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2), encoding="utf-8")
