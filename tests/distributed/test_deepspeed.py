"""The whole life of a run under ZeRO-2 and ZeRO-3, directly and through Trainer."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from peft import get_peft_model
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import loraga
from tests import oracle, tiny
from tests.distributed.checks import CASES, DATA, check_run, check_start, saved
from tests.distributed.engines import Engine, fresh, save
from tests.ranks import run_ranks
from tests.trainers import QUIET, ROWS

pytestmark = pytest.mark.deepspeed


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.comm import torch as backend

    backend.build_shm_op = lambda: None  # use gloo, and skip two minutes of compiling
    deepspeed.init_distributed("gloo")
    return deepspeed


def zero(stage):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 100_000,
            **(
                {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
                if stage == 3
                else {}
            ),
        },
    }


def directly(stage, cases, folder):
    deepspeed, data, results = import_deepspeed(), Engine(None).share_of(DATA), []

    def start(model):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.02)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=zero(stage))[0]

    def train(engine):
        engine.train()
        for batch in data:
            engine.backward(engine(**batch).loss)
            engine.step()
        return engine

    for number, options in enumerate(cases):
        out, before_the_engine = folder / str(number), number == len(cases) - 1
        if before_the_engine:
            engine = start(loraga.init(fresh(), data, 4, **options))
        else:
            engine = loraga.init(start(fresh()), data, 4, **options)
        results.append((loraga.report(engine), tiny.logits(engine)))
        save(engine, out / "start")
        save(train(engine), out / "trained")
        save(train(loraga.resume(start(fresh()), out / "trained")), out / "continued")
    if stage == 3:
        state = engine._zero3_consolidated_16bit_state_dict()  # what accelerate's get_state_dict returns
        engine.module.save_pretrained(folder / "from state", state_dict=state)
        dist.barrier()
        oracle.assert_same_tensors(saved(folder / "from state"), saved(out / "trained"))
        with pytest.raises(loraga.LoraGAError, match='ZeRO-3.*offset="adapter"'):
            loraga.init(start(fresh()), data, 4, offset="weights")
    return results, tiny.logits(start(loraga.resume(tiny.llama(), folder / "run")))


@pytest.mark.parametrize("stage", [2, 3])
def test_directly(stage, run, tmp_path):
    cases = [case for case in CASES if stage == 2 or case["offset"] == "adapter"] + CASES[:1]
    for results, from_one_process in run_ranks(2, directly, stage, cases, tmp_path):
        oracle.assert_close(from_one_process, tiny.logits(run))
        for number, (report, logits) in enumerate(results):
            oracle.assert_close(logits, tiny.logits(tiny.llama()))
            check_start(saved(tmp_path / f"{number}/start"), report, cases[number]["estimator"])
            check_run(tmp_path / str(number), Engine(None).steps_of(DATA))


def through_trainer(stage, options, folder, checkpoint):
    import_deepspeed()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    config = zero(stage) | {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto"}
    out = folder / ("again" if checkpoint else "whole")
    arguments = TrainingArguments(out, deepspeed=config, **QUIET | settings | {"use_cpu": False})
    # Without a GPU, accelerate starts DeepSpeed but takes each rank for the only one. Tell it the truth.
    rank = dist.get_rank()
    vars(PartialState()).update(backend="gloo", num_processes=2, process_index=rank, local_process_index=rank)
    model = get_peft_model(LlamaForCausalLM.from_pretrained(folder / "base"), tiny.lora())
    trainer = Trainer(model, arguments, train_dataset=ROWS, callbacks=[loraga.LoraGACallback(2, **options)])
    said = "only the whitened init applies" if "recipe" in options else "The learning rate is 0.003"
    with nullcontext() if checkpoint else pytest.warns(UserWarning, match=said):
        trainer.train(resume_from_checkpoint=checkpoint)
    assert (
        trainer.model_wrapped.zero_optimization_stage() == stage and len(trainer.get_train_dataloader()) == 2
    )
    trainer.save_model(out / "final")
    return tiny.logits(trainer.model_wrapped)


def test_the_whitened_init_alone_applies(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    logits, _ = run_ranks(2, through_trainer, 3, {"recipe": "whitened"}, tmp_path, None)
    assert (logits - tiny.logits(tiny.llama())).abs().max() > 0.01
    oracle.assert_close(
        tiny.logits(loraga.resume(tiny.llama(), tmp_path / "whole/final").eval()), logits, 1e-4
    )


@pytest.mark.parametrize(("stage", "offset"), [(2, "adapter"), (2, "weights"), (3, "adapter")])
def test_through_trainer(stage, offset, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    whole, _ = run_ranks(2, through_trainer, stage, {"offset": offset}, tmp_path, None)
    again, _ = run_ranks(
        2, through_trainer, stage, {"offset": offset}, tmp_path, str(tmp_path / "whole/checkpoint-2")
    )
    assert (whole - tiny.logits(tiny.llama())).abs().max() > 0.01
    oracle.assert_close(again, whole, 0 if offset == "adapter" else 1e-4)
    for folder in ("whole/final", "whole/checkpoint-4", "again/final"):
        oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / folder)), whole, 1e-4)
        assert loraga.report(loraga.resume(tiny.llama(), tmp_path / folder)).batches_used == 4
    half = {
        key: tensor[tiny.RANK :] for key, tensor in saved(tmp_path / "whole/final").items() if "lora_A" in key
    }
    data = [{key: value[None] for key, value in row.items()} for row in ROWS]
    for name, gradient in oracle.gradients(
        tiny.llama(), oracle.factors(saved(tmp_path / "whole/final")), data
    ).items():
        a0 = half[f"base_model.model.{name}.lora_A.weight"].double()
        assert oracle.overlap(a0.T, torch.linalg.svd(gradient).Vh[: tiny.RANK].T) > 0.99
