"""The convergence benchmark computes what it says, and resumes."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from benchmarks.convergence.trials import kept_capture
from transformers import T5Config, T5ForConditionalGeneration

from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.records import Missing, Records, folder_of
from benchmarks.convergence.study import Arm, Recipe, read_arms
from benchmarks.convergence.summary import finished_tests, race
from benchmarks.convergence.tasks import TASKS, Cola, Gsm8k
from benchmarks.convergence.training import Runner
from loraga.maths.lowrank import svd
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
    arm, runner = arm_of(model_folder, method, init={"iters": 4}), Runner(sums, "cpu")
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


def test_kept_capture_is_the_share_that_dense_projections_take():
    generator = torch.Generator().manual_seed(0)
    earlier, change = torch.randn(2, 20, 12, generator=generator)
    before, gradient = svd(earlier), earlier + change
    expected = oracle.capture(gradient, before.v[:, :3].T, before.u[:, 3:6])
    assert kept_capture(before, svd(gradient), 3) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("settled", "read"), [(0.0, 8), (1.1, 16)])
def test_auto_iters_stops_once_settled_and_gives_lora_ga(settled, read, sums, model_folder):
    batches, base = sums.batches(sums.train * 2, 1, "cpu"), tiny.llama(vocab_size=260)
    run = arm_of(model_folder, "auto-iters", init={"iters": 16, "settled": settled}).run("tune", 0)
    unread = iter(batches)
    model = METHODS["auto-iters"](tiny.llama(vocab_size=260), run, unread, sums.loss)
    assert len(batches) - len(list(unread)) == read
    oracle.assert_close(model(**batches[0]).logits, base(**batches[0]).logits, 1e-4)
    sum(base(**batch).loss for batch in batches[:read]).backward()
    layer = model.get_base_model().model.layers[0].mlp.down_proj
    a, b = layer.lora_A["default"].weight.detach(), layer.lora_B["default"].weight.detach()
    assert oracle.capture(base.model.layers[0].mlp.down_proj.weight.grad, a, b) > 0.999


@pytest.fixture
def sentences(tmp_path):
    (tmp_path / "cola").mkdir()
    rows = 'x\t1\t\t"He ran.\nx\t0\t*\tRan he the.\nx\t1\t\tWe sat on it all day.\n'
    for name, copies in (("train", 3), ("dev", 1)):
        (tmp_path / f"cola/{name}.tsv").write_text(rows * copies)
    tiny.tokenizer().save_pretrained(tmp_path)
    return Cola(str(tmp_path), tmp_path)


def small_t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return tiny.built(T5ForConditionalGeneration, T5Config(vocab_size=260, decoder_start_token_id=0, **sizes))


@pytest.mark.parametrize("method", ["full", "lora", "loraga"])
def test_the_t5_shortcuts_give_the_stock_loss_and_gradient(method, sentences):
    (batch,) = sentences.batches(sentences.train, 9, "cpu")
    run = arm_of("any", method, lora=LORA | {"target_modules": "all-linear"}, init={"iters": 1}).run(
        "tune", 0
    )
    model = METHODS[method](small_t5(), run, iter([batch]), sentences.loss).double().eval()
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


def test_a_search_on_the_test_file_reuses_its_best_run(tmp_path):
    def valley(run):
        return {"curve": [{"loss": abs(math.log(run.lr / 1e-3))}]}

    (best,) = Records(tmp_path, valley).tests(arm_of("any", search_on_test=True, seeds=[1]))
    assert best["run"]["lr"] == 1e-3
    names = {f"lora.test.lr{lr}.seed1.json" for lr in (0.0005, 0.001, 0.002)}
    assert {path.name for path in tmp_path.iterdir()} == names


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
