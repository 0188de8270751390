"""Whole models of other shapes, through the whole life of a run."""

import gc

import numpy as np
import pytest
import torch
import transformers as hf
from accelerate import dispatch_model
from peft import get_peft_model
from PIL import Image
from torch import nn

import loraga
from tests import oracle, tiny
from tests.life import check_life

IMAGE = tiny.VOCABULARY - 1


def test_an_encoder_with_a_classification_head(tmp_path):
    data = [{**batch, "labels": batch["input_ids"][:, 1] % 2} for batch in tiny.batches(rows=8)]
    model = check_life(tiny.bert, tiny.lora(task_type="SEQ_CLS"), data, tmp_path, rate=0.1)
    head = model.get_base_model().classifier
    assert head.weight.requires_grad and not torch.equal(head.weight, tiny.bert().classifier.weight)


def test_an_encoder_decoder(batches, tmp_path):
    check_life(tiny.t5, tiny.lora(task_type="SEQ_2_SEQ_LM"), batches, tmp_path, rate=1e-3)


@pytest.mark.parametrize(
    ("cls", "config"),
    [
        (
            hf.MambaForCausalLM,
            hf.MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=1),
        ),
        (hf.PhimoeForCausalLM, hf.PhimoeConfig(**tiny.DECODER, num_local_experts=4)),
    ],
)
def test_the_default_config_leaves_out_what_peft_cannot_adapt(cls, config, batches, tmp_path):
    model = tiny.train(loraga.init(tiny.built(cls, config), batches, 4, recipe="whitened"), batches)
    model.save_pretrained(tmp_path)
    loaded = oracle.stock_load(tiny.built(cls, config), tmp_path)
    oracle.assert_close(tiny.logits(loaded), tiny.logits(model))
    assert not torch.equal(tiny.logits(loaded), tiny.logits(tiny.built(cls, config)))


def test_a_vision_model(tmp_path):
    def make():
        config = hf.ViTConfig(**tiny.SIZES, image_size=16, patch_size=4, num_labels=5)
        return tiny.built(hf.ViTForImageClassification, config)

    torch.manual_seed(0)
    data = [{"pixel_values": torch.randn(8, 3, 16, 16), "labels": torch.randint(5, (8,))} for _ in range(3)]
    targets = r".*(projection|layers?\.\d+\..*(q_proj|v_proj|query|value))"
    check_life(make, tiny.lora(target_modules=targets, modules_to_save=["classifier"]), data, tmp_path)


@pytest.mark.parametrize("changes", [{"use_dora": True}, {"bias": "all"}, {"lora_bias": True}])
@pytest.mark.parametrize("make", [tiny.gpt2, lambda: tiny.llama(attention_bias=True, mlp_bias=True)])
def test_dora_and_biases(make, changes, batches, tmp_path):
    check_life(make, tiny.lora(**changes), batches, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "q_proj"]])
def test_modules_to_save(tied, targets, batches, tmp_path):
    config = tiny.lora(target_modules=targets, modules_to_save=["lm_head", "norm"])
    check_life(lambda: tiny.llama(tie_word_embeddings=tied), config, batches, tmp_path)


@pytest.mark.parametrize("offset", ["adapter", "weights"])
def test_the_hooks_of_a_device_map(offset, batches):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"], "cpu"
    )
    model = tiny.initialised(dispatch_model(tiny.llama(), places, force_hooks=True), offset=offset)
    oracle.assert_same_tensors(
        tiny.train(model, batches), tiny.train(tiny.initialised(offset=offset), batches)
    )


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = hf.Qwen2_5_VLConfig(
        text_config=tiny.DECODER | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        image_token_id=IMAGE,
        video_token_id=IMAGE - 1,
        vision_start_token_id=IMAGE - 2,
    )
    return tiny.built(hf.Qwen2_5_VLForConditionalGeneration, config)


def pictures(sides):
    torch.manual_seed(0)
    for batch, side in zip(tiny.batches(len(sides), rows=1, length=32), sides, strict=True):
        ids = batch["input_ids"].clone()
        ids[:, 0], ids[:, 1 : 1 + side**2 // 4] = IMAGE - 2, IMAGE
        picture = {
            "pixel_values": torch.randn(side**2, 24),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
        yield {**batch, **picture, "input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}


def test_memory_does_not_grow_with_batches_of_varying_size():
    alive = []

    def loader():
        for number, batch in enumerate(pictures([4, 8, 6, 10] * 3)):
            if number % 4 == 3:
                gc.collect()
                alive.append(sum(each.numel() for each in gc.get_objects() if type(each) is torch.Tensor))
            yield batch

    loraga.init(qwen_vl(), loader(), 12, lora_config=tiny.lora())
    assert alive[0] == alive[1] == alive[2]


def test_qwen_2_5_vl(tmp_path):
    model = check_life(qwen_vl, tiny.lora(), list(pictures([4, 8, 6])), tmp_path)
    assert {layer.init for layer in loraga.report(model).layers if "visual" in layer.name} == {"lora-ga"}


def test_a_vision_tower_gets_the_fallback_on_text_alone(batches, tmp_path):
    with pytest.warns(loraga.LoraGAWarning, match="visual.*no gradient"):
        model = check_life(qwen_vl, tiny.lora(), batches, tmp_path)
    assert all((layer.init == "plain") == ("visual" in layer.name) for layer in loraga.report(model).layers)


def llama_vision():
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 16, "patch_size": 4, "intermediate_layers_indices": [0]}
    text = {"cross_attention_layers": [1], "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.MllamaConfig(
        vision_config=vision | {"vision_output_dim": 64},
        text_config=tiny.DECODER | text,
        image_token_index=IMAGE,
    )
    model = tiny.built(hf.MllamaForConditionalGeneration, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_gate"):  # they start closed
            nn.init.ones_(parameter)
    return model


def test_llama_3_2_vision(batches, tmp_path):
    torch.manual_seed(0)
    masks = {
        "aspect_ratio_ids": torch.full((2, 1), 6),
        "aspect_ratio_mask": torch.ones(2, 1, 4, dtype=torch.long),
        "cross_attention_mask": torch.ones(2, 16, 1, 4, dtype=torch.long),
    }
    data = [{**batch, **masks, "pixel_values": torch.randn(2, 1, 4, 3, 16, 16)} for batch in batches]
    check_life(llama_vision, tiny.lora(), data, tmp_path)


class Captioner(nn.Module):
    def __init__(self, _=None):
        super().__init__()
        self.llm = hf.Qwen2ForCausalLM(hf.Qwen2Config(**tiny.DECODER))
        self.projector = nn.Linear(10, 64)

    def forward(self, input_ids, features, labels):
        embeddings = self.llm.get_input_embeddings()(input_ids) + self.projector(features)
        return self.llm(inputs_embeds=embeddings, labels=labels)


def captioner_run(**changes):
    torch.manual_seed(0)
    data = [{**batch, "features": torch.randn(2, 16, 10) / 50} for batch in tiny.batches()]
    paths = [f"llm.model.layers.{i}.{name}" for i in (0, 1) for name in ("self_attn.q_proj", "mlp.up_proj")]
    return tiny.lora(r=16, lora_dropout=0.1, target_modules=paths, **changes), data


def test_a_hand_written_wrapper_with_a_projector(tmp_path):
    config, data = captioner_run(modules_to_save=["projector"])
    model = check_life(lambda: tiny.built(Captioner, None), config, data, tmp_path)
    assert not torch.equal(model.projector.weight, tiny.built(Captioner, None).projector.weight)


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_projector_made_trainable_by_hand_stays_so(wrapped_first):
    config, data = captioner_run()
    model = tiny.built(Captioner, None).requires_grad_(False)
    model, config = (get_peft_model(model, config), None) if wrapped_first else (model, config)
    model.projector.requires_grad_(True)
    with pytest.warns(loraga.LoraGAWarning, match="projector.weight.*modules_to_save"):
        model = loraga.init(model, data, 4, lora_config=config)
    assert model.projector.weight.requires_grad and model.projector.weight.grad is None


def test_a_peft_model_inside_a_wrapper():
    _, data = captioner_run()
    model = tiny.built(Captioner, None)
    model.llm = get_peft_model(model.llm, tiny.lora())
    assert loraga.init(model, data, 4) is model
    found = oracle.factors(model.llm)
    exact = oracle.gradients(tiny.built(Captioner, None), [f"llm.{name}" for name in found], data)
    assert min(oracle.capture(exact[f"llm.{name}"], *pair) for name, pair in found.items()) >= 0.99


@pytest.mark.slow
def test_smolvlm_with_images(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor, random, data = hf.AutoProcessor.from_pretrained(name), np.random.default_rng(0), []
    for size in ((120, 200), (300, 90)):
        picture = Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8))
        text = (
            f"User:<image>What is this?\nAssistant: Coloured noise, {size[0]} pixels high and {size[1]} wide."
        )
        batch = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
        is_picture = batch["input_ids"] == processor.image_token_id
        data.append({**batch, "labels": batch["input_ids"].masked_fill(is_picture, -100)})

    def make():
        return hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    model = loraga.init(make(), data, 2, lora_config=tiny.lora(r=8, target_modules=["q_proj", "fc2", "proj"]))
    assert torch.equal(tiny.logits(model, data[0]), tiny.logits(make(), data[0]))
    assert oracle.worst_capture(model, make(), data) >= 0.99
    trained = tiny.logits(tiny.train(model, data[:1], rate=1e-5), data[0])
    model.save_pretrained(tmp_path / "run")
    oracle.assert_close(tiny.logits(oracle.stock_load(make(), tmp_path / "run"), data[0]), trained, 5e-3)
    oracle.assert_same_tensors(loraga.resume(make(), tmp_path / "run"), model)
    make().save_pretrained(tmp_path / "base")  # in fp32: the published bf16 would round the update away
    merged = hf.AutoModelForImageTextToText.from_pretrained(
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged")
    )
    oracle.assert_close(tiny.logits(merged, data[0]), trained, 5e-3)
