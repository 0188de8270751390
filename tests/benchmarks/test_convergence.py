"""The convergence benchmark computes what it says, and resumes."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.records import Missing, Records, folder_of
from benchmarks.convergence.study import Arm, Setting, read_arms
from benchmarks.convergence.summary import finished
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.tasks.generation import Cola, Gsm8k
from benchmarks.convergence.training import Runner
from tests import oracle, tiny

STUDIES = sorted((Path(__file__).parents[2] / "configs/benchmarks").glob("*.yaml"))
LORA = {"r": 4, "lora_alpha": 8, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]}
OPTIONS = dict.fromkeys(["loraga", "init-alone", "step-alone"], {"recipe": "whitened", "iters": 2})


def setting_of(model, **changes):
    sizes = {"steps": 4, "batch_size": 2, "micro_batch": 1, "tune_rows": 2, "test_rows": 3, "longest": 99}
    return Setting(task="gsm8k", model=str(model), **sizes | changes)


def arm_of(model, method="lora", **changes):
    options = OPTIONS.get(method, {"ratio": 2} if method in ("lora-plus", "lora-fast-head") else {})
    usual = {"name": method, "setting": setting_of(model), "method": method, "lora": LORA, "options": options}
    return Arm(**usual | {"lr": 1e-3} | changes)


@pytest.fixture
def sums(tmp_path, model_folder):
    (tmp_path / "gsm8k").mkdir()
    rows = [json.dumps({"question": f"{7**n} and 1?", "answer": f"It is {7**n + 1}."}) for n in range(12)]
    for name, part in (("train", rows[2:]), ("test", rows[:2])):
        (tmp_path / f"gsm8k/{name}.jsonl").write_text("\n".join(part))
    return lambda **changes: Gsm8k(setting_of(model_folder, **changes), tmp_path)


def test_micro_batches_give_the_stock_loss_and_gradient(sums):
    task, ours, stock = sums(micro_batch=2), tiny.llama(vocab_size=260), tiny.llama(vocab_size=260)
    Runner(task).backward(ours, task.batches(task.train[:5]))
    loss = stock(**task.encoder.collate(task.train[:5])).loss
    loss.backward()
    with torch.no_grad():
        assert task.score(ours, task.batches(task.train[:5]))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        oracle.assert_close(found.grad, expected.grad, 1e-5)


def test_the_quick_setting_is_the_whole_model_on_the_tokens_that_occur(sums):
    task = sums(micro_batch=3, last_blocks=1)
    (quick,), whole = task.batches(task.train[:3]), sums(micro_batch=3).batches(task.train[:3])[0]
    occur = sorted({label for row in task.train + task.tune + task.test for label in row["labels"]} - {-100})
    logits = tiny.logits(tiny.llama(vocab_size=260), whole)[:, :-1, occur]
    expected = torch.nn.functional.cross_entropy(logits.mT, quick["labels"][:, 1:])
    assert [occur[label] for label in quick["labels"].flatten() if label >= 0] == whole["labels"][
        whole["labels"] >= 0
    ].tolist()
    oracle.assert_close(task.loss(task.model(), quick), expected)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_the_same_on_a_rerun(method, sums, model_folder):
    arm, runner = arm_of(model_folder, method), Runner(sums())
    rate = 0.05 if method in OPTIONS else 0.01  # on so narrow a model the whitening shrinks a step a lot
    still, first, again = (runner(arm.run(lr, None))["test"]["loss"] for lr in (1e-12, rate, rate))
    assert again == first < still - 0.01


@pytest.fixture
def sentences(tmp_path):
    (tmp_path / "cola").mkdir()
    rows = 'x\t1\t\t"He ran.\nx\t0\t*\tRan he the.\nx\t1\t\tWe sat on it all day.\n'
    for name, copies in (("train", 3), ("dev", 1)):
        (tmp_path / f"cola/{name}.tsv").write_text(
            "".join(rows.replace(".", "." * n) for n in range(1, copies + 1))
        )
    tiny.tokenizer().save_pretrained(tmp_path)
    return Cola(setting_of(tmp_path, tune_rows=0, micro_batch=9), tmp_path)


def small_t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return tiny.built(T5ForConditionalGeneration, T5Config(vocab_size=260, decoder_start_token_id=0, **sizes))


@pytest.mark.parametrize("method", ["lora", "loraga"])
def test_the_t5_shortcuts_give_the_stock_loss_and_gradient(method, sentences):
    (batch,) = sentences.batches(sentences.train)
    run = arm_of("any", method, lora=LORA | {"target_modules": "all-linear"}).run(1e-3, None)
    run = replace(run, options={"iters": 1})
    model = METHODS[method](small_t5(), run, iter([batch]), sentences.loss).model.double().eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:  # away from the start, where the adapter does nothing
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    stock = model(**batch).loss
    sentences.speed_up(model)
    ours = sentences.loss(model, batch)
    assert ours.item() == pytest.approx(stock.item(), rel=1e-6)
    for found, expected in zip(*(torch.autograd.grad(loss, trained) for loss in (ours, stock)), strict=True):
        oracle.assert_close(found, expected, 1e-5)


def test_the_t5_shortcuts_keep_the_dropout(sentences):
    model = small_t5().requires_grad_(False).train()
    sentences.speed_up(model)
    x = (torch.arange(100_000) % 2).float()
    dropped = model.encoder.block[0].layer[1].DenseReluDense.dropout(x)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert not dropped[::2].any()
    assert dropped[1::2].mean().item() == pytest.approx(1, abs=0.01)

    attend, hidden = model.decoder.block[0].layer[1].EncDecAttention, torch.randn(1, 30, 16)
    first, second = (attend(hidden, mask=torch.zeros(1), key_value_states=hidden)[0] for _ in range(2))
    assert not torch.equal(first, second)


def test_cola_counts_the_rows_whose_label_has_the_larger_logit(sentences):
    task, model = sentences, small_t5()
    favoured = torch.zeros(260)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + favoured)
    for letter, push, accuracy in (("a", 1e2, 200 / 3), ("u", 1e4, 100 / 3)):
        favoured[tiny.tokenizer().convert_tokens_to_ids(letter)] = push
        with torch.no_grad():
            assert task.score(model, task.batches(task.test))["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("start", [2.2e-4, 1e-3, 6.8e-3])
def test_the_search_brackets_the_best_rate_and_betas_and_resumes(start, tmp_path, capsys):
    def valley(run):
        loss = abs(math.log(run.lr / (1e-3 if run.betas[0] == 0.6 else 1.5e-3))) / 9 + run.betas[0]
        return {"tune": {"loss": loss if run.lr < 1e-2 else None}}

    arm = arm_of("any", lr=start, betas=[[0.9, 0.99], [0.6, 0.99]], seeds=[0, 1])
    tried = [
        (record["run"]["lr"], record["run"]["betas"][0]) for record in Records(tmp_path, valley).search(arm)
    ]
    assert tried[0] == (1e-3, 0.6) and {(6.8e-4, 0.6), (1.5e-3, 0.6), (1e-3, 0.9)} <= set(tried)
    with pytest.raises(Missing, match="lr0.001.betas0.6-0.99.seed1"):
        Records(tmp_path).seeds(arm)
    assert len(finished(arm, Records(tmp_path))) == 1 and "is not finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="other settings"):
        Records(tmp_path).search(replace(arm, lora=LORA | {"r": 2}))


def test_a_second_epoch_has_the_first_one_s_rows_in_another_order(sums, model_folder):
    def rows(**changes):
        run = arm_of(model_folder, setting=setting_of(model_folder, **changes)).run(None, None)
        return [batch["input_ids"].tolist() for step in Runner(sums()).steps(run) for batch in step]

    once, twice = rows(steps=4), rows(steps=8, epochs=2)
    assert twice[:8] == once != twice[8:] and sorted(twice[8:]) == sorted(once)


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.name)
def test_the_stored_records_belong_to_their_study(path):
    arms = read_arms(path)
    assert all(arm.method in METHODS and arm.setting.task in TASKS for arm in arms.values())
    for file in folder_of(path).glob("*.json"):
        arm, run = arms[file.name.partition(".")[0]], json.loads(file.read_text())["run"]
        assert Records(file.parent).of(arm, arm.run(run["lr"], run["betas"], run["seed"]))["run"] == run
