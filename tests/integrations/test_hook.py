import copy
import dataclasses

import pytest
import torch
from peft import get_peft_model

import loraga
from tests import oracle, tiny
from tests.statistics.test_kinds import FUSED, mixtral


@pytest.mark.parametrize(
    ("make", "changes", "offset"),
    [
        (tiny.llama, {}, "adapter"),
        (tiny.llama, {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"v_proj": 3}}, "weights"),
        (tiny.gpt2, {"use_rslora": False, "modules_to_save": ["ln_f"]}, "weights"),
        (lambda: tiny.llama().bfloat16(), {"target_modules": ["embed_tokens", "q_proj"]}, "adapter"),
        (mixtral, FUSED, "adapter"),
    ],
)
def test_stock_get_peft_model_builds_what_init_does(make, changes, offset, batches, tmp_path):
    base = make()
    with oracle.unchanged(base):
        config = loraga.prepare(base, batches, 4, lora_config=tiny.lora(**changes), offset=offset)
    model = get_peft_model(base, config)
    direct = tiny.initialised(make(), config=tiny.lora(**changes), offset=offset)
    oracle.assert_same_tensors(tiny.train(model, batches), tiny.train(direct, batches))
    model.save_pretrained(tmp_path)
    oracle.assert_same_tensors(loraga.resume(make(), tmp_path), direct)
    assert loraga.report(model).layers == loraga.report(direct).layers


@pytest.mark.parametrize("remake", [copy.copy, copy.deepcopy, dataclasses.replace])
def test_the_config_survives_copies_and_serves_several_models(remake, batches, tmp_path):
    config = loraga.prepare(tiny.llama(), batches, 4, lora_config=tiny.lora())
    for name in ("default", "second"):
        model = get_peft_model(tiny.llama(), remake(config), adapter_name=name)
        oracle.assert_same_tensors(oracle.saved_tensors(model, name), tiny.initialised())
        assert torch.equal(tiny.logits(model), tiny.logits(tiny.llama()))


def test_the_config_refuses_another_model_or_rank(batches):
    config = loraga.prepare(tiny.llama(), batches, 4, lora_config=tiny.lora())
    with pytest.raises(loraga.LoraGAError, match="another base model"):
        get_peft_model(tiny.llama(seed=1), config)
    with pytest.raises(loraga.LoraGAError, match="rank or alpha changed"):
        get_peft_model(tiny.llama(), dataclasses.replace(config, r=2))
    with pytest.raises(loraga.LoraGAError, match="use loraga.init"):
        loraga.prepare(get_peft_model(tiny.llama(), tiny.lora()), batches)


def test_the_config_on_a_model_that_already_has_an_adapter_is_not_silently_plain(batches):
    config = loraga.prepare(tiny.llama(), batches, 4, lora_config=tiny.lora())
    model = get_peft_model(tiny.llama(), tiny.lora())
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError, match="already has"):
        model.add_adapter("second", config)
