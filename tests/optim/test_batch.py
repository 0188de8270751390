"""The chosen rate depends on what a step learns from, and not on how that is padded, packed or shared out."""

import json
from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import pad
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import loraga
from tests import tiny
from tests.distributed.engines import ENGINES, fresh
from tests.ranks import run_ranks
from tests.recipes.test_whitened import WHITENED
from tests.trainers import QUIET, ROWS

FILLS = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def course(model, **options):
    optimizer, schedule = loraga.create_optimizer(model, 40, **options)
    return optimizer.defaults["lr"], optimizer.param_groups[0].get("most_rise", 1), schedule.lr_lambdas[0](20)


def course_on(data, base=None, targets="all-linear", **options):
    config = tiny.lora(lora_alpha=64, target_modules=targets)
    return pytest.approx(course(tiny.initialised(base, data, config, **WHITENED | options)), rel=1e-3)


def with_masks(length=16):
    return [b | {"attention_mask": torch.ones_like(b["labels"])} for b in tiny.batches(8, length=length)]


def padded(data, names=FILLS):
    return [batch | {name: pad(batch[name], (0, 80), value=FILLS[name]) for name in names} for batch in data]


def as_square(mask):
    return (mask[:, None, None, :] * torch.ones(mask.shape[1], mask.shape[1]).tril()).bool()


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
@pytest.mark.parametrize("mask_as", [lambda mask: mask, as_square, lambda _: None], ids=["2D", "4D", "none"])
def test_padding_changes_neither_the_rate_nor_its_course(mask_as, recipe):
    data = [batch | {"attention_mask": mask_as(batch["attention_mask"])} for batch in padded(with_masks())]
    assert course_on(data, recipe=recipe).expected == course_on(with_masks(), recipe=recipe)


@pytest.mark.parametrize("names", [["input_ids", "attention_mask"], ["labels"]])
@pytest.mark.parametrize(("source", "target"), [(16, 48), (48, 16)])
def test_nor_does_it_on_either_side_of_an_encoder_decoder(names, source, target):
    data = [a | {"labels": b["labels"]} for a, b in zip(with_masks(source), with_masks(target), strict=True)]
    found, expected = (course_on(each, tiny.t5(), ["q", "v"]) for each in (padded(data, names), data))
    assert found.expected == expected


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
    assert found.expected == course_on(data) and found.expected[1] == 1


def test_a_trainer_with_another_batch_than_the_init_s_loader(tmp_path):
    model = tiny.initialised(data=DataLoader(ROWS, 2), **WHITENED)
    expected = course(model, batches_per_step=4)[0]
    arguments = TrainingArguments(tmp_path, **QUIET | {"max_steps": 40, "per_device_train_batch_size": 8})
    trainer = Trainer(model, arguments, train_dataset=ROWS, callbacks=[loraga.LoraGACallback()])
    trainer.train()
    assert trainer.optimizer.param_groups[0]["initial_lr"] == expected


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
    return course(model), [course(model, batches_per_step=count) for count in (1, 2)]


@pytest.mark.parametrize(("engine", "batches"), [("ddp", 2), ("fsdp2", 2), ("parallelize_module", 1)])
def test_an_init_on_one_rank_and_a_run_on_two(engine, batches, tmp_path):
    loraga.init(fresh(), tiny.batches(), 4, **WHITENED).save_pretrained(tmp_path)
    for found, by_count in run_ranks(2, resumed_on, engine, tmp_path):
        assert found == by_count[batches - 1] and by_count[0] != by_count[1]


def test_an_init_before_the_launcher_s_process_group_is_made(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(loraga.LoraGAError, match="no process group yet"):
        tiny.initialised(**WHITENED)
    with pytest.warns(loraga.LoraGAWarning, match="no process group yet"):
        tiny.initialised(recipe="lora-ga")
