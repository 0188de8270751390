"""Where the assistant's turns lie in a rendered chat.

A turn lies between the renderings of the chat before it and with it. Rendering every such prefix takes
quadratic time, so earlier exchanges are left out wherever the template is seen to write a turn the same
without them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from loraga.errors import LoraGAError

Messages = list[dict[str, Any]]
Render = Callable[..., str]
_MARK = "\ue000"  # for private use, so no template writes it


def reply_spans(text: str, messages: Messages, render: Render, eos: str) -> Iterator[tuple[int, int]]:
    """For each of the assistant's turns, with the tokens that end it. `text` is the whole chat's."""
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
            yield end - len(after) + len(before), end
        else:
            yield _searched(text, messages[turn], position + len(so_far) - len(lead), eos)


def _searched(text: str, message: dict[str, Any], earliest: int, eos: str) -> tuple[int, int]:
    """Some templates write a turn differently once others follow it. Look for the reply itself."""
    reply = message["content"].strip()
    if (start := text.find(reply, earliest)) < 0:
        raise LoraGAError("the chat template rewrites a reply, so the prompts cannot be masked")
    end = start + len(reply)
    # Tool calls follow the text, in the template's own words.
    if message.get("tool_calls") and (not eos or (end := text.find(eos, end)) < 0):
        raise LoraGAError("the chat template rewrites a tool call, so the prompts cannot be masked")
    return start, end + len(eos) * text.startswith(eos, end)
