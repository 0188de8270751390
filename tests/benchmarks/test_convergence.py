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
from benchmarks.convergence.study import Arm, Recipe, read_arms
from benchmarks.convergence.summary import finished_tests, race
from benchmarks.convergence.tasks import TASKS, Cola, Gsm8k
from benchmarks.convergence.training import Runner
from tests import oracle, tiny

STUDIES = sorted((Path(__file__).parents[2] / "configs/benchmarks").glob("*.yaml"))
LORA = {"r": 4, "lora_alpha": 8, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]}


def arm_of(model, method="lora", **changes):
    sizes = {"steps": 4, "batch_size": 2, "micro_batch": 1, "tune_rows": 2, "score_every": 2}
    recipe = Recipe(task="gsm8k", model=str(model), warmup=0.1, **sizes)
    return Arm(**{"name": method, "recipe": recipe, "method": method, "lora": LORA, "lr": 1e-3} | changes)


@pytest.fixture
def sums(tmp_path, model_folder):
    (tmp_path / "gsm8k").mkdir()
    rows = [json.dumps({"question": f"{7**n} and 1?", "answer": f"It is {7**n + 1}."}) for n in range(12)]
    for name, part in (("train", rows[2:]), ("test", rows[:2])):
        (tmp_path / f"gsm8k/{name}.jsonl").write_text("\n".join(part))
    return Gsm8k(str(model_folder), tmp_path)


def test_micro_batches_give_the_stock_loss_and_gradient(sums):
    ours, stock = tiny.llama(vocab_size=260), tiny.llama(vocab_size=260)
    micro_batches = sums.batches(sums.train[:5], 2, "cpu")
    Runner(sums, "cpu").backward(ours, micro_batches)
    loss = stock(**sums.batches(sums.train[:5], 5, "cpu")[0]).loss
    loss.backward()
    with torch.no_grad():
        assert sums.score(ours, micro_batches)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for found, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        oracle.assert_close(found.grad, expected.grad, 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_and_a_shared_init_is_not_trained_on(method, sums, model_folder):
    arm, runner = arm_of(model_folder, method, init={"iters": 3}), Runner(sums, "cpu")
    first, again = ([point["loss"] for point in runner(arm.run("test", 1e-3))["curve"]] for _ in range(2))
    assert first[1] < first[0]
    assert again == first


def test_the_trial_inits_follow_their_formulas(sums, model_folder):
    batches, base = sums.batches(sums.train[:3], 1, "cpu"), tiny.llama(vocab_size=260)
    sum(base(**batch).loss for batch in batches).backward()
    u, s, vh = torch.linalg.svd(base.model.layers[0].mlp.down_proj.weight.grad)

    def factors(method):
        run = arm_of(model_folder, method, init={"iters": 3, "gamma": 4, "estimator": "exact"}).run("tune", 0)
        model = METHODS[method](tiny.llama(vocab_size=260), run, iter(batches), sums.loss)
        layer = model.get_base_model().model.layers[0].mlp.down_proj
        return layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach()

    a, b = factors("lora-one")
    oracle.assert_close(b @ a, -(u[:, :4] * s[:4] / s[0]) @ vh[:4] / 4, 1e-3)
    a, b = factors("mirrored")
    assert (b @ a).abs().max() < 1e-6
    oracle.assert_close(a.T @ a, 2 * (64**0.5 / 4) * vh[:2].T @ vh[:2], 1e-3)


def test_cola_counts_the_rows_whose_label_has_the_larger_logit(tmp_path):
    (tmp_path / "cola").mkdir()
    for name in ("train", "dev"):
        (tmp_path / f"cola/{name}.tsv").write_text(
            'x\t1\t\t"He ran.\nx\t0\t*\tRan he the.\nx\t1\t\tWe sat.\n'
        )
    tiny.tokenizer().save_pretrained(tmp_path)
    task = Cola(str(tmp_path), tmp_path)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = tiny.built(
        T5ForConditionalGeneration, T5Config(vocab_size=260, decoder_start_token_id=0, **sizes)
    )
    favoured = torch.zeros(260)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + favoured)
    for letter, push, accuracy in (("a", 1e2, 200 / 3), ("u", 1e4, 100 / 3)):
        favoured[tiny.tokenizer().convert_tokens_to_ids(letter)] = push
        with torch.no_grad():
            assert task.score(model, task.batches(task.test, 2, "cpu"))["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("start", [1e-4, 8e-4, 64e-4])
def test_the_search_brackets_the_best_rate_and_resumes(start, tmp_path):
    def valley(run):
        return {"curve": [{"loss": abs(math.log(run.lr / 8e-4)) if run.lr < 1e-2 else None}]}

    arm = arm_of("any", lr=start, seeds=[1])
    assert {4e-4, 8e-4, 16e-4} <= set(Records(tmp_path, valley).grid(arm))
    assert Records(tmp_path).rate(arm) == 8e-4
    with pytest.raises(Missing, match=r"test.lr0.0008.seed1"):
        Records(tmp_path).tests(arm)
    with pytest.raises(SystemExit, match="other settings"):
        Records(tmp_path).rate(replace(arm, lora=LORA | {"r": 2}))


def test_an_unfinished_arm_shows_its_finished_seeds_and_says_so(tmp_path, capsys):
    arm = arm_of("any", search=False, seeds=[1, 2])
    first = Records(tmp_path, lambda run: {"curve": []}).tests(replace(arm, seeds=[1]))
    assert finished_tests([arm], Records(tmp_path)) == {"lora": first}
    assert "there is no lora.test.lr0.001.seed2.json" in capsys.readouterr().out


def test_a_race_counts_the_init():
    def record(init_seconds, *losses):
        curve = [{"step": 10 * n, "seconds": 50 * n, "loss": loss} for n, loss in enumerate(losses, 1)]
        return {"init_seconds": init_seconds, "curve": curve}

    assert race(record(25, 3, 1), record(0, 4, 2)) == ("0.75", "1.00")
    assert race(record(25, 3, 2.5), record(0, 4, 2)) == ("never", "never")


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.name)
def test_the_stored_records_belong_to_their_study(path):
    arms = read_arms(path)
    assert all(arm.method in METHODS and arm.recipe.task in TASKS for arm in arms.values())
    for file in folder_of(path).glob("*.json"):
        arm, run = arms[file.name.partition(".")[0]], json.loads(file.read_text())["run"]
        assert Records(file.parent).of(arm, arm.run(run["split"], run["lr"], run["seed"]))["run"] == run
