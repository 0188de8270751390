"""Each kind of layer, through the whole life of a run."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import loraga
from tests import oracle, tiny
from tests.life import check_life, merged


def squared_error(model, batch):
    output = model(batch[0])
    return (output - torch.cos(torch.arange(output.numel()).view(output.shape) * batch[1])).square().mean()


def inputs(*shape):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator), step + 1) for step in range(3)]


def seeded(build):
    return lambda: tiny.built(lambda _: build(), None)


@pytest.mark.parametrize(("offset", "dora"), [("adapter", False), ("weights", False), ("adapter", True)])
@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (lambda: nn.Conv1d(6, 12, 3, stride=2, padding=1), (4, 6, 21)),
        (lambda: nn.Conv2d(5, 12, (3, 2), stride=(1, 2), padding=(1, 0)), (3, 5, 9, 8)),
        (lambda: nn.Conv2d(12, 10, 1, bias=False), (3, 12, 5, 5)),
        (lambda: nn.Conv3d(3, 10, 2, stride=2), (3, 3, 4, 6, 6)),
    ],
)
def test_convolutions(conv, shape, offset, dora, tmp_path):
    make = seeded(lambda: nn.Sequential(conv(), nn.ReLU(inplace=True)))
    config = tiny.lora(target_modules=["0"], use_dora=dora)
    check_life(make, config, inputs(*shape), tmp_path, loss_fn=squared_error, offset=offset)


@pytest.mark.parametrize(
    "options", [{"dilation": 2, "padding": 2}, {"padding": 1, "padding_mode": "reflect"}, {"padding": "same"}]
)
def test_convolutions_with_other_geometry(options, tmp_path):
    make = seeded(lambda: nn.Sequential(nn.Conv2d(5, 12, 3, **options)))
    check_life(make, tiny.lora(target_modules=["0"]), inputs(3, 5, 9, 8), tmp_path, loss_fn=squared_error)


def test_a_grouped_convolution_trains_and_is_not_merged(tmp_path):
    make = seeded(lambda: nn.Sequential(nn.Conv2d(8, 24, 3, groups=2)))
    config, data = tiny.lora(target_modules=["0"]), inputs(3, 8, 7, 7)
    model = check_life(make, config, data, tmp_path, loss_fn=squared_error, capture=False, mergeable=False)
    assert [layer.init for layer in loraga.report(model).layers] == ["lora-ga"] * 2


def test_a_grouped_convolution_s_factors_capture_autograd_s_gradient():
    """PEFT's adapter lets each group read every input channel, so the oracle is the same layer, ungrouped."""
    make = seeded(lambda: nn.Sequential(nn.Conv2d(8, 24, 3, groups=2)))
    data, grouped, whole = inputs(3, 8, 7, 7), make()[0], nn.Sequential(nn.Conv2d(8, 24, 3))
    whole[0].bias.data = grouped.bias.data
    whole[0].weight.data = torch.block_diag(*grouped.weight.data.flatten(1).chunk(2)).view(24, 8, 3, 3)
    gradient = oracle.gradients(whole, ["0"], data, squared_error)["0"]
    model = tiny.initialised(make(), data, tiny.lora(target_modules=["0"]), loss_fn=squared_error)
    a, b = (model.get_parameter(f"base_model.model.0.lora_{side}.default.weight").detach() for side in "AB")
    for part, rows, columns in zip(
        gradient.chunk(2), a.flatten(1).chunk(2), b.flatten(1).chunk(2), strict=True
    ):
        assert oracle.capture(part, rows.double(), columns.double()) > 0.999


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head", "q_proj"]])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_embeddings_and_heads(tied, targets, batches, tmp_path):
    def make():
        return tiny.llama(tie_word_embeddings=tied, pad_token_id=3)

    check_life(make, tiny.lora(target_modules=targets), batches, tmp_path)


def test_a_layer_that_is_called_several_times(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(24, 24)

        def forward(self, x):
            return self.cell(self.cell(self.cell(x).tanh()).tanh())

    config = tiny.lora(target_modules=["cell"])
    check_life(seeded(Recurrent), config, inputs(10, 24), tmp_path, loss_fn=squared_error)


def test_multihead_attention_gets_the_fallback(tmp_path):
    make = seeded(lambda: nn.TransformerEncoderLayer(24, 2, 32, dropout=0))
    config, data = tiny.lora(target_modules=["self_attn", "linear1"]), inputs(5, 4, 24)
    with pytest.warns(loraga.LoraGAWarning, match="MultiheadAttention"):
        model = loraga.init(make(), data, 3, lora_config=config, loss_fn=squared_error)
    oracle.assert_close(model(data[0][0]), make()(data[0][0]))
    tiny.train(model, data, squared_error).save_pretrained(run := tmp_path / "run")
    for other in (oracle.stock_load(make(), run), loraga.resume(make(), run), merged(make, tmp_path)):
        oracle.assert_close(other(data[0][0]), model(data[0][0]))


def mixtral():
    return tiny.built(hf.MixtralForCausalLM, hf.MixtralConfig(**tiny.DECODER, num_local_experts=4))


def qwen3_moe():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16}
    return tiny.built(hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig(**tiny.DECODER, **sizes))


FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize("make", [mixtral, qwen3_moe])
def test_fused_experts(make, batches, tmp_path):
    check_life(make, tiny.lora(**FUSED), batches, tmp_path, capture=False)


@pytest.mark.parametrize("make", [mixtral, qwen3_moe])
def test_each_fused_expert_s_first_step_follows_its_own_gradient(make, batches):
    batch = {key: torch.cat([each[key] for each in batches]) for key in batches[0]}
    model = tiny.initialised(make(), [batch], tiny.lora(**FUSED))
    merged, base = tiny.train(model, [batch], rate=0.01).merge_and_unload(), make()
    base(**batch).loss.backward()
    fused = [(name, p) for name, p in base.named_parameters() if ".experts." in name]
    assert len(fused) == 4
    for name, before in fused:
        for step, gradient in zip(merged.get_parameter(name) - before, before.grad, strict=True):
            u, s, vh = torch.linalg.svd(gradient)
            best = u[:, :8] * s[:8] @ vh[:8]
            assert torch.cosine_similarity(-step.flatten(), best.flatten(), 0) > 0.995


def test_a_fused_expert_that_saw_no_token_gets_the_fallback(tmp_path):
    def make():
        return tiny.built(hf.MixtralForCausalLM, hf.MixtralConfig(**tiny.DECODER, num_local_experts=16))

    with pytest.warns(loraga.LoraGAWarning, match=r"experts\.\w+\[\d+\].*no gradient"):
        model = tiny.initialised(make(), tiny.batches(1, rows=1, length=4), tiny.lora(**FUSED))
    oracle.assert_close(tiny.logits(model), tiny.logits(make()))
    tiny.train(model, tiny.batches()).save_pretrained(tmp_path)
    oracle.assert_close(tiny.logits(loraga.resume(make(), tmp_path)), tiny.logits(model))
    assert all(
        tensor.isfinite().all() for tensor in load_file(tmp_path / "adapter_model.safetensors").values()
    )


def test_experts_as_modules(tmp_path):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(24, 24) for _ in range(3))

        def forward(self, x):
            route, y = (x[:, 0] > 0).long(), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):  # the last is called with no rows
                y[route == number] = expert(x[route == number])
            return y

    config = tiny.lora(target_modules=r"experts\.\d")
    with pytest.warns(loraga.LoraGAWarning, match=r"experts.2 \(no gradient\)"):
        check_life(seeded(Mixture), config, inputs(30, 24), tmp_path, loss_fn=squared_error)


def test_all_linear_on_a_model_with_fused_and_shared_experts(batches, tmp_path):
    def make():
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        config = hf.Qwen2MoeConfig(**tiny.DECODER, **sizes, shared_expert_intermediate_size=32)
        return tiny.built(hf.Qwen2MoeForCausalLM, config)

    check_life(make, tiny.lora(), batches, tmp_path, capture=False)


class Experts(nn.Module):
    """A batch goes to the one that it names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.Parameter(torch.randn(2, 256, 256))

    def forward(self, x, dy, chosen):
        return (x @ self.weights[chosen] * dy).sum()


def with_a_late_expert(tokens):
    base = nn.ModuleDict({"experts": Experts()})
    sizes = [(8, 0)] * 20 + [(tokens, 1)] + [(8, 0)] * 43
    data = [{"x": torch.randn(n, 256), "dy": torch.randn(n, 256), "chosen": chosen} for n, chosen in sizes]
    config = tiny.lora(target_modules=[], target_parameters=["experts.weights"])
    model = tiny.initialised(base, data, config, loss_fn=lambda model, batch: model.experts(**batch))
    return loraga.report(model).layers[1], torch.linalg.svdvals(data[20]["dy"].T @ data[20]["x"]) / len(data)


def test_a_fused_expert_s_first_batch_is_iterated_twice_however_late_it_comes():
    layer, expected = with_a_late_expert(300)
    found = torch.tensor(layer.singular_values)
    assert found.square().sum() > 0.93 * expected[: len(found)].square().sum()


def test_idle_batches_add_nothing_to_a_fused_expert_s_rank():
    with pytest.warns(loraga.LoraGAWarning, match="rank is below"):
        assert with_a_late_expert(3)[0].init == "padded"
