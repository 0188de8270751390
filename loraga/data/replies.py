"""Where the assistant's turns lie in a rendered chat.

A turn lies between the renderings of the chat before it and with it. Rendering every such prefix takes
quadratic time, so earlier exchanges are left out wherever the template is seen to write a turn the same
without them.
"""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from loraga.data.toolcalls import renamed
from loraga.errors import LoraGAError

Messages = list[dict[str, Any]]
Render = Callable[..., str]
Span = tuple[int, int]
_MARK = "\ue000\U0010fffd"  # for private use, so no template writes it
_THOUGHTS_MARK = "\ue001\U0010fffc"
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_TURN_S_END = 16  # characters after a reply that tell it has ended. More could reach into the next header
_REWRITTEN = "the chat template rewrites a reply, so the prompts cannot be masked"
_REWRITTEN_CALL = "the chat template rewrites a tool call, so the prompts cannot be masked"


def reply_spans(
    text: str, messages: Messages, render: Render, eos: str, added_tokens: Collection[str]
) -> list[Span]:
    """For each of the assistant's turns, with the tokens that end it. `text` is the whole chat's."""
    spans = dict(_by_prefixes(text, messages, render, eos, added_tokens))
    if left := [turn for turn, span in spans.items() if span is None]:
        for turn, (start, end) in zip(left, _by_marks(text, messages, left, render), strict=True):
            # Many templates end a turn with another token than eos.
            spans[turn] = start, end + len(token_at(text, end, (eos, *added_tokens)))
    return [span for span in spans.values() if span]


def token_at(text: str, position: int, tokens: Collection[str]) -> str:
    return max((token for token in tokens if text.startswith(token, position)), key=len, default="")


def after_a_reply(render: Render, *later_roles: str) -> str:
    """What the template writes there, in the shortest chat."""
    turns = [("user", "?"), ("assistant", _MARK), *((role, "?") for role in later_roles)]
    return render([{"role": role, "content": content} for role, content in turns]).partition(_MARK)[2]


def thoughts_of(turn: dict[str, Any]) -> str:
    return next((turn[key].strip() for key in _THOUGHTS if isinstance(turn.get(key), str) and turn[key]), "")


def _by_prefixes(
    text: str, messages: Messages, render: Render, eos: str, added_tokens: Collection[str]
) -> Iterator[tuple[int, Span | None]]:
    """None for a reply that the template writes differently once other turns follow it."""
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    answers = [turn for turn in turns if turn and messages[turn - 1]["role"] == "user"]
    # What is rendered is `head`, then the messages from `first` on. In `text` those start at `position`.
    head: Messages = []
    lead, first, position, cuts = "", 0, 0, set(answers)
    found_up_to = 0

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
            found_up_to = end
        elif written := _written_calls(earlier, messages[turn], render):
            last_words = (
                text[max(0, position - _TURN_S_END) : position] if turn == first else so_far[-_TURN_S_END:]
            )
            around = last_words, before[len(so_far) :], written.removesuffix(eos)
            start, end = _call_span(text, max(found_up_to, position), *around)
            reply = messages[turn]["content"].rpartition("</think>")[2].strip()
            if reply not in text[start:end] or not after.rstrip().endswith(written):
                raise LoraGAError(_REWRITTEN_CALL)
            # Some templates write eos only at the chat's end, and another token in its place.
            found_up_to = end + len(token_at(text, end, (eos, *added_tokens))) * written.endswith(eos)
            yield turn, (start, found_up_to)
        else:
            yield turn, None


def _by_marks(text: str, messages: Messages, turns: list[int], render: Render) -> Iterator[Span]:
    """With a mark in place of each of these replies, the template shows what it writes around them.
    A search for the reply itself would find a short one in the turn's own header."""
    marked = list(messages)
    for turn in turns:
        thoughts = {key: value for key in _THOUGHTS if isinstance(value := messages[turn].get(key), str)}
        thoughts = {key: _marked_at_its_start(value) for key, value in thoughts.items()}
        marked[turn] = messages[turn] | thoughts | {"content": _MARK}
    around, end = render(marked).split(_MARK), 0
    if len(around) != len(turns) + 1:
        raise LoraGAError(_REWRITTEN)
    for turn, (before, after) in zip(turns, pairwise(around), strict=True):
        # They differ where the template puts a reply's thoughts into its header.
        header, _, rest = before.partition(_THOUGHTS_MARK)
        start = _past(header, text, end)
        content = _past(rest, text, start)
        if turn == turns[-1]:
            end = len(text) - len(after) if text.endswith(after) else -1
        else:
            reply = messages[turn]["content"].strip()
            end = text.find(after[:_TURN_S_END], content + len(reply) * text.startswith(reply, content))
        if end < start:
            raise LoraGAError(_REWRITTEN)
        yield start, end


def _marked_at_its_start(thoughts: str) -> str:
    return re.sub(r"(?=\S)", _THOUGHTS_MARK, thoughts, count=1)


def _past(expected: str, text: str, position: int) -> int:
    """As much of `expected` as the text has there."""
    return position + len(commonprefix([expected, text[position : position + len(expected)]]))


def _written_calls(earlier: Messages, turn: dict[str, Any], render: Render) -> str:
    """From the first one's name to the turn's end, which a template writes alike wherever the turn stands."""
    if not (calls := turn.get("tool_calls")):
        return ""
    bare = {"role": "assistant", "content": "", "tool_calls": calls}
    chat = render([*earlier, bare])
    return chat[_past(render([*earlier, renamed(bare, _MARK)]), chat, 0) :].rstrip()


def _call_span(text: str, earliest: int, last_words: str, header: str, calls: str) -> Span:
    """The turn starts after the last words of the one before it, and its header. The calls end it."""
    calls_start = text.find(calls, earliest)
    if not calls or calls_start < 0:
        raise LoraGAError(_REWRITTEN_CALL)
    found = text.rfind(last_words, max(0, earliest - len(last_words)), calls_start) if last_words else 0
    start = calls_start if found < 0 else _past(header, text, found + len(last_words))
    return start, calls_start + len(calls)
