"""The config of `loraga init`: its keys, and their checks. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from loraga.checkpoint.locations import check_vacant
from loraga.data.spec import Data
from loraga.errors import LoraGAError, suggest
from loraga.jobs.yamlfile import parse_yaml, read_yaml
from loraga.settings import Settings

CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "quantization": ("none", "nf4", "fp4", "int8"),
}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


@dataclass(frozen=True)
class Job:
    model: str
    data: Data
    output: str
    lora: dict = field(default_factory=dict)
    init: dict = field(default_factory=dict)
    dtype: str = "auto"
    quantization: str = "none"
    device: str = "auto"
    batch_size: int = 2
    max_length: int = 512
    gradient_checkpointing: bool = False
    trust_remote_code: bool = False
    source: str = ""  # the config file, for messages; not a key

    @property
    def settings(self) -> Settings:
        return Settings(**self.init)


def read_job(path: Path, overrides: Iterable[str] = ()) -> Job:
    values = read_yaml(path)
    try:
        _check_is_mapping(values, "the config")
        for override in overrides:
            _override(values, override)
        values = _checked(Job, values, "")
        data = Data(**_checked(Data, values["data"], "data."))
        values["data"] = replace(data, path=_located(data.path, path.parent))
        values["init"] = _checked(Settings, values.get("init", {}), "init.")
        job = Job(**values, source=str(path))
        _check_values(job)
    except LoraGAError as error:
        raise LoraGAError(f"{path}: {error}") from error
    return job


def check_keys(values: dict[str, Any], valid: list[str], prefix: str) -> None:
    for key in values:
        if key not in valid:
            raise LoraGAError(f"unknown key {prefix + key!r}: {suggest(key, valid)}")


def typed(value: Any, kind: type, key: str) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        hint = " Put it in quotes." if kind is str else ""
        raise LoraGAError(f"{key} must be {_KINDS[kind]}, not {value!r:.60}.{hint}")
    return value


def _checked(cls: type, values: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The arguments for a dataclass. A key with no value counts as left out."""
    known = {each.name: each for each in fields(cls) if each.name != "source"}
    check_keys(values, list(known), prefix)
    checked = {}
    for name, each in known.items():
        kind: Any = (*get_args(each.type), each.type)[0]
        if (value := values.get(name)) is None:
            if each.default is MISSING and each.default_factory is MISSING:
                raise LoraGAError(f"the key {prefix + name!r} is missing.")
        elif kind in _KINDS:
            checked[name] = typed(value, kind, prefix + name)
        else:
            _check_is_mapping(value, prefix + name)
            checked[name] = value
    return checked


def _check_is_mapping(value: Any, what: str) -> None:
    if not isinstance(value, dict):
        raise LoraGAError(f"{what} must hold 'key: value' pairs, not {value!r:.60}.")


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise LoraGAError(f"the override {override!r} is not of the form KEY=VALUE.")
    section, dot, name = key.partition(".")
    if dot:
        values[section] = values.get(section) or {}
        _check_is_mapping(values[section], section)
        values, key = values[section], name
    # A path or a template is taken as typed, where YAML would see a number or a mapping.
    verbatim = text and key in ("model", "output", "path", "text", "prompt", "response", "messages")
    values[key] = text if verbatim else parse_yaml(text, f"the override of {key}")


def _located(name: str, beside: Path) -> str:
    """A data file may be named from the working folder or from the config's."""
    here, there = Path(name).expanduser(), beside / name
    if here.is_file() and there.is_file() and not here.samefile(there):
        raise LoraGAError(
            f"data.path could mean {here.absolute()} or {there.absolute()}. Give the full path."
        )
    return str(there if there.is_file() and not here.exists() else here if here.exists() else name)


def _check_values(job: Job) -> None:
    for key, valid in CHOICES.items():
        if getattr(job, key) not in valid:
            raise LoraGAError(f"unknown {key} {getattr(job, key)!r}: {suggest(getattr(job, key), valid)}")
    for key, least in (("batch_size", 1), ("max_length", 2)):
        if getattr(job, key) < least:
            raise LoraGAError(f"{key} must be {least} or more, not {getattr(job, key)}.")
    for key, value in (("model", job.model), ("output", job.output), ("data.path", job.data.path)):
        if not value.strip():
            raise LoraGAError(f"{key} is empty.")
    given = [key for key in ("text", "prompt", "response", "messages") if getattr(job.data, key)]
    if given not in (["text"], ["prompt", "response"], ["messages"]):
        raise LoraGAError(f"data needs text, or prompt and response, or messages. It has {given or 'none'}.")
    for name in job.data.classes or []:
        typed(name, str, "each of data.classes")
    try:
        Settings(**job.init)
    except LoraGAError as error:
        raise LoraGAError(f"init: {error}") from error
    check_vacant(Path(job.output).expanduser())
