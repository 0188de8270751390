"""The factors that `init` makes, against autograd and an exact SVD."""

import copy

import pytest
import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import loraga
from tests import oracle, tiny
from tests.life import check_life

R = tiny.RANK


@pytest.mark.parametrize("offset", ["adapter", "weights"])
@pytest.mark.parametrize("estimator", ["streaming", "exact"])
@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_a_whole_run(make, estimator, offset, batches, tmp_path):
    check_life(make, tiny.lora(), batches, tmp_path, estimator=estimator, offset=offset, offload=True)


@pytest.mark.parametrize(
    ("direction", "for_a", "for_b"),
    [
        ("ArB2r", slice(0, R), slice(R, 2 * R)),
        ("A2rBr", slice(R, 2 * R), slice(0, R)),
        ("ArBr", slice(1, 2 * R, 2), slice(0, 2 * R, 2)),
    ],
)
def test_directions(direction, for_a, for_b, batches):
    found = oracle.factors(tiny.initialised(estimator="exact", direction=direction))
    for name, gradient in oracle.gradients(tiny.llama(), found, batches).items():
        u, _, vh = torch.linalg.svd(gradient)
        assert oracle.overlap(found[name][0].T, vh[for_a].T) > 0.9999
        assert oracle.overlap(found[name][1], u[:, for_b]) > 0.9999


def test_random_direction_deals_out_the_first_2r_by_the_seed(batches):
    deals = []
    for seed in (0, 1):
        found = oracle.factors(tiny.initialised(estimator="exact", direction="random", seed=seed))
        for name, gradient in oracle.gradients(tiny.llama(), found, batches).items():
            u, _, vh = torch.linalg.svd(gradient)
            for_a = (found[name][0] @ vh.T).abs().argmax(1).tolist()
            for_b = (found[name][1].T @ u).abs().argmax(1).tolist()
            assert sorted(for_a + for_b) == list(range(2 * R))
            deals.append(for_a)
    assert deals[: len(found)] != deals[len(found) :]


@pytest.mark.parametrize("scale", ["stable", "unit", "gd", "weightS"])
@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_scales(make, scale):
    base, scaling = make(), 8 / R**0.5
    for name, (a, b) in oracle.factors(tiny.initialised(make(), scale=scale, gamma=9)).items():
        top = torch.linalg.svdvals(base.get_submodule(name).weight.detach())[:R]
        norms = {
            "stable": len(b) ** 0.25 / 3,
            "unit": 1,
            "gd": 1 / scaling,
            "weightS": (top / scaling).sqrt().mean(),
        }
        expected = (norms[scale] ** 2 * torch.eye(R)).double()
        oracle.assert_close((a @ a.T, b.T @ b), (expected, expected))


@pytest.mark.parametrize("offset", ["adapter", "weights"])
def test_the_first_sgd_step_follows_the_rank_2r_gradient(offset, batches):
    model = tiny.initialised(tiny.llama().double(), batches[:1], offset=offset)
    rate, scaling = 1e-5, 8 / R**0.5
    names = list(oracle.factors(model))
    merged, base = tiny.train(model, batches[:1], rate=rate).merge_and_unload(), tiny.llama().double()
    for name, gradient in oracle.gradients(base, names, batches[:1]).items():
        u, s, vh = torch.linalg.svd(gradient)
        expected = -rate * scaling**2 * len(u) ** 0.5 / 16 * (u[:, : 2 * R] * s[: 2 * R] @ vh[: 2 * R])
        step = merged.get_submodule(name).weight - base.get_submodule(name).weight
        assert (step - expected).norm() < 1e-3 * expected.norm()


def test_the_same_inputs_and_seed_give_the_same_bits():
    runs = []
    for global_seed, seed in ((1, 0), (2, 0), (1, 5)):
        torch.manual_seed(global_seed)
        runs.append(oracle.saved_tensors(tiny.initialised(tiny.gpt2(resid_pdrop=0.1), seed=seed)))
    oracle.assert_same_tensors(runs[0], runs[1])
    assert not any(torch.equal(runs[0][key], runs[2][key]) for key in runs[0])


def test_a_peft_model_is_initialised_in_place_and_trains_what_plain_lora_does(batches):
    config = tiny.lora()
    model = get_peft_model(tiny.llama(), config)
    before, parameters = (
        copy.deepcopy(config),
        [(n, id(p), p.shape, p.requires_grad) for n, p in model.named_parameters()],
    )
    assert loraga.init(model, batches, 4) is model
    assert [(n, id(p), p.shape, p.requires_grad) for n, p in model.named_parameters()] == parameters
    assert config == before
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.llama()))
    oracle.assert_same_tensors(model, tiny.initialised())


def test_a_plain_model_gets_the_paper_s_adapter(batches):
    model = loraga.init(tiny.llama(), batches, 4)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    assert isinstance(model, PeftModel) and layer.scaling["default"] == pytest.approx(16 / 8**0.5)
    assert [layer.rank for layer in loraga.report(model).layers] == [8] * 14


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"target_modules": ["q_proj", "down_proj"]}, 4),
        ({"target_modules": r".*\.1\.mlp\..*_proj"}, 3),
        ({"target_modules": None}, 4),
        ({"exclude_modules": ["k_proj"]}, 12),
        ({"target_modules": ["v_proj"], "layers_to_transform": [1]}, 1),
        ({"rank_pattern": {"q_proj": 6, "layers.1.mlp.up_proj": 1}, "alpha_pattern": {"v_proj": 3}}, 14),
        ({"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"q_proj": 5}, "use_rslora": False}, 14),
        ({"lora_dropout": 0.1, "init_lora_weights": "gaussian"}, 14),
    ],
)
def test_lora_config_fields(changes, layers, batches, tmp_path):
    model = check_life(tiny.llama, tiny.lora(**changes), batches, tmp_path)
    assert len(loraga.report(model).layers) == len(oracle.factors(model)) == layers
    assert sum("frozen" in name for name, _ in model.named_buffers()) == 2 * layers


def test_train_mode_outputs_are_the_base_s_under_lora_dropout():
    model = tiny.initialised(config=tiny.lora(lora_dropout=0.1))
    assert torch.equal(tiny.logits(model.train()), tiny.logits(tiny.llama()))


def test_conv1d_gets_the_factors_of_the_equivalent_linear():
    linear = tiny.gpt2()
    for block in linear.transformer.h:
        conv = block.mlp.c_fc
        block.mlp.c_fc = torch.nn.Linear(*conv.weight.shape)
        block.mlp.c_fc.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    config = tiny.lora(target_modules=["c_fc"])
    oracle.assert_same_tensors(
        tiny.initialised(linear, config=config), tiny.initialised(tiny.gpt2(), config=config), 1e-4
    )


@pytest.mark.slow
def test_a_real_pretrained_model(tmp_path):
    name = "distilbert/distilgpt2"
    texts = [
        "The harbour froze in January, and the ferries stayed tied up until the thaw came in March.",
        "To sharpen a chisel, flatten its back first, then grind the bevel and finish on a fine stone.",
        "She counted the seedlings twice, and found that eleven of the forty had not come up at all.",
    ]
    encoded = [AutoTokenizer.from_pretrained(name)(text, return_tensors="pt") for text in texts]
    data = [{**batch, "labels": batch["input_ids"]} for batch in encoded]

    def make():
        return AutoModelForCausalLM.from_pretrained(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    model = loraga.init(make(), data, 3)
    assert torch.equal(tiny.logits(model, data[0]), tiny.logits(make(), data[0]))
    assert oracle.worst_capture(model, make(), data) >= 0.99
    before = tiny.default_loss(model, data[0])
    assert tiny.default_loss(tiny.train(model, data, rate=1e-4), data[0]) < before
    model.save_pretrained(tmp_path / "run")
    merged = AutoModelForCausalLM.from_pretrained(loraga.merge(name, tmp_path / "run", tmp_path / "merged"))
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "merged")(texts[0]).input_ids
        == encoded[0].input_ids[0].tolist()
    )
    for other in (oracle.stock_load(make(), tmp_path / "run"), merged):
        oracle.assert_close(
            tiny.logits(other, data[0]), tiny.logits(model, data[0]), 2e-3
        )  # of logits near 100
