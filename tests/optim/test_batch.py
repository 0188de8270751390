"""The chosen rate depends on what a step learns from, and not on how that is padded, packed or shared out."""

import json
from collections import namedtuple
from dataclasses import field, make_dataclass
from functools import partial
from operator import itemgetter

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.nn.functional import pad
from torch.utils.data import DataLoader
from transformers import (
    AlbertConfig,
    AlbertForMaskedLM,
    CLIPConfig,
    CLIPModel,
    DataCollatorForSeq2Seq,
    DebertaV2ForMaskedLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    LongformerForMaskedLM,
    Trainer,
    TrainingArguments,
)

import loraga
from tests import oracle, tiny
from tests.distributed.engines import ENGINES, fresh
from tests.ranks import run_ranks
from tests.recipes.test_whitened import WHITENED
from tests.trainers import QUIET, ROWS

FILLS = {"input_ids": 0, "attention_mask": 0, "labels": -100}
nearly = partial(pytest.approx, rel=1e-3)


def course(model, **options):
    optimizer, schedule = loraga.create_optimizer(model, 40, **options)
    return optimizer.defaults["lr"], optimizer.param_groups[0].get("most_rise", 1), schedule.lr_lambdas[0](20)


def course_on(data, base=None, targets="all-linear", **options):
    config = tiny.lora(lora_alpha=64, target_modules=targets)
    return course(tiny.initialised(base, data, config, **WHITENED | options))


def with_masks(length=16):
    return [b | {"attention_mask": torch.ones_like(b["labels"])} for b in tiny.batches(8, length=length)]


def padded(data, names=FILLS):
    return [batch | {name: pad(batch[name], (0, 80), value=FILLS[name]) for name in names} for batch in data]


def as_square(mask):
    return (mask[:, None, None, :] * torch.ones(mask.shape[1], mask.shape[1]).tril()).bool()


def as_added(mask):
    return torch.where(as_square(mask), 0, torch.finfo().min)


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
@pytest.mark.parametrize("mask_as", [lambda mask: mask, as_square, as_added, lambda _: None])
def test_padding_changes_neither_the_rate_nor_its_course(mask_as, recipe):
    data = [batch | {"attention_mask": mask_as(batch["attention_mask"])} for batch in padded(with_masks())]
    assert course_on(data, recipe=recipe) == nearly(course_on(with_masks(), recipe=recipe))


@pytest.mark.parametrize("names", [["input_ids", "attention_mask"], ["labels"]])
@pytest.mark.parametrize(("source", "target"), [(16, 48), (48, 16), (16, 96), (96, 16)])
def test_nor_does_it_on_either_side_of_an_encoder_decoder(names, source, target):
    data = [a | {"labels": b["labels"]} for a, b in zip(with_masks(source), with_masks(target), strict=True)]
    found, expected = (course_on(each, tiny.t5(), ["q", "v"]) for each in (padded(data, names), data))
    assert found == nearly(expected)


Named, Fields = namedtuple("Named", "input_ids labels"), make_dataclass("Fields", ["input_ids", "labels"])


@pytest.mark.parametrize(
    ("packed", "unpacked"),
    [
        (lambda batch: (batch["input_ids"], batch["labels"]), lambda batch: Named(*batch)._asdict()),
        (lambda batch: Named(**batch), Named._asdict),
        (lambda batch: Fields(**batch), vars),
        (lambda batch: {"text": batch, "source": ["a", "b"]}, lambda batch: batch["text"]),
    ],
    ids=["tuple", "named tuple", "dataclass", "nested"],
)
def test_few_labels_are_seen_in_any_kind_of_batch(packed, unpacked):
    data = [b | {"labels": pad(b["labels"][:, -2:], (14, 0), value=-100)} for b in tiny.batches(8)]
    found = course_on(list(map(packed, data)), loss_fn=lambda model, batch: model(**unpacked(batch)).loss)
    assert found == nearly(course_on(data)) and found[1] == 1


def tokens_and_labels(model):
    terrain = model.peft_config["default"].record.terrain
    return terrain.tokens, terrain.labels


def test_left_padding_under_eager_attention_is_left_out_though_it_has_a_gradient():
    data = [{name: pad(batch[name], (80, 0), value=FILLS[name]) for name in FILLS} for batch in with_masks()]
    model = tiny.initialised(tiny.llama(attn_implementation="eager"), data, **WHITENED)
    assert tokens_and_labels(model) == (32, 32)


def test_a_prompt_counts_though_the_last_layer_gets_no_gradient_from_it():
    data = [b | {"labels": pad(b["labels"][:, -1:], (15, 0), value=-100)} for b in tiny.batches(8)]
    config = tiny.lora(target_modules=["layers.1.mlp.down_proj"])
    assert tokens_and_labels(tiny.initialised(data=data, config=config, **WHITENED)) == (32, 2)


def test_a_loss_that_takes_a_row_at_a_time_counts_them_all():
    def loss(model, batch):
        rows = [{name: values[row, None] for name, values in batch.items()} for row in range(2)]
        return sum(model(**row).loss for row in rows) / 2

    data = padded(with_masks())
    assert course_on(data, loss_fn=loss) == nearly(course_on(data))


def test_texts_count_by_the_masks_that_the_model_is_given_and_a_head_s_examples_add_up():
    def loss(model, batch):
        with torch.no_grad():
            model(batch["long"].repeat(9, 1))
        short, long = (model(ids, attention_mask=ids > 0).logits for ids in (batch["short"], batch["long"]))
        return (short - long).sigmoid().mean()

    texts = [batch["input_ids"].clamp(min=1) for batch in tiny.batches()]
    data = [{"short": pad(ids[:, :4], (0, 36)), "long": ids} for ids in texts]
    model = loraga.init(tiny.bert(), data, 4, loss_fn=loss, recipe="whitened")
    assert tokens_and_labels(model) == (2 * (4 + 16), 4)


def test_the_same_rows_run_twice_count_once():
    def loss(model, batch):
        return model(**batch).loss + model(**batch).loss

    model = tiny.initialised(data=padded(with_masks()), loss_fn=loss, **WHITENED)
    assert tokens_and_labels(model) == (32, 30)


def test_the_labels_of_two_loaders_add_up():
    def loss(model, batch):
        return sum(model(**part).loss for part in batch.values())

    few = [b | {"labels": pad(b["labels"][:, -2:], (14, 0), value=-100)} for b in tiny.batches(seed=1)]
    data = [{"chat": chat, "answers": answers} for chat, answers in zip(tiny.batches(), few, strict=True)]
    assert tokens_and_labels(tiny.initialised(data=data, loss_fn=loss, **WHITENED)) == (64, 30 + 4)


VISION = {name: size for name, size in tiny.SIZES.items() if name != "vocab_size"}
VISION |= {"image_size": 16, "patch_size": 2}


def test_gemma3_s_decoder_is_counted_by_the_mask_that_the_loss_gave():
    text = tiny.DECODER | {"head_dim": 16}
    base = tiny.built(Gemma3ForConditionalGeneration, Gemma3Config(text_config=text, vision_config=VISION))
    data, config = padded(with_masks()), tiny.lora(target_modules=["down_proj"])
    model = tiny.initialised(base, range(8), config, loss_fn=lambda m, i: m(**data[i]).loss, **WHITENED)
    assert tokens_and_labels(model)[0] == 32


@pytest.mark.parametrize("padding", [48, 49], ids=["to another length", "to as many as the patches"])
def test_a_caption_s_padding_takes_nothing_from_the_pictures(padding):
    config = CLIPConfig(text_config=tiny.SIZES, vision_config=VISION)
    if padding == 49 and not hasattr(CLIPModel(config).vision_model, "main_input_name"):
        pytest.skip("transformers 4's towers are plain modules, so only their sizes tell them apart")
    pictures = {"pixel_values": torch.randn(2, 3, 16, 16), "return_loss": True}
    captions = [{name: pad(b[name], (0, padding)) for name in b.keys() - {"labels"}} for b in with_masks()]
    data = [caption | pictures for caption in captions]
    model = tiny.initialised(tiny.built(CLIPModel, config), data, **WHITENED)
    assert tokens_and_labels(model)[0] == 2 * (8 * 8 + 1)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (DebertaV2ForMaskedLM, {"relative_attention": True, "pos_att_type": ["c2p"], "share_att_key": True}),
        (LongformerForMaskedLM, {"attention_window": 256}),
    ],
    ids=["relative positions", "padding to a window"],
)
def test_rows_that_the_model_adds_are_no_tokens(cls, options):
    base = tiny.built(cls, cls.config_class(**tiny.SIZES | options))
    assert tokens_and_labels(tiny.initialised(base, padded(with_masks()), **WHITENED)) == (32, 32)


def test_blocks_that_share_their_weights_count_their_tokens_once():
    base = tiny.built(AlbertForMaskedLM, AlbertConfig(**tiny.SIZES | {"num_hidden_layers": 6}))
    config = tiny.lora(target_modules=["query", "value"])
    assert tokens_and_labels(tiny.initialised(base, config=config, **WHITENED)) == (32, 32)


class DotDict(dict):
    __getattr__ = dict.get


@pytest.mark.parametrize(
    "other",
    [
        DotDict(a=1),
        Fields,
        make_dataclass("Unset", [("late", int, field(init=False))])(),
        torch.eye(2, dtype=torch.long).to_sparse(),
        {"labels": torch.tensor([0, 1])},
    ],
)
def test_whatever_else_a_batch_holds_is_left_alone(other):
    def loss(model, batch):
        return model(batch["ids"], labels=batch["ids"]).loss

    data = [{"ids": batch["input_ids"], "other": other} for batch in tiny.batches()]
    assert tokens_and_labels(tiny.initialised(data=data, loss_fn=loss, **WHITENED)) == (32, 32)


@pytest.mark.parametrize(
    ("loader", "batches"),
    [(DataLoader(ROWS, 2), 4), (DataLoader(tiny.batches(rows=8), collate_fn=itemgetter(0)), 1)],
    ids=["smaller", "collated beforehand"],
)
def test_a_trainer_with_another_batch_than_the_init_s_loader(loader, batches, tmp_path):
    model = tiny.initialised(data=loader, **WHITENED)
    expected = course(model, batches_per_step=batches)[0]
    arguments = TrainingArguments(tmp_path, **QUIET | {"max_steps": 40, "per_device_train_batch_size": 8})
    trainer = Trainer(model, arguments, train_dataset=ROWS, callbacks=[loraga.LoraGACallback()])
    trainer.train()
    assert trainer.optimizer.param_groups[0]["initial_lr"] == expected


def rate_in_a_trainer(rows, folder, **changes):
    arguments = TrainingArguments(folder, **QUIET, max_steps=2, per_device_train_batch_size=2, **changes)
    model, callback = get_peft_model(tiny.llama(), tiny.lora()), loraga.LoraGACallback(4, recipe="whitened")
    collator = DataCollatorForSeq2Seq(tiny.tokenizer())
    (trainer := Trainer(model, arguments, collator, rows, callbacks=[callback])).train()
    assert trainer.args is arguments
    return trainer.optimizer.param_groups[0]["initial_lr"]


def test_accumulation_beyond_an_epoch_adds_nothing(tmp_path):
    rates = [rate_in_a_trainer(ROWS, tmp_path, gradient_accumulation_steps=count) for count in (2, 4, 16)]
    assert rates[0] < rates[1] == rates[2]


def test_rows_that_are_grouped_by_length_are_sampled_fairly(tmp_path):
    rows = [dict.fromkeys(["input_ids", "labels"], list(range(3, 6 + size))) for size in range(64)]
    has_strategies = hasattr(TrainingArguments, "train_sampling_strategy")
    grouped = {"train_sampling_strategy": "group_by_length"} if has_strategies else {"group_by_length": True}
    assert rate_in_a_trainer(rows, tmp_path, **grouped) == rate_in_a_trainer(rows, tmp_path)


def initialised_together(folder):
    model = tiny.initialised(data=tiny.batches(seed=dist.get_rank()), **WHITENED)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    return course(model), course(model, batches_per_step=2)


def test_an_init_on_two_ranks_and_a_run_on_one(tmp_path):
    together, for_two = run_ranks(2, initialised_together, tmp_path)[0]
    alone = loraga.resume(tiny.llama(), tmp_path)
    assert course(alone) == course(alone, batches_per_step=1) != together == for_two

    record = json.loads((tmp_path / "loraga.json").read_text())
    del record["terrain"]["processes"]
    (tmp_path / "loraga.json").write_text(json.dumps(record))
    assert course(loraga.resume(tiny.llama(), tmp_path)) == together


def resumed_on(engine, folder):
    model = loraga.resume(ENGINES[engine].build(None), folder)
    return course(model), [course(model, batches_per_step=count) for count in (1, 2)], tiny.logits(model)


@pytest.mark.parametrize(("engine", "batches"), [("ddp", 2), ("fsdp2", 2), ("parallelize_module", 1)])
def test_an_init_on_one_rank_and_a_run_on_two(engine, batches, tmp_path):
    model = tiny.train(loraga.init(fresh(), tiny.batches(), 4, **WHITENED), tiny.batches())
    model.save_pretrained(tmp_path)
    for found, by_count, logits in run_ranks(2, resumed_on, engine, tmp_path):
        oracle.assert_close(logits, tiny.logits(model))
        assert found == by_count[batches - 1] and by_count[0] != by_count[1]


def test_an_init_before_the_launcher_s_process_group_is_made(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(loraga.LoraGAError, match="no process group yet"):
        tiny.initialised(**WHITENED)
    with pytest.warns(loraga.LoraGAWarning, match="no process group yet"):
        tiny.initialised(recipe="lora-ga")
    for alone in ("", "1", "-1"):
        monkeypatch.setenv("WORLD_SIZE", alone)
        assert course(tiny.initialised(**WHITENED))[0] > 0
