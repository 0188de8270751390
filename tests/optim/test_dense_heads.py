"""The heads of segmenters and detectors, which label each pixel or query."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import loraga
from tests import oracle, tiny
from tests.optim.test_head import peaks, terrain_in
from tests.recipes.test_whitened import WHITENED

ROWS, SIDE, CLASSES = 2, 32, 3


def pictures(count=4):
    pixels = torch.randn(count, ROWS, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": each, "labels": each.argmax(1)} for each in pixels]


class Segmenter(nn.Module):
    """Its head is a convolution, or the same weights as a linear layer over each pixel's patch."""

    def __init__(self, kernel=1, as_linear=False):
        super().__init__()
        torch.manual_seed(0)
        self.kernel, self.conv = kernel, nn.Conv2d(3, 12, 3, padding=1)
        self.classifier = head = nn.Conv2d(12, CLASSES, kernel, padding=kernel // 2)
        if as_linear:
            self.classifier = nn.Linear(12 * kernel**2, CLASSES)
            self.classifier.load_state_dict({"weight": head.weight.flatten(1), "bias": head.bias})
        self.as_linear = as_linear

    def forward(self, pixel_values, labels):
        features = self.conv(pixel_values).relu()
        if self.as_linear:
            patches = nn.functional.unfold(features, self.kernel, padding=self.kernel // 2)
            logits = self.classifier(patches.mT).mT
        else:
            logits = self.classifier(features).flatten(2)
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten(1)), "features": features}


def loss_fn(model, batch):
    return model(**batch)["loss"]


def segmenter(base, saved=("classifier",), data=None, loss_fn=loss_fn, **lora):
    config = tiny.lora(target_modules=["conv"], modules_to_save=list(saved), **lora)
    return tiny.initialised(base, data or pictures(), config, loss_fn=loss_fn, **WHITENED)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_steps_as_the_same_linear_layer_does_and_gets_a_lower_rate(kernel):
    rates, weights = [], []
    for as_linear in (False, True):
        model = segmenter(Segmenter(kernel, as_linear))
        start = (weight := model.get_base_model().classifier.weight).detach().clone()
        rates.append(peaks(loraga.create_optimizer(model, 4)[0])[1])
        tiny.train_with(model, pictures(), *loraga.create_optimizer(model, 4, lr=1e-2), loss_fn=loss_fn)
        weights.append((weight.detach() - start).flatten(1))
    assert rates[0] == pytest.approx(0.3 * rates[1], rel=1e-3) and rates[0] > 1e-2
    oracle.assert_close(*weights, 1e-2)


def test_the_rates_are_the_same_if_the_pixels_labels_come_another_way():
    pairs = [tuple(batch.values()) for batch in pictures()]
    by_pairs = segmenter(Segmenter(), data=pairs, loss_fn=lambda model, pair: model(*pair)["loss"])
    rates = [peaks(loraga.create_optimizer(model, 40)[0]) for model in (segmenter(Segmenter()), by_pairs)]
    assert rates[0] == pytest.approx(rates[1])


def test_a_segmenter_s_factors_get_at_least_the_usual_rate():
    def mostly_past_the_head(model, batch):
        output = model(**batch)
        return output["features"].square().mean() + 1e-6 * output["loss"]

    without, behind = (
        segmenter(Segmenter(), saved, loss_fn=mostly_past_the_head, lora_alpha=1024)
        for saved in ([], ["classifier"])
    )
    rates = [peaks(loraga.create_optimizer(model, 40)[0])[0] for model in (without, behind)]
    assert rates[0] == pytest.approx(rates[1])


@pytest.mark.filterwarnings("error:.*BatchNorm trains")
def test_only_the_last_layer_of_a_saved_decoder_is_a_head(tmp_path):
    sizes = {"hidden_sizes": [16] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4}
    config = hf.SegformerConfig(**sizes, decoder_hidden_size=16, num_labels=CLASSES)
    base, data = tiny.built(hf.SegformerForSemanticSegmentation, config), pictures()
    lora = tiny.lora(target_modules=".*(query|value|[qv]_proj)", modules_to_save=["decode_head"])
    model = tiny.initialised(copy.deepcopy(base), data, lora, **WHITENED)
    optimizer, schedule = loraga.create_optimizer(model, 4)
    decoder = model.get_base_model().decode_head.modules_to_save["default"]
    assert optimizer.param_groups[1]["params"] == list(decoder.classifier.parameters())
    assert peaks(optimizer)[1] > peaks(optimizer)[2] == 3e-4
    tiny.train_with(model, data, optimizer, schedule).save_pretrained(tmp_path)
    assert optimizer.state[decoder.classifier.weight]["gain"] > 1
    oracle.assert_close(
        tiny.logits(oracle.stock_load(copy.deepcopy(base), tmp_path), data[0]), tiny.logits(model, data[0])
    )
    rates = [peaks(loraga.create_optimizer(each, 4)[0]) for each in (model, loraga.resume(base, tmp_path))]
    assert rates[0] == rates[1]


def test_each_of_a_detector_s_queries_counts_as_a_label(tmp_path):
    shape = {"image_size": [SIDE, SIDE], "patch_size": 8, "num_detection_tokens": 5, "num_labels": CLASSES}
    base = tiny.built(hf.YolosForObjectDetection, hf.YolosConfig(**tiny.SIZES, **shape))
    objects = [{"class_labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.4)}] * ROWS
    lora = tiny.lora(target_modules=".*(query|q_proj)", modules_to_save=["class_labels_classifier"])
    model = tiny.initialised(base, [each | {"labels": objects} for each in pictures()], lora, **WHITENED)
    model.save_pretrained(tmp_path)
    assert terrain_in(tmp_path)["labels"] == ROWS * 5
    assert peaks(loraga.create_optimizer(model, 4)[0])[1] > 3e-4
