"""E2E as conversations, in an instruction-tuned model's own template."""

from benchmarks.convergence.tasks.generation import E2e
from loraga.data.encoding import Tokens


class Chat(E2e):
    """The loss is on the replies, as in `loraga train`."""

    def _row(self, prompt: str, response: str) -> Tokens:
        turns = {"user": prompt.strip(), "assistant": response}
        return self.encoder.chat([{"role": role, "content": text} for role, text in turns.items()])


class WholeChat(Chat):
    """The loss is on every token, the template's too, which is TRL's default."""

    def _row(self, prompt: str, response: str) -> Tokens:
        ids = super()._row(prompt, response)["input_ids"]
        return {"input_ids": ids, "labels": ids}
