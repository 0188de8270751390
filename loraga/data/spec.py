"""Where the rows are, and which columns hold what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Data:
    path: str  # a file, or a Hub data set
    name: str | None = None  # of the Hub data set's configuration
    split: str = "train"
    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    separator: str | None = None  # after the prompt; by default a newline, unless the prompt is a template
    classes: list | None = None  # the responses that 0, 1, ... stand for
    quoting: bool = True  # whether quotation marks in a CSV or TSV file enclose cells
