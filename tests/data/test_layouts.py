"""The field's layouts, against the tokenizer's own template and TRL's labels."""

import gzip
import json
from itertools import pairwise
from pathlib import Path

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import loraga
from loraga.data.encoding import Encoder
from loraga.data.examples import all_examples, some_examples
from loraga.jobs.config import TrainJob, read_job
from loraga.jobs.encoding import encoded, learned
from tests import tiny
from tests.trainers import QUIET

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


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
CHATS = {
    "two exchanges": {
        "messages": [turn("system", "Be brief."), ASKED, ANSWERED, turn("user", "No."), ANSWERED]
    },
    "tools": {"messages": [*CALLED, ANSWERED, *CALLED, ANSWERED], "tools": TOOLS},
    "the assistant first": {"messages": [turn("assistant", "Hello."), ASKED, ANSWERED, ANSWERED]},
}


@pytest.mark.parametrize("template", [TEMPLATE, TAGGED], ids=["plain", "tagged"])
@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_the_template_s_own_and_learns_the_replies(name, template):
    row = CHATS[name]
    options = {"tools": row.get("tools"), "return_dict": True, "return_assistant_tokens_mask": True}
    expected = tokenizer(TAGGED).apply_chat_template(row["messages"], **options)
    tokens = tokens_of(row | {"score": float("nan"), "extra": {"deep": [1]}}, template)
    assert tokens["input_ids"] == expected["input_ids"]
    assert [int(label != -100) for label in tokens["labels"]] == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (CHATS["two exchanges"], {"assistant_only_loss": True}),
        ({"prompt": [ASKED, ANSWERED, ASKED], "completion": [ANSWERED]}, {}),
        ({"text": "A line."}, {}),
    ],
)
def test_the_labels_are_trl_s(row, options, model_folder):
    arguments = SFTConfig("out", **QUIET, **options)
    trainer = SFTTrainer(
        str(model_folder),
        arguments,
        train_dataset=Dataset.from_list([row]),
        processing_class=tokenizer(TAGGED),
    )
    batch, tokens = next(iter(trainer.get_train_dataloader())), tokens_of(row)
    assert tokens == {key: batch[key][0].tolist() for key in tokens}


SAME_AS = {
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "No."}]},
        [ASKED, ANSWERED],
    ),
    "ShareGPT's calls": (
        {
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": json.dumps(CALL)},
            ]
        },
        CALLED[:2],
    ),
    "OpenAI's arguments": (
        {
            "messages": [
                ASKED,
                turn("assistant", None, tool_calls=[{"type": "function", "function": AS_JSON}]),
            ]
        },
        CALLED[:2],
    ),
    "OpenAI's older call": ({"messages": [ASKED, turn("assistant", "", function_call=AS_JSON)]}, CALLED[:2]),
    "other keys": (
        {"messages": [{"Role": "user", "Content": "Rain?"}, {"from": "gpt", "content": "No."}]},
        [ASKED, ANSWERED],
    ),
    "axolotl's flag": (
        {"messages": [ASKED, ANSWERED | {"train": False}, ASKED, ANSWERED]},
        [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED],
    ),
    "an empty call": (
        {"messages": [ASKED, ANSWERED | {"function_call": ""}], "system": {}},
        [ASKED, ANSWERED],
    ),
    "an empty history": ({"instruction": "Rain?", "output": "No.", "history": "[]"}, [ASKED, ANSWERED]),
    "text parts": (
        {"messages": [turn("user", [{"type": "text", "text": "Rain?"}]), ANSWERED]},
        [ASKED, ANSWERED],
    ),
    "Alpaca": ({"instruction": "Rain?", "input": None, "output": "No."}, [ASKED, ANSWERED]),
    "Alpaca with an input": (
        {"Instruction": "Rain?", "input": "In Oslo.", "output": "No.", "system": "Be brief."},
        [turn("system", "Be brief."), turn("user", "Rain?\n\nIn Oslo."), ANSWERED],
    ),
    "prompt and completion": ({"prompt": "Rain?", "completion": "No."}, [ASKED, ANSWERED]),
}


@pytest.mark.parametrize("name", SAME_AS)
def test_a_standard_layout_needs_no_keys(name):
    row, messages = SAME_AS[name]
    assert tokens_of(row) == tokens_of({"messages": messages})


@pytest.mark.parametrize("template", [TEMPLATE, TAGGED], ids=["plain", "tagged"])
def test_a_turn_of_weight_0_is_read_but_not_learned(template):
    tokens = tokens_of(
        {"messages": [ASKED, turn("assistant", "Go away.", weight=0), ASKED, ANSWERED]}, template
    )
    assert (
        "Go away." in tokenizer().decode(tokens["input_ids"])
        and tokenizer().decode(learned(tokens)) == "No.</s>"
    )


QUIRKS = {
    "numbers its turns": TEMPLATE.replace(
        "{{ m.role }}: ", "{{ m.role }}: {{ loop.index if m.role == 'user' }}"
    ),
    "thinks in the last turn": TEMPLATE.replace("REPLY", "{{ '<think/>' if loop.last }}REPLY"),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_template_that_writes_a_turn_by_its_place(name):
    messages = [each for n in range(12) for each in (turn("user", f"Say {n}."), turn("assistant", f"{n}."))]
    found = tokenizer().decode(learned(tokens_of({"messages": messages}, QUIRKS[name])))
    assert found.replace("<think/>", "") == "".join(f"{n}.</s>" for n in range(12))


REWRITERS = {
    "opens its thoughts only to generate": TEMPLATE.replace(
        "assistant: {% endif", "assistant: <think>{% endif"
    ),
    "moves the system turn to the last question": TEMPLATE.replace("in messages", "in messages[1:]").replace(
        "{{ m.content }}", "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}"
    ),
}


@pytest.mark.parametrize("ending", ["</s>", "<|end|>"])
@pytest.mark.parametrize("name", REWRITERS)
def test_a_short_reply_is_not_looked_for_in_its_header(name, ending):
    """It is learned with the token that ends a turn, whether or not that is eos."""
    replies, own = ["a", "user", "assistant"], tokenizer(REWRITERS[name])
    own.add_tokens([ending], special_tokens=True)
    own.chat_template = own.chat_template.replace("</s>", ending)
    messages = [each for reply in replies for each in (ASKED, turn("assistant", reply))]
    tokens = Encoder(own).chat([turn("system", "Be brief, whatever you are asked."), *messages])
    assert own.decode(learned(tokens)) == "".join(reply + ending for reply in replies)
    starts = [i for i, pair in enumerate(pairwise(tokens["labels"]), 1) if pair[0] == -100 != pair[1]]
    assert [own.decode(tokens["input_ids"][:i])[-11:] for i in starts] == ["assistant: "] * 3


def test_a_reply_is_learned_as_the_template_rewrites_it():
    template = REWRITERS["opens its thoughts only to generate"].replace(
        "REPLY", "{{ m.content.split('</think>')[-1] }}</s>"
    )
    row = {"messages": [ASKED, turn("assistant", "<think>Dry.</think>No.")] * 2}
    assert tokenizer().decode(learned(tokens_of(row, template))) == "No.</s>" * 2


def test_a_reply_may_bring_thoughts_of_its_own():
    template = REWRITERS["opens its thoughts only to generate"].replace(
        "REPLY", "{{ '(none)' if '[' not in m.content }}REPLY"
    )
    row = {"messages": [ASKED, ANSWERED, ASKED, turn("assistant", "[dry]No.")]}
    assert tokenizer().decode(learned(tokens_of(row, template))) == "No.</s>[dry]No.</s>"


def test_tool_calls_fit_the_template_or_are_refused():
    row = {"messages": CALLED[:2]}
    joins = TEMPLATE.replace(
        "REPLY", REPLY.replace("call.function | tojson", "'f' + call.function.arguments")
    )
    assert tokenizer().decode(learned(tokens_of(row, joins))) == 'f{"days": 5}</s>'
    with pytest.raises(loraga.LoraGAError, match="leaves tool calls out"):
        tokens_of(row, TEMPLATE.replace("REPLY", "{{ m.content }}</s>"))
    unlearned = {"messages": [ASKED, CALLED[1] | {"weight": 0}, CALLED[2], ANSWERED]}
    assert (
        tokenizer().decode(learned(tokens_of(unlearned, TEMPLATE.replace("REPLY", "{{ m.content }}"))))
        == "No."
    )
    thinking = REWRITERS["opens its thoughts only to generate"]
    assert tokens_of(row, thinking) == tokens_of(row)
    assert tokens_of(row | {"tools": [TOOLS[0]["function"]]}) == tokens_of(row | {"tools": TOOLS})


@pytest.mark.parametrize("template", [TEMPLATE, QUIRKS["thinks in the last turn"]], ids=["plain", "thinking"])
def test_encoding_is_linear_in_the_turns(template):
    def messages_rendered(exchanges):
        counted, counts = tokenizer(template), []
        render = counted.apply_chat_template
        counted.apply_chat_template = lambda chat, **options: (
            counts.append(len(chat)) or render(chat, **options)
        )
        Encoder(counted).chat([ASKED, ANSWERED] * exchanges)
        return sum(counts)

    assert messages_rendered(200) < 2.1 * messages_rendered(100)


def test_other_kinds_of_file():
    rows = [{"text": "007"}, {"text": "1.50"}]
    Path("a.txt").write_text("007\r\n\r\n1.50\r\n")
    Path("b.csv.gz").write_bytes(gzip.compress(b"Some title\nid;Text\n\xe9;007\n2;1.50\n"))
    Path("c.json").write_text(json.dumps({"version": 2, "data": rows, "more": [1]}, indent=1))
    Path("d.jsonl").write_text('{"text": "007", "id": 1, "id": 2}\n{"text": 1.50}')
    for paths, copies in ((["a.txt", "b.csv.gz", "c.json", "d.jsonl"], 4), (["*.json*"], 2)):
        assert [example.text for example in all_examples(job_for(*paths).data)] == ["007", "1.50"] * copies


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.tsv",
            'prompt\tresponse\n"Never.\tAngry\nFine.\tPleased\nOnly 13"\tSad\n',
            "line 2: quotation marks join 3 rows",
        ),
        ("b.jsonl", '{"q": "a", "r": "b"}', "not a standard one. The columns are: 'q', 'r'"),
        ("c.jsonl", '{"text": "Fine.", "label": 1}', "To learn the label"),
        (
            "d.jsonl",
            json.dumps({"messages": [turn("user", [{"type": "image_url"}]), ANSWERED]}),
            "'image_url'",
        ),
        ("e.jsonl.gz", "{}", "cannot be read"),
        ("f.csv", "question,answer\na,b\nanswer,question\nd,c\n", "line 3: the header comes again"),
        ("g.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "a completion to avoid"),
    ],
)
def test_what_is_ambiguous_is_refused(name, text, expected):
    Path(name).write_text(text)
    with pytest.raises(loraga.LoraGAError, match=expected):
        list(all_examples(job_for(name).data))


@pytest.mark.parametrize("odd", [turn("asistant", "No."), {"from": "Asistant", "value": "No."}])
def test_a_reply_under_another_role_is_not_left_out_in_silence(odd):
    with pytest.warns(loraga.LoraGAWarning, match="'asistant' is not a usual one"):
        tokens_of({"messages": [ASKED, odd, ASKED, ANSWERED]})


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"question": "Rain?", "answer": None, "text": "Id 7"}, {}, "'question' is left out"),
        ({"prompt": "Rain?", "response": "No.", "input": "In Oslo."}, {}, "'input' is left out"),
        ({"messages": [ASKED, turn("assistant", " ")]}, {}, "turn is empty"),
        ({"text": "A line."}, {"split": "test"}, "no splits"),
    ],
)
def test_what_is_left_out_is_named(row, keys, message):
    with pytest.warns(loraga.LoraGAWarning, match=message):
        tokens_of(row, **keys)


def pairs_in(name, **keys):
    return [(example.prompt, example.response) for example in all_examples(job_for(name, **keys).data)]


@pytest.mark.parametrize(
    "text",
    [
        "question,answer\nNA,007\nQuestion,Answer,,\n",
        'question,answer\nNA,007\n\ufeff"question","answer"\n',
        "| question | answer |\n|---|:---:|\n| NA | 007 |\n",
    ],
)
def test_a_header_s_copy_or_rule_is_no_row(text):
    Path("rows.csv").write_text(text, encoding="utf-8")
    assert pairs_in("rows.csv") == [("NA", "007")]


def test_a_folder_s_text_stays_text():
    Path("set").mkdir()
    for name, answer in (("train", "007"), ("test", "3.50"), ("other", "1")):
        Path(f"set/{name}.csv").write_text(f"question,answer\nNA,{answer}\n")
    with pytest.warns(loraga.LoraGAWarning, match="other.csv"):
        assert pairs_in("set") + pairs_in("set", split="test") == [("NA", "007"), ("NA", "3.50")]


def test_a_folder_s_own_reader_options_are_followed():
    Path("set").mkdir()
    Path("set/train.txt").write_text("One\nline.\n\nTwo.")
    options = "config_name: default\n  data_files: train.txt\n  sample_by: paragraph"
    Path("set/README.md").write_text(f"---\nconfigs:\n- {options}\n---\n")
    assert [example.text for example in all_examples(job_for("set").data)] == ["One\nline.", "Two."]


def test_braces_are_filled_in_wherever_they_name_a_column():
    name = write([{"Question (en)": "Rain?", "a": "No."}])
    assert pairs_in(name, prompt="{Question (en)} {f(x)}", response="a") == [("Rain? {f(x)}", "No.")]
    with pytest.raises(loraga.LoraGAError, match="is no column"):
        pairs_in(name, prompt="{Question (de)}", response="a")


def test_a_cell_that_starts_with_a_long_rule_is_text():
    Path("rows.csv").write_text(f"question|answer\n{'-' * 200}|No.\n")
    assert pairs_in("rows.csv") == [("-" * 200, "No.")]


@pytest.mark.parametrize(("typed", "meant"), [("###", "###"), (" ", " "), ('"\\n"', "\n")])
def test_a_separator_is_taken_as_typed(typed, meant):
    job = read_job(None, [f"data.separator={typed}"], TrainJob, model="any", data={"path": "any"})
    assert job.data.separator == meant


def test_a_sample_is_seeded_and_comes_from_the_whole_file():
    name = write({"text": str(number)} for number in range(1000))

    def numbers(seed=0, **keys):
        return [int(example.text) for example in some_examples(job_for(name, **keys).data, 100, seed)]

    assert numbers() == list(range(100))
    assert numbers(shuffle=True) == numbers(shuffle=True) != numbers(1, shuffle=True)
    assert len(set(numbers(shuffle=True))) == 100 and 400 < sum(numbers(shuffle=True)) / 100 < 600
