"""`merge` beyond what every test of a whole run checks, and how outputs appear."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
import transformers as hf
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.utils.parametrizations import weight_norm

import loraga
from loraga.serving.modelfiles import ModelFiles
from loraga.serving.skeleton import Skeleton
from loraga.serving.structure import EMBEDDINGS, KnownDecoder
from tests import oracle, tiny


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_half_precision_are_rounded_once(dtype, run, tmp_path):
    tiny.llama().to(dtype).save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    out = loraga.merge(tmp_path / "shards", tmp_path / "run", tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 2
    ours = hf.LlamaForCausalLM.from_pretrained(out).state_dict()
    exact = oracle.stock_load(tiny.llama().to(dtype).double(), tmp_path / "run").double().merge_and_unload()
    for key, tensor in exact.state_dict().items():
        assert ours[key].dtype == dtype
        torch.testing.assert_close(ours[key].double(), tensor, rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


def test_a_new_head_on_a_model_saved_without_one(tmp_path):
    tiny.bert(hf.BertForMaskedLM).save_pretrained(tmp_path / "base")
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    config = tiny.lora(task_type="SEQ_CLS", target_modules=["query"], modules_to_save=["pooler"])
    data = [{**batch, "labels": torch.tensor([0, 2])} for batch in tiny.batches()]
    model = tiny.train(tiny.initialised(base, data, config), data)
    model.save_pretrained(tmp_path / "run")
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    merged = hf.AutoModelForSequenceClassification.from_pretrained(out)
    oracle.assert_close(tiny.logits(merged, data[0]), tiny.logits(model, data[0]))


@pytest.mark.parametrize("tied", [False, True])
def test_a_larger_vocabulary(tied, batches, tmp_path):
    tiny.llama(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    base = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(104)
    model = tiny.train(tiny.initialised(base), batches)
    model.save_pretrained(tmp_path / "run")
    merged = hf.LlamaForCausalLM.from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    )
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))
    assert merged.config.tie_word_embeddings == tied


def test_another_base_model_is_refused(run, tmp_path):
    for message, base in (
        ("another base", tiny.llama(seed=1)),
        ("no base tensor", tiny.llama(num_hidden_layers=1)),
    ):
        base.save_pretrained(tmp_path / message)
        with pytest.raises(loraga.LoraGAError, match=message):
            loraga.merge(tmp_path / message, tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("key", ["model.layers.0.extra.weight", "model.layers.0.mlp.up_proj.lora_C.weight"])
def test_an_adapter_tensor_that_finds_no_base_tensor_is_an_error(key, run, tmp_path):
    weights = tmp_path / "run/adapter_model.safetensors"
    save_file(load_file(weights) | {f"base_model.model.{key}": torch.ones(2)}, weights)
    with pytest.raises(loraga.LoraGAError, match="no base tensor"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("shard", ["../base/model.safetensors", "ABSOLUTE", "pytorch_model.bin"])
def test_a_shard_index_cannot_point_outside_its_folder(shard, run, tmp_path):
    shard = shard.replace("ABSOLUTE", str(tmp_path / "base/model.safetensors"))
    (tmp_path / "index").mkdir()
    (tmp_path / "index/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(loraga.LoraGAError, match="its own folder"):
        loraga.merge(tmp_path / "index", tmp_path / "run", tmp_path / "out")


@pytest.fixture(params=["merge", "export"])
def write(request, run, tmp_path):
    inputs = [tmp_path / "base"] * (request.param == "merge") + [tmp_path / "run"]
    return lambda out: getattr(loraga, request.param)(*inputs, out)


def test_nothing_is_overwritten(write, tmp_path):
    before = contents(tmp_path)
    for out in ("base", "run", "run/loraga.json", "run/loraga.json/below"):
        with pytest.raises(loraga.LoraGAError, match="already holds|Cannot create"):
            write(tmp_path / out)
    assert contents(tmp_path) == before


def test_a_write_that_fails_leaves_nothing(write, tmp_path):
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (20_000, limits[1])
    )  # as a full disk does, it fails a write midway
    try:
        with pytest.raises(loraga.LoraGAError, match="left nothing"):
            write(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_kill_leaves_nothing_under_the_final_name(run, tmp_path):
    program = """
import loraga, resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel ends the process in the middle of a write
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
loraga.merge("base", "run", "out")
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert ended.returncode == -signal.SIGXFSZ
    assert list(tmp_path.glob(".out.partial-*")) and not (tmp_path / "out").exists()
    merged = hf.LlamaForCausalLM.from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    )
    oracle.assert_close(tiny.logits(merged), tiny.logits(run))


def test_a_larger_vocabulary_on_an_encoder_decoder(batches, tmp_path):
    tiny.t5().save_pretrained(tmp_path / "base")
    base = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(104)
    model = tiny.train(tiny.initialised(base), batches, rate=1e-3)
    model.save_pretrained(tmp_path / "run")
    merged = type(base).from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(model))


def test_a_merge_that_would_not_be_the_trained_model_is_refused(tmp_path):
    tiny.bert(hf.BertForMaskedLM).save_pretrained(tmp_path / "bert")
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path / "bert")
    data = [{**batch, "labels": torch.tensor([0, 1])} for batch in tiny.batches()]
    config = tiny.lora(task_type="SEQ_CLS", target_modules=["query"])
    tiny.initialised(base, data, config).save_pretrained(tmp_path / "no pooler")
    with pytest.raises(loraga.LoraGAError, match="needs bert.pooler"):
        loraga.merge(tmp_path / "bert", tmp_path / "no pooler", tmp_path / "out")

    tiny.t5().save_pretrained(tmp_path / "t5")
    tiny.initialised(tiny.t5(), config=tiny.lora(target_modules=["lm_head"])).save_pretrained(
        tmp_path / "head"
    )
    with pytest.raises(loraga.LoraGAError, match="always ties"):
        loraga.merge(tmp_path / "t5", tmp_path / "head", tmp_path / "out")


def test_generation_stops_at_the_run_s_end_token(run, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(tmp_path / "run")
    out = loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
    assert hf.GenerationConfig.from_pretrained(out).eos_token_id == [1, 2]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", EMBEDDINGS)
def test_the_known_decoders_are_as_transformers_builds_them(model_type, tied, tmp_path):
    sizes = tiny.DECODER | {"head_dim": 16, "pad_token_id": 0, "tie_word_embeddings": tied}
    tiny.built(
        hf.AutoModelForCausalLM.from_config, hf.AutoConfig.for_model(model_type, **sizes)
    ).save_pretrained(tmp_path)
    files = ModelFiles.read(tmp_path)
    known = KnownDecoder.of(files, {})
    real = Skeleton(known.class_name, files.config)
    assert (known.shapes, known.tied_groups(), known.pieces(files)) == (
        real.shapes,
        real.tied_groups(),
        real.pieces(files),
    )
    paths = [key.removesuffix(".weight") for key in real.shapes if key.endswith(".weight")]
    assert list(map(known.stores_transposed, paths)) == list(map(real.stores_transposed, paths))


@pytest.mark.parametrize("norm", [weight_norm, torch.nn.utils.weight_norm, torch.nn.utils.spectral_norm])
@pytest.mark.parametrize("path", ["conv", "block.conv"])
def test_a_computed_weight_is_refused_by_name(norm, path, tmp_path):
    base = norm(torch.nn.Conv1d(8, 8, 3))
    for name in reversed(path.split(".")):
        base = torch.nn.ModuleDict({name: base})
    (tmp_path / "base").mkdir()
    save_file(base.state_dict(), tmp_path / "base/model.safetensors")
    get_peft_model(base, tiny.lora(target_modules=[path])).save_pretrained(tmp_path / "run")
    with pytest.raises(loraga.LoraGAError, match="as weight_norm does"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")
