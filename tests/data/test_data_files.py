"""Files as users save them."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from datasets import Dataset, Features, Json, List

import loraga
from loraga.data.examples import all_examples, some_examples
from tests.data.rows import (
    ANSWERED,
    job_for,
    pairs_in,
    turn,
    write,
)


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
        ("h.csv", "question,answer,note\na,b,\nYes, or no?,No.,\n", "line 3: .* different numbers of cells"),
        ("i.csv", "question,answer,note\nYes, or no?,No.,\na,b,\n", "line 3: .* different numbers of cells"),
        ("j.csv", "id,type,content\n1,text,Hello\n", "not a standard one. The columns are: 'id', 'type'"),
        ("k.txt", '{"messages": []}', "holds JSON"),
        ("l.json", '{"question": {"0": "a"}, "answer": {"0": "b"}}', 'orient="records"'),
        ("m.jsonl", '{"messages": [], "label": false}', "a completion to avoid"),
        ("n.jsonl", json.dumps({"prompt": "a", "completion": str([ANSWERED])}), "turns, written out as text"),
        ("g.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "a completion to avoid"),
    ],
)
def test_what_is_ambiguous_is_refused(name, text, expected):
    Path(name).write_text(text)
    with pytest.raises(loraga.LoraGAError, match=expected):
        list(all_examples(job_for(name).data))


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


@pytest.mark.parametrize("path", ["set/train.parquet", "set"])
def test_a_narrow_float_reads_as_it_was_typed(path):
    Path("set").mkdir()
    columns = {"question": [0.10000000149011612] * 3, "answer": pyarrow.array([3.8, 0, 5], "float32")}
    columns["unused"] = pyarrow.array([None, float("nan"), 1], "float32")
    pyarrow.parquet.write_table(pyarrow.table(columns), "set/train.parquet")
    assert pairs_in(path) == [("0.10000000149011612", answer) for answer in ("3.8", "0.0", "5.0")]


def test_a_folder_s_own_reader_options_are_followed():
    Path("set").mkdir()
    Path("set/train.txt").write_text("One\nline.\n\nTwo.")
    options = "config_name: default\n  data_files: train.txt\n  sample_by: paragraph"
    Path("set/README.md").write_text(f"---\nconfigs:\n- {options}\n---\n")
    assert [example.text for example in all_examples(job_for("set").data)] == ["One\nline.", "Two."]


def test_a_cell_that_starts_with_a_long_rule_is_text():
    Path("rows.csv").write_text(f"question|answer\n{'-' * 200}|No.\n")
    assert pairs_in("rows.csv") == [("-" * 200, "No.")]


def test_a_sample_is_seeded_and_comes_from_the_whole_file():
    name = write({"text": str(number)} for number in range(1000))

    def numbers(seed=0, **keys):
        return [int(example.text) for example in some_examples(job_for(name, **keys).data, 100, seed)]

    assert numbers() == list(range(100))
    assert numbers(shuffle=True) == numbers(shuffle=True) != numbers(1, shuffle=True)
    assert len(set(numbers(shuffle=True))) == 100 and 400 < sum(numbers(shuffle=True)) / 100 < 600


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "question,answer\na,b,\nc,d\n"),
        ("b.csv", "question,answer,note\na,b,,\nc,d,x,\n"),
        ("c.csv", "question,answer,note,\na,b\nc,d,x,\n"),
        ("d.txt", "\nQuestion\tAnswer\r\na\tb\r\nc\td\r\n"),
        (
            "e.json",
            '{"data": [{"question": "a", "answer": "b"}], "v": 2}\n'
            '{"data": [{"question": "c", "answer": "d"}]}',
        ),
    ],
)
def test_trailing_delimiters_a_spreadsheet_s_txt_and_joined_files(name, text):
    Path(name).write_text(text, encoding="utf-16")
    assert pairs_in(name) == [("a", "b"), ("c", "d")]


def test_prose_that_names_a_column_is_no_table():
    Path("a.txt").write_text("Sound, text, and pictures.\nMore.\n")
    assert [each.text for each in all_examples(job_for("a.txt").data)] == [
        "Sound, text, and pictures.",
        "More.",
    ]


def test_padding_is_dropped_outside_quotation_marks_only():
    Path("rows.csv").write_text('question, answer\n Indent it. , "    print(""a"")\n"\n')
    assert pairs_in("rows.csv") == [("Indent it.", '    print("a")\n')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Text\nquestion;answer\na;b\n"),
        ("b.csv", "Conversations,\nquestion,answer\na,b\n"),
        ("c.txt", "My FAQ\t\nquestion\tanswer\na\tb\n"),
        ("d.json", '{"schema": {"fields": [{"name": "a\\"b"}]}, "data": [{"question": "a", "answer": "b"}]}'),
    ],
)
def test_what_stands_above_the_rows_is_passed_over(name, text):
    Path(name).write_text(text)
    assert pairs_in(name) == [("a", "b")]


def test_joined_files_may_have_nested_keys_after_their_rows():
    Path("a.json").write_text('{"data": [{"question": "a", "answer": "b"}], "about": {"v": [1]}}\n' * 2)
    assert pairs_in("a.json") == [("a", "b")] * 2


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.txt", "One\n\tShe checked her mail, messages, and calendar.\ntext\ttexte\n", 3),
        ("b.csv", 'text\nOne\n"Make a table:\nquestion,answer\n2+2,4"\n', 2),
        ("c.json", '{"tags": ["x"], "text": "One", "data": [{"text": "A passage"}]}', 1),
    ],
)
def test_what_only_looks_like_a_header_or_a_wrapper_is_text(name, text, count):
    Path(name).write_text(text)
    texts = [each.text for each in all_examples(job_for(name).data)]
    assert texts[0] == "One" and len(texts) == count


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.json_()], ids=str)
def test_an_answer_in_json_is_text(kind):
    answer = '[{"role": "CEO"}]'
    table = pyarrow.table({"question": ["Who?"], "answer": pyarrow.array([answer], kind)})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert pairs_in("a.parquet") == [("Who?", answer)]


def test_a_lone_column_s_rows_may_name_a_layout():
    Path("a.csv").write_text("Export, 2024\nid,text\n1,messages\n")
    Path("b.csv").write_text("text\nmessages\nsound|text\n")
    found = [each.text for each in all_examples(job_for("a.csv", "b.csv").data)]
    assert found == ["messages", "messages", "sound|text"]


@pytest.mark.parametrize("path", ["set/train.parquet", "set"])
@pytest.mark.parametrize("as_json", [False, True], ids=["structs", "json"])
@pytest.mark.filterwarnings("ignore:Parquet gives all tool calls")
def test_a_call_in_parquet_keeps_its_own_arguments(path, as_json):
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "forecast", "arguments": arguments}}
        return {"messages": [turn("user", "Rain?"), turn("assistant", "", tool_calls=[call])]}

    rows = [chat(city="Oslo"), chat(days=5)]
    Path("set").mkdir()
    features = Features({"messages": List(Json())}) if as_json else None
    Dataset.from_list(rows, features).to_parquet("set/train.parquet")
    assert [{"messages": each.messages} for each in all_examples(job_for(path).data)] == rows
