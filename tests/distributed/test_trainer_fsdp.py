"""Trainer's own FSDP2 mode, with accelerate's loading and checkpoints."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType
from peft import get_peft_model
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import loraga
from tests import oracle, tiny
from tests.ranks import run_ranks
from tests.trainers import QUIET, ROWS


def under_fsdp(folder, out, options, config, checkpoint, rows=ROWS):
    arguments = TrainingArguments(
        out,
        fsdp=True,
        fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": "LlamaDecoderLayer"} | config,
        **QUIET | {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": False},
    )
    # accelerate offers FSDP only on an accelerator, though all of it runs on a CPU. Tell it that it has one.
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    rank = dist.get_rank()
    places = {"backend": "gloo", "num_processes": 2, "process_index": rank, "local_process_index": rank}
    vars(PartialState()).update(places, distributed_type=DistributedType.MULTI_GPU)
    base = LlamaForCausalLM.from_pretrained(folder / "base")
    if config.get("cpu_ram_efficient_loading") and rank:
        for parameter in base.parameters():
            torch.nn.init.zeros_(parameter)
    callback = loraga.LoraGACallback(2, lr=1e-3, **options)
    trainer = Trainer(get_peft_model(base, tiny.lora()), arguments, train_dataset=rows, callbacks=[callback])
    trainer.train(resume_from_checkpoint=checkpoint)
    assert trainer.is_fsdp_enabled and isinstance(trainer.model, torch.distributed.fsdp.FSDPModule)
    trainer.model.save_pretrained(out / "final", is_main_process=rank == 0)
    return tiny.logits(trainer.model.eval())


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({}, {"cpu_ram_efficient_loading": True}),
        ({"offset": "weights"}, {}),
        ({"recipe": "whitened"}, {"cpu_ram_efficient_loading": True}),
        ({"recipe": "whitened"}, {"state_dict_type": "SHARDED_STATE_DICT"}),
    ],
    ids=str,
)
def test_a_run_initialises_saves_and_resumes(options, config, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    config = {"state_dict_type": "FULL_STATE_DICT"} | config
    whole, _ = run_ranks(2, under_fsdp, tmp_path, tmp_path / "whole", options, config, None)
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    again, _ = run_ranks(2, under_fsdp, tmp_path, tmp_path / "again", options, config, checkpoint)
    assert (whole - tiny.logits(tiny.llama())).abs().max() > 0.01
    oracle.assert_close(again, whole, 1e-4 if "offset" in options else 0)
    saves = ["whole/final", "again/final"] + ["again/checkpoint-4"] * (config["state_dict_type"][0] == "F")
    for folder in saves:
        oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / folder)), whole, 1e-4)
        assert loraga.report(loraga.resume(tiny.llama(), tmp_path / folder)).batches_used == 4


def test_a_sharded_checkpoint_resumes_with_its_own_record_in_a_folder_that_was_used_before(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    rows = [
        row | {"labels": torch.nn.functional.pad(row["labels"][-2:], (14, 0), value=-100)} for row in ROWS
    ]
    settings = {"recipe": "whitened"}, {"state_dict_type": "SHARDED_STATE_DICT"}
    checkpoint = tmp_path / "whole/checkpoint-2"

    def run(name, start, rows, **options):
        return run_ranks(2, under_fsdp, tmp_path, tmp_path / name, *settings, start, rows, **options)[0]

    run("whole", None, ROWS)
    whole = run("whole", None, rows)  # so few labels take another schedule
    assert torch.equal(run("again", str(checkpoint), rows), whole)
    (checkpoint / "loraga.json").unlink()
    assert "has no loraga.json" in run("again", str(checkpoint), rows, may_fail=True)
