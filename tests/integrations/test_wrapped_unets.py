"""diffusers' models inside a PeftModel, which some of them need: they have no calls for adapters."""

import re

import diffusers
import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import loraga
from tests import oracle, tiny
from tests.integrations.test_diffusers import ATTENTION, data, denoising_loss, output, unet

pytestmark = pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])


class Unconditional(diffusers.UNet2DModel):
    def forward(self, sample, timestep, encoder_hidden_states):
        return super().forward(sample, timestep)


def unconditional(cls=Unconditional):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    return cls(8, 4, 4, **blocks, block_out_channels=[32], layers_per_block=1, norm_num_groups=8).eval()


def trained(model, recipe, **options):
    model = loraga.init(model, data(), 3, loss_fn=denoising_loss, recipe=recipe, **options)
    before = output(model)
    tiny.train_with(model, data(), *loraga.create_optimizer(model, 3, lr=1e-2), loss_fn=denoising_loss)
    assert (output(model) - before).abs().max() > 0.01
    return model


def config():
    return tiny.lora(target_modules=ATTENTION, alpha_pattern={"to_v": 3})


def test_a_model_without_add_adapter_is_wrapped_and_saves(recipe, tmp_path):
    (model := trained(unconditional(), recipe, lora_config=config())).save_pretrained(tmp_path)
    oracle.assert_close(output(oracle.stock_load(unconditional(), tmp_path)), output(model))


@pytest.mark.parametrize("make", [unconditional, unet])
def test_a_wrapped_run_resumes_as_one(make, recipe, tmp_path):
    (model := trained(get_peft_model(make(), config()), recipe)).save_pretrained(tmp_path)
    assert isinstance(resumed := loraga.resume(make(), tmp_path), PeftModel)
    oracle.assert_same_tensors(resumed, model)
    oracle.assert_close(output(resumed), output(model))


def test_the_oldest_pipelines_merge(recipe, tmp_path):
    """Such as google/ddpm-cifar10-32: no folders, and other names in the attention."""
    base, parts = tmp_path / "base", (unconditional(diffusers.UNet2DModel), diffusers.DDPMScheduler())
    diffusers.DDPMPipeline(*parts).save_config(base)
    for part in parts:
        part.save_pretrained(base)
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    weights = base / "diffusion_pytorch_model.safetensors"
    tensors = {
        re.sub("|".join(old), lambda m: old[m[0]], k): t.clone() for k, t in load_file(weights).items()
    }
    save_file(tensors, weights, {"format": "pt"})
    (model := trained(unconditional(), recipe, lora_config=config())).save_pretrained(tmp_path / "run")
    merged = diffusers.DDPMPipeline.from_pretrained(loraga.merge(base, tmp_path / "run", tmp_path / "out"))
    (loaded := unconditional()).load_state_dict(merged.unet.state_dict())
    oracle.assert_close(output(loaded), output(model))


def test_a_new_controlnet_needs_weights_in_its_last_layers(recipe):
    def loss_fn(model, batch):
        down, middle = model(batch[0], 10, batch[2], batch[1][:, :3], return_dict=False)
        return sum((each - 1).square().mean() for each in (*down, middle))

    model = diffusers.ControlNetModel.from_unet(unet(), conditioning_embedding_out_channels=[8])
    options = {"lora_config": tiny.lora(target_modules=ATTENTION), "loss_fn": loss_fn, "recipe": recipe}
    batches = data()
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError, match="ControlNet.*small random weights"):
        loraga.init(model, batches, 3, **options)
    torch.nn.init.normal_(model.controlnet_mid_block.weight, std=1e-3)
    assert recipe in {layer.init for layer in loraga.report(loraga.init(model, batches, 3, **options)).layers}
