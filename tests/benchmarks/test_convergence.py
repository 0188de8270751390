"""The convergence benchmark computes what it says, and resumes."""

import json
import math
import wave
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoTokenizer, BertModel, BertTokenizerFast, T5Config, T5ForConditionalGeneration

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


def test_a_digit_is_enlarged_and_keeps_its_label(tmp_path):
    (tmp_path / "digits").mkdir()
    rows = [[4 * label] * 32 + [0] * 32 + [label] for label in range(5)]
    (tmp_path / "digits/digits.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    task = TASKS["digits-head"](
        setting_of("any", tune_rows=1, test_rows=2, longest=16, micro_batch=2), tmp_path
    )
    assert sorted(row[-1] for row in task.train + task.tune) == [0, 1, 2]
    (batch,) = task.batches(task.test)
    assert batch["labels"].tolist() == [3, 4] and batch["pixel_values"].shape == (2, 3, 16, 16)
    assert batch["pixel_values"][1, 2, ::15, 5].tolist() == pytest.approx([0.55 / 0.225, -2])


def test_a_digit_gets_the_same_noise_in_any_batch_as_much_as_its_timestep_says(tmp_path):
    (tmp_path / "digits").mkdir()
    (tmp_path / "digits/digits.csv").write_text("\n".join(",".join([str(4 * n)] * 65) for n in range(5)))
    sizes = {"tune_rows": 0, "test_rows": 2, "longest": 16}
    alone, together = (
        TASKS["denoising"](setting_of("any", micro_batch=n, **sizes), tmp_path) for n in (1, 3)
    )
    (batch,) = together.batches(together.train)
    assert torch.equal(batch["sample"], torch.cat([each["sample"] for each in alone.batches(alone.train)]))
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[batch["timestep"]].view(-1, 1, 1, 1)
    pictures = torch.tensor([row[0] / 8 - 1 for row in together.train]).view(-1, 1, 1, 1)
    oracle.assert_close(batch["sample"], kept.sqrt() * pictures + (1 - kept).sqrt() * batch["noise"])
    assert len(batch["timestep"].unique()) == 3


def record_tones(data, lengths):
    (folder := data / "fsdd/recordings").mkdir(parents=True)
    for name, length in lengths.items():
        with wave.open(str(folder / f"{name}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((9000 * (torch.arange(length) * torch.pi / 20).sin()).short().numpy().tobytes())


@pytest.mark.slow
def test_a_dictation_s_labels_are_its_words_and_fit_the_cut_window(tmp_path):
    record_tones(tmp_path, {f"{digit}_a_{take}": 800 for digit in range(5) for take in (0, 5)})
    task = TASKS["dictation"](setting_of("openai/whisper-tiny", longest=40, micro_batch=3), tmp_path)
    (batch,) = task.batches(task.test)
    tokenizer, model = AutoTokenizer.from_pretrained(task.setting.model), task.model()
    for row, labels in zip(task.test, batch["labels"], strict=True):
        words = "".join(f" {word}" for _, word in row)
        assert tokenizer.decode(labels) == f"<|en|><|transcribe|><|notimestamps|>{words}<|endoftext|>"
    assert model.get_encoder()(batch["input_features"]).last_hidden_state.shape[:2] == (3, 40)


def test_a_recording_is_resampled_and_spelt(tmp_path):
    record_tones(tmp_path, {"6_a_4": 400, "3_a_0": 800, "1_a_1": 4000, "2_a_5": 400})
    task = TASKS["speech-head"](
        setting_of("any", tune_rows=0, test_rows=9, longest=8, micro_batch=2), tmp_path
    )
    (batch,) = task.batches(task.test)
    assert len(task.train) == 1 and batch["labels"].tolist() == [[19, 9, 24, -100, -100], [20, 8, 18, 5, 5]]
    expected = 2**0.5 * (torch.arange(1600) * torch.pi / 40).sin()
    assert torch.allclose(batch["input_values"][1], expected, atol=2e-3)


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


def test_a_description_s_words_are_labelled_by_their_place_in_the_command(tmp_path):
    (tmp_path / "nl2bash").mkdir()
    (tmp_path / "nl2bash/all.nl").write_text('List\nFind "ab" in /c.\n')
    (tmp_path / "nl2bash/all.cm").write_text("dir\nfind /c -name 'ab'\n")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "find", '"', "a", "##b", "in", "/", "c", "."]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(tmp_path).save_pretrained(tmp_path)
    slots, span, length = (
        TASKS[f"{name}-head"](setting_of(tmp_path, tune_rows=0), tmp_path)
        for name in ("slots", "span", "length")
    )
    nowhere, elsewhere, name, no = slots.NOWHERE, slots.ELSEWHERE, slots.FLAGS.index("-name"), -100
    assert slots.train[0]["labels"] == [no, nowhere, name, no, no, no, nowhere, elsewhere, no, no, no]
    assert [span.train[0]["labels"], span.test[0]["labels"]] == [[2, 5], [0, 0]]
    assert length.train[0]["labels"] == [math.log2(18)]


def test_a_scene_s_boxes_and_masks_lie_on_its_digits(tmp_path):
    (tmp_path / "digits").mkdir()
    rows = [[1 + number % 10] * 64 + [number % 10] for number in range(700)]  # each as bright as its class
    (tmp_path / "digits/digits.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    setting = setting_of("any", longest=24, micro_batch=3)
    tasks = [TASKS[name](setting, tmp_path) for name in ("segments-patches", "detection")]
    (masks,), (boxes,) = (task.batches(task.test) for task in tasks)
    shown = (((masks["pixel_values"][:, 0] * 0.225 + 0.45) * 16).round().long() - 1) % 11
    assert torch.equal(shown, masks["labels"])
    for picture, objects in zip(shown, boxes["labels"], strict=True):
        drawn = torch.full_like(picture, 10)
        for label, (x, y, width, height) in zip(objects["class_labels"], 24 * objects["boxes"], strict=True):
            left, top, right, bottom = (
                round(float(v)) for v in (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            )
            drawn[top:bottom, left:right] = label
        assert torch.equal(drawn, picture)


def test_the_retrieval_loss_is_sentence_transformers(tmp_path):
    (tmp_path / "nl2bash").mkdir()
    texts, commands = ["a", "a b", "b b a c", "c"], ["a", "b", "c a", "c c b"]
    for name, lines in ("all.nl", texts), ("all.cm", commands):
        (tmp_path / "nl2bash" / name).write_text("\n".join(lines))
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abc"]))
    BertTokenizerFast.from_pretrained(tmp_path).save_pretrained(tmp_path)
    tiny.bert(BertModel).save_pretrained(tmp_path)
    task = TASKS["retrieval"](setting_of(tmp_path, tune_rows=0, micro_batch=3), tmp_path)
    (batch,) = task.batches(task.train)
    stock = SentenceTransformer(str(tmp_path))
    first, second = (stock.encode(each[1:], convert_to_tensor=True) for each in (texts, commands))
    expected = MultipleNegativesRankingLoss(stock).compute_loss_from_embeddings([first, second], None)
    assert task.loss(task.model(), batch).item() == pytest.approx(expected.item(), rel=1e-4)


def write_commands(folder):
    (folder / "nl2bash").mkdir()
    commands = [f"{utility} {number}" for utility in ("ls", "cp") for number in range(6)]
    for name, lines in ("all.nl", [f"do {each}" for each in commands]), ("all.cm", commands):
        (folder / "nl2bash" / name).write_text("\n".join(lines))


@pytest.mark.slow
def test_the_reranking_loss_prefers_a_description_s_own_command(tmp_path):
    write_commands(tmp_path)
    setting = setting_of("cross-encoder/ms-marco-MiniLM-L6-v2", tune_rows=0, micro_batch=99)
    task = TASKS["reranking"](setting, tmp_path)
    model = task.model().eval()

    def score(row):
        return model(**{name: torch.tensor([values]) for name, values in row.items()}).logits[0, 0]

    margins = torch.stack([score(own) - score(rival) for own, rival in task.train])
    assert (margins > 0).all()  # each description here quotes its command
    (batch,) = task.batches(task.train)
    assert task.loss(model, batch).item() == pytest.approx((-margins).exp().log1p().mean().item(), rel=1e-3)


def test_the_dpo_loss_compares_a_description_s_command_with_another_of_its_utility(tmp_path):
    write_commands(tmp_path)
    for part in (tiny.llama(vocab_size=260), tokenizer := tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    task = TASKS["dpo"](setting_of(tmp_path, tune_rows=0, micro_batch=99), tmp_path)
    policy, reference = tiny.llama(seed=1, vocab_size=260), task.model()

    def reward(row):
        batch = {name: torch.tensor([values]) for name, values in row.items()}
        return (reference(**batch).loss - policy(**batch).loss) * (batch["labels"] != -100).sum()

    for chosen, rejected in ([tokenizer.decode(row["input_ids"]) for row in pair] for pair in task.train):
        assert chosen[3:7] == chosen[8:12] != rejected[8:12] and chosen[:10] == rejected[:10]
    expected = [
        torch.log1p(torch.exp(0.1 * (reward(worse) - reward(better)))) for better, worse in task.train
    ]
    (batch,) = task.batches(task.train)
    assert task.loss(policy, batch).item() == pytest.approx(torch.stack(expected).mean().item(), rel=1e-4)


def test_wikitext_s_sentences_are_put_back_together_and_every_token_is_a_label(tmp_path, model_folder):
    kept = "The mill ( built in 1820 ) was the town 's largest , with a 3 @.@ 5 @-@ metre wheel"
    (tmp_path / "wikitext").mkdir()
    for name in ("valid.txt", "test.txt"):
        lines = f" = Mill = \n \n {kept} . It burned . {kept} of <unk> . \n"
        (tmp_path / "wikitext" / name).write_text(lines)
    task = TASKS["wiki-sentences"](setting_of(model_folder, tune_rows=0, longest=999), tmp_path, "cpu")
    assert task.read(tmp_path)[0] == [
        ("", "The mill (built in 1820) was the town's largest, with a 3.5-metre wheel.")
    ]
    (row,) = task.train
    assert row["labels"] == row["input_ids"]


def test_a_chat_s_labels_are_its_reply_or_all_of_it_and_its_base_has_the_study_s_dtype(
    tmp_path, model_folder
):
    (tmp_path / "e2e").mkdir()
    for name in ("devset.csv", "testset_w_refs.csv"):
        (tmp_path / "e2e" / name).write_text("mr,ref\nname[Inn],The Inn.\n")
    setting = setting_of(model_folder, tune_rows=0, longest=99, dtype="bfloat16")
    for name, learned in (("chat", ""), ("chat-whole", "user: name[Inn]</s>assistant: ")):
        task = TASKS[name](setting, tmp_path, "cpu")
        labels = [label for label in task.train[0]["labels"] if label != -100]
        assert task.encoder.tokenizer.decode(labels) == f"{learned}The Inn.</s>"
    assert task.model().dtype == torch.bfloat16
