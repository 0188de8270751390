"""Each convergence task turns its data into the inputs, labels and loss that it says."""

import math
import wave

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoTokenizer, BertModel, BertTokenizerFast

from benchmarks.convergence.tasks import TASKS
from tests import oracle, tiny
from tests.benchmarks.test_convergence import setting_of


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


def test_packed_rows_are_full_and_run_on_from_one_another(tmp_path, model_folder):
    (tmp_path / "gsm8k").mkdir()
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / "gsm8k" / name).write_text(
            "".join(f'{{"question": "{n}?", "answer": "<<{n}>>{n}"}}\n' for n in range(5))
        )
    task = TASKS["gsm8k-packed"](setting_of(model_folder, tune_rows=0, longest=8), tmp_path, "cpu")
    assert [len(row["labels"]) for row in task.train] == [8, 8, 8]  # of five texts, of five tokens each
    text = task.encoder.tokenizer.decode([token for row in task.train for token in row["labels"]])
    assert sorted(text.split("</s>")) == [f"{n}?\n{n}" for n in range(5)]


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
