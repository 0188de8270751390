"""Rows, files and chat templates for the tests of this folder."""

import json
from pathlib import Path

from loraga.data.encoding import Encoder
from loraga.data.examples import all_examples
from loraga.jobs.config import TrainJob, read_job
from loraga.jobs.encoding import encoded
from tests import tiny

REPLY = (
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>"
)
TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}</s>{% endif %}{% for m in messages %}{{ m.role }}: "
    "{% if m.role == 'assistant' %}REPLY{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TAGGED = TEMPLATE.replace("REPLY", "{% generation %}" + REPLY + "{% endgeneration %}")
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": {"minimum": 1.5}}}]
CALL = {"name": "forecast", "arguments": {"days": 5}}
AS_JSON = CALL | {"arguments": '{"days": 5}'}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tokenizer(template=TEMPLATE):
    made = tiny.tokenizer()
    made.chat_template = template.replace("REPLY", REPLY)
    return made


def job_for(*paths, **keys):
    return read_job(None, [], TrainJob, model="any", data={"path": list(paths), **keys})


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def tokens_of(row, template=TEMPLATE, **keys):
    job = job_for(write([row]), **keys)
    (tokens,) = encoded(job, Encoder(tokenizer(template), 10**6), all_examples(job.data))
    return tokens


ASKED, ANSWERED = turn("user", "Rain?"), turn("assistant", "No.")
CALLED = [
    ASKED,
    turn("assistant", None, tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", "dry"),
]


def pairs_in(name, **keys):
    return [(example.prompt, example.response) for example in all_examples(job_for(name, **keys).data)]
