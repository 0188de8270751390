"""Adapters without a PeftModel: each library's own save and load calls must give the trained model."""

import peft
import pytest
from packaging.version import Version
from peft import get_peft_model_state_dict, inject_adapter_in_model, set_peft_model_state_dict
from transformers import LlamaForCausalLM
from transformers.integrations.peft import MIN_PEFT_VERSION

import loraga
from tests import oracle, tiny
from tests.trainers import trainer_for

pytestmark = pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])


needs_add_adapter = pytest.mark.skipif(
    Version(peft.__version__) < Version(MIN_PEFT_VERSION), reason="transformers itself refuses this PEFT"
)


def trained(model, batches, recipe):
    assert loraga.init(model, batches, 4, recipe=recipe) is model
    oracle.assert_close(tiny.logits(model), tiny.logits(tiny.llama()))
    tiny.train_with(model, batches, *loraga.create_optimizer(model, 4, lr=3e-3))
    assert (tiny.logits(model) - tiny.logits(tiny.llama())).abs().max() > 0.01
    assert {layer.init for layer in loraga.report(model).layers} == {recipe}
    return model


def with_adapter(folder):
    model = LlamaForCausalLM.from_pretrained(folder)
    model.add_adapter(tiny.lora())
    return model


@needs_add_adapter
def test_transformers_add_adapter(recipe, batches, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    model = trained(with_adapter(tmp_path / "base"), batches, recipe)
    model.save_pretrained(tmp_path / "run")
    for loaded in (
        LlamaForCausalLM.from_pretrained(tmp_path / "run"),
        oracle.stock_load(tiny.llama(), tmp_path / "run"),
        LlamaForCausalLM.from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "out")),
    ):
        oracle.assert_close(tiny.logits(loaded), tiny.logits(model))
    oracle.assert_same_tensors(loraga.resume(with_adapter(tmp_path / "base"), tmp_path / "run"), model)


@needs_add_adapter
def test_the_callback_on_such_a_model(recipe, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    model = with_adapter(tmp_path / "base")
    trainer_for(model, tmp_path, [loraga.LoraGACallback(2, recipe=recipe, lr="auto")]).train()
    oracle.assert_close(tiny.logits(loraga.resume(tiny.llama(), tmp_path).eval()), tiny.logits(model.eval()))


def test_inject_adapter_in_model(recipe, batches):
    model = trained(inject_adapter_in_model(tiny.lora(), tiny.llama()), batches, recipe)
    config = type(tiny.lora()).from_peft_type(**model.peft_config["default"].to_dict())
    loaded = inject_adapter_in_model(config, tiny.llama())
    set_peft_model_state_dict(loaded, get_peft_model_state_dict(model))
    oracle.assert_close(tiny.logits(loaded), tiny.logits(model))
