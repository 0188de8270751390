"""The whitened init, against dense matrices made with plain autograd."""

import copy

import pytest
import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.functional import pad

import loraga
from tests import oracle, tiny
from tests.life import check_life
from tests.statistics.test_kinds import FUSED, inputs, mixtral, seeded, squared_error

WHITENED = {"recipe": "whitened"}


def dense_statistics(base, name, data):
    """G, C and H of the design, summed over the batches."""
    base, sums = copy.deepcopy(base).double().train(), [0, 0, 0]

    def tap(_, args, y):
        x = args[0].detach().flatten(0, -2)

        def add(dy):
            dy = dy.flatten(0, -2)
            for number, term in enumerate((dy.T @ x, (x.T * dy.square().sum(1)) @ x, dy.T @ dy)):
                sums[number] += term

        y.register_hook(add)

    base.get_submodule(name).register_forward_hook(tap)
    for batch in data:
        base(**batch).loss.backward()
    return sums


def dense_whitener(covariance, power, leading=None):
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(covariance))
    kept = min(32, len(values) // 2)
    rest = max(values[kept:].sum(), 0.05 * values.sum()) / (len(values) - kept)
    rest = rest if leading is None else max(rest, values[leading])
    gains = ((1 + (values[:kept] / rest).clamp(min=1)) / 2) ** (-power / 2) - 1
    return torch.eye(len(values)) + vectors[:, :kept] * gains @ vectors[:, :kept].T


def saved_whitener(folder, name, side):
    extras = oracle.load_file(folder / "loraga.tensors")
    basis, shrink = (extras[f"{name}.{side}.{part}"][0].double() for part in ("basis", "shrink"))
    return torch.eye(len(basis)) + basis * shrink @ basis.T


def stepped_spectrum():
    """A linear layer whose covariances have a gap after 32 directions, so that those are well defined."""
    torch.manual_seed(0)
    sizes = torch.cat([torch.logspace(1, 0.5, 32), torch.full((48,), 0.3)])
    mixes = [sizes[:, None] * torch.linalg.qr(torch.randn(80, 80)).Q for _ in range(2)]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(80, 80)

        def forward(self, x, dy):
            return type("Output", (), {"loss": (self.layer(x.to(self.layer.bias)) * dy).sum()})

    noise = torch.randn(6, 2, 400, 80)
    noise[:, 1, :, :4] += 2 * noise[:, 0, :, :4]  # four directions to learn
    return Model(), [{"x": x @ mixes[0], "dy": dy @ mixes[1]} for x, dy in noise]


@pytest.mark.parametrize("estimator", ["exact", "streaming"])
def test_a_and_the_whiteners_follow_the_formulas(estimator, tmp_path):
    base, data = stepped_spectrum()
    gradient, c, h = dense_statistics(base, "layer", data)
    config = tiny.lora(target_modules=["layer"], lora_alpha=16)
    model = tiny.initialised(base, data, config, estimator=estimator, **WHITENED)
    model.save_pretrained(tmp_path)
    oracle.assert_close(saved_whitener(tmp_path, "layer", "A"), dense_whitener(c, 0.3), 0.01)
    oracle.assert_close(saved_whitener(tmp_path, "layer", "B"), dense_whitener(h, 0.3), 0.01)
    expected, a = dense_a(gradient, c, h, 4), a_of(model.get_base_model().layer)
    assert oracle.overlap(a.T, expected.T) > (0.999 if estimator == "exact" else 0.95)
    for rows in (slice(0, 2), slice(2, 4)):
        found, wanted = float(a[rows].norm()), float(expected[rows].norm())
        assert found == pytest.approx(wanted, rel=0.02 if estimator == "exact" else 0.1)


def a_of(layer):
    return layer.lora_A["default"].weight.detach().double()


def dense_a(gradient, c, h, rank):
    gradient, mild, full = dense_whitener(h, 0.5) @ gradient, dense_whitener(c, 1, 8), dense_whitener(c, 1)
    common = torch.linalg.svd(gradient @ mild).Vh[: rank // 2] @ mild
    taken = common @ full.inverse()
    rest = gradient @ full @ (torch.eye(len(c)) - taken.pinverse() @ taken)
    rare = torch.linalg.svd(rest).Vh[: rank - rank // 2] @ full
    loudness = ((common @ c @ common.T).diag().mean() / (rare @ c @ rare.T).diag().mean()).sqrt()
    return 0.45 * torch.cat([common * min(1, 5 / loudness), rare])


class Branches(nn.Module):
    """The same layer several times, which the loss feels in proportion to `gains`."""

    def __init__(self, gains):
        super().__init__()
        self.gains, self.layers = gains, nn.ModuleList(nn.Linear(80, 80) for _ in gains)

    def forward(self, x, dy):
        losses = (gain * (layer(x) * dy).sum() for gain, layer in zip(self.gains, self.layers, strict=True))
        return type("Output", (), {"loss": sum(losses)})


def test_a_layer_that_the_loss_feels_more_gets_a_shorter_a_whatever_its_alpha():
    config = tiny.lora(target_modules=list("01234"), alpha_pattern={"1": 100})
    model = tiny.initialised(Branches([16, 1, 1, 1 / 2, 1 / 64]), stepped_spectrum()[1], config, **WHITENED)
    lengths = [float(a_of(layer).norm()) for layer in model.get_base_model().layers]
    assert [length / lengths[2] for length in lengths] == pytest.approx([1 / 4, 1, 1, 2**0.5, 2], rel=1e-3)


@pytest.mark.parametrize("rank", [1, 2, 5, 8])
@pytest.mark.parametrize("tokens", [1, 3, 2000])
def test_no_row_of_a_repeats_another(tokens, rank):
    """With white inputs, the mild and the full whitening choose the same directions."""
    torch.manual_seed(0)
    data = [{"x": torch.randn(tokens, 80), "dy": torch.randn(tokens, 80)}]
    model = tiny.initialised(Branches([1]), data, tiny.lora(r=rank, target_modules=["0"]), **WHITENED)
    rows = nn.functional.normalize(a_of(model.get_base_model().layers[0]))
    assert torch.linalg.svdvals(rows)[-1] > 0.5


def test_the_model_is_a_stock_lora_that_starts_as_the_base(tmp_path):
    model, stock = tiny.initialised(**WHITENED), get_peft_model(tiny.llama(), tiny.lora())
    assert oracle.everything_about(model)["modules"] == oracle.everything_about(stock)["modules"]
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.llama()))
    assert {layer.init for layer in loraga.report(model).layers} == {"whitened"}
    config = model.peft_config["default"]
    scalings = {layer.scaling["default"] for layer in model.modules() if isinstance(layer, LoraLayer)}
    assert config.r == tiny.RANK and scalings == {config.lora_alpha / config.r} == {8 / tiny.RANK**0.5}


def test_padding_and_the_loss_s_scale_do_not_matter(batches):
    fills = {"input_ids": 7, "labels": -100}
    padded = [{key: pad(batch[key], (0, 9), value=fill) for key, fill in fills.items()} for batch in batches]
    plain = tiny.initialised(**WHITENED)
    scaled = tiny.initialised(loss_fn=lambda model, batch: model(**batch).loss * 1024, **WHITENED)
    for other in (tiny.initialised(data=padded, **WHITENED), scaled):
        oracle.assert_same_tensors(other, plain, 1e-3)
    rates = [loraga.create_optimizer(model, 10)[0].defaults["lr"] for model in (plain, scaled)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-3)


@pytest.mark.parametrize("exponent", range(-25, -6))
def test_a_layer_with_a_faint_gradient_gets_the_init_or_the_fallback(exponent, recwarn):
    """Its covariances underflow, in part or whole. That must not spoil the other layers' rate."""

    def initialised(gate):
        model = seeded(lambda: nn.ModuleList([nn.Linear(48, 48), nn.Linear(48, 48)]))()

        def loss(model, x):
            first, gated = model.get_base_model()
            return first(x).square().mean() + gate * gated(x).square().mean()

        data = [torch.randn(6, 48, generator=torch.Generator().manual_seed(seed)) for seed in range(4)]
        return tiny.initialised(model, data, tiny.lora(target_modules=["0", "1"]), loss_fn=loss, **WHITENED)

    model = initialised(10.0**exponent)
    first, gated = (layer.init for layer in loraga.report(model).layers)
    assert first == "whitened" and gated == ("whitened" if exponent > -14 else "plain")
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    alike = initialised(1e-6 if gated == "whitened" else 0)
    rates = [loraga.create_optimizer(each, 10)[0].defaults["lr"] for each in (model, alike)]
    assert rates[0] == pytest.approx(rates[1], rel=0.1)


def test_no_square_matrix_is_kept_for_a_wide_layer():
    model = nn.Sequential(nn.Linear(2048, 2048))
    config = tiny.lora(target_modules=["0"])
    model = tiny.initialised(model, inputs(40, 2048), config, loss_fn=squared_error, **WHITENED)
    assert loraga.report(model).memory["host"].estimator < 0.1 * 4 * 2048**2


def convolution(groups):
    return seeded(lambda: nn.Sequential(nn.Conv2d(6, 24, 3, groups=groups))), inputs(3, 6, 9, 9)


CASES = {
    "linear": (tiny.llama, None, {}, {}),
    "Conv1D": (tiny.gpt2, None, {}, {}),
    "embedding and head": (tiny.llama, None, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, {}),
    "patterns": (tiny.llama, None, {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"v_proj": 3}}, {}),
    "DoRA and a saved head": (tiny.llama, None, {"use_dora": True, "modules_to_save": ["lm_head"]}, {}),
    "fused experts": (mixtral, None, FUSED, {"rate": 20}),
    "exact, offloaded": (tiny.t5, None, {}, {"estimator": "exact", "offload": True}),
    "convolution": (*convolution(1), {"target_modules": ["0"]}, {"loss_fn": squared_error}),
    "groups": (*convolution(2), {"target_modules": ["0"]}, {"loss_fn": squared_error, "mergeable": False}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_whole_whitened_run(name, batches, tmp_path):
    make, data, changes, options = CASES[name]
    data, loss = data or batches, options.get("loss_fn", tiny.default_loss)
    model = check_life(
        make, tiny.lora(**changes), data, tmp_path, capture=False, **WHITENED | {"rate": 0.2} | options
    )
    before = float(loss(model, data[0]).detach())
    tiny.train_with(model, data[:1] * 6, *loraga.create_optimizer(model, 6), loss_fn=loss)
    assert float(loss(model, data[0]).detach()) < before


def test_the_hook_builds_what_init_does(batches, tmp_path):
    config = loraga.prepare(tiny.llama(), batches, 4, lora_config=tiny.lora(), **WHITENED)
    base = tiny.llama()
    models = get_peft_model(base, config), tiny.initialised(**WHITENED)
    oracle.assert_same_tensors(*(tiny.train_with(m, batches, *loraga.create_optimizer(m, 4)) for m in models))
    with pytest.raises(loraga.LoraGAError, match="already has one"):
        get_peft_model(base, config)


def test_what_belongs_to_another_recipe_is_refused(batches, tmp_path):
    for option in ({"offset": "weights"}, {"gamma": 4}, {"scale": "unit"}):
        with pytest.raises(loraga.LoraGAError, match='recipe="lora-ga" only'):
            tiny.initialised(**WHITENED, **option)
    model = tiny.initialised(**WHITENED)
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError, match="already initialised"):
        loraga.init(model, batches, 4, **WHITENED)
    model.save_pretrained(tmp_path)
    assert "whitened, format 2, r=4" in loraga.inspect(tmp_path)
    assert "gamma=" not in loraga.inspect(tmp_path)
    with pytest.raises(loraga.LoraGAError, match="recipe='whitened'"):
        tiny.initialised().load_adapter(tmp_path, "default")


def test_a_layer_that_sees_only_a_few_distinct_inputs_is_not_frozen():
    """As one that reads a timestep's embedding."""
    torch.manual_seed(0)
    base, x, y = nn.Sequential(nn.Linear(80, 80)), torch.randn(3, 80), torch.randn(3, 80)

    def loss_fn(model, _):
        return (model(x) - y).square().mean()

    model = tiny.initialised(base, [0], tiny.lora(r=3, target_modules=["0"]), loss_fn=loss_fn, **WHITENED)
    before = loss_fn(model, 0)
    tiny.train_with(model, [0] * 20, *loraga.create_optimizer(model, 20, lr=0.02), loss_fn=loss_fn)
    assert loss_fn(model, 0) < 0.5 * before


def unclipped(model, batches, loss_fn=tiny.default_loss):
    """A run without clipping and eps, the only parts of a step that the size of the factors changes."""
    optimizer, schedule = loraga.create_optimizer(model, len(batches))
    optimizer.param_groups[0].update(max_grad_norm=None, eps=1e-14)
    return tiny.train_with(model, batches, optimizer, schedule, loss_fn=loss_fn)


@pytest.mark.parametrize("table_times", [1, 100])
@pytest.mark.parametrize("rank", [4, 80])  # the second is too high for a start from the gradient
def test_a_step_changes_an_embedding_s_rows_by_a_small_share_whatever_their_size(table_times, rank, batches):
    base = tiny.llama()
    table = base.get_input_embeddings().weight.data.mul_(table_times).clone()
    targets = {"target_modules": ["embed_tokens", "q_proj"], "rank_pattern": {"embed_tokens": rank}}
    model = tiny.initialised(base, config=tiny.lora(lora_alpha=16, **targets), **WHITENED)
    optimizer, _ = loraga.create_optimizer(model, 1, lr=3e-3)
    tiny.train_with(model, batches[:1], optimizer)
    tokens = batches[0]["input_ids"][:, :-1].unique()
    with torch.no_grad():
        change = model.get_input_embeddings()(tokens) - table[tokens]
    assert 0.02 < change.norm() / table[tokens].norm() < 0.2


@pytest.mark.parametrize("alpha", [1, 4, 500])
def test_the_run_is_the_same_whatever_alpha(alpha, batches):
    def change(alpha, **more):
        targets = {"target_modules": ["embed_tokens", "q_proj", "v_proj", "down_proj"]}
        config = tiny.lora(lora_alpha=alpha, alpha_pattern={"v_proj": 3 * alpha}, **targets, **more)
        model = unclipped(tiny.initialised(config=config, **WHITENED), batches * 6)
        return tiny.logits(model) - tiny.logits(tiny.llama())

    usual, other = change(16), change(alpha, use_rslora=False)
    assert usual.abs().max() > 0.01
    oracle.assert_close(other, usual, 1e-3)


class SideBySide(nn.Module):
    """Layers of one shape. Their gradients are of full rank, of rank one, zero, and of full rank."""

    def __init__(self, _):
        super().__init__()
        self.ways = nn.ModuleList(nn.Linear(40, 40) for _ in range(4))

    def forward(self, x):
        ys = self.ways[0](x), self.ways[1](x.new_ones(1, 40)), 0 * self.ways[2](x), self.ways[3](x.cos())
        return sum(y.sin().sum() for y in ys)


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_layer_s_start_does_not_depend_on_the_others_in_its_stack(recipe, monkeypatch):
    def start():
        config = tiny.lora(target_modules=r"ways\.\d", alpha_pattern={"ways.3": 3})
        data = torch.randn(3, 50, 40, generator=torch.Generator().manual_seed(0)).unbind()
        with pytest.warns(loraga.LoraGAWarning, match="fallback"):
            return tiny.initialised(
                tiny.built(SideBySide, None), data, config, recipe=recipe, loss_fn=lambda model, x: model(x)
            )

    together = start()
    monkeypatch.setattr("loraga.statistics.stacks.MOST_ENTRIES", 0)
    apart = start()
    assert [layer.init for layer in loraga.report(together).layers] == [recipe, "padded", "plain", recipe]
    oracle.assert_same_tensors(together, apart, 1e-5)
    rates = [loraga.create_optimizer(model, 10)[0].defaults["lr"] for model in (together, apart)]
    assert rates[0] == pytest.approx(rates[1], rel=1e-5)
