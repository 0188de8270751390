"""Heads and poolers that a task's class adds to a checkpoint: they are saved, or named in a warning."""

import copy

import pytest
import torch
import transformers as hf
from peft import get_peft_model

import loraga
from tests import oracle, tiny

XLNET = hf.XLNetConfig(vocab_size=tiny.VOCABULARY, d_model=32, n_layer=1, n_head=2, d_inner=48, dropout=0)
T5 = hf.T5Config(
    vocab_size=tiny.VOCABULARY,
    d_model=32,
    d_kv=8,
    d_ff=48,
    num_layers=1,
    num_heads=4,
    decoder_start_token_id=0,
)


def ended_rows(**labels):
    rows = [
        batch["input_ids"].index_fill(1, torch.tensor(15), T5.eos_token_id) for batch in tiny.batches(rows=8)
    ]
    return [{"input_ids": ids} | {key: ids[:, 1] % count for key, count in labels.items()} for ids in rows]


@pytest.mark.filterwarnings("error:.*may start random")
@pytest.mark.parametrize(
    ("cls", "labels"),
    [
        (hf.XLNetForSequenceClassification, {"labels": 2}),
        (hf.XLNetForQuestionAnsweringSimple, {"start_positions": 3, "end_positions": 5}),
    ],
)
def test_the_default_config_saves_a_head_of_any_name(cls, labels, tmp_path):
    tiny.built(hf.XLNetModel, XLNET).save_pretrained(tmp_path / "base")
    data = ended_rows(**labels)
    model = tiny.train(loraga.init(cls.from_pretrained(tmp_path / "base"), data, 4), data).eval()
    model.save_pretrained(tmp_path / "run")
    loaded = oracle.stock_load(cls.from_pretrained(tmp_path / "base"), tmp_path / "run").eval()
    oracle.assert_close(loaded(**data[0]).loss, model(**data[0]).loss)


@pytest.mark.parametrize(
    ("saved_as", "kept", "warns"),
    [
        (hf.T5Model, None, True),
        (hf.T5Model, ["classification_head"], False),
        (hf.T5ForSequenceClassification, None, False),
    ],
)
def test_a_new_head_that_would_not_be_saved_is_named(saved_as, kept, warns, tmp_path, recwarn):
    """PEFT's task type knows only a few heads' names."""
    saved = tiny.built(saved_as, copy.deepcopy(T5))
    if saved_as is hf.T5ForSequenceClassification:
        torch.nn.init.constant_(saved.classification_head.out_proj.bias, 0.01)  # as if trained
    saved.save_pretrained(tmp_path)
    config = tiny.lora(task_type="SEQ_CLS", target_modules=["q", "v"], modules_to_save=kept)

    def load():
        return hf.T5ForSequenceClassification.from_pretrained(tmp_path)

    def warnings():
        return sum("classification_head may start random" in str(each.message) for each in recwarn)

    tiny.initialised(load(), ended_rows(labels=2), config).save_pretrained(tmp_path / "run")
    assert warnings() == warns
    loraga.resume(load(), tmp_path / "run")
    assert warnings() == 2 * warns


@pytest.mark.parametrize(
    ("has_pooler", "kept", "warns"), [(False, None, True), (False, ["pooler"], False), (True, None, False)]
)
def test_a_new_pooler_that_would_not_be_saved_is_named(has_pooler, kept, warns, tmp_path, recwarn):
    saved = tiny.bert(hf.BertForPreTraining if has_pooler else hf.BertForMaskedLM)
    if has_pooler:
        torch.nn.init.constant_(saved.bert.pooler.dense.bias, 0.01)  # as if trained
    saved.save_pretrained(tmp_path)
    config = tiny.lora(task_type="SEQ_CLS", target_modules=["query"], modules_to_save=kept)
    tiny.initialised(hf.BertForSequenceClassification.from_pretrained(tmp_path), ended_rows(labels=2), config)
    assert any("bert.pooler may start random" in str(each.message) for each in recwarn) == warns


@pytest.mark.parametrize("classes", [2, 3, 64])  # BERT has two token types, and here 64 positions
def test_a_merge_names_a_head_that_replaced_one_of_its_shape(classes, batches, tmp_path):
    stored = tiny.bert(hf.BertForTokenClassification, num_labels=classes, max_position_embeddings=64)
    stored.save_pretrained(tmp_path / "base")
    base = type(stored).from_pretrained(tmp_path / "base")
    base.classifier = torch.nn.Linear(64, classes)
    data = [batch | {"labels": batch["labels"] % classes} for batch in batches]
    with pytest.warns(loraga.LoraGAWarning, match="classifier may start random"):
        tiny.initialised(base, data, tiny.lora(target_modules=["query"])).save_pretrained(tmp_path / "run")
    with pytest.warns(loraga.LoraGAWarning, match="had classifier, which neither"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")


@pytest.mark.filterwarnings("error::loraga.LoraGAWarning")
def test_a_new_module_may_be_saved_by_its_parts(batches, tmp_path):
    tiny.bert(hf.BertForMaskedLM).save_pretrained(tmp_path / "base")
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    data = [batch | {"labels": batch["labels"][:, 0] % 2} for batch in batches]
    config = tiny.lora(target_modules=["value"], modules_to_save=["classifier", "pooler.dense"])
    model = tiny.train(tiny.initialised(base, data, config, recipe="whitened"), data)
    model.save_pretrained(tmp_path / "run")
    merged = type(base).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged, data[0]), tiny.logits(model, data[0]))


@pytest.mark.parametrize("targets", [["query"], ["query", "classifier"]])
@pytest.mark.parametrize("stored_as", [hf.BertForMaskedLM, hf.BertForTokenClassification])
def test_a_merge_names_a_new_head_that_was_not_saved(stored_as, targets, tmp_path, recwarn):
    tiny.bert(stored_as).save_pretrained(tmp_path / "base")
    labels = {"num_labels": 9, "ignore_mismatched_sizes": True}
    built = hf.BertForTokenClassification.from_pretrained(tmp_path / "base", **labels)
    built.save_pretrained(tmp_path / "as-built")
    data = [batch | {"labels": batch["labels"] % 9} for batch in tiny.batches()]
    model = tiny.train(tiny.initialised(built, data, tiny.lora(target_modules=targets)), data)
    model.save_pretrained(tmp_path / "run")

    if "classifier" in targets:  # its factors have nothing to be added to
        with pytest.raises(loraga.LoraGAError, match="classifier"):
            loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "headless")
    else:
        with pytest.warns(loraga.LoraGAWarning, match="had classifier, which neither"):
            loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "headless")
    recwarn.clear()
    whole = loraga.merge(tmp_path / "as-built", tmp_path / "run", tmp_path / "whole")
    assert not [each for each in recwarn if each.category is loraga.LoraGAWarning]
    merged = hf.BertForTokenClassification.from_pretrained(whole)
    oracle.assert_close(tiny.logits(merged, data[0]), tiny.logits(model, data[0]))


def whisper_classifier():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 8, "vocab_size": 8, "pad_token_id": 0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    batch = {"input_features": torch.randn(4, 8, 16), "labels": torch.arange(4) % 2}
    return hf.WhisperModel(hf.WhisperConfig(**sizes)), hf.WhisperForAudioClassification, "projector", batch


def speech_recogniser():
    convolutions = {"conv_dim": [32], "conv_stride": [4], "conv_kernel": [8], "num_conv_pos_embeddings": 8}
    config = hf.Wav2Vec2Config(**tiny.SIZES, **convolutions, mask_time_prob=0, layerdrop=0)
    batch = {"input_values": torch.randn(4, 64), "labels": torch.randint(1, 9, (4, 3))}
    return hf.Wav2Vec2Model(config), hf.Wav2Vec2ForCTC, "lm_head", batch


@pytest.mark.parametrize("case", [whisper_classifier, speech_recogniser])
def test_a_speech_model_s_new_layers_are_saved_or_named(case, tmp_path):
    torch.manual_seed(0)
    backbone, cls, new, batch = case()
    backbone.save_pretrained(base := tmp_path / "base")
    with pytest.warns(loraga.LoraGAWarning, match=f"{new}.* may start random"):
        tiny.initialised(cls.from_pretrained(base), [batch], tiny.lora(target_modules=["q_proj"]))
    model = tiny.train(loraga.init(cls.from_pretrained(base), [batch], 1), [batch], rate=1e-4)
    model.save_pretrained(run := tmp_path / "run")
    merged = cls.from_pretrained(loraga.merge(base, run, tmp_path / "merged"))
    for loaded in (oracle.stock_load(cls.from_pretrained(base), run), merged):
        oracle.assert_close(tiny.logits(loaded, batch), tiny.logits(model, batch))


def test_a_segmentation_model_s_new_head_is_named(tmp_path):
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [16], "patch_sizes": [3], "strides": [2]}
    config = hf.SegformerConfig(**sizes, num_encoder_blocks=1, num_attention_heads=[2], mlp_ratios=[2])
    tiny.built(hf.SegformerModel, config).save_pretrained(tmp_path)
    base = hf.SegformerForSemanticSegmentation.from_pretrained(tmp_path)
    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.randint(2, (2, 8, 8))}
    with pytest.warns(loraga.LoraGAWarning) as caught:
        tiny.initialised(base, [batch], tiny.lora(target_modules=".*(query|q_proj)"))
    assert any("decode_head may start random" in str(each.message) for each in caught)


def test_the_default_config_saves_a_new_head(tmp_path):
    tiny.bert(hf.BertForMaskedLM).save_pretrained(tmp_path / "base")

    def load():
        return hf.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)

    data = [{**batch, "labels": batch["input_ids"][:, 1] % 3} for batch in tiny.batches(rows=8)]
    model = tiny.train(loraga.init(load(), data, 4), data)
    model.save_pretrained(tmp_path / "run")
    merged = type(load()).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    for other in (
        oracle.stock_load(load(), tmp_path / "run"),
        loraga.resume(load(), tmp_path / "run"),
        merged,
    ):
        oracle.assert_close(tiny.logits(other.eval(), data[0]), tiny.logits(model, data[0]))


@pytest.mark.filterwarnings("error:.*may start random")
def test_what_the_loader_left_random_is_saved_whatever_its_name_or_values(batches, tmp_path):
    tiny.bert(hf.BertForMaskedLM).save_pretrained(tmp_path / "base")

    def load(seed):
        torch.manual_seed(seed)
        options = {"type_vocab_size": 5, "num_hidden_layers": 3, "ignore_mismatched_sizes": True}
        return hf.BertForMaskedLM.from_pretrained(tmp_path / "base", **options)

    model = tiny.train(loraga.init(load(0), batches, 4), batches)
    new = {"bert.embeddings.token_type_embeddings", "bert.encoder.layer.2"}
    assert set(model.peft_config["default"].modules_to_save) == new
    assert "cls.predictions.decoder" not in oracle.factors(model)
    model.save_pretrained(tmp_path / "run")
    merged = hf.BertForMaskedLM.from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    )
    for other in (oracle.stock_load(load(1), tmp_path / "run"), merged):
        oracle.assert_close(tiny.logits(other.eval()), tiny.logits(model))


def after_an_earlier_stage(base):
    base.config.pad_token_id = 0
    return get_peft_model(base, tiny.lora(modules_to_save=["lm_head", "norm"])).merge_and_unload()


@pytest.mark.filterwarnings("error:.*may start random")
def test_a_loaded_head_is_not_new_whatever_its_values(batches, tmp_path):
    trained = tiny.bert(hf.BertForSequenceClassification, num_labels=3)
    trained.classifier.reset_parameters()
    trained.save_pretrained(tmp_path)
    batch = batches[0] | {"labels": batches[0]["input_ids"][:, 0] % 2}
    model = tiny.initialised(
        type(trained).from_pretrained(tmp_path), [batch], tiny.lora(target_modules=["value"])
    )
    assert model.peft_config["default"].modules_to_save is None


@pytest.mark.filterwarnings("error:.*may start random")
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda m: m.double(),
        lambda m: m.resize_token_embeddings(104) and m,
        after_an_earlier_stage,
    ],
)
def test_a_loaded_weight_is_not_taken_for_a_new_one(change, batches, tmp_path):
    tiny.llama().save_pretrained(tmp_path)
    model = loraga.init(change(hf.LlamaForCausalLM.from_pretrained(tmp_path)), batches, 4)
    assert model.peft_config["default"].modules_to_save is None


def test_a_ctc_head_has_a_rate_of_its_own(tmp_path):
    backbone, cls, _, batch = speech_recogniser()
    backbone.save_pretrained(tmp_path)
    model = loraga.init(cls.from_pretrained(tmp_path), [batch], 1, recipe="whitened")
    optimizer, schedule = loraga.create_optimizer(model, 40)
    weight = model.get_base_model().lm_head.weight
    tiny.train_with(model, [batch], optimizer)
    assert optimizer.state[weight]["gain"] > 1 and schedule.base_lrs[1] > 3e-4


@pytest.mark.parametrize("copied", [False, True])
def test_an_untied_head_is_new_unless_it_is_a_copy_of_the_embeddings(copied, batches, tmp_path):
    tiny.llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    base = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base", tie_word_embeddings=False)
    if copied:
        base.lm_head.weight.data = base.model.embed_tokens.weight.data.clone()
    model = tiny.train(loraga.init(base, batches, 4), batches)
    assert model.peft_config["default"].modules_to_save == (None if copied else ["lm_head"])
    model.save_pretrained(tmp_path / "run")
    merged = type(base).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))


def test_a_table_that_is_computed_is_not_new(batches, tmp_path):
    sizes = {"vocab_size": tiny.VOCABULARY, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tiny.built(hf.MarianMTModel, hf.MarianConfig(**sizes)).save_pretrained(tmp_path)
    model = loraga.init(hf.MarianMTModel.from_pretrained(tmp_path), batches, 4)
    assert model.peft_config["default"].modules_to_save is None
