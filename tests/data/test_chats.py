"""What a chat learns, against the tokenizer's own template and TRL's labels."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from trl import SFTConfig, SFTTrainer

import loraga
from loraga.data.encoding import Encoder
from loraga.data.examples import all_examples
from loraga.jobs.encoding import encoded, learned
from tests import tiny
from tests.data.rows import (
    ANSWERED,
    ASKED,
    CALL,
    CALLED,
    REPLY,
    TAGGED,
    TEMPLATE,
    TOOLS,
    job_for,
    tokenizer,
    tokens_of,
    turn,
    write,
)
from tests.trainers import QUIET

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
        == "No.</s>"
    )
    thinking = REWRITERS["opens its thoughts only to generate"]
    assert tokens_of(row, thinking) == tokens_of(row)
    for column in ("tools", "functions"):
        assert tokens_of(row | {column: [TOOLS[0]["function"]]}) == tokens_of(row | {"tools": TOOLS})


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


def trl_s_tokenizer(family, eos):
    """A real template, on a tokenizer of bytes that has its special tokens."""
    template = (Path(trl.__file__).parent / "chat_templates" / f"{family}.jinja").read_text(encoding="utf-8")
    made = tiny.tokenizer()
    made.add_tokens(re.findall(r"<\|\w+\|?>|<\w+\|>", template), special_tokens=True)
    made.add_special_tokens({"eos_token": eos})
    made.chat_template = template
    return made


def calling(*cities, **more):
    calls = [{"type": "function", "function": CALL | {"arguments": {"city": city}}} for city in cities]
    return turn("assistant", "", tool_calls=calls, **more)


def thinking(thoughts):
    return {"reasoning_content": thoughts, "thinking": thoughts}


FAMILIES = {
    "gptoss": "<|return|>",
    "olmo3_instruct": "<|endoftext|>",
    "gemma4_v10": "<eos>",
    "glm4_7": "<|endoftext|>",
    "qwen3": "<|im_end|>",
}


@pytest.mark.filterwarnings("ignore:.*last reply's reasoning")
@pytest.mark.parametrize("family", FAMILIES)
def test_an_agent_s_chat_learns_its_calls_and_replies_and_nothing_else(family):
    own = trl_s_tokenizer(family, FAMILIES[family])
    messages = [
        *(turn("user", "READ1"), turn("assistant", "LEARN1", **thinking("Easy. " * 20))),
        *(turn("user", "READ2"), calling("LEARN2", **thinking("Look it up. " * 20)), turn("tool", "READ3")),
        *(calling("LEARN3", **thinking("Again.")), turn("tool", "READ4")),
        *(turn("assistant", "READ5", weight=0), turn("user", "READ6")),
        turn("assistant", "LEARN5", **thinking("LEARN4")),
    ]
    tokens = Encoder(own, 10**6).chat(messages)
    text, in_loss = own.decode(tokens["input_ids"]), own.decode(learned(tokens))
    assert len(re.findall(r"READ\d", text)) == 6 and "READ" not in in_loss
    assert re.findall(r"LEARN\d", in_loss) == re.findall(r"LEARN\d", text)
    assert all(f"LEARN{number}" in text for number in (1, 2, 3, 5))
    assert "<|im_start|>" not in in_loss and "<|assistant|>" not in in_loss


@pytest.mark.parametrize(("family", "name"), [("qwen3", "think"), ("lfm2_2_5_v4", "search")])
def test_a_tool_s_name_may_be_a_word_of_the_template_or_the_prompt(family, name):
    call = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL | {"name": name}}])
    first = [ASKED, ANSWERED | thinking("Easy."), turn("user", f"Please {name} READ.")]
    own = trl_s_tokenizer(family, "<|im_end|>")
    tokens = Encoder(own, 10**6).chat(
        [*first, call | thinking("Hm."), turn("tool", "READ"), ANSWERED, *first[:2]]
    )
    in_loss = own.decode(learned(tokens))
    assert "days" in in_loss and "READ" not in in_loss


def test_where_a_template_ends_no_reply_the_next_turn_s_token_does():
    own = trl_s_tokenizer("glm4_7", "<|endoftext|>")
    assert own.decode(learned(Encoder(own).chat([ASKED, ANSWERED]))).endswith("No.<|user|>")
    assert own.decode(learned(Encoder(own).chat([ASKED, calling("Oslo")]))).endswith("<|observation|>")


@pytest.mark.parametrize(("family", "role"), [("qwen3", "system"), ("gptoss", "developer")])
def test_openai_s_roles_become_those_that_the_template_knows(family, role):
    def tokens(first, result):
        chat = [turn(first, "Be brief."), ASKED, calling("Oslo"), turn(result, "dry"), ANSWERED]
        return Encoder(trl_s_tokenizer(family, FAMILIES[family]), 10**6).chat(chat)

    assert tokens("developer", "function") == tokens(role, "tool")


@pytest.mark.parametrize(
    ("family", "reply", "part"),
    [
        ("deepseek_r1_distill", turn("assistant", "<think>Cloudless.</think>No."), "last reply's reasoning"),
        ("qwen2_5", ANSWERED | thinking("Cloudless."), "last reply's reasoning"),
        ("gptoss", calling("Oslo", "Bergen"), "a tool call"),
        ("llama3_1", calling("Oslo") | {"content": "Looking."}, "text beside a tool call"),
    ],
)
def test_what_a_template_leaves_out_is_named(family, reply, part, recwarn):
    Encoder(trl_s_tokenizer("qwen3", "</s>"), 10**6).chat([turn("user", 'Rain?\n"Oslo" /think'), reply])
    assert not any("leaves out" in str(each.message) for each in recwarn)
    with pytest.warns(loraga.LoraGAWarning, match=part):
        Encoder(trl_s_tokenizer(family, "</s>"), 10**6).chat([ASKED, reply])


def test_a_start_token_that_is_written_out_comes_once():
    own = tiny.tokenizer()
    start = [("<s>", own.bos_token_id)]
    own.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=start)
    assert Encoder(own).text("<s>Rain.") == Encoder(own).text("Rain.")
    assert Encoder(own).text("Rain.")["input_ids"][0] == own.bos_token_id


def test_rows_that_are_cut_are_counted():
    job = job_for(write([{"question": "Rain?", "answer": "No. " * count} for count in (1, 200, 300)]))
    with pytest.warns(loraga.LoraGAWarning, match="2 of 3 rows reach max_length=512"):
        list(encoded(job, Encoder(tokenizer()), all_examples(job.data)))
