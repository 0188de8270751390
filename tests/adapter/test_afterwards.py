"""What people and other libraries do with a live model or its save, outside PEFT's own operations."""

import copy
import json
import sys
import traceback
import types

import pytest
import torch
from peft import get_peft_model, set_peft_model_state_dict
from torch.nn.functional import linear

import loraga
from tests import oracle, tiny
from tests.adapter.test_stateful import lora_layers
from tests.life import merged

EVERY_START = pytest.mark.parametrize("options", [{}, {"offset": "weights"}, {"recipe": "whitened"}], ids=str)


def updates(model):
    return torch.cat([layer.get_delta_weight("default").flatten() for layer in lora_layers(model)])


@EVERY_START
def test_a_save_is_right_in_bf16_for_a_loader_that_knows_only_alpha_over_r(options, batches, tmp_path):
    model = tiny.train(tiny.initialised(**options), batches, rate=1e-4)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    saved = {
        k: v.bfloat16().float() for k, v in oracle.load_file(tmp_path / "adapter_model.safetensors").items()
    }
    for name in oracle.factors(model):
        a, b = (saved[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        true = model.get_base_model().get_submodule(name).get_delta_weight("default")
        assert (config["lora_alpha"] / config["r"] * b @ a - true).norm() < 0.01 * true.norm()
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_a_save_resumes_to_rounding_without_its_extras_or_with_another_save_s(run, batches, tmp_path):
    tiny.train(copy.deepcopy(run), batches).save_pretrained(tmp_path / "later")
    (tmp_path / "later/loraga.tensors").replace(tmp_path / "run/loraga.tensors")
    oracle.assert_same_tensors(loraga.resume(tiny.llama(), tmp_path / "run"), run, 1e-7)
    (tmp_path / "run/loraga.tensors").unlink()
    oracle.assert_same_tensors(loraga.resume(tiny.llama(), tmp_path / "run"), run, 1e-7)


@EVERY_START
def test_a_running_average_through_state_dicts_that_are_held(options, batches):
    model = tiny.initialised(**options)
    averages = copy.deepcopy(model), copy.deepcopy(model)
    kept, live = list(averages[0].state_dict().values()), list(model.state_dict().values())
    for batch in batches:
        tiny.train(model, [batch])
        torch._foreach_lerp_(kept, live, 0.5)
        for mean, parameter in zip(averages[1].parameters(), model.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.5)
    assert updates(averages[1]).abs().max() > 1e-4
    oracle.assert_close(*map(tiny.logits, averages))


def test_a_write_to_a_factor_reaches_the_model(run, tmp_path):
    models = run, oracle.stock_load(tiny.llama(), tmp_path / "run")
    for model in models:
        first, second, third = lora_layers(model)[:3]
        first.lora_B["default"].weight.data[:, :2] *= 3
        second.lora_A["default"].weight.data = 2 * second.lora_A["default"].weight.data
        torch.nn.init.zeros_(third.lora_B["default"].weight)
    oracle.assert_close(*map(tiny.logits, models))
    with pytest.raises(loraga.LoraGAError, match="cannot be written"):
        lora_layers(tiny.initialised(offset="weights"))[0].lora_B["default"].weight.data.zero_()


def test_its_own_parameters_load_and_a_plain_lora_s_of_the_same_shape_do_not(run, batches):
    model = tiny.initialised()
    model.load_state_dict(dict(run.named_parameters()), strict=False)
    oracle.assert_same_tensors(model, run)
    plain = oracle.saved_tensors(tiny.train(get_peft_model(tiny.llama(), tiny.lora()), batches))
    with pytest.raises(loraga.LoraGAError, match="plain LoRA"):
        set_peft_model_state_dict(model, plain)


def with_fused_mlp(model):
    """Like Unsloth's, it reads the projections' weights and never calls them."""

    def project(layer, x):
        a, b = (factors[layer.active_adapters[0]].weight for factors in (layer.lora_A, layer.lora_B))
        return linear(x, layer.base_layer.weight + layer.scaling["default"] * b @ a)

    def forward(mlp, x):
        return project(mlp.down_proj, mlp.act_fn(project(mlp.gate_proj, x)) * project(mlp.up_proj, x))

    for block in model.get_base_model().model.layers:
        block.mlp.forward = types.MethodType(forward, block.mlp)
    return model


@EVERY_START
def test_kernels_that_bypass_a_layer_s_forward(options, batches):
    model = with_fused_mlp(get_peft_model(tiny.llama(), tiny.lora()))
    with (
        oracle.unchanged(model),
        pytest.raises(loraga.LoraGAError, match="mlp.down_proj.*bypasses its forward"),
    ):
        loraga.init(model, batches, 4, **options)
    model = with_fused_mlp(tiny.initialised(**options))
    if "offset" in options:
        with pytest.raises(loraga.LoraGAError, match='Use offset="adapter"'):
            tiny.logits(model)
    else:
        oracle.assert_same_tensors(
            tiny.train(model, batches), tiny.train(tiny.initialised(**options), batches), 1e-5
        )


def test_weights_mode_warns_under_autocast():
    model = tiny.initialised(offset="weights")
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.warns(loraga.LoraGAWarning, match="rounds the offset weights to torch.bfloat16"):
            tiny.logits(model)
        with pytest.raises(loraga.LoraGAError, match="rounds the offset"):
            tiny.initialised(offset="weights", strict=True)


def test_weights_mode_warns_after_a_cast():
    with pytest.warns(loraga.LoraGAWarning, match="rounds the offset weights to torch.bfloat16"):
        tiny.logits(tiny.initialised(offset="weights").bfloat16())
    config = loraga.prepare(tiny.llama(), tiny.batches(), 4, offset="weights")
    with pytest.warns(loraga.LoraGAWarning, match="rounds the offset weights to torch.bfloat16"):
        tiny.logits(get_peft_model(tiny.llama().bfloat16(), config))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda config: config], ids=["copied", "shared"])
@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_run_s_config_on_another_base_makes_a_plain_adapter(recipe, copied, batches, tmp_path):
    run = tiny.initialised(recipe=recipe)
    other = tiny.train(get_peft_model(tiny.llama(seed=1), copied(run.peft_config["default"])), batches)
    other.save_pretrained(tmp_path / "run")
    assert not list(tmp_path.glob("run/loraga*"))
    oracle.assert_close(tiny.logits(merged(lambda: tiny.llama(seed=1), tmp_path)), tiny.logits(other))
    assert loraga.report(run).batches_used == 4


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_so_it_does_beside_another_run_s_adapter_of_the_same_name(recipe, batches, tmp_path):
    model = tiny.initialised(tiny.llama(seed=1))
    model.add_adapter("second", tiny.initialised(recipe=recipe).peft_config["default"])
    model.set_adapter("second")
    tiny.train(model, batches).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("second/loraga*"))
    oracle.assert_close(
        tiny.logits(oracle.stock_load(tiny.llama(seed=1), tmp_path / "second")), tiny.logits(model)
    )


def test_a_second_adapter_from_a_whitened_one_s_config_is_fresh(batches):
    model = tiny.initialised(recipe="whitened")
    model.add_adapter("second", model.peft_config["default"])
    loraga.init(model, batches, 2, adapter_name="second", recipe="whitened")
    assert [loraga.report(model, name).batches_used for name in ("default", "second")] == [4, 2]


def lines_run(work, interrupt_at=None):
    """Counts loraga's lines from `attach` on, and raises KeyboardInterrupt at one of them."""
    count = None

    def trace(frame, event, _):
        nonlocal count
        count = 0 if count is None and frame.f_code.co_name == "attach" else count
        if count is None or not frame.f_globals.get("__name__", "").startswith("loraga."):
            return None
        if event == "line" and (count := count + 1) == interrupt_at:
            raise KeyboardInterrupt
        return trace

    def start_tracing(*_):  # from the last pass on, since tracing is slow
        sys.settrace(trace)
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "init":
                frame.f_trace = trace

    earlier = sys.gettrace()
    try:
        work(start_tracing)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(earlier)
    return count


@EVERY_START
def test_ctrl_c_during_the_install_leaves_the_outputs_right(options):
    torch.manual_seed(0)
    x = torch.randn(20, 12)
    fresh = get_peft_model(torch.nn.Sequential(torch.nn.Linear(12, 12)), tiny.lora(r=2, target_modules=["0"]))

    def initialise(start_tracing):
        loraga.init(model, [x], 1, loss_fn=lambda m, x: start_tracing() or m(x).square().mean(), **options)

    model = copy.deepcopy(fresh)
    total = lines_run(initialise)
    for line in {*range(1, total, 29), *range(total - 60, total + 1, 2), total}:
        model = copy.deepcopy(fresh)
        assert lines_run(initialise, line) >= line
        with torch.no_grad():
            oracle.assert_close(model(x), fresh(x))


def test_a_peft_that_computes_otherwise_is_refused(batches):
    """As one would that took its factors from `items()`, where the trained half stands alone."""
    model = get_peft_model(tiny.llama(), tiny.lora())
    for layer in lora_layers(model):
        layer.forward = types.MethodType(
            lambda self, x: (
                self.base_layer(x)
                + dict(self.lora_B.items())["default"](dict(self.lora_A.items())["default"](x)).detach()
            ),
            layer,
        )
    with (
        oracle.unchanged(model),
        pytest.raises(loraga.LoraGAError, match="does not compute what LoRA-GA needs"),
    ):
        loraga.init(model, batches, 4)
