"""Which of a model's tensors transformers would load each stored one into."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

_EXPERT_FUSIONS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])

Place = tuple[str, str, int | None, int]  # the stored key, the model's, the expert, and the part of a fusion


def places_of(model: Any, tensors: dict[str, Any], stored_keys: Iterable[str]) -> Iterator[Place]:
    """`tensors` is the model's state dict. Keys that loading reshapes in other ways are left out."""
    convert = _by_converters if find_spec("transformers.core_model_loading") else _by_renaming
    return convert(model, tensors, stored_keys)


def _by_converters(model: Any, tensors: dict[str, Any], stored_keys: Iterable[str]) -> Iterator[Place]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for stored in stored_keys:
        key, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, tensors)
        if pattern is None or key not in tensors:
            yield stored, key if key in tensors else stored, None, 0
        elif [type(step).__name__ for step in by_pattern[pattern].operations] in _EXPERT_FUSIONS:
            expert = int(re.findall(r"\.(\d+)\.", stored)[-1])
            yield stored, key, expert, by_pattern[pattern].source_patterns.index(pattern)


def _by_renaming(model: Any, tensors: dict[str, Any], stored_keys: Iterable[str]) -> Iterator[Place]:
    """transformers 4 only renames."""
    mapping, prefix = getattr(model, "_checkpoint_conversion_mapping", {}), f"{model.base_model_prefix}."
    for stored in stored_keys:
        key = next(
            (re.sub(old, new, stored) for old, new in mapping.items() if re.search(old, stored)), stored
        )
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        spellings = key, prefix + key, key.removeprefix(prefix)
        yield stored, next((each for each in spellings if each in tensors), stored), None, 0
