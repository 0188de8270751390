"""`loraga init`, from the config file to the adapter."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from accelerate.utils.other import get_free_port
from transformers import AutoModelForCausalLM

import loraga
from loraga.cli.main import main
from loraga.jobs.config import read_job
from loraga.jobs.loading import lora_config
from tests import oracle, tiny
from tests.distributed.checks import saved

ROWS = [
    {"question": f'Is "{n}", or {n}½, odd;\nor not?', "answer": f"{n} is {'odd' if n % 2 else 'even'}."}
    for n in range(8)
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CONFIG = """\
model: MODEL
data: {path: rows.jsonl, prompt: question, response: answer}
lora: {r: 4, lora_alpha: 8}
init: {iters: 4, gamma: 10}
output: out
"""


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return text.getvalue()


@pytest.fixture
def command(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(JSONL, encoding="utf-8")

    def run(*words, config=CONFIG, encoding="utf-8"):
        Path("job.yaml").write_bytes(config.replace("MODEL", str(model_folder)).encode(encoding))
        return main(["init", "job.yaml", *words])

    return run


def test_the_adapter_is_that_of_the_masked_gradient_and_resumes(command, model_folder, capsys):
    assert command() == 0
    assert "model.layers.1.mlp.down_proj" in capsys.readouterr().out
    tokenizer, data = tiny.tokenizer(), []
    for first in range(0, 8, 2):
        rows = ROWS[first : first + 2]
        batch = tokenizer(
            [f"{r['question']}\n{r['answer']}</s>" for r in rows], padding=True, return_tensors="pt"
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        labels[:, : len(rows[0]["question"].encode()) + 1] = -100
        data.append({**batch, "labels": labels})
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    expected = tiny.initialised(tiny.llama(vocab_size=260), data, gamma=10)
    assert json.loads(Path("out/loraga.json").read_text())["terrain"]["batch_size"] == 2
    oracle.assert_same_tensors(loraga.resume(base, "out"), expected)


@pytest.mark.parametrize("size", ["", "-1", "1"])
def test_a_process_that_runs_alone_reads_every_batch_whatever_its_rank(size, command, monkeypatch):
    assert command("output=expected") == 0
    monkeypatch.setenv("WORLD_SIZE", size)
    monkeypatch.setenv("RANK", "3")
    assert command() == 0
    found, expected = (Path(name, "adapter_model.safetensors").read_bytes() for name in ("out", "expected"))
    assert found == expected


FILES = {
    "mark and crlf.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "broken after the rows that are needed.jsonl": JSONL.encode() + b"{\xff",
    "array.json": json.dumps(ROWS).encode(),
    "indented.JSON": json.dumps(ROWS, indent=2).encode("utf-16"),
    "lines.json": JSONL.replace('"question"', '"Question"').encode(),
    "plain.csv": table().encode(),
    "excel.csv": ("\ufeffsep=;\n" + table(";", ("QUESTION", "Answer ")) + ";\n")
    .replace("\n", "\r\n")
    .encode(),
    "titled.csv": ("Odd and even, 2026\n\n" + table().replace(".\n", ".\n\n")).encode(),
    "tabs.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", [*FILES, "rows.parquet", "a data set folder"])
def test_files_as_people_save_them_give_the_same_adapter(name, command):
    if name in FILES:
        Path(name).write_bytes(FILES[name])
    elif name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), name)
    else:
        Path(name).mkdir()
        Path(name, "train.jsonl").write_text(JSONL, encoding="utf-8")
    assert command() == command(f"data.path={name}", "output=again") == 0
    oracle.assert_same_tensors(saved(Path("again")), saved(Path("out")))


def test_a_config_as_people_type_it(command):
    typed = (
        "---\n"
        + CONFIG.replace("gamma: 10", "gamma: 1e1").replace("lora_alpha: 8", "lora_alpha: 08")
        + "dtype:\n"
    )
    assert command() == command("output=2026", config=typed.replace("\n", "\r\n"), encoding="utf-8-sig") == 0
    oracle.assert_same_tensors(saved(Path("2026")), saved(Path("out")))


CHAT = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello"),
    ("user", "Hello"),
    ("assistant", "Bye"),
]


@pytest.mark.parametrize(
    ("data", "row", "read", "learned"),
    [
        ({"text": "t"}, {"t": "A line."}, "A line.</s>", "A line.</s>"),
        (
            {"prompt": "{a} + {b} = ", "response": "c"},
            {"a": 1, "b": 2.5, "c": 3.5},
            "1 + 2.5 = 3.5</s>",
            "3.5</s>",
        ),
        (
            {"prompt": "a", "response": "c", "classes": ["bad", "good"]},
            {"a": "So?", "c": 1},
            "So?\ngood</s>",
            "good</s>",
        ),
        (
            {"messages": "m"},
            {"m": [{"role": role, "content": text} for role, text in CHAT]},
            "".join(f"{role}: {text}</s>" for role, text in CHAT),
            "Hello</s>Bye</s>",
        ),
    ],
)
def test_what_is_read_and_what_is_learned(data, row, read, learned, command, capsys):
    Path("rows.jsonl").write_text(json.dumps(row))
    config = yaml.safe_load(CONFIG) | {"data": {"path": "rows.jsonl", **data}}
    assert command("--check", "init.iters=1", config=yaml.safe_dump(config)) == 0
    assert f"First input:  {read!r}\nFirst target: {learned!r}" in capsys.readouterr().out
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "words", [["quantization=nf4", "gradient_checkpointing=true"], ["dtype=bfloat16", "max_length=36"]]
)
def test_loading_options(words, command):
    assert command() == command(*words, "output=other") == 0
    plain, other = oracle.factors(saved(Path("out"))), oracle.factors(saved(Path("other")))
    assert all(0.3 < oracle.overlap(plain[name][0].T, other[name][0].T) < 1 - 1e-6 for name in plain)


def test_an_encoder_decoder(command):
    model, tokenizer = tiny.t5(), tiny.tokenizer()
    model.resize_token_embeddings(len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained("t5")
    assert command("model=t5") == 0
    resumed = loraga.resume(model, "out")
    assert (
        resumed.peft_config["default"].task_type == "SEQ_2_SEQ_LM"
        and len(loraga.report(resumed).layers) == 32
    )


def refusal(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("loraga: error: ") and not Path("out").exists()
    return line


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("output", "ouput", "unknown key 'ouput': did you mean 'output'?"),
        ("prompt", "promt", "unknown key 'data.promt': did you mean 'prompt'?"),
        ("iters", "iter", "unknown key 'init.iter': did you mean 'iters'?"),
        ("lora_alpha", "lora_alfa", "unknown key 'lora.lora_alfa': did you mean 'lora_alpha'?"),
        ("r: 4", "r: 4, use_rslora: 'false'", "lora.use_rslora must be true or false"),
        ("r: 4", "r: 0", "lora.r"),
        ("iters: 4", "iters: four", "init.iters must be a whole number"),
        ("gamma: 10", "gamma: -1", "gamma must be"),
        ("output: out", "", "'output' is missing"),
        ("output: out", "output: out\noutput: b", "line 6: the key 'output' is repeated"),
        ("output: out", "output: &a out\ndtype: *a", "line 6: aliases"),
        ("output: out", "output: out\n\tdtype: auto", "line 6"),
        ("output: out", "output: .", "already holds something"),
        ("output: out", "output: out\ndtype: bf16", "Valid: auto, float32, bfloat16"),
        ("output: out", "output: out\nmax_length: 5", "cuts off every response"),
        (", response: answer", "", "data needs text, or prompt and response"),
        pytest.param("output: out", "#" * 70_000, "at most 65,536 characters", id="too large"),
    ],
)
def test_a_bad_config_gets_one_line(old, new, expected, command, capsys):
    assert command(config=CONFIG.replace(old, new)) == 1
    line = refusal(capsys)
    assert "job.yaml" in line and expected in line


BAD_FILES = {
    "a.jsonl, line 2: there is no column 'answer'. The columns are: 'question', 'reply'": (
        b'\n{"question": "a", "reply": "b"}'
    ),
    "b.jsonl, line 2: not valid JSON": b'{"question": "a", "answer": "b"}\n{"question": "a", answer}\n',
    "c.jsonl, line 1: 'answer' must be text, not None": b'{"question": "a", "answer": null}',
    "d.jsonl, line 1: a row may have at most 1,000,000": b'{"question": "' + b"a" * 3_000_000,
    "e.jsonl: there are no rows": b"\n",
    "f.csv, line 3: this is not UTF-8": "question,answer\na,b\ncafé,c\n".encode("cp1252"),
    "g.csv, line 2: the row has 3 cell(s)": b"question,answer\na, b,c\n",
    "h.csv, line 2: the quotation marks": b'question,answer\n"a,b\nc,d\n',
    "i.csv, line 1: there is more than one column 'answer'": b"question,Answer,ANSWER\na,b,c\n",
    "j.csv, line 1: there is no column 'question'. The columns are: 'q', 'a'": b"q;a\n1;2\n",
    "k.csv, line 2: a row may have at most": b"question,answer\n" + b"a" * 3_000_000,
    "l.csv, line 2: 'answer' is empty": b"question,answer\na,\n",
    "m.parquet: cannot be read as Parquet": b"question,answer\n",
    "n.xlsx: the name must end in": b"PK",
    "o.csv: cannot be read: No such file": None,
}


@pytest.mark.parametrize("expected", BAD_FILES)
def test_bad_data_gets_one_line_before_the_model_is_looked_for(expected, command, capsys):
    name = expected.partition(":")[0].partition(",")[0]
    if BAD_FILES[expected] is not None:
        Path(name).write_bytes(BAD_FILES[expected])
    assert command(f"data.path={name}", "model=/no/such/model") == 1
    assert expected in refusal(capsys)


def test_remote_code_runs_only_when_the_config_asks(command, capsys):
    Path("custom").mkdir()
    Path("custom/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
    Path("custom/own.py").write_text("open('ran', 'w').close()\nraise ValueError('far enough')")
    assert command("model=custom") == 1
    assert "trust_remote_code" in refusal(capsys) and not Path("ran").exists()
    command("model=custom", "trust_remote_code=true")
    assert Path("ran").exists()


LAUNCHERS = {
    "torchrun": "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2",
    # --multi_gpu only chooses the launcher. Without a GPU the ranks use gloo.
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={port}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_shares_out_the_batches(launcher, command):
    assert command("init.estimator=exact") == 0
    launch = ["-m", *LAUNCHERS[launcher].format(port=get_free_port()).split()]
    job = ["-m", "loraga", "init", "job.yaml", "init.estimator=exact", "init.iters=2", "output=two"]
    subprocess.run([sys.executable, *launch, *job], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    oracle.assert_same_subspaces(saved(Path("two")), saved(Path("out")), 0.99999)


@pytest.mark.parametrize(
    "path",
    sorted(set(Path("configs").resolve().glob("*.yaml")) - {Path("configs/train.yaml").resolve()}),
    ids=lambda path: path.name,
)
def test_the_example_configs_are_valid(path, tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    job = read_job(path)
    assert lora_config(job).r == job.lora["r"]
    # The Hub's models and data are swapped for tiny ones with the same columns.
    chat = [{"role": role, "content": text} for role, text in CHAT]
    columns = dict.fromkeys(["sentence", "query", "response", "question", "answer"], "Some words to read.")
    Path("rows.jsonl").write_text(json.dumps(columns | {"label": 1, "messages": chat}))
    data = [] if Path(job.data.path[0]).is_file() else ["data.path=rows.jsonl"]
    assert main(["init", str(path), f"model={model_folder}", "init.iters=1", *data]) == 0
    assert loraga.report(loraga.resume(tiny.llama(vocab_size=260), job.output)).batches_used == 1
