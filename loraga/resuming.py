"""`resume`: from a saved rank-2r adapter back to a model that trains at rank r."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn

from loraga.adapter import install
from loraga.adapter.config import resized_copy
from loraga.adapter.split import state
from loraga.adapter.split.guards import adapter_parameters
from loraga.adapter.split.offset import move_into_weights
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import KEY_PREFIX, Checkpoint, check_same_size
from loraga.checkpoint.record import resized
from loraga.distributed.sharding import editing, full_shape, gathered
from loraga.distributed.team import Team
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.halves import SIDES
from loraga.model import refusals
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import Subject, find_peft_model, open_subject, strip_wrappers
from loraga.planning import preflight
from loraga.settings import Settings


def resume(
    base_model: nn.Module, path: str | Path, *, offset: str | None = None, adapter_name: str | None = None
) -> PeftModel:
    """Continue a run: A, B and the offset are restored, and no data is needed.

    Args:
        base_model: the original base model, in any dtype or quantised. It may already have a fresh adapter
            with the run's config, which is how a model is sharded before it is resumed.
        path: a checkpoint folder, a Trainer output folder (its newest complete checkpoint) or a Hub id.
        offset: by default the run's own mode, or "adapter" where this base model cannot take that.
        adapter_name: the adapter to read from a folder that holds several, and its name on the model.
    """
    checkpoint = Checkpoint.find(path, adapter_name, latest=True)
    if offset is not None:
        Settings(offset=offset)
    with restored_on_error(strip_wrappers(base_model)):
        if find_peft_model(base_model) is None:
            subject = open_subject(
                base_model, _trained_config(checkpoint), adapter_name or checkpoint.adapter
            )
        else:
            subject = open_subject(base_model, None, adapter_name)
        preflight.check_fresh(subject)
        settings = Settings(offset=offset or _recorded_offset(checkpoint, subject))
        preflight.check_offset(subject, settings)
        record = preflight.new_record(subject, settings, Team())
        install.attach(subject, record)
        check_same_size(checkpoint.config, vars(subject.config), checkpoint.folder)
        tensors = load_file(checkpoint.weights)
        _check_tensors(subject, tensors, checkpoint.folder)
        if checkpoint.record is None:
            warn(f"{checkpoint.folder} has no loraga.json, so the base model's weights cannot be checked.")
            record.settings = {"offset": settings.offset}
        else:
            check_same_base(checkpoint.record.fingerprint, record.fingerprint, str(checkpoint.folder))
            subject.config.record = checkpoint.record.continued(settings.offset)

        saved_base = [p for name, p in subject.peft_model.named_parameters() if name in tensors]
        with editing(list(dict.fromkeys(adapter_parameters(subject.peft_model) + saved_base))):
            set_peft_model_state_dict(subject.peft_model, tensors, subject.adapter)
        if settings.offset == "weights":
            for target in subject.targets:
                move_into_weights(target)
    return subject.given


def _trained_config(checkpoint: Checkpoint) -> LoraConfig:
    if not _has_even_ranks(checkpoint.config):
        raise LoraGAError(
            f"{checkpoint.folder} is not a LoRA-GA run: its rank is odd. Load a plain LoRA with "
            "PeftModel.from_pretrained."
        )
    config = resized_copy(LoraConfig.from_pretrained(str(checkpoint.folder)), 0.5)
    config.inference_mode = False
    config.base_model_name_or_path = None  # the weights are checked instead; the name may have moved
    return config


def _has_even_ranks(config: dict[str, Any]) -> bool:
    sizes = resized(config, 1)
    return all(rank % 2 == 0 for rank in (sizes["r"], *sizes["rank_pattern"].values()))


def _recorded_offset(checkpoint: Checkpoint, subject: Subject) -> str:
    if checkpoint.record is None or checkpoint.record.settings.get("offset") != "weights":
        return "adapter"
    try:
        refusals.check_weights_mode(subject.base_model, subject.targets)
    except LoraGAError:
        return "adapter"
    return "weights"


def _check_tensors(subject: Subject, tensors: dict[str, Tensor], folder: Path) -> None:
    """Everything that loading could trip over, before it writes anything."""
    for target in subject.targets:
        stem = f"{KEY_PREFIX}{target.path}."
        keys = {side: stem + target.container_name(side) for side in SIDES}
        saved = {side: tensors.get(key, tensors.get(f"{key}.weight")) for side, key in keys.items()}
        state.checked_halves(target, saved)
    model = subject.peft_model
    with gathered(adapter_parameters(model)):
        needed = get_peft_model_state_dict(model, adapter_name=subject.adapter, save_embedding_layers=False)
        shapes = {key: tuple(tensor.shape) for key, tensor in needed.items()}
    if missing := [key for key in shapes if key not in tensors]:
        raise LoraGAError(f"{folder} lacks {listed(missing, 3)}. Use the LoraConfig that the run used.")
    # PEFT also saves the base embeddings, if they are targeted or were resized.
    shapes = {name: full_shape(p) for name, p in model.named_parameters(remove_duplicate=False)} | shapes
    for key, tensor in tensors.items():
        if shapes.get(key) != tuple(tensor.shape):
            raise LoraGAError(
                f"{folder} does not fit this model: {key} has shape {tuple(tensor.shape)} there and "
                f"{shapes.get(key, 'no place')} here. Build the base model as the run did, with the same "
                "head and vocabulary."
            )
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise LoraGAError(f"{folder} is not finite in {listed(broken, 3)}. Resume an earlier checkpoint.")
