"""What the user set in a transformers model's configs, for a merged model to have too.

A live config differs from its file in many ways, so it is compared with the same file loaded anew.
"""

import json
import re
from contextlib import suppress
from typing import Any

from loraga.errors import warn

Json = dict[str, Any]
# As patterns of whole names. The last are those that `modelconfig` and the merge settle themselves.
_OF_LOADING = (
    "_.*|.*dtype|.*_plan|unsloth_.*|(quantization|distributed|compile)_config|architectures|auto_map"
    "|transformers_version|return_dict|output_(attentions|hidden_states|router_logits)"
)
_OF_TRAINING = "use_cache|.*dropout.*|.*drop|.*checkpointing.*|mask_(time|feature)_(prob|length|min_masks)"
_SETTLED = "vocab_size|id2label|label2id|problem_type"
_LEFT_OUT = re.compile(f"{_OF_LOADING}|{_OF_TRAINING}|{_SETTLED}")


def loaded_anew(config: Any) -> Any:
    """None for a model that was built from a config, or whose files are not on this machine."""
    return _from_files(type(config), config) if getattr(config, "name_or_path", None) else None


def usual_settings(config: Any, generation: Any) -> Json | None:
    """Read at the init, since by a save the files may be gone, or the working folder another."""
    if (loaded := loaded_anew(config)) is None:
        return None
    if generation is not None:
        generation = _from_files(type(generation), config) or type(generation).from_model_config(loaded)
    return {"config": loaded.to_dict(), "generation": _generation_settings(generation)}


def of_live_model(config: Any, generation: Any, usual: Json) -> Json:
    ours = _generation_settings(generation)
    found = {
        "overrides": _difference(config.to_dict(), usual["config"]),
        "generation": ours if ours != usual["generation"] else {},
    }
    return {name: _as_json(part) for name, part in found.items() if part}


def applied(overrides: Json, config: Json) -> Json:
    changed = dict(config)
    for name, value in overrides.items():
        if not isinstance(value, dict):
            changed[name] = value
        elif name in config:
            changed[name] = applied(value, config[name]) if isinstance(config[name], dict) else value
        else:
            warn(f"The run set {name} to {value}, and the merged config.json lacks that. Put it there.")
    return changed


def warn_if_not_set(overrides: Json, config: Any) -> None:
    """For a resumed run. Token ids are left out, since Trainer sets them from the tokenizer as it starts."""
    needed = {name: value for name, value in overrides.items() if not name.endswith("_token_id")}
    live = _as_json({name: value for name, value in config.to_dict().items() if name in needed})
    if lacking := _difference(needed, live):
        warn(f"The run's model had {lacking} in its config, and this one has not. Load it as the run did.")


def _from_files(cls: Any, config: Any) -> Any:
    revision = getattr(config, "_commit_hash", None)
    with suppress(Exception):  # the class may be a model's own code, and a run must not fail for its sake
        return cls.from_pretrained(config.name_or_path, local_files_only=True, revision=revision)
    return None


def _difference(live: Json, loaded: Json) -> Json:
    found = {}
    for name, value in live.items():
        if _LEFT_OUT.fullmatch(str(name)) or value == loaded.get(name) or _cannot_load(name, live):
            continue
        if not isinstance(value, dict):
            found[name] = value
        elif inside := _difference(value, loaded[name] if isinstance(loaded.get(name), dict) else {}):
            found[name] = inside
    return found


def _cannot_load(name: str, live: Json) -> bool:
    """An untied head would start random, and a padding token that was only added to the tokenizer fails."""
    if name == "pad_token_id":
        return (live[name] or 0) >= (live.get("vocab_size") or float("inf"))
    return name == "tie_word_embeddings" and not live[name]


def _generation_settings(generation: Any) -> Json:
    settings = {} if generation is None else generation.to_diff_dict()
    return {name: value for name, value in settings.items() if not _LEFT_OUT.fullmatch(name)}


def _as_json(settings: Json) -> Json:
    def plain(value: Any) -> Any:
        """Users' numbers may be numpy's, and a watermark's settings are an object."""
        return value.tolist() if hasattr(value, "tolist") else value.to_dict()

    written = {}
    for name, value in settings.items():
        try:
            written[name] = json.loads(json.dumps(value, default=plain))
        except (TypeError, AttributeError):
            warn(f"The model's {name} cannot be written as JSON, so a merged model will not have it.")
    return written
