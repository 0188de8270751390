"""The configs of `loraga init` and `loraga train`: their keys and checks. Nothing here imports torch."""

import glob
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import Field, ValidationError, create_model

from loraga.checkpoint.locations import check_vacant
from loraga.data.spec import Data, Flag, Section, Whole
from loraga.errors import LoraGAError, suggest
from loraga.jobs.yamlfile import parse_yaml, read_yaml
from loraga.settings import Settings

SectionType = TypeVar("SectionType", bound=Section)
LENIENT = {bool: Flag, int: Whole}
_KINDS = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "'key: value' pairs",
    "model_type": "'key: value' pairs",
}
# In an override these are taken as typed, where YAML would see a number or a mapping.
_VERBATIM = ("model", "output", "path", "text", "prompt", "response", "messages")


class Job(Section):
    model: str = Field(pattern=r"\S")
    data: Data
    output: str = Field(pattern=r"\S")
    lora: dict[str, Any] = {}
    init: dict[str, Any] = {}
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["none", "nf4", "fp4", "int8"] = "none"
    device: str = "auto"
    batch_size: Whole = Field(2, ge=1)
    max_length: Whole = Field(512, ge=2)
    gradient_checkpointing: Flag = False
    trust_remote_code: Flag = False
    _source: str = ""

    @property
    def source(self) -> str:
        """The config file, for messages."""
        return self._source

    @property
    def settings(self) -> Settings:
        return Settings(**self.init)


class TrainJob(Job):
    output: str = Field("out/adapter", pattern=r"\S")
    batch_size: Whole = Field(8, ge=1)
    train: dict[str, Any] = {}  # TrainingArguments' fields
    held_out: float = Field(
        0.05, ge=0, lt=1
    )  # the share of the rows that is evaluated on, and not trained on
    merge: Flag = False

    @property
    def settings(self) -> Settings:
        return Settings.parse(**{"recipe": "whitened", "iters": 8} | self.init)


def read_job(path: Path | None, overrides: Iterable[str] = (), kind: Any = Job, **given: Any) -> Any:
    """`given` has the command line's flags, by their dotted keys."""
    source, values = (str(path), read_yaml(path)) if path else ("the command line", {})
    try:
        if not isinstance(values, dict):
            raise LoraGAError(f"the config must hold 'key: value' pairs, not {values!r:.60}.")
        for key, value in (*given.items(), *map(_parsed, overrides)):
            _set(values, key, value)
        job = checked(kind, values)
        beside = path.parent if path else Path()
        paths = [found for name in job.data.path for found in _located(name, beside)]
        options: Any = {field.name: (LENIENT.get(field.type, field.type), None) for field in fields(Settings)}  # type: ignore[arg-type]
        init = checked(create_model("Init", __base__=Section, **options), job.init, "init.")
        job = job.model_copy(
            update={
                "data": job.data.model_copy(update={"path": paths}),
                "init": init.model_dump(exclude_unset=True),
                "model": str(Path(job.model).expanduser()) if job.model.startswith("~") else job.model,
            }
        )
        _check_values(job)
    except LoraGAError as error:
        raise LoraGAError(f"{source}: {error}") from error
    job._source = source
    return job


def checked(kind: type[SectionType], values: Any, prefix: str = "") -> SectionType:
    """The first of pydantic's complaints, as one line."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key, value = prefix + ".".join(part for part in first["loc"] if isinstance(part, str)), first["input"]
        if first["type"] == "extra_forbidden":
            valid = (Data if first["loc"][0] == "data" and len(first["loc"]) > 1 else kind).model_fields
            problem = f"unknown key {key!r}: {suggest(first['loc'][-1], valid)}"
        elif first["type"] == "missing":
            problem = f"the key {key!r} is missing."
        elif first["type"] == "literal_error":
            problem = (
                f"unknown {key} {value!r}: {suggest(value, get_args(kind.model_fields[key].annotation))}"
            )
        elif first["type"] in _KINDS:
            hint = " Put it in quotes." if first["type"] == "string_type" else ""
            problem = f"{key} must be {_KINDS[first['type']]}, not {value!r:.60}.{hint}"
        else:
            problem = (
                f"{key} is empty." if isinstance(value, str) else f"{key} is {value!r:.60}. {first['msg']}."
            )
        raise LoraGAError(problem) from error


def _parsed(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise LoraGAError(f"the override {override!r} is not of the form KEY=VALUE.")
    # A separator is YAML only in quotes, which is how it gets a line break. Bare, ### would be a comment.
    is_bare_separator = key == "data.separator" and not text.startswith(("'", '"')) and text != "null"
    verbatim = text and (key.rpartition(".")[2] in _VERBATIM or is_bare_separator)
    return key, text if verbatim else parse_yaml(text, f"the override of {key}")


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    section, dot, name = key.partition(".")
    if not dot:
        values[key] = value
    elif isinstance(inner := values.get(section) or {}, dict):
        values[section] = inner | {name: value}
    else:
        raise LoraGAError(f"{section} must hold 'key: value' pairs, not {inner!r:.60}.")


def _located(name: str, beside: Path) -> list[str]:
    """A data file, or a pattern for several, may be named from the working folder or from the config's."""
    here, there = Path(name).expanduser(), beside / name
    if here.is_file() and there.is_file() and not here.samefile(there):
        raise LoraGAError(
            f"data.path could mean {here.absolute()} or {there.absolute()}. Give the full path."
        )
    if here.exists() or there.is_file():
        return [str(here if here.exists() else there)]
    return sorted(glob.glob(str(here)) or glob.glob(str(there))) or [name]  # noqa: PTH207


def _check_values(job: Job) -> None:
    if not job.data.path or not all(name.strip() for name in job.data.path):
        raise LoraGAError("data.path is empty.")
    given = [key for key in ("text", "prompt", "response", "messages") if getattr(job.data, key)]
    if given not in ([], ["text"], ["prompt", "response"], ["messages"]):
        raise LoraGAError(f"data needs text, or prompt and response, or messages. It has {given}.")
    try:
        job.settings  # noqa: B018
    except LoraGAError as error:
        raise LoraGAError(f"init: {error}") from error
    if not isinstance(job, TrainJob):  # which may carry on in its folder
        check_vacant(Path(job.output).expanduser())
