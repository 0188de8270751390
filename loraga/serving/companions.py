"""The files around the weights: tokenizer, processor, chat template, generation config and pooling.

Whatever the run saved wins over the base's.
"""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from loraga.checkpoint.folder import GENERATION_FILES, PIPELINE_MODULES, RUN_FILES, TEMPLATE_FILES
from loraga.checkpoint.record import CONFIG_FILE, RECORD_FILE, read_json
from loraga.serving.modelfiles import COMPANION_FILES

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"


def copy_from_run(run: Path, out: Path) -> None:
    for path in _files(run, RUN_FILES if _is_pipeline(run) else GENERATION_FILES):
        _copy(path, run, out)


def copy_from_base_and_run(base: Path, run: Path, out: Path) -> None:
    # transformers lets one of these files override another, so a base's must not outlive the run's own.
    superseded: tuple[str, ...] = ()
    settings = _read(run / TOKENIZER_CONFIG)
    if settings:
        superseded += ("special_tokens_map.json",)
    if _files(run, ("vocab.*", "*.model")):  # a slow tokenizer's, which the base's fast one would hide
        superseded += ("tokenizer.json",)
    if "chat_template" in settings or _files(run, TEMPLATE_FILES):
        superseded += TEMPLATE_FILES
    if "image_processor" in _read(run / "processor_config.json"):
        superseded += ("preprocessor_config.json",)
    if _is_pipeline(run):
        superseded += (PIPELINE_MODULES,)
    stale = (*superseded, CONFIG_FILE, RECORD_FILE, "*.index*.json")
    for path in set(_files(base, COMPANION_FILES)) - set(_files(base, stale)):
        _copy(path, base, out)
    copy_from_run(run, out)


def _is_pipeline(folder: Path) -> bool:
    return (folder / "modules.json").exists()


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *folder.glob(PIPELINE_MODULES)]
    names = {path: path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    return [path for path, name in names.items() if any(fnmatch(name, pattern) for pattern in patterns)]


def _copy(path: Path, folder: Path, out: Path) -> None:
    place = out / path.relative_to(folder)
    place.parent.mkdir(exist_ok=True)
    shutil.copyfile(path, place)


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def stop_at_the_run_s_end_token(run: Path, merged: Path) -> None:
    """Chat fine-tunes often change the end token, and the base's configs would run past it."""
    settings, tokenizer = _read(run / TOKENIZER_CONFIG), _read(run / "tokenizer.json")
    end = settings.get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    vocabulary = tokenizer.get("model", {}).get("vocab")
    ids = vocabulary if isinstance(vocabulary, dict) else {}
    ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    ids |= {token["content"]: int(i) for i, token in settings.get("added_tokens_decoder", {}).items()}
    if end not in ids:
        return
    # Without a generation config, transformers makes one from the model's.
    path = merged / GENERATION_CONFIG if (merged / GENERATION_CONFIG).exists() else merged / "config.json"
    config = _read(path)
    known = config.get("eos_token_id")
    known = known if isinstance(known, list) else [] if known is None else [known]
    if config and ids[end] not in known:
        path.write_text(json.dumps(config | {"eos_token_id": [ids[end], *known]}, indent=2), encoding="utf-8")
