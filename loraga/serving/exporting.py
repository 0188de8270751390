"""`export`: a checkpoint as an adapter that any server reads right."""

import filecmp
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from loraga.checkpoint.extras import read_adapter
from loraga.checkpoint.folder import CONFIG_FILE, WEIGHTS_FILE, Checkpoint, Pair, only_one
from loraga.checkpoint.locations import check_vacant, new_folder
from loraga.checkpoint.record import offsets_the_base
from loraga.checkpoint.sizes import same_size
from loraga.checkpoint.tensorfile import Entry
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.halves import Layout
from loraga.maths.lowrank import svd_of_product
from loraga.serving.companions import copy_from_run

# The values that vLLM's --max-lora-rank takes, and its default.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
VLLM_DEFAULT_RANK = 16
VLLM_HEADS = {"score", "classifier"}  # the only whole modules that it takes from an adapter


@dataclass(frozen=True)
class Exported:
    path: Path
    rank: int
    kept: float  # the share of the update's squared Frobenius norm; 1 unless `rank=` cut some off


@dataclass
class _Update:
    """A layer's update, `b · a` in each block, with the scaling folded into `b`."""

    pair: Pair
    bias: Entry | None
    layout: Layout
    scaling: float
    a: Tensor  # [block, r, d_in]
    b: Tensor  # [block, d_out, r]

    @property
    def rank(self) -> int:
        return self.a.shape[1] * self.layout.groups


def export(
    checkpoint: str | Path, out: str | Path, *, rank: int | None = None, initial: str | Path | None = None
) -> Exported:
    """Write an adapter for serving: accurate in bf16, one rank throughout, and `lora_alpha / r` equal to 1.

    Args:
        rank: compress each layer's update to this rank by SVD.
        initial: for a PiSSA, OLoRA or PEFT LoRA-GA run, the adapter that was saved before training.
    """
    out = Path(out).expanduser()
    if rank is not None and (not isinstance(rank, int) or isinstance(rank, bool) or rank < 1):
        raise LoraGAError(f"rank must be a whole number, 1 or more, not {rank!r}.")
    check_vacant(out)
    sources = Checkpoint.find_each(checkpoint)
    source = only_one(sources, "With `initial`, save each by itself.") if initial else sources[0]
    for each in sources:
        each.check_is_product_of_factors()
    tensors = load_file(source.weights)
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise LoraGAError(
            f"{source.weights} is not finite in {listed(broken, 3)}. Use an earlier checkpoint."
        )
    updates = [u for each in sources for u in _updates(each, tensors, _initial_tensors(each, initial))]

    widest = max(update.rank for update in updates)
    rank = min(rank or widest, widest)
    if (
        initial
        and rank < widest
        and (whole := [p.path for p in source.pairs if _brings_its_weight(p, source)])
    ):
        raise LoraGAError(
            f"The factors of {listed(whole)} hold the init's part of the weight, which a lower rank would "
            "cut into. Leave rank out."
        )
    energies = [_resize(update, rank) for update in updates]
    total = sum(whole for _, whole in energies)
    kept = sum(part for part, _ in energies) / total if total and rank < widest else 1.0
    for update in updates:
        pair = update.pair
        tensors[pair.a.key] = update.layout.pack("A", update.a, pair.a.shape).contiguous()
        tensors[pair.b.key] = update.layout.pack("B", update.b, pair.b.shape).contiguous()
        if update.bias:
            tensors[update.bias.key] = tensors[update.bias.key] * update.scaling

    # Unless a pattern says otherwise, PEFT may double the rank of a fused gate and up projection on loading.
    fused = source.record.fused.values() if source.record else []
    pinned = {layer["parameter"].rpartition(".")[2]: rank for layer in fused}
    sizes = {
        "r": rank,
        "lora_alpha": rank,
        "use_rslora": False,
        "rank_pattern": pinned,
        "alpha_pattern": pinned,
    }
    no_init: dict[str, Any] = {
        key: None for key in ("lora_ga_config", "corda_config", "astra_config") if key in source.config
    }
    config = {**source.config, **sizes, **no_init, "init_lora_weights": True, "inference_mode": True}
    if names := config.get("modules_to_save"):  # PEFT lists every head's name for a task, and vLLM objects
        config["modules_to_save"] = [n for n in names if any(f"{n}." in key for key in source.others)] or None
    if source.weights.name == WEIGHTS_FILE:
        _warn_of_vllm(source, config, rank)
    with new_folder(out) as folder:
        copy_from_run(source.run_folder, folder)
        if source.weights.name == WEIGHTS_FILE:
            (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_file(tensors, folder / source.weights.name, metadata={"format": "pt"})
    share = f" It keeps {kept:.2%} of the update." if rank < widest else ""
    print(f"Wrote {out}. A server must allow LoRA rank {rank}.{share}")
    return Exported(out, rank, kept)


def _initial_tensors(source: Checkpoint, initial: str | Path | None) -> dict[str, Tensor] | None:
    method = source.config.get("init_lora_weights")
    if initial is None:
        if offsets_the_base(method):
            raise LoraGAError(
                f"{source.folder} was trained on weights that {method} had changed, so alone it is wrong for "
                "the original model. Pass the adapter that was saved before training as `initial`."
            )
        return None
    if source.record is not None or source.config.get("use_dora") or method == "loftq":
        raise LoraGAError(
            f"{source.folder} cannot be converted with `initial`: a loraga checkpoint needs none, and a DoRA "
            "or LoftQ run is not the difference of two adapters."
        )
    start = Checkpoint.find(initial)
    shapes = [{pair.path: (pair.a.shape, pair.b.shape) for pair in each.pairs} for each in (source, start)]
    if shapes[0] != shapes[1] or not same_size(source.config, start.config):
        raise LoraGAError(f"{start.folder} has other layers, ranks or alphas than {source.folder}.")
    tensors, its_method = read_adapter(start), start.config.get("init_lora_weights")
    if offsets_the_base(method):
        is_plain = not any(tensors[pair.key("B")].any() for pair in start.pairs)
        if is_plain or (offsets_the_base(its_method) and its_method != method):
            raise LoraGAError(f"{start.folder} is not the start of a run of {method}, as {source.folder} is.")
    if filecmp.cmp(start.weights, source.weights, shallow=False):
        raise LoraGAError(
            f"{start.folder} holds the same adapter. `initial` is the save from before training."
        )
    return tensors


def _updates(
    source: Checkpoint, tensors: dict[str, Tensor], initial: dict[str, Tensor] | None
) -> list[_Update]:
    if source.config.get("target_parameters") and source.record is None:
        raise LoraGAError(
            f"{source.folder} uses target_parameters, and without loraga.json its experts cannot be told "
            "apart. Restore that file, or use loraga.merge."
        )
    updates = []
    for pair in source.pairs:
        fused = source.record.fused.get(pair.path, {}) if source.record else {}
        layout = Layout(experts=fused.get("experts", 1), groups=pair.a.shape[0] // pair.b.shape[1])
        scaling = source.scaling(pair, fused.get("parameter", pair.path), layout.experts)
        a, b = tensors[pair.a.key].float(), tensors[pair.b.key].float()
        if initial is not None and not _brings_its_weight(pair, source):
            a = layout.difference_form("A", a, initial[pair.key("A")].float())
            b = layout.difference_form("B", b, initial[pair.key("B")].float())
        elif b.shape[1] % (2 * layout.experts) == 0:
            # Format 1 and state dicts have the exact form. No other adapter gains by the change.
            halves_a, halves_b = layout.split_exact("A", a), layout.split_exact("B", b)
            if layout.is_frozen_half(halves_a[1], halves_b[1]):
                a, b = layout.difference_form("A", *halves_a), layout.difference_form("B", *halves_b)
        bias = source.others.get(f"{pair.path}.lora_B.bias")
        updates.append(
            _Update(pair, bias, layout, scaling, layout.unpack("A", a), layout.unpack("B", b) * scaling)
        )
    return updates


def _brings_its_weight(pair: Pair, source: Checkpoint) -> bool:
    """PEFT saves a targeted `lm_head` whole. The init's offset is then in that weight, and has to stay
    there, since tied embeddings were offset with it."""
    return f"{pair.path}.base_layer.weight" in source.others


def _resize(update: _Update, rank: int) -> tuple[float, float]:
    """Cut or pad to `rank`. Returns the update's squared norm after and before."""
    if rank % update.layout.groups:
        raise LoraGAError(
            f"{update.pair.path} has {update.layout.groups} groups; rank {rank} is no multiple."
        )
    rank //= update.layout.groups
    spectra = [svd_of_product(b, a.T) for a, b in zip(update.a, update.b, strict=True)]
    if rank < update.a.shape[1]:
        cut = [spectrum.leading(rank) for spectrum in spectra]
        update.a = torch.stack([(v * s.sqrt()).T for _, s, v in cut])
        update.b = torch.stack([u * s.sqrt() for u, s, _ in cut])
    missing = rank - update.a.shape[1]
    update.a = torch.nn.functional.pad(update.a, (0, 0, 0, missing))
    update.b = torch.nn.functional.pad(update.b, (0, missing))
    energy = torch.stack([spectrum.s for spectrum in spectra]).double().square()
    return float(energy[:, :rank].sum()), float(energy.sum())


def _warn_of_vllm(source: Checkpoint, config: dict[str, Any], rank: int) -> None:
    rejected = [field for field in ("use_dora", "lora_bias", "trainable_token_indices") if config.get(field)]
    rejected += ["modules_to_save"] * bool(set(config.get("modules_to_save") or []) - VLLM_HEADS)
    whole = {
        key.replace(".base_layer", "").rpartition(".")[0] for key in source.others if key.endswith(".weight")
    }
    whole = {module for module in whole if module.rpartition(".")[2] not in VLLM_HEADS}
    rejected += [f"the whole weights of {listed(sorted(whole), 2)}"] * bool(whole)
    rejected += ["bias"] * (config.get("bias", "none") != "none")
    if rejected:
        warn(f"vLLM rejects adapters with {listed(rejected)}. To serve this one there, use loraga.merge.")
    if rank > VLLM_DEFAULT_RANK:
        allowed = next((limit for limit in VLLM_RANKS if limit >= rank), None)
        advice = f"start it with --max-lora-rank {allowed}, or " if allowed else ""
        warn(f"By default vLLM rejects ranks above {VLLM_DEFAULT_RANK}: {advice}export with a lower rank.")
