"""What a run may have changed in its base model's config, which a merged model needs too.

It is a list of settings, and not a difference of whole configs: those also differ by how the model was loaded
for training, and by the version of transformers that wrote them.
"""

from numbers import Integral, Real
from typing import Any

from loraga.errors import warn

Json = dict[str, Any]


def of_live_model(config: Any, is_task_model: bool) -> Json:
    """From a transformers config. Users' labels may be numpy's, which JSON does not take."""
    text = config.get_text_config()
    found = _rope(vars(text))
    if is_task_model:
        found["id2label"] = {str(number): str(name) for number, name in config.id2label.items()}
        found["problem_type"] = getattr(config, "problem_type", None)
        # A decoder classifies a row by its last token that is not padding.
        if isinstance(pad := getattr(text, "pad_token_id", None), Integral):
            found["pad_token_id"] = int(pad)
    return found


def carry_over(run: Json, merged: Json) -> None:
    """Changes `merged`, the base's config.json, whose number of labels is already its head's."""
    text = merged.get("text_config", merged)
    if len(run.get("id2label", ())) == len(merged.get("id2label", range(2))):
        merged["id2label"], merged["problem_type"] = run["id2label"], run["problem_type"]
        merged["label2id"] = {name: int(number) for number, name in run["id2label"].items()}
    if "pad_token_id" in run:
        text["pad_token_id"] = run["pad_token_id"]
    # Each version of transformers, and each server, reads these under other names.
    for name, base_value in ({"rope_factor": 1} | _rope(text)).items():
        if run.get(name, base_value) != base_value:
            warn(
                f"The run had a {name.replace('_', ' ')} of {run[name]:g}, and the base has {base_value:g}. "
                "The merged model's config.json has the base's RoPE settings: put the run's there."
            )


def _rope(config: Json) -> Json:
    settings = config | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    found = {"rope_theta": settings.get("rope_theta"), "rope_factor": settings.get("factor")}
    return {name: float(value) for name, value in found.items() if isinstance(value, Real)}
