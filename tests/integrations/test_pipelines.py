"""A UNet and its text encoder train together, and diffusers saves both adapters in one file."""

import shutil

import diffusers
import pytest
import torch
import transformers as hf
from diffusers.utils import convert_state_dict_to_diffusers
from peft import get_peft_model_state_dict

import loraga
from tests import oracle, tiny
from tests.integrations.test_diffusers import ATTENTION, WEIGHTS, data, denoising_loss, predicted, unet

PROMPTS = tiny.batches(1, length=6)[0]["input_ids"]


def text_encoder(width=16):
    sizes = tiny.SIZES | {"hidden_size": width, "bos_token_id": 1, "eos_token_id": 2}
    return tiny.built(hf.CLIPTextModel, hf.CLIPTextConfig(**sizes))


def pipeline():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(
        vae, text_encoder(), None, unet(), scheduler, None, None, requires_safety_checker=False
    )


def prompted(pipe, batch):
    return *batch[:2], pipe.text_encoder(PROMPTS).last_hidden_state


@torch.no_grad()
def output(pipe):
    return predicted(pipe.unet.eval(), prompted(pipe, data()[0]))


def train(pipe):
    for model in (pipe.unet, pipe.text_encoder):
        tiny.train(model, data(), lambda _, batch: denoising_loss(pipe.unet, prompted(pipe, batch)), rate=10)


def trained(recipe, folder):
    pipe = pipeline()
    pipe.unet.add_adapter(tiny.lora(target_modules=ATTENTION))
    pipe.text_encoder.add_adapter(
        tiny.lora(r=2, lora_alpha=2, use_rslora=False, target_modules=["q_proj", "v_proj"])
    )
    models = {"unet": pipe.unet, "text_encoder": pipe.text_encoder}
    for model in models.values():
        loraga.init(
            model, data(), 3, loss_fn=lambda _, b: denoising_loss(pipe.unet, prompted(pipe, b)), recipe=recipe
        )
    assert all(p.grad is None for model in models.values() for p in model.parameters())
    train(pipe)
    assert (prompted(pipe, data()[0])[2] - prompted(pipeline(), data()[0])[2]).abs().max() > 0.01
    layers = {
        f"{name}_lora_layers": convert_state_dict_to_diffusers(get_peft_model_state_dict(model))
        for name, model in models.items()
    }
    pipe.save_lora_weights(folder, **layers)
    return pipe


def loaded(folder):
    return diffusers.StableDiffusionPipeline.from_pretrained(folder, tokenizer=None)


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_both_are_exported_merged_and_resumed(recipe, tmp_path):
    pipe = trained(recipe, run := tmp_path / "run")
    assert all(f"its {name}\n" in loraga.inspect(run) for name in ("unet", "text_encoder"))
    loraga.export(run, tmp_path / "served")
    for folder in ("run", "served"):
        (stock := pipeline()).load_lora_weights(tmp_path / folder, weight_name=WEIGHTS)
        oracle.assert_close(output(stock), output(pipe))
    pipeline().save_pretrained(tmp_path / "base")
    merged = loaded(loraga.merge(tmp_path / "base", run, tmp_path / "merged"))
    oracle.assert_close(output(merged), output(pipe))
    torch.testing.assert_close(merged.vae.state_dict(), pipe.vae.state_dict(), rtol=0, atol=0)
    with pytest.warns(loraga.LoraGAWarning, match="no loraga.json"):
        resumed = pipeline()
        for model in (resumed.unet, resumed.text_encoder):
            loraga.resume(model, run)
    for each in (pipe, resumed):
        each.unet.zero_grad()
        train(each)
    oracle.assert_close(output(resumed), output(pipe))


def test_each_adapter_s_metadata_gives_its_own_scaling(tmp_path):
    pipe, saved = pipeline(), {}
    for name, targets, alpha in ("unet", ATTENTION, 1), ("text_encoder", ["k_proj"], 6):
        config = tiny.lora(target_modules=targets, lora_alpha=alpha, init_lora_weights=False)
        getattr(pipe, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(pipe, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict() | {"init_lora_weights": True}
    pipe.save_lora_weights(tmp_path / "run", **saved)
    with pytest.raises(loraga.LoraGAError, match="alpha other than its rank"):
        loraga.resume(unet(), tmp_path / "run")
    pipeline().save_pretrained(tmp_path / "base")
    merged = loaded(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged"))
    oracle.assert_close(output(merged), output(pipe))


def test_a_unet_s_own_save_is_merged_into_a_pipeline_from_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "cache" / "models--org--pipeline"
    (pipe := pipeline()).save_pretrained(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pipe.unet.add_adapter(tiny.lora(target_modules=ATTENTION, init_lora_weights=False))
    pipe.unet.save_lora_adapter(tmp_path / "run")
    merged = loaded(loraga.merge("org/pipeline", tmp_path / "run", tmp_path / "merged"))
    oracle.assert_close(output(merged), output(pipe))


def test_an_adapter_that_fits_a_controlnet_too_is_not_given_to_the_unet(tmp_path):
    controlnet = diffusers.ControlNetModel.from_unet(unet())
    pipe = diffusers.StableDiffusionControlNetPipeline(
        **pipeline().components, controlnet=controlnet, requires_safety_checker=False
    )
    pipe.save_pretrained(tmp_path / "base")
    controlnet.add_adapter(tiny.lora(target_modules=ATTENTION))
    controlnet.save_lora_adapter(tmp_path / "run")
    with pytest.raises(loraga.LoraGAError, match="may fit controlnet, unet"):
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged")


def test_a_text_encoder_in_reentrant_checkpoints_gets_no_gradient_from_the_unet_s_init():
    pipe = pipeline()
    pipe.text_encoder.add_adapter(tiny.lora(target_modules=["q_proj"]))
    pipe.text_encoder.train().gradient_checkpointing_enable({"use_reentrant": True})
    pipe.text_encoder.enable_input_require_grads()
    loraga.init(pipe.unet, data(), 3, loss_fn=lambda model, b: denoising_loss(model, prompted(pipe, b)))
    assert all(p.grad is None for p in pipe.text_encoder.parameters())


def test_no_adapter_is_dropped_or_given_to_another_model(tmp_path):
    trained("whitened", run := tmp_path / "run")
    pipeline().save_pretrained(base := tmp_path / "base")
    with pytest.raises(loraga.LoraGAError, match="text_encoder, unet. Pass the whole pipeline"):
        loraga.merge(base / "unet", run, tmp_path / "merged")
    shutil.rmtree(base / "text_encoder")
    with pytest.raises(loraga.LoraGAError, match="is for text_encoder, and the pipeline has"):
        loraga.merge(base, run, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    with oracle.unchanged(wider := text_encoder(32)), pytest.raises(loraga.LoraGAError, match="None has"):
        loraga.resume(wider, run)
