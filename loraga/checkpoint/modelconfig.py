"""The settings of a run's model that a merge must fit to the tensors, or cannot simply copy.

`overrides` has the others.
"""

import copy
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from loraga.checkpoint import overrides
from loraga.checkpoint.tensorfile import Entry
from loraga.errors import LoraGAError, warn

Json = dict[str, Any]


def of_live_model(config: Any, has_labels: bool) -> Json:
    """From a transformers config. Users' numbers and labels may be numpy's, which JSON does not take."""
    text = text_section(vars(config))
    text = text if isinstance(text, dict) else vars(text)
    # A decoder classifies a row by its last token that is not padding.
    names = ["vocab_size", "pad_token_id"] if has_labels else ["vocab_size"]
    found = {name: int(value) for name in names if isinstance(value := text.get(name), Integral)}
    task = {}
    if has_labels:
        labels = {str(number): str(name) for number, name in (config.id2label or {}).items()}
        task = {"id2label": labels, "problem_type": config.problem_type}
    return found | _rope(text) | task


def as_the_run_had_it(run: Json, base: Json) -> Json:
    """A copy of the base's config.json, but for the sizes that the saved tensors tell."""
    config = copy.deepcopy(overrides.applied(run.get("overrides", {}), base))
    if run.get("overrides", {}).get("tie_word_embeddings"):
        warn("The run set tie_word_embeddings, but the merged model keeps the base's own head, untied.")
        config["tie_word_embeddings"] = False
    overrides.warn_of_those_taken(config, base)
    if "vocab_size" in run and text_section(config).get("vocab_size", 0) is None:  # left to a CTC head
        text_section(config)["vocab_size"] = run["vocab_size"]
    if "num_hidden_layers" in text_section(run.get("overrides", {})):
        _drop_the_types_of_dropped_layers(text_section(config))
    return config


def _drop_the_types_of_dropped_layers(config: Json) -> None:
    """transformers lets a user lower the depth alone, but refuses a file whose lists are longer than it."""
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(config.get(name), list):
            config[name] = config[name][: config["num_hidden_layers"]]


def check_vocabulary(run: Json, base: Json, saved: Iterable[Entry]) -> None:
    """PEFT does not notice that a multimodal model's embeddings were resized, and leaves them out."""
    ours, theirs = run.get("vocab_size"), text_section(base).get("vocab_size")
    heights = (entry.shape[0] for entry in saved if len(entry.shape) == 2 and ".lora_" not in entry.key)
    if ours and theirs and ours != theirs and ours not in heights:
        raise LoraGAError(
            f"The run had {ours} tokens and the base has {theirs}, and the adapter holds no embeddings. Save "
            "the run with save_embedding_layers=True, or use it with the model as the run had it."
        )


def carry_over(run: Json, merged: Json) -> None:
    """Changes `merged`, the base's config.json, whose number of labels is already its head's."""
    if len(labels := run.get("id2label", {})) == len(merged.get("id2label") or range(2)):
        set_labels(merged, labels)
        merged["problem_type"] = run.get("problem_type")
    if "pad_token_id" in run:
        text_section(merged)["pad_token_id"] = run["pad_token_id"]
    # Each version of transformers, and each server, reads these under other names.
    for name, base_value in _rope(text_section(merged)).items():
        if run.get(name, base_value) != base_value:
            warn(
                f"The run had a {name.replace('_', ' ')} of {run[name]:g}, and the base has {base_value:g}. "
                "The merged model's config.json has the base's RoPE settings: put the run's there."
            )


def set_labels(config: Json, labels: dict[str, str]) -> None:
    config["id2label"], config["label2id"] = labels, {name: int(number) for number, name in labels.items()}


def set_timm_classes(config: Json, count: int) -> None:
    """timm keeps a checkpoint's head only if all of these numbers are the head's."""
    if "num_classes" in (config.get("model_args") or {}):
        config["model_args"]["num_classes"] = count
    for section in (config, config["pretrained_cfg"]):
        section["num_classes"] = count
        for name in ("label_names", "label_descriptions"):
            if len(section.get(name) or ()) != count:
                section.pop(name, None)


def text_section(config: Json) -> Json:
    decoder = None if "vocab_size" in config else config.get("decoder")  # as TrOCR has
    return config.get("text_config") or decoder or config


def _rope(config: Json) -> Json:
    """The largest over the kinds of layer. What a file leaves to transformers' defaults is left out."""
    stated = [config[key] or {} for key in ("rope_parameters", "rope_scaling") if key in config]
    sections = [*stated, *(part for each in stated for part in each.values() if isinstance(part, dict))]
    found = {
        "rope_theta": [each.get("rope_theta") for each in (config, *sections)],
        "rope_factor": [each.get("factor") or 1 for each in sections],
    }
    numbers = {name: [float(v) for v in values if isinstance(v, Real)] for name, values in found.items()}
    return {name: max(values) for name, values in numbers.items() if values}
