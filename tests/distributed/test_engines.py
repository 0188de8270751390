"""The whole life of a run on each engine."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.debug import CommDebugMode

import loraga
from tests import oracle, tiny
from tests.distributed.checks import CASES, DATA, check_run, check_start, saved
from tests.distributed.engines import ENGINES, Engine, fresh, inner, save, shard
from tests.optim.test_descent import terrain
from tests.ranks import run_ranks
from tests.trainers import trainer_for


def live(name, folder):
    engine, results = ENGINES[name], []
    data = engine.share_of(DATA)
    for number, options in enumerate(CASES):
        out, model = folder / str(number), engine.build(folder / "base")
        assert loraga.init(model, data, len(data), seed=dist.get_rank(), **options) is model
        results.append((oracle.saved_tensors(inner(model)), loraga.report(model), tiny.logits(model)))
        save(model, out / "start")
        save(tiny.train(model, data), out / "trained")
        resumed = loraga.resume(engine.build(folder / "base"), out / "trained")
        save(tiny.train(resumed, data), out / "continued")
    from_one_process = loraga.resume(engine.build(folder / "base"), folder / "run")
    whitened = loraga.init(engine.build(folder / "base"), data, len(data), recipe="whitened")
    save(whitened, folder / "whitened start")
    save(
        tiny.train_with(whitened, data, *loraga.create_optimizer(whitened, len(data), lr=5e-3)),
        folder / "whitened",
    )
    rate, rise = rate_and_rise(loraga.resume(engine.build(folder / "base"), folder / "whitened start"), data)
    return results, tiny.logits(from_one_process), rate, rise


def rate_and_rise(model, data, **options):
    optimizer, schedule = loraga.create_optimizer(model, 12, **options)
    tiny.train_with(model, data[:1] * 2, optimizer, schedule)
    (group,) = optimizer.param_groups
    assert 1 < group["rise"] < group["most_rise"]
    return group["initial_lr"], group["rise"]


def check_whitened(folder, steps, rate, rise):
    """The ranks' step is one process's, and their statistics give about the rate that its own do."""
    as_large = {"batches_per_step": len(DATA) / len(steps)}
    alone = loraga.resume(tiny.llama(), folder / "whitened start")
    tiny.train_with(alone, steps, *loraga.create_optimizer(alone, len(steps), lr=5e-3, **as_large))
    oracle.assert_close(
        tiny.logits(oracle.stock_load(tiny.llama(), folder / "whitened")), tiny.logits(alone), 1e-3
    )
    assert (tiny.logits(alone) - tiny.logits(tiny.llama())).abs().max() > 0.05
    alone = loraga.resume(tiny.llama(), folder / "whitened start")
    assert (rate, rise) == pytest.approx(rate_and_rise(alone, steps, **as_large), rel=1e-3)
    own = tiny.initialised(data=steps, recipe="whitened")
    assert rate == pytest.approx(loraga.create_optimizer(own, 12)[0].defaults["lr"], rel=0.3)
    assert terrain(alone).descent == pytest.approx(terrain(own).descent, rel=0.2)


@pytest.mark.parametrize("name", ENGINES)
def test_init_train_save_and_resume(name, run, tmp_path):
    engine = ENGINES[name]
    ranks = run_ranks(engine.ranks, live, name, tmp_path)
    for number, options in enumerate(CASES):
        folder = tmp_path / str(number)
        for results, *_ in ranks:
            tensors, report, logits = results[number]
            oracle.assert_same_tensors(tensors, saved(folder / "start"))
            oracle.assert_close(logits, tiny.logits(tiny.llama()))
            check_start(tensors, report, options["estimator"])
        check_run(folder, engine.steps_of(DATA))
    oracle.assert_close(ranks[-1][1], tiny.logits(run))
    check_whitened(tmp_path, engine.steps_of(DATA), *ranks[0][2:])
    assert len({rank[2:] for rank in ranks}) == 1


def collectives_of_a_whitened_step():
    counts = []
    for blocks in (1, 3):
        model = shard(tiny.initialised(tiny.llama(num_hidden_layers=blocks), recipe="whitened"))
        optimizer, _ = loraga.create_optimizer(model, 12)
        for batch in DATA[:2]:
            model(**batch).loss.backward()
            with CommDebugMode() as mode:
                optimizer.step()
        counts.append(mode.get_total_counts())
    return counts


def test_a_whitened_step_s_collectives_do_not_grow_with_the_blocks():
    few_blocks, more_blocks = run_ranks(2, collectives_of_a_whitened_step)[0]
    assert 0 < few_blocks == more_blocks


def whitened_steps(wrap):
    """Every rank has the same batches. The head and the norms are stepped and clipped too."""
    config = tiny.lora(modules_to_save=["lm_head", "norm"])
    model = wrap(loraga.init(tiny.llama(), DATA, len(DATA), lora_config=config, recipe="whitened"))
    return tiny.logits(tiny.train_with(model, DATA, *loraga.create_optimizer(model, len(DATA), lr=5e-3)))


def on_three_shards():
    assert tiny.RANK == 4  # so the last rank has none of A's rows
    return whitened_steps(shard), whitened_steps(lambda model: model)


def test_whitened_steps_on_uneven_and_empty_shards():
    for sharded, plain in run_ranks(3, on_three_shards):
        oracle.assert_close(sharded, plain, 1e-3)
        assert (plain - tiny.logits(tiny.llama())).abs().max() > 0.05


def init_then_distribute(wrap, offset, folder):
    data = Engine(None).share_of(DATA)
    model = wrap(loraga.init(fresh(), data, len(data), offset=offset))
    save(model, folder / "start")
    save(tiny.train(model, data), folder / "trained")
    save(tiny.train(wrap(loraga.resume(tiny.llama(), folder / "trained")), data), folder / "continued")
    return loraga.report(model)


@pytest.mark.parametrize("offset", ["adapter", "weights"])
@pytest.mark.parametrize("wrap", [shard, torch.nn.parallel.DistributedDataParallel])
def test_distributing_after_init(wrap, offset, tmp_path):
    report, _ = run_ranks(2, init_then_distribute, wrap, offset, tmp_path)
    check_start(saved(tmp_path / "start"), report, "streaming")
    check_run(tmp_path, Engine(None).steps_of(DATA))


def through_torch_s_state_dicts():
    ddp, results = torch.nn.parallel.DistributedDataParallel, []
    wraps = ddp, shard, partial(torch.compile, backend="eager")
    for wrap, offset, full in product(wraps, ["adapter", "weights"], [False, True]):
        trained, options = tiny.train(tiny.initialised(offset=offset), DATA), StateDictOptions(full)
        expected, other = tiny.logits(trained), wrap(tiny.initialised(data=DATA[:1], offset=offset))
        set_model_state_dict(other, get_model_state_dict(wrap(trained), options=options), options=options)
        results.append((tiny.logits(other), expected))
    return results


def test_torch_s_own_state_dict_functions_restore_lora_ga():
    for loaded, expected in run_ranks(2, through_torch_s_state_dicts)[1]:
        oracle.assert_close(loaded, expected)


def weights_mode_in_mixed_precision():
    in_bf16 = partial(shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(loraga.LoraGAError, match="rounds the offset"):
        loraga.init(in_bf16(fresh()), DATA, 2, offset="weights", strict=True)
    model = in_bf16(tiny.initialised(offset="weights"))
    with pytest.warns(loraga.LoraGAWarning, match="rounds the offset"):
        tiny.logits(model)


def test_weights_mode_names_fsdp_s_rounding():
    run_ranks(2, weights_mode_in_mixed_precision)


def with_trainer(folder):
    model = fresh()
    trainer_for(model, folder, [loraga.LoraGACallback(2)]).train()
    resumed = fresh()
    trainer = trainer_for(resumed, folder / "again", [loraga.LoraGACallback(2)])
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert trainer.args.world_size == 2
    return oracle.saved_tensors(model), oracle.saved_tensors(resumed), loraga.report(model).batches_used


def test_trainer_with_the_callback(tmp_path):
    for whole, resumed, used in run_ranks(2, with_trainer, tmp_path):
        assert used == 4
        oracle.assert_same_tensors(whole, saved(tmp_path / "checkpoint-4"))
        oracle.assert_same_tensors(resumed, whole)


def however_wrapped():
    from accelerate import Accelerator

    data, ddp = Engine(None).share_of(DATA), torch.nn.parallel.DistributedDataParallel
    prepared = Accelerator(cpu=True).prepare(fresh())
    assert isinstance(prepared, ddp)
    models = [fresh(), ddp(fresh()), prepared, torch.compile(ddp(fresh()), backend="eager")]
    results = [oracle.saved_tensors(inner(loraga.init(model, data, 4))) for model in models]
    config = loraga.prepare(tiny.llama(), data, 4, lora_config=tiny.lora())
    return [*results, oracle.saved_tensors(get_peft_model(tiny.llama(), config))]


def test_every_wrapper_gives_the_same_names_and_bits():
    first, second = run_ranks(2, however_wrapped)
    for tensors in first + second:
        oracle.assert_same_tensors(tensors, first[0])
