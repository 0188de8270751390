"""Where the assistant's turns lie in a rendered chat.

A turn lies between the renderings of the chat before it and with it. Rendering every such prefix takes
quadratic time, so earlier exchanges are left out wherever the template is seen to write a turn the same
without them.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from loraga.errors import LoraGAError

Messages = list[dict[str, Any]]
Render = Callable[..., str]
Span = tuple[int, int]
_MARK = "\ue000\U0010fffd"  # for private use, so no template writes it
_TURN_S_END = 16  # characters after a reply that tell it has ended. More could reach into the next header
_REWRITTEN = "the chat template rewrites a reply, so the prompts cannot be masked"


def reply_spans(
    text: str, messages: Messages, render: Render, eos: str, added_tokens: Collection[str]
) -> list[Span]:
    """For each of the assistant's turns, with the tokens that end it. `text` is the whole chat's."""
    spans = dict(_by_prefixes(text, messages, render, eos))
    if left := [turn for turn, span in spans.items() if span is None]:
        for turn, (start, end) in zip(left, _by_marks(text, messages, left, render), strict=True):
            # Many templates end a turn with another token than eos.
            endings = (len(token) for token in (eos, *added_tokens) if text.startswith(token, end))
            spans[turn] = start, end + max(endings, default=0)
    return [span for span in spans.values() if span]


def _by_prefixes(
    text: str, messages: Messages, render: Render, eos: str
) -> Iterator[tuple[int, Span | None]]:
    """None for a reply that the template writes differently once other turns follow it."""
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    answers = [turn for turn in turns if turn and messages[turn - 1]["role"] == "user"]
    # What is rendered is `head`, then the messages from `first` on. In `text` those start at `position`.
    head: Messages = []
    lead, first, position, cuts = "", 0, 0, set(answers)

    def placed(rendered: str) -> int | None:
        fits = rendered.startswith(lead) and text.startswith(rendered[len(lead) :], position)
        return position + len(rendered) - len(lead) if fits else None

    for turn in turns:
        earlier = head + messages[first:turn]
        so_far = render(earlier) if earlier else ""
        if turn in cuts and (found := placed(so_far)) is not None:
            head, lead = (head, lead) if head else (earlier, so_far)
            first, position, earlier, so_far = turn, found, head, lead
        after = render([*earlier, messages[turn]])
        if earlier:
            before = render(earlier, add_generation_prompt=True)
        else:  # a template cannot render no messages
            before = render([{"role": "assistant", "content": _MARK}]).partition(_MARK)[0]
        if (end := placed(after)) is not None and after.startswith(before):
            yield turn, (end - len(after) + len(before), end)
        elif messages[turn].get("tool_calls"):
            earliest = position + len(so_far) - len(lead)
            yield turn, _call_span(text, messages[turn], earliest, before[len(so_far) :], eos)
        else:
            yield turn, None


def _by_marks(text: str, messages: Messages, turns: list[int], render: Render) -> Iterator[Span]:
    """With a mark in place of each of these replies, the template shows what it writes around them.
    A search for the reply itself would find a short one in the turn's own header."""
    marked = list(messages)
    for turn in turns:
        marked[turn] = messages[turn] | {"content": _MARK}
    around, end = render(marked).split(_MARK), 0
    if len(around) != len(turns) + 1:
        raise LoraGAError(_REWRITTEN)
    for turn, (before, after) in zip(turns, pairwise(around), strict=True):
        # They differ where the template puts a reply's thoughts into its header.
        start = _past(before, text, end)
        if turn == turns[-1]:
            end = len(text) - len(after) if text.endswith(after) else -1
        else:
            reply = messages[turn]["content"].strip()
            end = text.find(after[:_TURN_S_END], start + len(reply) * text.startswith(reply, start))
        if end < start:
            raise LoraGAError(_REWRITTEN)
        yield start, end


def _past(expected: str, text: str, position: int) -> int:
    """As much of `expected` as the text has there."""
    return position + len(commonprefix([expected, text[position : position + len(expected)]]))


def _call_span(text: str, message: dict[str, Any], earliest: int, header: str, eos: str) -> Span:
    """The calls follow the reply's text, in the template's own words."""
    reply = message["content"].strip()
    start = text.find(reply, earliest) if reply else _past(header, text, earliest)
    if start < 0 or not eos or (end := text.find(eos, start + len(reply))) < 0:
        raise LoraGAError("the chat template rewrites a tool call, so the prompts cannot be masked")
    return start, end + len(eos)
