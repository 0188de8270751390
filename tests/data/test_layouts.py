"""The field's layouts, and columns that are named."""

import json

import pytest

import loraga
from loraga.jobs.config import TrainJob, read_job
from tests.data.rows import ANSWERED, AS_JSON, ASKED, CALL, CALLED, pairs_in, tokens_of, turn, write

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
    "ms-swift's flag, and one as a spreadsheet has it": (
        {"messages": [ASKED, ANSWERED | {"loss": False}, ASKED, ANSWERED | {"Train": "FALSE"}, ANSWERED]},
        [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED | {"weight": 0}, ANSWERED],
    ),
    "ShareGPT with OpenAI's calls": (
        {"conversations": [ASKED, {"from": "gpt", "value": "", "tool_calls": CALLED[1]["tool_calls"]}]},
        CALLED[:2],
    ),
    "ShareGPT with OpenAI's older call, as text": (
        {"conversations": [ASKED, {"from": "gpt", "value": "", "function_call": json.dumps(CALL)}]},
        CALLED[:2],
    ),
    "a system column in parts": (
        {"messages": [ASKED, ANSWERED], "system": [{"text": "Be brief."}]},
        [turn("system", "Be brief."), ASKED, ANSWERED],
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
        ({"text": "Rain?", "output": "No."}, {}, "'output' is left out"),
        ({"messages": [ASKED, ANSWERED, ASKED], "chosen": "No."}, {}, "'chosen' is left out"),
        ({"text": "A line."}, {"split": "test"}, "no splits"),
    ],
)
def test_what_is_left_out_is_named(row, keys, message):
    with pytest.warns(loraga.LoraGAWarning, match=message):
        tokens_of(row, **keys)


def test_braces_are_filled_in_wherever_they_name_a_column():
    name = write([{"Question (en)": "Rain?", "a": "No."}])
    assert pairs_in(name, prompt="{Question (en)} {f(x)}", response="a") == [("Rain? {f(x)}", "No.")]
    with pytest.raises(loraga.LoraGAError, match="is no column"):
        pairs_in(name, prompt="{Question (de)}", response="a")


@pytest.mark.parametrize(("typed", "meant"), [("###", "###"), (" ", " "), ('"\\n"', "\n")])
def test_a_separator_is_taken_as_typed(typed, meant):
    job = read_job(None, [f"data.separator={typed}"], TrainJob, model="any", data={"path": "any"})
    assert job.data.separator == meant


def test_turns_in_a_cell_are_text_only_if_a_template_says_so():
    for written in (json.dumps([ASKED]), str([ASKED])):
        name = write([{"prompt": written, "completion": "No."}])
        with pytest.raises(loraga.LoraGAError, match="turns, written out as text"):
            pairs_in(name)
        assert pairs_in(name, prompt="{prompt}", response="completion") == [(written, "No.")]


def test_a_template_that_leaves_no_response_is_refused():
    with pytest.raises(loraga.LoraGAError, match="line 1: '{a}' is empty"):
        pairs_in(write([{"q": "Rain?", "a": None}]), prompt="q", response="{a}")


def test_a_system_column_goes_with_named_messages():
    row = {"chat": [ASKED, ANSWERED], "system": "Be brief."}
    assert tokens_of(row, messages="chat") == tokens_of(
        {"messages": [turn("system", "Be brief."), *row["chat"]]}
    )
