"""UNets and DiTs, with diffusers' own files."""

import diffusers
import pytest
import torch
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from diffusers.utils import convert_state_dict_to_diffusers
from peft import get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file

import loraga
from tests import oracle, tiny
from tests.recipes.test_whitened import unclipped

WEIGHTS = "pytorch_lora_weights.safetensors"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {
        "block_out_channels": [32],
        "layers_per_block": 1,
        "cross_attention_dim": 16,
        "norm_num_groups": 8,
    }
    return diffusers.UNet2DConditionModel(8, **blocks, **sizes).eval()


def dit():
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 4, "caption_projection_dim": 32}
    channels = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    return diffusers.SD3Transformer2DModel(8, **sizes, **channels, pos_embed_max_size=8).eval()


def data(count=3):
    torch.manual_seed(1)
    return [(torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8), torch.randn(2, 6, 16)) for _ in range(count)]


def predicted(model, batch):
    image, noise, text = batch
    more = {"pooled_projections": text[:, 0]} if isinstance(model, diffusers.SD3Transformer2DModel) else {}
    return model(image + noise, timestep=torch.tensor([10, 500]), encoder_hidden_states=text, **more).sample


def denoising_loss(model, batch):
    return (predicted(model, batch) - batch[1]).square().mean()


@torch.no_grad()
def output(model):
    return predicted(model.eval(), data()[0])


def trained(make, recipe, targets=ATTENTION):
    model = make()
    model.add_adapter(tiny.lora(target_modules=targets))
    loraga.init(model, data(), 3, loss_fn=denoising_loss, recipe=recipe)
    oracle.assert_close(output(model), output(make()))
    tiny.train_with(
        model,
        data(),
        *loraga.create_optimizer(model, 3, lr={"lora-ga": 3e-3, "whitened": 1e-1}[recipe]),
        loss_fn=denoising_loss,
    )
    assert (output(model) - output(make())).abs().max() > 0.01
    return model


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
@pytest.mark.parametrize("make", [unet, dit])
def test_save_lora_adapter_resume_export_and_merge(make, recipe, tmp_path):
    model = trained(make, recipe, ATTENTION + ["conv1"] * (make is unet))
    model.save_lora_adapter(tmp_path / "run")
    make().save_pretrained(tmp_path / "base")
    loraga.export(tmp_path / "run", tmp_path / "served")
    for folder in ("run", "served"):
        loaded = make()
        loaded.load_lora_adapter(tmp_path / folder, prefix=None, weight_name=WEIGHTS)
        oracle.assert_close(output(loaded), output(model))
    merged = type(model).from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged")
    )
    oracle.assert_close(output(merged), output(model))
    resumed = loraga.resume(make(), tmp_path / "run")
    for each in (model, resumed):
        tiny.train_with(each, data(), *loraga.create_optimizer(each, 3), loss_fn=denoising_loss)
    oracle.assert_same_tensors(resumed, model)


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_save_lora_weights_without_metadata(recipe, tmp_path):
    """As diffusers' training scripts save."""
    model = trained(unet, recipe)
    layers = convert_state_dict_to_diffusers(get_peft_model_state_dict(model))
    StableDiffusionLoraLoaderMixin.save_lora_weights(tmp_path / "run", unet_lora_layers=layers)
    loraga.export(tmp_path / "run", tmp_path / "served")
    for folder in ("run", "served"):
        parts = dict.fromkeys(["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
        pipeline = diffusers.StableDiffusionPipeline(
            unet=unet(), scheduler=diffusers.DDIMScheduler(), **parts
        )
        pipeline.load_lora_weights(tmp_path / folder, weight_name=WEIGHTS)
        oracle.assert_close(output(pipeline.unet), output(model))
    unet().save_pretrained(tmp_path / "base")
    merged = type(model).from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged")
    )
    oracle.assert_close(output(merged), output(model))
    with pytest.warns(loraga.LoraGAWarning, match="no loraga.json"):
        oracle.assert_close(output(loraga.resume(unet(), tmp_path / "run")), output(model))


def test_a_file_without_metadata_whose_top_layer_has_another_rank_than_its_namesake(tmp_path):
    def make():
        (model := dit()).transformer_blocks[0].proj_out = torch.nn.Linear(32, 32)
        return model

    model, sizes = make(), {"rank_pattern": {"^proj_out": 2}, "alpha_pattern": {"^proj_out": 2}}
    targets = {"target_modules": ["proj_out", "to_q"], "init_lora_weights": False}
    model.add_adapter(tiny.lora(lora_alpha=tiny.RANK, use_rslora=False, **sizes, **targets))
    layers = get_peft_model_state_dict(model)
    diffusers.StableDiffusion3Pipeline.save_lora_weights(tmp_path / "run", transformer_lora_layers=layers)
    served = load_file(loraga.export(tmp_path / "run", tmp_path / "served").path / WEIGHTS)
    for name in ("proj_out", "transformer_blocks.0.proj_out"):
        a, b = (served[f"transformer.{name}.lora_{side}.weight"] for side in "AB")
        oracle.assert_close(b @ a, model.get_submodule(name).get_delta_weight("default"))


@pytest.mark.parametrize(
    ("config", "warns"),
    [({}, True), ({"lora_alpha": tiny.RANK, "use_rslora": False}, False), (None, False)],
)
def test_it_warns_where_the_user_s_own_config_no_longer_fits(config, warns, recwarn):
    config = None if config is None else tiny.lora(target_modules=ATTENTION, **config)
    loraga.init(unet(), data(1), 1, lora_config=config, loss_fn=denoising_loss, recipe="whitened")
    assert any("lora_alpha = r" in str(each.message) for each in recwarn) == warns


def test_a_failure_changes_nothing():
    model = unet()
    with oracle.unchanged(model), pytest.raises(ZeroDivisionError):
        loraga.init(model, [0], loss_fn=lambda *_: 1 / 0)
    assert model.config.sample_size == 8


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lr": 2e-2}, {}], ids=["searched", "chosen"])
def test_fine_tuning_a_model_that_was_trained_from_scratch(options):
    """It learns to denoise stripes, and an adapter then learns stripes the other way."""

    def stripes(count, across):
        lines = torch.randn(count, 8, 4, 1, 8).sign().expand(-1, -1, -1, 8, -1)
        return [
            (each.mT if across else each, torch.randn(8, 4, 8, 8), torch.zeros(8, 1, 16)) for each in lines
        ]

    def loss_fn(model, batch):
        image, noise, text = batch
        return (model(image + noise, 1, text).sample - noise).square().mean()

    model = unet()
    tiny.train_with(model, stripes(80, False), torch.optim.Adam(model.parameters(), 2e-3), loss_fn=loss_fn)
    (held_out,), new = stripes(1, True), stripes(40, True)
    before = loss_fn(model, held_out)
    config = tiny.lora(target_modules=[*ATTENTION, "conv1", "conv2"])
    loraga.init(model.requires_grad_(False), new, 4, lora_config=config, loss_fn=loss_fn, recipe="whitened")
    tiny.train_with(model, new, *loraga.create_optimizer(model, 40, **options), loss_fn=loss_fn)
    assert loss_fn(model, held_out) < 0.6 * before


@pytest.mark.parametrize("way", ["init", "prepare"])
@pytest.mark.parametrize(("pattern", "steps"), [({}, 3), ({"to_v": 24}, 1)])
def test_folding_the_scaling_does_not_change_a_whitened_run(way, pattern, steps):
    """A pattern's layers keep their steps of B, which is all that moves in the first."""
    config, base = tiny.lora(target_modules=ATTENTION, alpha_pattern=pattern), unet()
    options = {"iters": 3, "loss_fn": denoising_loss, "recipe": "whitened"}
    folded = getattr(loraga, way)(base, data(), lora_config=config, **options)
    folded = get_peft_model(base, folded) if way == "prepare" else folded
    wrapped = loraga.init(get_peft_model(unet(), config), data(), **options)
    first, second = (output(unclipped(each, data(steps), denoising_loss)) for each in (folded, wrapped))
    assert (first - output(unet())).abs().max() > 0.003
    oracle.assert_close(first, second)
