"""`resume`: from a saved adapter back to a model that trains on at rank r."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor, nn

from loraga.adapter import install, start
from loraga.adapter.config import with_sizes
from loraga.adapter.split import state
from loraga.adapter.split.containers import split_of
from loraga.adapter.split.guards import adapter_parameters, loading_from
from loraga.adapter.split.offset import move_into_weights
from loraga.adapter.split.selfcheck import check_a_layer_computes_right
from loraga.checkpoint import diffusers_files
from loraga.checkpoint.extras import read_adapter
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import KEY_PREFIX, PIPELINE_MODULES, Checkpoint, Pair, check_same_size, only_one
from loraga.checkpoint.sizes import resized, same_size
from loraga.checkpoint.tensorfile import read_entries
from loraga.compat.peft_private import lora_config_from
from loraga.distributed.sharding import editing, full_shape, gathered, shard_what_is_loaded
from loraga.distributed.team import Team
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.halves import SIDES, Layout
from loraga.model import norms, refusals
from loraga.model.hosts import is_from
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import Subject, has_adapter, open_subject, strip_wrappers
from loraga.planning import preflight
from loraga.recipes import RECIPES
from loraga.settings import Settings


def resume(
    base_model: nn.Module, path: str | Path, *, offset: str | None = None, adapter_name: str | None = None
) -> Any:
    """Continue a run of any recipe. No data is needed.

    Args:
        base_model: the original base model, in any dtype or quantised. It may already have a fresh adapter
            with the run's config, which is how a model is sharded before it is resumed.
        path: a checkpoint folder, a Trainer output folder (its newest complete checkpoint) or a Hub id.
        offset: by default the run's own mode, or "adapter" where this base model cannot take that.
        adapter_name: the adapter to read from a folder that holds several, and its name on the model.
    """
    checkpoint = _meant_for(strip_wrappers(base_model), Checkpoint.find_each(path, adapter_name, latest=True))
    recipe = checkpoint.record.recipe if checkpoint.record else _recipe_by_tensors(checkpoint)
    Settings(recipe=recipe, offset=offset or "adapter")
    in_diffusers_file = checkpoint.weights.name == diffusers_files.WEIGHTS_FILE
    with restored_on_error(strip_wrappers(base_model)) as undo:
        if has_adapter(base_model):
            subject = open_subject(base_model, None, adapter_name)
        else:
            # diffusers' own files have a scaling of 1, and a PeftModel's need not.
            was_wrapped = is_from(strip_wrappers(base_model), "diffusers") and not in_diffusers_file
            config, name = _trained_config(checkpoint, recipe), adapter_name or checkpoint.adapter
            subject = open_subject(base_model, config, name, wrap=was_wrapped)
        preflight.check_fresh(subject)
        settings = Settings(recipe=recipe, offset=offset or _recorded_offset(checkpoint, subject))
        preflight.check_offset(subject, settings)
        record = preflight.new_record(subject, settings, Team())
        install.attach(subject, record, undo)
        was_folded = in_diffusers_file and subject.host.needs_unit_scaling
        if was_folded and not same_size(checkpoint.config, vars(subject.config)):
            _check_scaling_is_one(checkpoint)
        check_same_size(checkpoint.config, vars(subject.config), checkpoint.folder)
        prefix = subject.host.key_prefix
        tensors = {
            prefix + key.removeprefix(KEY_PREFIX): each for key, each in read_adapter(checkpoint).items()
        }
        _check_tensors(subject, tensors, checkpoint.folder)
        if checkpoint.record is None:
            warn(f"{checkpoint.folder} has no loraga.json, so the base model's weights cannot be checked.")
            record.settings = {"offset": settings.offset}
        else:
            check_same_base(checkpoint.base_fingerprint, record.fingerprint, str(checkpoint.folder))
            subject.config.take_over(checkpoint.record, checkpoint.folder)
        _load(subject, tensors, checkpoint.folder, undo)
        if is_from(subject.runner, "sentence_transformers"):
            _load_later_modules(subject.runner, checkpoint.run_folder, undo)
        if settings.offset == "weights":
            for target in subject.targets:
                move_into_weights(target, undo)
        preflight.warn_of_unsaved_parameters(subject, norms.that_train(subject.runner))
    return subject.given


def _meant_for(model: nn.Module, found: list[Checkpoint]) -> Checkpoint:
    """A pipeline's file may hold the adapters of a UNet and of its text encoders."""
    if len(found) == 1:
        return found[0]
    layers = {path.removeprefix(KEY_PREFIX): layer for path, layer in model.named_modules()}

    def fits(pair: Pair) -> bool:
        width = pair.a.shape[1]
        return pair.path in layers and getattr(layers[pair.path], "in_features", width) == width

    fitting = [each for each in found if all(map(fits, each.pairs))]
    problem = "They all fit this model: save each by itself." if fitting else "None has this model's layers."
    return only_one(fitting or found, problem)


def _check_scaling_is_one(checkpoint: Checkpoint) -> None:
    if checkpoint.config["lora_alpha"] != checkpoint.config["r"]:
        raise LoraGAError(
            f"{checkpoint.folder} has an alpha other than its rank, so it is a plain LoRA, or its metadata "
            "is not the initialised model's peft_config. Load a plain LoRA with diffusers."
        )


def _load(subject: Subject, tensors: dict[str, Tensor], folder: Path, undo: ExitStack) -> None:
    model = subject.host.model
    saved_base = [p for name, p in model.named_parameters(remove_duplicate=False) if name in tensors]
    written = list(dict.fromkeys(adapter_parameters(model) + saved_base))
    for parameter in written:
        start.remember(parameter, undo)
    statuses = [split_of(target).status for target in subject.targets if subject.config.record.split]
    for status in statuses:
        undo.callback(setattr, status, "pending", True)
    sharding = model.register_load_state_dict_pre_hook(shard_what_is_loaded)
    with sharding, editing(written), loading_from(folder, subject.targets):
        set_peft_model_state_dict(model, tensors, subject.adapter)
    for waiting in (subject.config, *statuses):
        waiting.pending = False
    if statuses:
        check_a_layer_computes_right(subject.targets)


def _load_later_modules(pipeline: nn.Module, folder: Path, undo: ExitStack) -> None:
    """Such as a `Dense` after the pooling, which trains whole and is saved in a folder of its own."""
    for path in sorted(folder.glob(f"{PIPELINE_MODULES}.safetensors")):
        module = dict(pipeline.named_children()).get(path.parent.name.partition("_")[0], nn.Module())
        saved = {key: entry.shape for key, entry in read_entries(path).items()}
        if saved != {key: tensor.shape for key, tensor in module.state_dict().items()}:
            raise LoraGAError(
                f"The run trained {path.parent.name}, and this model has no such module there. Build it "
                "with the modules that the run had."
            )
        for parameter in module.parameters():
            start.remember(parameter, undo)
        module.load_state_dict(load_file(path))


def _recipe_by_tensors(checkpoint: Checkpoint) -> str:
    """diffusers' `save_lora_weights` never sees the model, so it cannot write loraga.json. Its file is a
    plain LoRA unless it has a frozen half. Elsewhere a plain LoRA is somebody else's, and is refused."""
    if checkpoint.weights.name != diffusers_files.WEIGHTS_FILE:
        return "lora-ga"
    tensors = read_adapter(checkpoint)
    for pair in checkpoint.pairs:
        layout = Layout(groups=pair.a.shape[0] // pair.b.shape[1])
        if pair.b.shape[1] % 2 or not layout.halves_of({side: tensors[pair.key(side)] for side in SIDES}, {}):
            return "whitened"
    return "lora-ga"


def _trained_config(checkpoint: Checkpoint, recipe: str) -> LoraConfig:
    if checkpoint.record is not None:
        sizes = checkpoint.record.trained
    elif not RECIPES[recipe].has_offset:
        sizes = resized(checkpoint.config, 1)
    elif any(
        r % 2 for r in (checkpoint.config["r"], *(checkpoint.config.get("rank_pattern") or {}).values())
    ):
        raise LoraGAError(
            f"{checkpoint.folder} is not a LoRA-GA run: its rank is odd. Load a plain LoRA with "
            "PeftModel.from_pretrained."
        )
    else:
        sizes = resized(checkpoint.config, 0.5)
    config = with_sizes(lora_config_from(checkpoint.config), sizes)
    config.inference_mode = False
    config.base_model_name_or_path = None  # the weights are checked instead; the name may have moved
    return config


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
    for target in subject.targets if subject.config.record.split else []:
        stem = f"{subject.host.key_prefix}{target.path}."
        keys = {side: stem + target.container_name(side) for side in SIDES}
        saved = {side: tensors.get(key, tensors.get(f"{key}.weight")) for side, key in keys.items()}
        state.checked_halves(target, saved)
    model = subject.host.model
    with gathered(adapter_parameters(model)):
        needed = get_peft_model_state_dict(model, adapter_name=subject.adapter, save_embedding_layers=False)
        shapes = {key: tuple(tensor.shape) for key, tensor in needed.items()}
    if missing := [key for key in shapes if key not in tensors]:
        raise LoraGAError(f"{folder} lacks {listed(missing, 3)}. Use the LoraConfig that the run used.")
    # PEFT also saves the base embeddings, if they are targeted or were resized, with all that wraps them.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        for key in (name, f"{name}.".replace(f".{subject.adapter}.", ".")[:-1]):
            shapes.setdefault(key, full_shape(parameter))
    for key, tensor in tensors.items():
        if shapes.get(key) != tuple(tensor.shape):
            raise LoraGAError(
                f"{folder} does not fit this model: {key} has shape {tuple(tensor.shape)} there and "
                f"{shapes.get(key, 'no place')} here. Build the base model as the run did, with the same "
                "head and vocabulary."
            )
    if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise LoraGAError(f"{folder} is not finite in {listed(broken, 3)}. Resume an earlier checkpoint.")
