"""Segmenters whose new heads are awkward to name, or whose loss has a buffer for the classes."""

import pytest
import torch
import transformers as hf

import loraga
from tests import oracle, tiny
from tests.optim.test_dense_heads import CLASSES, ROWS, SIDE, pictures
from tests.recipes.test_whitened import WHITENED

pytestmark = pytest.mark.filterwarnings("error:.*may start random")


def with_new_labels(cls, config, folder):
    tiny.built(cls, config).save_pretrained(folder)
    return lambda: cls.from_pretrained(folder, num_labels=CLASSES, ignore_mismatched_sizes=True)


@pytest.fixture
def dpt(tmp_path):
    neck = {"backbone_out_indices": [0, 1], "neck_hidden_sizes": [8, 16], "reassemble_factors": [2, 1]}
    config = hf.DPTConfig(
        **tiny.SIZES, **neck, image_size=SIDE, patch_size=8, fusion_hidden_size=16, num_labels=7
    )
    config.auxiliary_loss_weight, config.use_auxiliary_head = 0.4, True
    return with_new_labels(hf.DPTForSemanticSegmentation, config, tmp_path / "base")


def test_the_default_config_saves_two_new_layers_whose_names_end_alike(dpt, tmp_path):
    loraga.init(dpt(), pictures(), 4, **WHITENED).save_pretrained(run := tmp_path / "run")
    heads = {key for key in oracle.load_file(run / "loraga.tensors") if key.endswith(".gain")}
    assert heads == {"head.head.4.gain", "auxiliary_head.head.4.gain"}
    oracle.assert_close(*(tiny.logits(oracle.stock_load(dpt(), run), pictures()[0]) for _ in range(2)))


def test_a_saved_module_directly_inside_another_is_refused(dpt):
    config = tiny.lora(target_modules=".*(query|q_proj)", modules_to_save=["head"])
    with oracle.unchanged(base := dpt()), pytest.raises(loraga.LoraGAError, match="both head and head.head"):
        tiny.initialised(base, pictures(), config)


def test_mask2former_is_merged_with_new_labels(tmp_path):
    stages = {"depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [1, 2, 3, 4]}
    widths = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    config = hf.Mask2FormerConfig(
        backbone_config=hf.SwinConfig(embed_dim=8, window_size=2, **stages),
        **widths,
        encoder_layers=1,
        decoder_layers=2,
        num_queries=5,
        train_num_points=32,
        num_labels=7,
    )
    load = with_new_labels(cls := hf.Mask2FormerForUniversalSegmentation, config, tmp_path / "base")
    pixels = torch.nn.functional.interpolate(pictures()[0]["pixel_values"], 64)
    labels = {"mask_labels": list((pixels > 0).float()), "class_labels": [torch.arange(3)] * ROWS}
    data = [{"pixel_values": pixels} | labels] * 2
    model = loraga.init(load(), data, 2, **WHITENED)
    tiny.train_with(model, data, *loraga.create_optimizer(model, 2)).save_pretrained(tmp_path / "run")
    merged = cls.from_pretrained(loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged"))
    oracle.assert_close(*(each(pixels).class_queries_logits for each in (merged, model)))
    assert merged.criterion.empty_weight.tolist() == pytest.approx([1] * CLASSES + [0.1])
