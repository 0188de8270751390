"""Runs that changed more of the model than its adapter: the vocabulary, the config or running statistics."""

import json

import pytest
import torch
import transformers as hf
from peft import get_peft_model

import loraga
from tests import oracle, tiny


@pytest.mark.parametrize(("base_pad", "prepared"), [(0, False), (None, False), (0, True)])
def test_a_decoder_that_classifies_keeps_the_run_s_padding_token(base_pad, prepared, tmp_path):
    tiny.llama(pad_token_id=base_pad).save_pretrained(tmp_path / "base")
    base = hf.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", pad_token_id=2)
    rows = [torch.nn.functional.pad(batch["input_ids"], (0, 3), value=2) for batch in tiny.batches()]
    data = [{"input_ids": ids, "labels": torch.tensor([0, 1])} for ids in rows]
    made = (loraga.prepare if prepared else loraga.init)(
        base, data, 4, lora_config=tiny.lora(task_type="SEQ_CLS")
    )
    model = tiny.train(get_peft_model(base, made) if prepared else made, data)
    model.save_pretrained(tmp_path / "run")
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    merged = hf.AutoModelForSequenceClassification.from_pretrained(out)
    oracle.assert_close(tiny.logits(merged, data[0]), tiny.logits(model, data[0]))


@pytest.mark.parametrize("names", [["sport", "art"], ["sport", "art", "größe"]])
def test_a_classifier_keeps_the_labels_that_it_had_when_it_was_saved(names, tmp_path):
    tiny.bert(id2label={0: "bad", 1: "good"}).save_pretrained(tmp_path / "base")
    base = hf.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=len(names), ignore_mismatched_sizes=True
    )
    data = [{**batch, "labels": torch.eye(2, len(names))} for batch in tiny.batches()]
    model = tiny.initialised(base, data, tiny.lora(task_type="SEQ_CLS", target_modules=["query"]))
    model.config.id2label = dict(enumerate(names))
    tiny.train(model, data).save_pretrained(tmp_path / "run")
    merged = hf.AutoConfig.from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    )
    assert merged.id2label == dict(enumerate(names)) and merged.label2id["art"] == 1
    assert merged.problem_type == "multi_label_classification"


LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("in_file", "in_run", "named"),
    [
        ({}, LINEAR_ROPE, "rope factor of 4, and the base has 1"),
        ({}, {"rope_type": "default", "rope_theta": 5e5}, "rope theta of 500000, and the base has 10000"),
        ({"rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 4}}, LINEAR_ROPE, None),
    ],
)
def test_other_rope_settings_than_the_base_s_are_named(in_file, in_run, named, tmp_path, recwarn):
    tiny.llama().save_pretrained(tmp_path / "base")
    if in_file:  # as transformers 4 wrote them
        config = json.loads((path := tmp_path / "base/config.json").read_text())
        path.write_text(json.dumps(config | {"rope_parameters": None} | in_file))
    tiny.initialised(tiny.llama(rope_parameters=dict(in_run))).save_pretrained(tmp_path / "run")
    loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    messages = [str(each.message) for each in recwarn if "RoPE" in str(each.message)]
    assert [named in message for message in messages] == [True] * bool(named)


def test_the_rope_of_each_kind_of_layer_is_compared(tmp_path):
    def gemma(**rope):
        kinds = {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": LINEAR_ROPE | rope,
        }
        config = hf.Gemma3TextConfig(
            **tiny.DECODER, head_dim=16, layer_types=list(kinds), rope_parameters=kinds
        )
        return tiny.built(hf.Gemma3ForCausalLM, config)

    gemma().save_pretrained(tmp_path / "base")
    tiny.initialised(gemma(factor=8.0)).save_pretrained(tmp_path / "run")
    with pytest.warns(loraga.LoraGAWarning, match="factor of 8, and the base has 4"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("entry", [{"id2label": {}}, {"id2label": None}, {"text_config": None}])
def test_empty_entries_of_a_config_are_kept(entry, run, tmp_path):
    path = tmp_path / "base/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entry))
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    assert (out / "config.json").read_text() == path.read_text()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "trained",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [3, 100]},
    ],
)
def test_added_tokens_that_train_are_resumed_and_merged(trained, tied, batches, tmp_path):
    tiny.llama(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")

    def load():
        base = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(104, mean_resizing=False)  # other rows each time
        return base

    model = tiny.train(tiny.initialised(load(), batches, tiny.lora(**trained), recipe="whitened"), batches)
    model.save_pretrained(tmp_path / "run")
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    for again in (loraga.resume(load(), tmp_path / "run"), hf.LlamaForCausalLM.from_pretrained(out)):
        oracle.assert_close(tiny.logits(again), tiny.logits(model))


@pytest.mark.parametrize("size", [104, 90])
def test_bart_s_output_bias_follows_its_vocabulary(size, tmp_path):
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    base = tiny.built(hf.BartForConditionalGeneration, hf.BartConfig(vocab_size=tiny.VOCABULARY, **sizes))
    base.final_logits_bias += torch.linspace(-1, 1, tiny.VOCABULARY)
    base.save_pretrained(tmp_path / "base")
    base = type(base).from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(size)
    data = [{key: ids % size for key, ids in batch.items()} for batch in tiny.batches()]
    model = tiny.train(tiny.initialised(base, data, tiny.lora(target_modules=["v_proj"])), data)
    model.save_pretrained(tmp_path / "run")
    merged = type(base).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged, data[0]), tiny.logits(model.eval(), data[0]))


def test_a_multimodal_model_s_added_tokens_must_have_been_saved(batches, tmp_path, recwarn):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(
        text_config=tiny.DECODER | {"head_dim": 16},
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    tiny.built(hf.Gemma3ForConditionalGeneration, config).save_pretrained(tmp_path / "base")
    base = hf.Gemma3ForConditionalGeneration.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(104)
    model = tiny.initialised(base, batches, tiny.lora(target_modules=".*language_model.*q_proj"))
    lacking = "104 tokens and the base has 96.*save_embedding_layers"
    with pytest.warns(match=lacking):
        tiny.train(model, batches).save_pretrained(tmp_path / "run")
    with pytest.raises(loraga.LoraGAError, match=lacking):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    model.save_pretrained(tmp_path / "run", save_embedding_layers=True)
    assert not [each for each in recwarn if "holds no embeddings" in str(each.message)]
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    oracle.assert_close(tiny.logits(type(base).from_pretrained(out)), tiny.logits(model))


@pytest.mark.parametrize("saved", [False, True])
def test_running_statistics_are_saved_or_named(saved, tmp_path, recwarn):
    def load():
        config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=3)
        return tiny.built(hf.ResNetForImageClassification, config)

    pictures = torch.randn(4, 6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    data = [{"pixel_values": each, "labels": torch.arange(6) % 3} for each in pictures]
    config = tiny.lora(target_modules=["convolution"], modules_to_save=["normalization"] * saved)
    model = tiny.initialised(load(), data, config, recipe="whitened")
    assert any("running statistics of resnet." in str(each.message) for each in recwarn) != saved
    tiny.train(model, data).save_pretrained(tmp_path / "run")
    load().save_pretrained(tmp_path / "base")
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    live = tiny.logits(model.eval(), data[0])
    for again in (loraga.resume(load(), tmp_path / "run"), type(load()).from_pretrained(out)):
        assert torch.allclose(tiny.logits(again.eval(), data[0]), live, atol=1e-4) == saved
