"""What goes into an output folder beside the weights, and how the folder is filled."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel

import loraga
from tests import oracle, tiny

WRITERS = {
    "export": lambda out: loraga.export("run", out),
    "merge": lambda out: loraga.merge("base", "run", out),
}
EACH_WRITER = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def workspace(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@EACH_WRITER
def test_what_the_run_saved_about_generating_wins(write):
    tiny.tokenizer().save_pretrained("base")
    Path("base/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    Path("base/chat_template.json").write_text('{"chat_template": "the base\'s"}')
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = (
        "<unk>",
        {"default": "ours", "tool_use": "ours, with tools"},
    )
    tokenizer.save_pretrained("run")
    hf.GenerationConfig(do_sample=True, temperature=0.25, eos_token_id=3).save_pretrained("run")
    write("out")
    loaded = hf.AutoTokenizer.from_pretrained("out")
    assert (loaded.eos_token, loaded.chat_template) == (tokenizer.eos_token, tokenizer.chat_template)
    assert hf.GenerationConfig.from_pretrained("out").temperature == 0.25
    assert not {"chat_template.json", "loraga.json", "loraga.tensors"} & {
        path.name for path in Path("out").iterdir()
    }


def test_a_base_with_no_generation_config_stops_at_the_run_s_end_token():
    Path("base/generation_config.json").unlink()
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<unk>"
    tokenizer.save_pretrained("run")
    merged = hf.AutoModelForCausalLM.from_pretrained(loraga.merge("base", "run", "out"))
    assert merged.generation_config.eos_token_id == [3, 2]


def test_a_hub_run_brings_its_vocabulary_and_processor(monkeypatch):
    wanted = {}
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, **options: wanted.update(options) or "run"
    )
    loraga.export("someone/run", "out")
    from huggingface_hub.utils import filter_repo_objects

    files = ["vocab.json", "merges.txt", "spiece.model", "preprocessor_config.json", "generation_config.json"]
    assert list(filter_repo_objects([*files, "optimizer.pt", "checkpoint-2/vocab.json"], **wanted)) == files


@EACH_WRITER
def test_an_empty_folder_is_filled_and_not_replaced(write):
    Path("out/.partial-0123abcd").mkdir(parents=True)  # as a kill leaves it
    Path("out").chmod(0o2770)
    before = Path("out").stat()
    write("out")
    assert (Path("out").stat().st_ino, Path("out").stat().st_mode) == (before.st_ino, before.st_mode)
    assert len(list(Path("out").glob("*.safetensors"))) == len(list(Path("out").glob(".partial-*"))) == 1


@EACH_WRITER
def test_a_failure_while_filling_leaves_the_folder_empty(write, monkeypatch):
    Path("out").mkdir()
    replace = Path.replace

    def fail_at_the_last(path, target):
        if Path(target).parent.name == "out" and path.name in ("config.json", "adapter_config.json"):
            assert list(Path("out").glob("*.safetensors"))
            raise OSError("the volume has gone")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_at_the_last)
    with pytest.raises(loraga.LoraGAError, match="left nothing"):
        write("out")
    assert not any(Path("out").iterdir())


def grown(seed, tied=False):
    model = tiny.llama(tie_word_embeddings=tied)
    torch.manual_seed(seed)
    model.resize_token_embeddings(tiny.VOCABULARY + 32, mean_resizing=False)
    return model


def test_a_run_with_added_tokens_resumes_and_its_export_warns(batches):
    model = tiny.train(tiny.initialised(grown(1)), batches)
    model.save_pretrained("grown", save_embedding_layers=True)
    oracle.assert_close(tiny.logits(loraga.resume(grown(2), "grown")), tiny.logits(model))
    with pytest.warns(
        loraga.LoraGAWarning, match="vLLM rejects.*whole weights of lm_head, model.embed_tokens"
    ):
        loraga.export("grown", "out")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("indices", [[3, 4, 90], {"embed_tokens": [5, 3]}], ids=["list", "by layer"])
def test_trainable_tokens_are_merged(indices, tied, batches):
    tiny.llama(tie_word_embeddings=tied).save_pretrained("tokens base")
    config = tiny.lora(target_modules=["q_proj"], trainable_token_indices=indices)
    model = tiny.train(tiny.initialised(tiny.llama(tie_word_embeddings=tied), config=config), batches)
    model.save_pretrained("tokens")
    merged = hf.AutoModelForCausalLM.from_pretrained(loraga.merge("tokens base", "tokens", "out"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))
    assert merged.config.tie_word_embeddings == tied
    oracle.assert_close(
        tiny.logits(loraga.resume(tiny.llama(tie_word_embeddings=tied), "tokens")), tiny.logits(model)
    )


def bart():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 96}
    return tiny.built(hf.BartForConditionalGeneration, hf.BartConfig(**sizes))


@pytest.mark.parametrize(
    ("indices", "is_shared"),
    [
        ({"embed_tokens": [3, 4], "lm_head": [3, 4]}, True),
        ({"embed_tokens": [3, 4, 5], "lm_head": [3, 6]}, False),
        ({"embed_tokens": [3, 4], "lm_head": [4, 3]}, False),
        ({"lm_head": [3, 4]}, False),
    ],
)
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_tied_layer_s_own_tokens_stay_its_own(family, indices, is_shared, batches):
    """BART's input embedding is `shared`, so rows for its `embed_tokens` are never the head's."""
    base = bart() if family == "bart" else tiny.llama(tie_word_embeddings=True)
    base.save_pretrained("tokens base")
    config = tiny.lora(target_modules=["q_proj"], trainable_token_indices=indices)
    model = tiny.train(tiny.initialised(base, config=config), batches).eval()
    model.save_pretrained("tokens")
    merged = type(base).from_pretrained(loraga.merge("tokens base", "tokens", "out"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))
    assert merged.config.tie_word_embeddings == (is_shared and family == "llama")


def test_tokens_are_not_shared_where_only_the_decoder_s_config_ties(batches):
    vision = hf.ViTConfig(**tiny.SIZES, image_size=8, patch_size=4)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(vision, hf.BertConfig(**tiny.SIZES))
    config.decoder_start_token_id = config.pad_token_id = 0
    base = tiny.built(hf.VisionEncoderDecoderModel, config)
    assert base.get_output_embeddings().weight is base.get_input_embeddings().weight
    base.save_pretrained("tokens base")
    data = [{"labels": batch["labels"], "pixel_values": torch.randn(2, 3, 8, 8)} for batch in batches]
    config = tiny.lora(target_modules=["query"], trainable_token_indices=[3, 4])
    model = tiny.train(tiny.initialised(base, data, config), data).eval()
    model.save_pretrained("tokens")
    merged = type(base).from_pretrained(loraga.merge("tokens base", "tokens", "out"))
    oracle.assert_close(merged(**data[0]).logits, model(**data[0]).logits)


@pytest.mark.parametrize("saved_with_its_head", [False, True])
def test_a_classifier_is_merged_from_its_files_alone_and_exported_in_silence(
    saved_with_its_head, batches, monkeypatch
):
    def classifier():
        return hf.LlamaForSequenceClassification.from_pretrained("base", num_labels=3, pad_token_id=0)

    if saved_with_its_head:
        classifier().save_pretrained("base")
    data = [batch | {"labels": batch["labels"][:, 0] % 3} for batch in batches]
    model = tiny.train(loraga.init(classifier(), data, 4), data, rate=1e-3)
    model.save_pretrained("classifier")
    monkeypatch.setattr("loraga.serving.skeleton.Skeleton", None)
    merged = hf.AutoModelForSequenceClassification.from_pretrained(
        loraga.merge("base", "classifier", "out"), pad_token_id=0
    )
    for other in (merged, PeftModel.from_pretrained(classifier(), "classifier")):
        oracle.assert_close(tiny.logits(other, data[0]), tiny.logits(model, data[0]))
    assert json.loads(Path("out/config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error", loraga.LoraGAWarning)
        loraga.export("classifier", "served")


def test_a_lora_bias_on_a_layer_without_a_bias_is_refused_by_name(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    tiny.initialised(config=tiny.lora(lora_bias=True)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(loraga.LoraGAError, match="lora_bias.*has no bias"):
        loraga.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
