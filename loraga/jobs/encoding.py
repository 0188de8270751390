"""A job's examples as tokens, and what the job asks of the tokenizer."""

from collections.abc import Iterable, Iterator

from loraga.data.encoding import Encoder, Tokens
from loraga.data.layouts import Example, is_template
from loraga.errors import LoraGAError, warn
from loraga.jobs.config import Job, TrainJob
from loraga.statistics.batches import IGNORED_LABEL


def encoded(job: Job, encoder: Encoder, examples: Iterable[Example]) -> Iterator[Tokens]:
    """Once all have been read, it says how many were cut, and how many have nothing left to learn."""
    count, lost, first_lost, cut = 0, 0, "", 0
    for example in examples:
        try:
            tokens = _tokens(job, encoder, example)
        except LoraGAError as error:
            raise LoraGAError(f"{example.where}: {error}.") from error
        count += 1
        if not learned(tokens):
            lost, first_lost = lost + 1, first_lost or example.where
        elif max(map(len, tokens.values())) >= job.max_length:
            cut += 1
        yield tokens
    cause = f"max_length={job.max_length} cuts off"
    if lost == count:
        raise LoraGAError(f"{job.source}: {cause} every response, or all have weight 0. Raise it.")
    if lost:
        warn(f"{cause} the whole response of {lost} rows, or all of it has weight 0; first {first_lost}.")
    if cut:
        warn(f"{cut} of {count} rows reach max_length={job.max_length}. What lies beyond it is not learned.")


def learned(tokens: Tokens) -> list[int]:
    return [label for label in tokens["labels"] if label != IGNORED_LABEL]


def preview(encoder: Encoder, rows: Iterable[Tokens]) -> str:
    sizes, first = [], None
    for tokens in rows:
        first = first or tokens
        sizes.append((len(tokens["input_ids"]), len(learned(tokens))))
    assert first is not None
    read, in_loss = map(sum, zip(*sizes, strict=True))
    return (
        f"The config and the data are fine: {len(sizes)} rows, {read} tokens, {in_loss} in the loss.\n"
        f"First input:  {encoder.tokenizer.decode(first['input_ids'])!r}\n"
        f"First target: {encoder.tokenizer.decode(learned(first))!r}"
    )


def _tokens(job: Job, encoder: Encoder, example: Example) -> Tokens:
    data, messages = job.data, example.messages
    if encoder.encoder_decoder and example.prompt is None:
        raise LoraGAError("an encoder-decoder model needs a prompt and a response")
    if example.prompt is not None and _pairs_are_chats(job, encoder):
        turns = {"system": example.system, "user": example.prompt, "assistant": example.response}
        messages = [{"role": role, "content": content} for role, content in turns.items() if content]
    if messages:
        if not encoder.tokenizer.chat_template:
            raise LoraGAError(f"a chat needs a chat template, and {job.model} has none")
        return encoder.chat(messages, example.tools, by_tags=isinstance(job, TrainJob))
    if example.prompt is None:
        return encoder.text(example.text)
    separator = data.separator
    if separator is None:
        separator = "" if encoder.encoder_decoder or is_template(data.prompt) else "\n"
    return encoder.pair(
        "\n\n".join(filter(None, [example.system, example.prompt])) + separator, example.response
    )


def _pairs_are_chats(job: Job, encoder: Encoder) -> bool:
    """Whoever gives a separator has chosen a format of their own."""
    if job.data.chat_template is not None:
        return job.data.chat_template
    has_template = bool(encoder.tokenizer.chat_template) and not encoder.encoder_decoder
    return isinstance(job, TrainJob) and has_template and job.data.separator is None
