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
    "_.*|.*dtype|.*_plan|unsloth_.*|(quantization|distributed)_config|architectures|auto_map"
    "|transformers_version|return_dict|output_(attentions|hidden_states|router_logits)"
)
_OF_TRAINING = "use_cache|.*dropout.*|.*drop|.*checkpointing.*|mask_(time|feature)_(prob|length|min_masks)"
_SETTLED = "vocab_size|id2label|label2id|problem_type|tie_word_embeddings|(pad|bos|eos)_token_id|rope_.*"
_LEFT_OUT = re.compile(f"{_OF_LOADING}|{_OF_TRAINING}|{_SETTLED}")
_OF_NO_EFFECT = ("use_cache", "transformers_version", "_from_model_config", "compile_config")


def of_live_model(config: Any, generation: Any) -> Json:
    """Nothing for a model whose files are not on this machine. A save must not fail for their sake."""
    found: Json = {}
    with suppress(Exception):
        where = {"local_files_only": True, "revision": getattr(config, "_commit_hash", None)}
        loaded = type(config).from_pretrained(config.name_or_path, **where)
        found["overrides"] = _as_json(_difference(config.to_dict(), loaded.to_dict()))
        if generation is not None:
            try:
                usual = type(generation).from_pretrained(config.name_or_path, **where)
            except OSError:
                usual = type(generation).from_model_config(loaded)
            ours = _settings(generation)
            found["generation"] = ours if ours != _settings(usual) else None
    return {name: part for name, part in found.items() if part}


def applied(overrides: Json, config: Json) -> Json:
    changed = dict(config)
    for name, value in overrides.items():
        if not isinstance(value, dict):
            changed[name] = value
        elif isinstance(config.get(name), dict):
            changed[name] = applied(value, config[name])
        else:
            warn(f"The run set {name} to {value}. The base's config.json has no such section to put that in.")
    return changed


def _difference(live: Json, loaded: Json) -> Json:
    found = {}
    for name, value in live.items():
        if _LEFT_OUT.fullmatch(str(name)) or value == loaded.get(name):
            continue
        if not (isinstance(value, dict) and isinstance(loaded.get(name), dict)):
            found[name] = value
        elif inside := _difference(value, loaded[name]):
            found[name] = inside
    return found


def _settings(generation: Any) -> Json:
    return _as_json({name: v for name, v in generation.to_diff_dict().items() if name not in _OF_NO_EFFECT})


def _as_json(settings: Json) -> Json:
    """Users' numbers may be numpy's."""
    return json.loads(json.dumps(settings, default=lambda value: getattr(value, "tolist", value.__str__)()))
