import json

import pytest
import torch
from peft import LoraGAConfig, get_peft_model
from peft.tuners.lora.loraga import preprocess_loraga
from safetensors.torch import load_file
from transformers import LlamaForSequenceClassification

import loraga
from tests import oracle, tiny


def naive_updates(folder, dtype=torch.float64):
    """What a loader makes of an adapter if all that it knows is lora_alpha / r."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = {k: v.to(dtype).double() for k, v in load_file(folder / "adapter_model.safetensors").items()}
    assert {len(a) for key, a in tensors.items() if "lora_A" in key} == {config["r"]}
    return {
        key.removeprefix("base_model.model.").replace(".lora_A", ""): (
            config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ a
        )
        for key, a in tensors.items()
        if "lora_A" in key
    }


def true_updates(model):
    merged, base = model.double().merge_and_unload().state_dict(), tiny.llama().state_dict()
    return {key: merged[key] - base[key] for key in base if key.endswith("_proj.weight")}


def test_a_loader_that_knows_only_alpha_over_r_is_right(batches, tmp_path, capsys):
    config = tiny.lora(rank_pattern={"q_proj": 6}, alpha_pattern={"v_proj": 3})
    model = tiny.train(tiny.initialised(config=config), batches)
    model.save_pretrained(tmp_path / "run")
    assert loraga.export(tmp_path / "run", tmp_path / "out").rank == 12
    assert "rank 12" in capsys.readouterr().out
    oracle.assert_close(naive_updates(tmp_path / "out"), true_updates(model), 1e-6)


def test_a_small_update_survives_bf16(batches, tmp_path):
    model = tiny.train(tiny.initialised(), batches, rate=1e-4)
    model.save_pretrained(tmp_path / "run")
    loraga.export(tmp_path / "run", tmp_path / "out")
    served = naive_updates(tmp_path / "out", torch.bfloat16)
    for key, update in true_updates(model).items():
        assert (served[key] - update).norm() < 0.01 * update.norm()


def test_rank_compresses_by_svd_and_reports_the_share_kept(run, tmp_path):
    exported = loraga.export(tmp_path / "run", tmp_path / "out", rank=3)
    served, kept, total = naive_updates(tmp_path / "out"), 0, 0
    for key, update in true_updates(run).items():
        u, s, vh = torch.linalg.svd(update)
        oracle.assert_close(served[key], u[:, :3] * s[:3] @ vh[:3], 1e-5)
        kept, total = kept + s[:3].square().sum(), total + s.square().sum()
    assert (exported.rank, exported.kept) == (3, pytest.approx(float(kept / total), rel=1e-4))


@pytest.mark.parametrize(("target", "tied"), [("up_proj", False), ("lm_head", False), ("lm_head", True)])
@pytest.mark.parametrize("method", ["pissa", "olora", "lora_ga"])
def test_initial_converts_runs_that_offset_the_base(method, target, tied, batches, tmp_path):
    base = tiny.llama(tie_word_embeddings=tied)
    base.save_pretrained(tmp_path / "base")
    extra = {"lora_ga_config": LoraGAConfig()} if method == "lora_ga" else {}
    config = tiny.lora(init_lora_weights=method, target_modules=["q_proj", target], **extra)
    if extra:
        preprocess_loraga(base, config, lambda: base(**batches[0]).loss.backward())
    model = get_peft_model(base, config)
    model.save_pretrained(tmp_path / "initial")
    tiny.train(model, batches).save_pretrained(tmp_path / "final")
    with pytest.raises(loraga.LoraGAError, match="`initial`"):
        loraga.export(tmp_path / "final", tmp_path / "out")
    with pytest.raises(loraga.LoraGAError, match="Convert it first"):
        loraga.merge(tmp_path / "base", tmp_path / "final", tmp_path / "out")
    assert "--initial" in loraga.inspect(tmp_path / "final")
    loraga.export(tmp_path / "final", tmp_path / "out", initial=tmp_path / "initial")
    merged = type(base).from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "out", tmp_path / "merged")
    )
    for loaded in (oracle.stock_load(tiny.llama(tie_word_embeddings=tied), tmp_path / "out"), merged):
        oracle.assert_close(tiny.logits(loaded), tiny.logits(model))


@pytest.mark.parametrize(
    ("start", "rank", "message"),
    [
        (True, None, "not the start of a run of pissa"),
        ("olora", None, "not the start of a run of pissa"),
        (None, None, "the same adapter"),
        ("pissa", 2, "Leave rank out"),
    ],
)
def test_a_conversion_that_cannot_be_right_is_refused(start, rank, message, batches, tmp_path):
    def made(method):
        config = tiny.lora(init_lora_weights=method, target_modules=["q_proj", "lm_head"])
        return get_peft_model(tiny.llama(), config)

    final = tiny.train(made("pissa"), batches)
    final.save_pretrained(tmp_path / "final")
    (made(start) if start else final).save_pretrained(tmp_path / "initial")
    with pytest.raises(loraga.LoraGAError, match=message):
        loraga.export(tmp_path / "final", tmp_path / "out", initial=tmp_path / "initial", rank=rank)
    assert not (tmp_path / "out").exists()


def test_what_is_left_over_from_peft_s_lora_ga_is_named_and_does_no_harm(batches, tmp_path):
    with pytest.warns(loraga.LoraGAWarning, match="lora_ga_config"):
        model = tiny.initialised(config=tiny.lora(lora_ga_config=LoraGAConfig(stable_gamma=64)))
    model.save_pretrained(initial := str(tmp_path / "initial"))
    with pytest.warns(loraga.LoraGAWarning, match="already fits the original base"):
        tiny.train(model, batches).save_pretrained(tmp_path, path_initial_model_for_weight_conversion=initial)
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path)), tiny.logits(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"r": 10}, "--max-lora-rank 32"),
    ],
)
def test_it_warns_of_what_vllm_rejects(changes, message, tmp_path):
    tiny.initialised(config=tiny.lora(**changes)).save_pretrained(tmp_path / "run")
    with pytest.warns(loraga.LoraGAWarning, match=f"vLLM.*{message}"):
        loraga.export(tmp_path / "run", tmp_path / "out")


def test_an_export_is_not_mistaken_for_a_run(run, tmp_path):
    loraga.export(tmp_path / "run", tmp_path / "out")
    with pytest.raises(loraga.LoraGAError, match="not a LoRA-GA run"):
        loraga.resume(tiny.llama(), tmp_path / "out")


def test_a_numbered_folder_comes_along_only_from_a_sentence_transformers_run(tmp_path):
    tiny.initialised().save_pretrained(tmp_path / "run")
    (tmp_path / "run/1_eval").mkdir()
    (tmp_path / "run/1_eval/rows.jsonl").touch()
    assert not (loraga.export(tmp_path / "run", tmp_path / "served").path / "1_eval").exists()


@pytest.mark.filterwarnings("error:vLLM")
def test_names_of_heads_that_the_model_lacks_are_dropped_for_vllm(tmp_path):
    def classifier():
        return tiny.built(LlamaForSequenceClassification, tiny.llama(pad_token_id=0).config)

    data = [batch | {"labels": torch.tensor([0, 1])} for batch in tiny.batches()]
    config = tiny.lora(task_type="SEQ_CLS", modules_to_save=["pre_classifier"])
    (model := tiny.train(tiny.initialised(classifier(), data, config), data)).save_pretrained(
        tmp_path / "run"
    )
    served = loraga.export(tmp_path / "run", tmp_path / "out").path
    assert json.loads((served / "adapter_config.json").read_text())["modules_to_save"] == ["score"]
    oracle.assert_close(*(tiny.logits(m, data[0]) for m in (oracle.stock_load(classifier(), served), model)))
