"""A contrastive loss, in sentence-transformers' own trainer."""

from itertools import count

import pytest
import torch
import transformers as hf
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
    SoftmaxLoss,
)
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

import loraga
from benchmarks.convergence.notes import delivery_notes
from tests import oracle, tiny
from tests.trainers import QUIET

NOTES = delivery_notes(160)
TEXTS = [row["note"] for row in NOTES[:4]]


@pytest.fixture
def base(tmp_path):
    config = hf.BertConfig(
        **tiny.SIZES | {"vocab_size": 260}, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    for part in (tiny.built(hf.BertModel, config), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def embedded(model, texts=TEXTS):
    return model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)


def trainer_for(base, folder, recipe, rows=NOTES[:16], size=4, lr=3e-3):
    model = SentenceTransformer(base)
    model.add_adapter(tiny.lora(target_modules=["query", "value", "intermediate.dense"]))
    arguments = SentenceTransformerTrainingArguments(
        str(folder), **QUIET, num_train_epochs=1, per_device_train_batch_size=size, save_steps=2
    )
    options = {
        "loss": MultipleNegativesRankingLoss(model),
        "callbacks": [loraga.LoraGACallback(2, recipe=recipe, lr=lr)],
    }
    return SentenceTransformerTrainer(model, arguments, Dataset.from_list(rows), **options)


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_its_trainer_saves_and_resumes(recipe, base, tmp_path):
    whole, again = (trainer_for(base, tmp_path / name, recipe) for name in ("whole", "again"))
    whole.train()
    again.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    expected = embedded(whole.model)
    assert (expected - embedded(SentenceTransformer(base))).abs().max() > 1e-3
    oracle.assert_close(embedded(again.model), expected, 1e-4)
    whole.model.save(run := str(tmp_path / "run"))
    loaded = SentenceTransformer(base)
    loaded.load_adapter(run)
    for model in (loaded, SentenceTransformer(run), loraga.resume(SentenceTransformer(base), run)):
        oracle.assert_close(embedded(model), expected)
    SentenceTransformer(base).save(str(tmp_path / "pipeline"))
    merged = loraga.merge(tmp_path / "pipeline", run, tmp_path / "merged")
    oracle.assert_close(embedded(SentenceTransformer(str(merged))), expected)


def test_the_run_s_pooling_and_its_trained_dense_layer_come_along(base, tmp_path):
    modules = [Transformer(base), Pooling(64, "cls"), Dense(64, 32)]
    SentenceTransformer(modules=modules).save(pipeline := str(tmp_path / "pipeline"))
    (trainer := trainer_for(pipeline, tmp_path / "steps", "whitened")).train()
    assert not torch.equal(trainer.model[2].linear.weight, modules[2].linear.weight)
    trainer.model.save(run := str(tmp_path / "run"))
    folders = [loraga.export(run, tmp_path / "served").path]
    folders += [loraga.merge(each, run, f"{each}-merged") for each in (base, pipeline)]
    models = [SentenceTransformer(str(folder)) for folder in folders]
    for model in (*models, loraga.resume(SentenceTransformer(pipeline), run)):
        oracle.assert_close(embedded(model), embedded(trainer.model))
    without = SentenceTransformer(base)
    with oracle.unchanged(without), pytest.raises(loraga.LoraGAError, match="2_Dense"):
        loraga.resume(without, run)


def test_a_loss_s_own_classifier_trains_beside_the_whitened_factors(base, tmp_path):
    rows = [row | {"label": number % 2} for number, row in enumerate(NOTES[:16])]
    trainer = trainer_for(base, tmp_path, "whitened", rows, lr="auto")
    trainer.loss = SoftmaxLoss(trainer.model, 64, 2)
    before = (weight := trainer.loss.classifier.weight).detach().clone()
    trainer.train()
    factors, *others = trainer.optimizer.param_groups
    assert "basis" in trainer.optimizer.state[factors["params"][0]]
    assert not torch.equal(weight, before) and all(group["initial_lr"] <= 3e-4 for group in others)


@pytest.mark.parametrize("mini_batch", [None, 1, 3])
def test_a_batch_s_tokens_are_those_of_both_texts_however_the_loss_divides_it(mini_batch, base, tmp_path):
    trainer = trainer_for(base, tmp_path, "whitened", NOTES[:8], lr="auto")
    if mini_batch:
        trainer.loss = CachedMultipleNegativesRankingLoss(trainer.model, mini_batch_size=mini_batch)
    trainer.train()
    texts = [text for row in NOTES[:8] for text in row.values()]
    tokens = sum(trainer.model.preprocess([text])["input_ids"].numel() for text in texts)
    terrain = trainer.model.transformers_model.peft_config["default"].record.terrain
    assert terrain.tokens == pytest.approx(tokens / 2)


def test_the_parts_of_the_init_s_losses_are_not_logged(base, tmp_path):
    class InParts(MultipleNegativesRankingLoss):
        calls = count()

        def forward(self, *arguments):
            return {"part": super().forward(*arguments) + next(self.calls)}

    trainer = trainer_for(base, tmp_path, "whitened")
    trainer.loss = InParts(trainer.model)
    trainer.train()
    first = trainer.state.log_history[0]
    assert first["part"] == pytest.approx(first["loss"], abs=1e-4)


def test_init_puts_the_adapter_inside_the_pipeline(base, tmp_path):
    model = SentenceTransformer(base)
    data = [[model.preprocess([row[key] for row in NOTES[:8]]) for key in ("note", "record")]]

    def loss_fn(model, pair):
        return MultipleNegativesRankingLoss(model)([dict(side) for side in pair], None)

    assert loraga.init(model, data, 1, loss_fn=loss_fn, recipe="whitened") is model
    tiny.train_with(model, data * 2, *loraga.create_optimizer(model, 2, lr=3e-3), loss_fn=loss_fn).save(
        str(tmp_path / "run")
    )
    assert (embedded(model) - embedded(SentenceTransformer(base))).abs().max() > 1e-3
    oracle.assert_close(embedded(SentenceTransformer(str(tmp_path / "run"))), embedded(model))


@pytest.mark.slow
def test_a_real_model_learns_to_match_notes_with_their_records(tmp_path):
    trainer = trainer_for(
        "sentence-transformers/all-MiniLM-L6-v2", tmp_path, "whitened", NOTES[:96], 16, "auto"
    )

    def held_out_loss():
        notes, records = (
            embedded(trainer.model, [row[key] for row in NOTES[96:]]) for key in ("note", "record")
        )
        return torch.nn.functional.cross_entropy(20 * notes @ records.T, torch.arange(len(notes)))

    before = held_out_loss()
    trainer.train()
    assert held_out_loss() < 0.7 * before


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_cross_encoder_s_new_head_is_saved_resumed_and_merged(recipe, base, tmp_path):
    def scores(model):
        return model.predict(list(zip(TEXTS, reversed(TEXTS), strict=True)), convert_to_tensor=True)

    def loss_fn(model, batch):
        return model.model(**batch).loss

    data = [batch | {"labels": torch.tensor([0.0, 1.0])} for batch in tiny.batches()]
    model = loraga.init(CrossEncoder(base, num_labels=1), data, 4, loss_fn=loss_fn, recipe=recipe)
    tiny.train_with(model, data, *loraga.create_optimizer(model, 4, lr=3e-3), loss_fn=loss_fn)
    model.save_pretrained(run := str(tmp_path / "run"))
    for loaded in (
        CrossEncoder(run, num_labels=1),
        loraga.resume(CrossEncoder(base, num_labels=1), run),
        CrossEncoder(str(loraga.merge(base, run, tmp_path / "merged"))),
    ):
        oracle.assert_close(scores(loaded), scores(model))
