"""Convolutional networks and other models whose class does not tell of their head."""

import json
import pickle
from collections import OrderedDict

import pytest
import torch
import transformers as hf
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

import loraga
from tests import oracle, tiny
from tests.trainers import QUIET

PICTURES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
DATA = [(PICTURES, torch.arange(4))] * 2


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def network(head_seed=0, conv=nn.Conv2d, norm=nn.Identity):
    torch.manual_seed(0)
    parts = OrderedDict(stem=nn.Conv2d(3, 16, 3), act=nn.ReLU(), conv=conv(16, 16, 3))
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "norm": norm(16), "flat": nn.Flatten()}
    torch.manual_seed(head_seed)
    return nn.Sequential(parts | {"fc": nn.Linear(16, 5)})


def initialised(base, data=DATA, **options):
    return loraga.init(base, data, len(data), loss_fn=loss_fn, **options)


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_new_head_on_a_plain_model_is_saved_or_named(recipe, tmp_path):
    model = initialised(network(), recipe=recipe)
    assert set(oracle.factors(model)) == {"stem", "conv"}
    tiny.train_with(model, DATA, *loraga.create_optimizer(model, 2), loss_fn=loss_fn).save_pretrained(
        tmp_path
    )
    for loaded in (oracle.stock_load(network(1), tmp_path), loraga.resume(network(1), tmp_path)):
        oracle.assert_close(loaded(PICTURES), model(PICTURES))
    for targets in (["conv"], ["conv", "fc"]):
        with pytest.warns(loraga.LoraGAWarning, match="fc may start random"):
            initialised(network(), recipe=recipe, lora_config=tiny.lora(target_modules=targets, r=2))


TIMM = {
    "architecture": "any",
    "num_classes": 7,
    "label_names": list("abcdefg"),
    "pretrained_cfg": {"num_classes": 7},
    "model_args": {"num_classes": 7},
}


@pytest.mark.parametrize("config", [None, TIMM, {"classes": 7}])
def test_a_plain_model_s_head_may_have_another_number_of_classes_than_the_base_s(config, tmp_path):
    (base := tmp_path / "base").mkdir()
    old_head = nn.Linear(16, 7).state_dict(prefix="fc.")
    save_file(network().state_dict() | old_head, base / "model.safetensors")
    if config:
        (base / "config.json").write_text(json.dumps(config))
    model = tiny.train(initialised(network()), DATA, loss_fn)
    model.save_pretrained(run := tmp_path / "run")
    if config not in (None, TIMM):  # it would go on to say 7
        with pytest.raises(loraga.LoraGAError, match="has shape"):
            loraga.merge(base, run, tmp_path / "out")
        return
    out, merged = loraga.merge(base, run, tmp_path / "out"), network(1)
    merged.load_state_dict(load_file(out / "model.safetensors"))
    oracle.assert_close(merged(PICTURES), model(PICTURES))
    expected = {"architecture": "any", "num_classes": 5, "pretrained_cfg": {"num_classes": 5}}
    expected["model_args"] = {"num_classes": 5}
    assert not config or json.loads((out / "config.json").read_text()) == expected


@pytest.mark.filterwarnings("error:.*may start random")
def test_a_trained_head_is_not_taken_for_a_new_one():
    base = tiny.train(network(), DATA, loss_fn, rate=1)
    assert initialised(base.requires_grad_()).peft_config["default"].modules_to_save is None


@pytest.mark.filterwarnings("error:.*may start random")
def test_a_ranker_s_one_bias_may_have_stayed_at_zero(tmp_path):
    tiny.bert(num_labels=1).save_pretrained(tmp_path)
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path)
    data = [{"input_ids": batch["input_ids"], "labels": torch.ones(2)} for batch in tiny.batches()]
    assert not base.classifier.bias.any()
    tiny.initialised(base, data, tiny.lora(target_modules=["query"]))


@pytest.mark.parametrize("count", [4, 9])
def test_a_detector_with_new_labels_is_saved_and_merged(count, tmp_path):
    config = hf.YolosConfig(
        **tiny.SIZES, image_size=[16, 16], patch_size=8, num_detection_tokens=2, num_labels=9
    )
    tiny.built(hf.YolosForObjectDetection, config).save_pretrained(base := tmp_path / "base")
    names = dict(enumerate("abcdefghi"[:count]))
    model = hf.YolosForObjectDetection.from_pretrained(base, id2label=names, ignore_mismatched_sizes=True)

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).logits[:, 0], batch[1])

    model = tiny.train(loraga.init(model, DATA, 2, loss_fn=loss), DATA, loss).eval()
    model.save_pretrained(run := tmp_path / "run")
    merged = hf.YolosForObjectDetection.from_pretrained(loraga.merge(base, run, tmp_path / "merged"))
    assert merged.config.id2label == names
    oracle.assert_close(merged(PICTURES).logits, model(PICTURES).logits)


class Casting(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.to(x.dtype), self.bias)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class Padding(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (1, 1, 1, 1)))


def test_a_convolution_s_subclass_is_judged_by_what_it_computes(tmp_path):
    config = tiny.lora(target_modules=["conv"], modules_to_save=["fc"])
    for conv in (Standardised, Padding):
        with (
            oracle.unchanged(base := network(conv=conv)),
            pytest.raises(loraga.LoraGAError, match=conv.__name__),
        ):
            initialised(base, lora_config=config)
    model = tiny.train(initialised(network(conv=Casting), lora_config=config), DATA, loss_fn)
    model.save_pretrained(tmp_path)
    oracle.assert_close(oracle.stock_load(network(conv=Casting), tmp_path)(PICTURES), model(PICTURES))


def test_a_norm_that_is_held_in_eval_mode_stays_so():
    """In training mode it could not take a batch of one."""
    base, data = network(norm=nn.BatchNorm2d), [(PICTURES[:1], torch.tensor([2]))]
    base.norm.eval()
    found = oracle.factors(initialised(base, data))["conv"]
    expected = oracle.factors(initialised(network(), data))["conv"]
    oracle.assert_close(found[0][0], expected[0][0], 1e-3)


@pytest.mark.parametrize("in_eval_mode", ["act", "norm", ""])
def test_only_a_norm_that_trains_is_warned_of(in_eval_mode, recwarn):
    """One whose whole module is in eval mode may just have been loaded so, beside a new layer."""
    base, is_held = network(norm=nn.BatchNorm2d), in_eval_mode == "norm"
    base.get_submodule(in_eval_mode).eval()
    base.conv.train()
    loraga.create_optimizer(initialised(base, recipe="whitened"), 8)  # one norm is too few for their rule
    said = " ".join(str(each.message) for each in recwarn)
    assert ["running statistics" in said, "Where BatchNorm trains" in said] == [not is_held] * 2


@pytest.mark.filterwarnings("error:.*BatchNorm trains")
def test_where_batch_norm_trains_the_rate_follows_the_weights_size_and_the_scaling():
    """The norms hide the size from the loss, so the same step is the same share of it."""

    def chosen(size=1, alpha=16):
        base = network(norm=nn.Identity)
        base.act, base.conv = nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, bias=False)
        base.pool = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), base.pool)
        base.conv.weight.data = base.conv.weight.sign() * size / 144**0.5  # rows of that length
        config = tiny.lora(target_modules=["conv"], modules_to_save=["fc"], lora_alpha=alpha)
        model = initialised(base, lora_config=config, recipe="whitened")
        return loraga.create_optimizer(model, 32)[1].base_lrs[0]

    for_noise, for_few_tokens = (60 / 560) ** 0.5, 32 / 160  # docs/tuning.md, for batches of four labels
    assert chosen() == pytest.approx(0.17 / 16 * for_noise * for_few_tokens, 1e-3)
    assert [chosen(size=2), chosen(alpha=4)] == pytest.approx([2 * chosen()] * 2, 1e-3)


@pytest.mark.filterwarnings("error:.*BatchNorm trains")
def test_a_saved_norm_can_be_held_too():
    config = tiny.lora(target_modules=["conv"], modules_to_save=["norm", "fc"])
    model = get_peft_model(network(norm=nn.BatchNorm2d), config)
    model.get_base_model().norm.modules_to_save["default"].eval()
    loraga.create_optimizer(initialised(model, recipe="whitened"), 8)


def with_a_held_norm():
    base = network(norm=nn.BatchNorm2d)
    base.norm.register_forward_hook(lambda *_: None)  # so that it cannot be pickled
    base.norm.eval()
    return base


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_held_norm_that_trains_after_all_is_named_at_the_save(recipe, tmp_path, recwarn):
    model = initialised(with_a_held_norm(), recipe=recipe)
    model(PICTURES)
    model.save_pretrained(tmp_path)
    assert not any("running statistics" in str(each.message) for each in recwarn)
    model.train()(PICTURES)
    with pytest.warns(loraga.LoraGAWarning, match="running statistics of norm have changed"):
        model.save_pretrained(tmp_path)
    recwarn.clear()
    config = pickle.loads(pickle.dumps(model.peft_config["default"]))
    get_peft_model(network(norm=nn.BatchNorm2d), config).save_pretrained(tmp_path)
    assert not any("running statistics" in str(each.message) for each in recwarn)


def test_a_held_norm_is_still_watched_after_the_model_has_moved(tmp_path, recwarn):
    base = with_a_held_norm()
    base.norm.running_mean.normal_()
    model = initialised(base, recipe="whitened").bfloat16().float()
    model.save_pretrained(tmp_path)
    assert not any("running statistics" in str(each.message) for each in recwarn)
    model.train()(PICTURES)
    with pytest.warns(loraga.LoraGAWarning, match="running statistics of norm have changed"):
        model.save_pretrained(tmp_path)


@pytest.mark.filterwarnings("error:.*BatchNorm trains")
def test_the_rate_follows_the_norms_modes_at_the_init(tmp_path):
    def rates(model):
        return [
            (group["lr"], group.get("pace")) for group in loraga.create_optimizer(model, 40)[0].param_groups
        ]

    model = initialised(with_a_held_norm(), recipe="whitened")
    model.save_pretrained(tmp_path)
    expected = rates(model)
    assert rates(model.eval()) == rates(loraga.resume(network(norm=nn.BatchNorm2d), tmp_path)) == expected


@pytest.mark.parametrize("holds_it", [False, True])
def test_under_a_trainer_a_norm_is_held_only_if_each_step_holds_it(holds_it, tmp_path, recwarn):
    class Pictures(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            if holds_it:
                model.norm.eval()
            return loss_fn(model, (inputs["x"], inputs["y"]))

    model = get_peft_model(with_a_held_norm(), tiny.lora(target_modules=["conv"], modules_to_save=["fc"]))
    arguments = hf.TrainingArguments(tmp_path, **QUIET, max_steps=2, remove_unused_columns=False)
    rows = [{"x": picture, "y": label} for label, picture in enumerate(PICTURES)]
    Pictures(
        model, arguments, train_dataset=rows, callbacks=[loraga.LoraGACallback(1, recipe="whitened")]
    ).train()
    said = " ".join(str(each.message) for each in recwarn)
    has_trained = bool(model.norm.num_batches_tracked)
    counted = model.peft_config["default"].record.terrain.training_norms
    assert [has_trained, "In training mode" in said, counted] == [not holds_it] * 3


def test_what_trains_around_a_peft_model_is_named():
    backbone = get_peft_model(network()[:4], tiny.lora(target_modules=["conv"]))
    model = nn.Sequential(backbone, nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16, 5))
    with pytest.warns(loraga.LoraGAWarning) as caught:
        initialised(model)
    said = " ".join(str(each.message) for each in caught)
    assert "leaves them out: 1.weight, 1.bias, 3.weight" in said and "running statistics of 1 " in said
