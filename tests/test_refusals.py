"""What is refused or falls back, and that a refusal or an interruption changes nothing."""

import pytest
import torch
from peft import IA3Config, get_peft_model
from transformers import LlamaForCausalLM

import loraga
from tests import oracle, tiny


def fresh(**changes):
    return get_peft_model(tiny.llama(), tiny.lora(**changes))


def refused(model, match, data=None, **options):
    data = tiny.batches() if data is None else data
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError, match=match):
        loraga.init(model, data, **{"iters": 4} | options)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"estimator": "exakt"}, "did you mean 'exact'.*streaming, exact"),
        ({"direction": "arb2r"}, "ArB2r, A2rBr, ArBr, random"),
        ({"scale": "big"}, "stable, unit, gd, weightS"),
        ({"offset": None}, "adapter, weights"),
        ({"gama": 4}, "did you mean 'gamma'"),
        ({"iters": 0}, "iters"),
        ({"iters": 2.5}, "iters"),
        ({"gamma": 0}, "gamma"),
        ({"gamma": float("nan")}, "gamma"),
        ({"offload": "no"}, "offload"),
        ({"adapter_name": "defualt"}, "did you mean 'default'"),
        ({"lora_config": tiny.lora()}, "already a PeftModel"),
        ({"loss_fn": 3}, "loss_fn"),
    ],
)
def test_bad_options_are_refused_before_a_batch_is_read(options, match):
    data = iter(tiny.batches())
    refused(fresh(), match, data, **options)
    assert len(list(data)) == 4


@pytest.mark.parametrize("make", [tiny.llama, fresh])
def test_bad_data(make, batches):
    ids = batches[0]["input_ids"]
    refused(make(), "empty", [])
    refused(make(), "pass \\[batch\\]", batches[0])
    refused(make(), "no loss", [{"input_ids": ids}])
    refused(make(), "loss_fn", [(ids, ids)])
    refused(make(), "every label is -100", [{"input_ids": ids, "labels": torch.full_like(ids, -100)}] * 2)
    refused(make(), "scalar", loss_fn=lambda model, batch: model(**batch).logits)
    refused(make(), "not finite", loss_fn=lambda model, batch: model(**batch).loss * torch.inf)
    refused(make(), "not finite", loss_fn=lambda model, batch: (model(**batch).loss * 0).sqrt())
    refused(make(), "No targeted layer", loss_fn=lambda model, batch: model(**batch).loss.detach())


def test_trained_weights_are_never_overwritten(batches):
    refused(tiny.initialised(), "already initialised")
    refused(tiny.train(fresh(), batches), "not fresh")
    refused(fresh(init_lora_weights="pissa"), "pissa")
    merged = fresh()
    merged.merge_adapter()
    refused(merged, "unmerge_adapter")
    beside_olora = fresh(init_lora_weights="olora")
    beside_olora.add_adapter("ours", tiny.lora())
    refused(beside_olora, "changed the base weights", adapter_name="ours")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_tied_factors_are_refused():
    config = tiny.lora(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    refused(tiny.llama(tie_word_embeddings=True), "ensure_weight_tying", lora_config=config)


def test_an_initialised_model_s_config_is_not_reused():
    refused(tiny.llama(), "rank is doubled", lora_config=tiny.initialised().peft_config["default"])


def test_other_adapters_and_variants():
    refused(get_peft_model(tiny.llama(), IA3Config()), "needs a LoraConfig")
    refused(tiny.llama(), "alora", lora_config=tiny.lora(alora_invocation_tokens=[3], task_type="CAUSAL_LM"))
    refused(tiny.llama(), "PEFT cannot add", lora_config=tiny.lora(target_modules=["nothing"]))


@pytest.mark.parametrize(
    ("tied", "changes", "reason"),
    [
        (False, {"lora_dropout": 0.1}, "dropout"),
        (False, {"use_dora": True}, "DoRA"),
        (False, {"target_modules": ["lm_head"]}, "output head"),
        (True, {"target_modules": ["lm_head"]}, "tied"),
        (False, {"target_modules": ["embed_tokens"]}, "only linear"),
    ],
)
def test_weights_mode_names_the_other_mode(tied, changes, reason):
    model = tiny.llama(tie_word_embeddings=tied)
    refused(model, f'{reason}.*offset="adapter"', lora_config=tiny.lora(**changes), offset="weights")


def test_weights_mode_in_half_precision_is_not_silent():
    with pytest.warns(loraga.LoraGAWarning, match="rounds the offset"):
        tiny.initialised(tiny.llama().bfloat16(), offset="weights")
    refused(tiny.llama().bfloat16(), "rounds the offset", offset="weights", strict=True)


def test_accelerate_offload(tmp_path, batches):
    tiny.llama().save_pretrained(tmp_path)
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    model = LlamaForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    modules = list(model.modules())
    with pytest.raises(loraga.LoraGAError, match="offload"):
        loraga.init(model, batches, 4)
    assert list(model.modules()) == modules
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.llama()))


@pytest.mark.parametrize("make", [tiny.llama, fresh])
@pytest.mark.parametrize("offset", ["adapter", "weights"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interruption_leaves_no_trace_and_a_retry_is_clean(make, offset, error, batches):
    def interrupt(_):
        raise error

    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=False)
        if torch.equal(batch["input_ids"], batches[2]["input_ids"]):
            output.logits.register_hook(interrupt)
        return output.loss

    model = make()
    with oracle.unchanged(model), pytest.raises(error) as caught:
        loraga.init(model, batches, 4, loss_fn=loss_fn, offset=offset)
    if error is torch.OutOfMemoryError:
        assert isinstance(caught.value, loraga.LoraGAError) and "gradient checkpointing" in str(caught.value)
    oracle.assert_same_tensors(*(loraga.init(m, batches, 4, offset=offset) for m in (model, make())))


def test_narrow_layers_fall_back_and_still_train(batches):
    def make():
        return tiny.llama(num_key_value_heads=1)

    with pytest.warns(loraga.LoraGAWarning, match="layers.0.self_attn.k_proj.*too narrow") as caught:
        model = tiny.initialised(make(), config=tiny.lora(r=10))
    assert len(caught) == 1 and caught[0].filename == tiny.__file__
    plain = [layer.name for layer in loraga.report(model).layers if layer.init == "plain"]
    assert [name.rpartition(".")[2] for name in plain] == ["k_proj", "v_proj"] * 2
    assert torch.equal(tiny.logits(model), tiny.logits(make()))
    trained = oracle.factors(tiny.train(model, batches))
    assert all(trained[name][1].any() for name in plain)
    refused(make(), "strict=True.*k_proj", lora_config=tiny.lora(r=10), strict=True)


@pytest.mark.parametrize("estimator", ["streaming", "exact"])
def test_a_gradient_of_low_rank_is_padded_with_orthogonal_directions(estimator):
    data = tiny.batches(1, rows=1, length=4)
    with pytest.warns(loraga.LoraGAWarning, match="rank is below 2r"):
        model = tiny.initialised(data=data, estimator=estimator)
    assert {layer.init for layer in loraga.report(model).layers} == {"padded"}
    assert oracle.worst_capture(model, tiny.llama(), data) > 0.9999
    for a, b in oracle.factors(model).values():
        assert torch.linalg.matrix_rank(a) == torch.linalg.matrix_rank(b) == tiny.RANK
    refused(tiny.llama(), "strict=True", data, iters=1, strict=True, estimator=estimator)
