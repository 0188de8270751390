"""Where the rows are, and which columns hold what."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, WrapValidator, model_validator

_WORDS = {"yes": True, "on": True, "no": False, "off": False}
Flag = Annotated[bool, BeforeValidator(lambda v: _WORDS.get(v.lower(), v) if isinstance(v, str) else v)]
Whole = Annotated[int, BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)]
# A whole number stays one.
Number = Annotated[float, WrapValidator(lambda v, check: v if type(v) is int else check(v))]


class Section(BaseModel):
    """A part of a config. Text is never taken for a number, nor a number for text."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _a_key_with_no_value_is_left_out(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            key: value for key, value in values.items() if value is not None or key not in cls.model_fields
        }


class Data(Section):
    """With none of `text`, `prompt`, `response` and `messages`, the layout is told from the first row."""

    # Files or patterns, or one data set, on the Hub or in a folder.
    path: Annotated[list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
    name: str | None = None  # of the Hub data set's configuration
    split: str = "train"
    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    separator: str | None = None  # after the prompt; by default a newline, unless the prompt is a template
    classes: list[str] | None = None  # the responses that 0, 1, ... stand for
    quoting: Flag = True  # whether quotation marks in a CSV or TSV file enclose cells
    shuffle: Flag | None = None  # for `init`: a seeded sample of all rows, and not the first ones
    chat_template: Flag | None = None  # write a prompt and its response as a chat; `train`'s default

    @property
    def templates(self) -> list[str]:
        return [template for template in (self.text, self.prompt, self.response, self.messages) if template]
