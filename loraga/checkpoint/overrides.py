"""What the user set in a transformers model's configs, for a merged model to have too.

A live config differs from its file in many ways, so it is compared with the same file loaded anew.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

from loraga.errors import warn

Json = dict[str, Any]
Skip = Callable[[str, Any, Any], bool]  # of a setting's name, its live value and its file's
# As patterns of whole names. The last are those that `modelconfig` and the merge settle themselves.
_OF_LOADING = (
    "_.*|.*dtype|.*_plan|unsloth_.*|(quantization|distributed|compile)_config|architectures|auto_map"
    "|transformers_version|return_dict(_in_generate)?|output_(attentions|hidden_states|(router_)?logits|scores)"
    "|cache_implementation"
)
_OF_TRAINING = "use_cache|.*dropout.*|.*drop|.*checkpointing.*|mask_(time|feature)_(prob|length|min_masks)"
_SETTLED = "vocab_size|id2label|label2id|problem_type"
_LEFT_OUT = re.compile(f"{_OF_LOADING}|{_OF_TRAINING}|{_SETTLED}")


def is_token_id(name: str, *_: Any) -> bool:
    """It serves as a `Skip` too."""
    return name.endswith("_token_id")


def loaded_anew(config: Any) -> Any:
    """None for a model that was built from a config, or whose files are in a subfolder or not here."""
    if not getattr(config, "name_or_path", None):
        return None
    stored = _from_files(config.get_config_dict, config)  # without a file, `from_pretrained` gives defaults
    return _from_files(config.from_pretrained, config) if stored and stored[0] else None


def may_have_other_layers(config: Any, loaded: Any) -> bool:
    """Than the checkpoint that the model was loaded from. `loaded` is from `loaded_anew`."""
    if loaded is None:
        return True

    def sizes(each: Any) -> list[Any]:
        names = ("vocab_size", "num_labels", "tie_word_embeddings")
        return [getattr(part, name, None) for part in (each, each.get_text_config()) for name in names]

    changed = _difference(config.to_dict(), loaded.to_dict(), is_token_id)
    return bool(changed) or sizes(config) != sizes(loaded)


def usual_settings(config: Any, generation: Any) -> Json | None:
    """Read at the init, since by a save the files may be gone, or the working folder another."""
    if (loaded := loaded_anew(config)) is None:
        return None
    if generation is not None:
        generation = _from_files(generation.from_pretrained, config) or generation.from_model_config(loaded)
    return {"config": loaded.to_dict(), "generation": _generation_settings(generation)}


def of_live_model(config: Any, generation: Any, usual: Json, unused: Skip) -> Json:
    ours = _generation_settings(generation)
    found = {
        "overrides": _difference(config.to_dict(), usual["config"], unused),
        "generation": ours if ours != usual["generation"] else {},
    }
    return {name: _as_json(part) for name, part in found.items() if part}


def applied(overrides: Json, config: Json) -> Json:
    """RoPE's are left to the user: they are often set on a model that is already built, to no effect."""
    changed = dict(config)
    for name, value in overrides.items():
        if name.startswith("rope_") or (isinstance(value, dict) and name not in config):
            warn(
                f"The run set {name} to {value}, and the merged config.json lacks that. Put it there if the "
                "run's model was loaded with it."
            )
        elif isinstance(value, dict) and isinstance(config[name], dict):
            changed[name] = applied(value, config[name])
        else:
            changed[name] = value
    return changed


def warn_of_those_taken(merged: Json, base: Json) -> None:
    """A config does not tell whether a setting came before the model was built."""
    if taken := _difference(merged, base, is_token_id):
        warn(
            f"The merged config.json has the run's {taken}. The run may not have used one that was set after "
            "its model was loaded: put the base's value back for that."
        )


def warn_if_not_set(overrides: Json, config: Any) -> None:
    """For a resumed run. Token ids are left out, since Trainer sets them from the tokenizer as it starts."""
    needed = {name: value for name, value in overrides.items() if not is_token_id(name)}
    live = _as_json({name: value for name, value in config.to_dict().items() if name in needed})
    if lacking := _difference(needed, live):
        warn(f"The run's model had {lacking} in its config, and this one has not. Load it as the run did.")


def _from_files(load: Callable[..., Any], config: Any) -> Any:
    revision = getattr(config, "_commit_hash", None)
    with suppress(Exception):  # the class may be a model's own code, and a run must not fail for its sake
        return load(config.name_or_path, local_files_only=True, revision=revision)
    return None


def _difference(live: Json, loaded: Json, skip: Skip = lambda *_: False) -> Json:
    found = {}
    for name, held in live.items():
        value, was = held.tolist() if hasattr(held, "tolist") else held, loaded.get(name)
        if (
            _LEFT_OUT.fullmatch(str(name))
            or value == was
            or _cannot_load(name, live)
            or skip(str(name), value, was)
        ):
            continue
        if not isinstance(value, dict):
            found[name] = value
        elif inside := _difference(value, was if isinstance(was, dict) else {}, skip):
            found[name] = inside
    return found


def _cannot_load(name: str, live: Json) -> bool:
    """An untied head would start random, and a padding token that was only added to the tokenizer fails."""
    if name == "pad_token_id":
        pad = live[name] or 0
        return not isinstance(pad, Integral) or int(pad) >= (live.get("vocab_size") or float("inf"))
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
