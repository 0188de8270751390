"""Settings that the user gave the base model, in its config or its generation config, reach a merged one."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

import loraga
from tests import oracle, tiny

ATTENTION = tiny.lora(target_modules=["v_proj", "value"])
SEQ2SEQ = {"vocab_size": tiny.VOCABULARY, "d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2}
SEQ2SEQ |= {"decoder_ffn_dim": 32, "dropout": 0.0, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
LABELS = tiny.batches()[0]["labels"]


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**SEQ2SEQ, **ENCODER, **sizes, begin_suppress_tokens=None)
    return tiny.built(hf.WhisperForConditionalGeneration, config), {"input_features": torch.randn(2, 8, 16)}


def trocr():
    parts = hf.ViTConfig(**tiny.SIZES, image_size=16, patch_size=8), hf.TrOCRConfig(**SEQ2SEQ)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    return tiny.built(hf.VisionEncoderDecoderModel, config), {"pixel_values": torch.randn(2, 3, 16, 16)}


def bart():
    config = hf.BartConfig(**SEQ2SEQ, **ENCODER)
    return tiny.built(hf.BartForConditionalGeneration, config), {"input_ids": LABELS}


def loaded(model, folder, cls=None, **overrides):
    model.save_pretrained(folder / "base")
    return (cls or type(model)).from_pretrained(folder / "base", **overrides)


def trained_and_merged(base, batch, folder, config=ATTENTION, rate=0.02, **saving):
    model = tiny.train(tiny.initialised(base, [batch], config, recipe="whitened"), [batch] * 2, rate=rate)
    model.save_pretrained(folder / "run", **saving)
    out = loraga.merge(folder / "base", folder / "run", folder / "out")
    merged, problems = type(base).from_pretrained(out, output_loading_info=True)
    assert not problems["missing_keys"]
    oracle.assert_close(tiny.logits(merged, batch), tiny.logits(model, batch))
    return model, merged


def test_a_setting_that_changes_the_outputs_is_kept_and_those_of_training_are_not(batches, tmp_path):
    base = loaded(
        tiny.llama(use_cache=True), tmp_path, rms_norm_eps=0.01, attention_dropout=0.2, use_cache=False
    )
    base.config.threshold = np.float32(0.5)
    base.config.class_weights = np.array([1.0, 2.0])
    with pytest.warns(loraga.LoraGAWarning, match="has the run's .*'rms_norm_eps': 0.01"):
        trained_and_merged(base, batches[0], tmp_path)
    before, after = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "out"))
    assert after == before | {"rms_norm_eps": 0.01, "threshold": 0.5, "class_weights": [1, 2]}
    before, after = ((tmp_path / name / "generation_config.json").read_text() for name in ("base", "out"))
    assert after == before


@pytest.mark.parametrize("base_has_the_file", [True, False])
def test_a_merged_model_generates_as_the_run_did(base_has_the_file, tmp_path):
    model, batch = trocr()
    base = loaded(model, tmp_path)
    if not base_has_the_file:
        (tmp_path / "base/generation_config.json").unlink()
    base.config.decoder_start_token_id = base.generation_config.decoder_start_token_id = 7
    base.generation_config.update(max_new_tokens=3, min_new_tokens=3)
    model, merged = trained_and_merged(base, batch | {"labels": LABELS}, tmp_path)
    written = merged.generate(**batch)
    assert (
        written.tolist() == model.generate(**batch).tolist()
        and written.shape == (2, 4)
        and written[0, 0] == 7
    )


def test_a_generation_config_that_the_run_saved_wins(batches, tmp_path):
    base = loaded(tiny.llama(), tmp_path)
    base.generation_config.max_new_tokens = 3
    hf.GenerationConfig(max_new_tokens=5).save_pretrained(tmp_path / "run")
    assert trained_and_merged(base, batches[0], tmp_path)[1].generation_config.max_new_tokens == 5


def test_a_save_does_not_need_the_base_s_files(batches, tmp_path):
    model = tiny.initialised(loaded(tiny.llama(), tmp_path, rms_norm_eps=0.01), batches)
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    model.save_pretrained(tmp_path / "run", save_embedding_layers=False)
    merged = hf.LlamaForCausalLM.from_pretrained(loraga.merge(moved, tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))


@pytest.mark.parametrize("again", [{}, {"rms_norm_eps": 0.01}])
def test_a_resumed_run_names_a_setting_that_it_lacks_and_keeps_how_it_generates(again, tmp_path, recwarn):
    base = loaded(tiny.llama(), tmp_path, rms_norm_eps=0.01)
    base.generation_config.max_new_tokens = 3
    tiny.initialised(base).save_pretrained(tmp_path / "first")
    base = type(base).from_pretrained(tmp_path / "base", **again)
    loraga.resume(base, tmp_path / "first").save_pretrained(tmp_path / "run")
    assert any("'rms_norm_eps': 0.01" in str(each.message) for each in recwarn) != bool(again)
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    assert hf.GenerationConfig.from_pretrained(out).max_new_tokens == 3


def test_a_watermark_is_kept_and_what_json_cannot_hold_is_named(batches, tmp_path):
    base = loaded(tiny.llama(), tmp_path)
    base.generation_config.watermarking_config = hf.WatermarkingConfig(bias=3.0)
    base.generation_config.sequence_bias = {(5,): -1.0}
    with pytest.warns(loraga.LoraGAWarning, match="sequence_bias"):
        _, merged = trained_and_merged(base, batches[0], tmp_path)
    assert merged.generation_config.watermarking_config.bias == 3


def test_a_padding_token_is_kept_where_the_model_has_it(batches, tmp_path):
    """RoBERTa counts its positions from it."""
    roberta = tiny.built(hf.RobertaForMaskedLM, hf.RobertaConfig(**tiny.SIZES))
    trained_and_merged(loaded(roberta, tmp_path / "a", pad_token_id=3), batches[0], tmp_path / "a")
    base = loaded(tiny.llama(), tmp_path / "b")
    base.config.pad_token_id = tiny.VOCABULARY
    assert trained_and_merged(base, batches[0], tmp_path / "b")[1].config.pad_token_id is None


LATE = {
    "RoBERTa's padding": (hf.RobertaForMaskedLM, {"pad_token_id": 3}),
    "a classifier's padding": (hf.RobertaForSequenceClassification, {"pad_token_id": 3}),
    "BERT's positions": (hf.BertForMaskedLM, {"max_position_embeddings": 2048}),
    "OPT's positions": (hf.OPTForCausalLM, {"max_position_embeddings": 4096}),
}


@pytest.mark.parametrize("case", LATE)
def test_a_setting_that_came_too_late_for_the_table_of_positions_is_left_out(case, batches, tmp_path):
    cls, late = LATE[case]
    base = loaded(tiny.built(cls, cls.config_class(**tiny.SIZES)), tmp_path)
    base.config.update(late)
    labels = {"labels": batches[0]["input_ids"][:, 0] % 2} if "classifier" in case else {}
    trained_and_merged(base, batches[0] | labels, tmp_path)


def test_rope_that_is_set_on_a_built_model_is_named_and_left_out(batches, tmp_path):
    base = loaded(tiny.llama(), tmp_path)
    base.config.rope_parameters = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    with pytest.warns(loraga.LoraGAWarning, match="The run set rope_parameters"):
        trained_and_merged(base, batches[0], tmp_path)


def test_a_list_of_padding_tokens_does_not_stop_a_save(batches, tmp_path):
    base = loaded(tiny.llama(), tmp_path)
    vars(base.config)["pad_token_id"] = [1, 2]  # only some config classes check it
    assert trained_and_merged(base, batches[0], tmp_path)[1].config.pad_token_id is None


@pytest.mark.filterwarnings("error::loraga.LoraGAWarning")
def test_a_model_from_a_subfolder_is_not_compared_with_its_class_s_defaults(batches, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    trained_and_merged(hf.LlamaForCausalLM.from_pretrained(tmp_path, subfolder="base"), batches[0], tmp_path)


def test_a_head_that_the_user_has_tied_is_named(batches, tmp_path):
    base = loaded(tiny.llama(), tmp_path)
    base.config.tie_word_embeddings = True
    base.tie_weights()
    tiny.initialised(base, batches).save_pretrained(tmp_path / "run")
    with pytest.warns(loraga.LoraGAWarning, match="keeps the base's own head"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")


def test_a_model_that_was_cut_to_fewer_layers(batches, tmp_path):
    config = hf.Qwen2Config(**tiny.DECODER | {"num_hidden_layers": 3})
    base = loaded(tiny.built(hf.Qwen2ForCausalLM, config), tmp_path, num_hidden_layers=2)
    _, merged = trained_and_merged(base, batches[0], tmp_path)
    assert len(merged.model.layers) == len(merged.config.layer_types) == 2


def test_a_longer_table_of_positions(batches, tmp_path):
    base = loaded(tiny.gpt2(n_positions=16), tmp_path, n_positions=32, ignore_mismatched_sizes=True)
    trained_and_merged(
        base, batches[0], tmp_path, tiny.lora(target_modules=["c_fc"], modules_to_save=["wpe"])
    )


@pytest.mark.parametrize(
    ("make", "head"), [(whisper, "proj_out"), (trocr, "output_projection"), (bart, "lm_head")]
)
@pytest.mark.parametrize("whole", [False, True])
def test_an_encoder_decoder_s_head_can_be_parted_from_its_embeddings(make, head, whole, tmp_path):
    model, batch = make()
    config = tiny.lora(target_modules=["v_proj"] + [head] * (not whole), modules_to_save=[head] * whole)
    trained_and_merged(loaded(model, tmp_path), batch | {"labels": LABELS}, tmp_path, config, rate=0.5)


def test_tokens_that_are_added_to_a_decoder_s_own_section(tmp_path):
    model, batch = trocr()
    base = loaded(model, tmp_path)
    base.decoder.resize_token_embeddings(104)
    trained_and_merged(base, batch | {"labels": LABELS}, tmp_path, save_embedding_layers=True)


def speech_model(folder, vocabulary, **overrides):
    convolutions = {"conv_dim": [32], "conv_stride": [4], "conv_kernel": [8], "num_conv_pos_embeddings": 8}
    sizes = tiny.SIZES | {"vocab_size": vocabulary}
    config = hf.Wav2Vec2Config(**sizes, **convolutions, mask_time_prob=0.0, layerdrop=0.0)
    base = loaded(tiny.built(hf.Wav2Vec2Model, config), folder, hf.Wav2Vec2ForCTC, vocab_size=9, **overrides)
    return base, {"input_values": torch.randn(4, 128), "labels": torch.randint(1, 9, (4, 3))}


@pytest.mark.parametrize("vocabulary", [9, None])
def test_layers_that_a_setting_adds_are_saved_and_merged(vocabulary, tmp_path):
    base, batch = speech_model(tmp_path, vocabulary, add_adapter=True, num_adapter_layers=1)
    model = tiny.train(loraga.init(base, [batch], 1), [batch], rate=1e-4)
    model.save_pretrained(tmp_path / "run", save_embedding_layers=False)
    merged = type(base).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged, batch), tiny.logits(model, batch))


def test_layers_that_a_setting_adds_are_named_and_refused_if_they_are_not_saved(tmp_path):
    base, batch = speech_model(tmp_path, 9, add_adapter=True, num_adapter_layers=1)
    config = tiny.lora(target_modules=["v_proj"], modules_to_save=["lm_head"])
    with (
        pytest.warns(loraga.LoraGAWarning, match="wav2vec2.adapter may start random"),
        pytest.raises(loraga.LoraGAError, match="needs wav2vec2.adapter"),
    ):
        trained_and_merged(base, batch, tmp_path, config, rate=1e-4)
