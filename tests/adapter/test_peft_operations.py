"""What PEFT and torch do to a model must come out as it would with a stock adapter."""

import copy
import json
import pickle

import pytest
import torch
from peft import get_peft_model
from peft.helpers import rescale_adapter_scale
from peft.optimizers import create_loraplus_optimizer
from peft.utils.hotswap import hotswap_adapter

import loraga
from tests import oracle, tiny


@pytest.fixture(params=["adapter", "weights"])
def offset(request):
    return request.param


@pytest.fixture
def pair(offset, batches, tmp_path):
    """A trained model, and stock PEFT's load of its save."""
    model = tiny.train(tiny.initialised(offset=offset), batches)
    model.save_pretrained(tmp_path / "ours")
    return model, oracle.stock_load(tiny.llama(), tmp_path / "ours")


@pytest.fixture
def other(tmp_path):
    torch.manual_seed(0)
    get_peft_model(tiny.llama(), tiny.lora(init_lora_weights=False, lora_alpha=0.2)).save_pretrained(
        tmp_path / "other"
    )
    return tmp_path / "other"


def disabled(model, _):
    with model.disable_adapter():
        return tiny.logits(model)


def merged_and_back(model, _):
    model.merge_adapter()
    merged = tiny.logits(model)
    off = disabled(model, None)
    return merged, off, tiny.logits(model)


def second_adapter(model, other):
    model.load_adapter(other, "other")
    results = [tiny.logits(model), tiny.logits(model.eval(), adapter_names=["other", "default"])]
    results.append(tiny.logits(model, adapter_names=["__base__", "default"]))
    model.set_adapter("other")
    return [*results, tiny.logits(model), tiny.logits(model.merge_and_unload())]


def deleted(model, other):
    model.load_adapter(other, "other")
    model.set_adapter("other")
    model.delete_adapter("default")
    return tiny.logits(model)


def weighted(model, other):
    model.load_adapter(other, "other")
    model.add_weighted_adapter(["default", "other"], [0.5, 2.0], "mix", combination_type="cat")
    model.set_adapter("mix")
    return tiny.logits(model.eval())


def rescaled(model, _):
    with rescale_adapter_scale(model, 0.5):
        return tiny.logits(model)


OPERATIONS = {
    "disable": disabled,
    "unload": lambda model, _: model.unload().state_dict(),
    "merge_and_unload": lambda model, _: model.merge_and_unload(safe_merge=True).state_dict(),
    "merge and unmerge": merged_and_back,
    "second adapter": second_adapter,
    "mixed batch": lambda model, _: tiny.logits(model, adapter_names=["__base__", "default"]),
    "delete": deleted,
    "weighted": weighted,
    "rescale": rescaled,
    "deepcopy": lambda model, _: tiny.logits(copy.deepcopy(model).merge_and_unload()),
    "pickle": lambda model, _: tiny.logits(pickle.loads(pickle.dumps(model)).merge_and_unload()),
    "double": lambda model, _: tiny.logits(model.double()),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name, pair, other):
    oracle.assert_close(*(OPERATIONS[name](model, other) for model in pair))


def test_a_copy_is_independent(pair, batches, tmp_path):
    model, stock = pair
    twin = tiny.train(copy.deepcopy(model), batches)
    twin.save_pretrained(tmp_path / "twin")
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "twin")), tiny.logits(twin))
    twin.unload()
    oracle.assert_close(tiny.logits(model), tiny.logits(stock))


def test_an_adapter_that_was_there_before(offset, other, batches, tmp_path):
    model = oracle.stock_load(tiny.llama(), other)
    before = tiny.logits(model)
    model.add_adapter("ours", tiny.lora())
    loraga.init(model, batches, 4, adapter_name="ours", offset=offset)
    assert model.active_adapters == ["default"]
    oracle.assert_close(tiny.logits(model), before)
    oracle.assert_same_tensors(oracle.saved_tensors(model, "ours"), tiny.initialised())
    model.set_adapter("ours")
    oracle.assert_close(tiny.logits(model), tiny.logits(tiny.llama()))
    tiny.train(model, batches).save_pretrained(tmp_path / "both")
    oracle.assert_close(
        tiny.logits(loraga.resume(tiny.llama(), tmp_path / "both", adapter_name="ours")), tiny.logits(model)
    )
    model.set_adapter("default")
    oracle.assert_close(tiny.logits(model.merge_and_unload()), before)


def test_a_merged_model_saves_as_a_plain_one(pair, tmp_path):
    model, stock = pair
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    loaded, problems = type(tiny.llama()).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(problems.values())
    oracle.assert_close(tiny.logits(loaded), tiny.logits(stock))


@pytest.mark.parametrize("into", ["adapter", "weights"])
def test_a_whole_state_dict_loads_in_either_mode(pair, into):
    model = tiny.initialised(data=tiny.batches(seed=5), offset=into)
    model.load_state_dict(pair[0].state_dict())
    oracle.assert_close(tiny.logits(model), tiny.logits(pair[1]))
    oracle.assert_close(disabled(model, None), tiny.logits(tiny.llama()))


def test_weights_mode_writes_the_paper_s_offset():
    model, base = tiny.initialised(offset="weights"), tiny.llama()
    for name, (a, b) in oracle.factors(model).items():
        expected = base.get_submodule(name).weight - 8 / tiny.RANK**0.5 * b @ a
        oracle.assert_close(
            model.get_base_model().get_submodule(name).base_layer.weight, expected.float(), 1e-6
        )


def test_casting_only_the_parameters_keeps_the_start():
    model = tiny.initialised(tiny.llama().bfloat16())
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.llama().bfloat16()))
    with pytest.warns(loraga.LoraGAWarning, match="round away"):
        tiny.train(model, tiny.batches(1))


def test_lora_plus_groups(batches):
    model = tiny.initialised()
    optimizer = create_loraplus_optimizer(model, torch.optim.SGD, lr=0.01, loraplus_lr_ratio=4)
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    model(**batches[0]).loss.backward()
    optimizer.step()
    for name, start in before.items():
        parameter = model.get_parameter(name)
        oracle.assert_close(parameter, start - (0.04 if "lora_B" in name else 0.01) * parameter.grad, 1e-7)


def test_torch_compile_before_and_after(offset, batches):
    def make():
        return tiny.llama(num_hidden_layers=1)

    compiled = torch.compile(get_peft_model(make(), tiny.lora()), backend="aot_eager", fullgraph=True)
    assert loraga.init(compiled, batches, 4, offset=offset) is compiled
    eager = tiny.initialised(make(), offset=offset)
    assert [layer.name for layer in loraga.report(compiled).layers] == list(oracle.factors(eager))
    oracle.assert_same_tensors(tiny.train(compiled, batches)._orig_mod, tiny.train(eager, batches), 1e-6)


@pytest.mark.parametrize("source", ["ours", "other"])
def test_hotswapping_into_a_live_model(source, pair, other, tmp_path):
    """`other` has rank r, so it would fit the trained half."""
    config = json.loads((other / "adapter_config.json").read_text())
    (other / "adapter_config.json").write_text(json.dumps(config | {"use_rslora": False}))
    for model in pair:
        hotswap_adapter(model, tmp_path / source, "default", torch_device="cpu")
    oracle.assert_close(*map(tiny.logits, pair))
