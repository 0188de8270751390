"""How batches are read and run: none of it may change the result."""

import itertools
import time
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from peft import get_peft_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import BatchEncoding

import loraga
from benchmarks.counts import counted
from tests import oracle, tiny


@pytest.mark.parametrize("factor", [1024, 0.001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_loss_s_scale_does_not_matter(factor, dtype):
    scaled = tiny.initialised(
        tiny.llama().to(dtype), loss_fn=lambda model, batch: model(**batch).loss * factor
    )
    oracle.assert_same_subspaces(scaled, tiny.initialised(), 0.99)


def test_in_fp16_a_hard_batch_may_follow_an_easy_one(batches):
    def loss(model, batch):
        return model(batch["input_ids"], labels=batch["labels"]).loss * batch["size"]

    data = [batch | {"size": size} for batch, size in zip(batches, (1e-5, 1, 1e-5, 3), strict=True)]
    model = tiny.initialised(tiny.llama().half(), data, loss_fn=loss)
    oracle.assert_same_subspaces(model, tiny.initialised(data=data, loss_fn=loss), 0.99)


@pytest.mark.parametrize(
    ("sizes", "values"),
    [
        *(([1, 1000, 1, 3000], values) for values in ([1e-8] * 4, [1e-14] * 4, [0] * 4, [1, -0.1, 0.1, 0])),
        ([1e-8] * 4, [0] * 4),
        ([1] * 4, [1e7] * 4),
    ],
)
def test_in_fp16_a_loss_that_is_no_measure_of_its_gradient_does_not_set_the_scale(sizes, values, batches):
    def loss(model, batch):
        usual = model(batch["input_ids"], labels=batch["labels"]).loss
        return (usual - usual.detach()) * batch["size"] + batch["value"]

    data = [b | {"size": size, "value": value} for b, size, value in zip(batches, sizes, values, strict=True)]
    model = tiny.initialised(tiny.llama().half(), data, loss_fn=loss)
    oracle.assert_same_subspaces(model, tiny.initialised(data=data, loss_fn=loss), 0.99)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(dtype, autocast, batches):
    def make():
        return tiny.llama() if autocast else tiny.llama().to(dtype)

    with torch.autocast("cpu", dtype, enabled=autocast):
        model = tiny.initialised(make())
        assert torch.equal(tiny.logits(model), tiny.logits(make()))
    assert oracle.worst_capture(model, tiny.llama(), batches) >= 0.99
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    for a, b in oracle.factors(model).values():
        oracle.assert_close(a.norm(dim=1), torch.full((tiny.RANK,), len(b) ** 0.25 / 4).double())


def most_inputs_alive(model, layers):
    """Run init, and count the layers' inputs that are still in memory when a forward pass ends."""
    inputs, counts = [], []
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))

    def loss_fn(model, batch):
        loss = model(**batch).loss
        counts.append(sum(each() is not None for each in inputs))
        return loss

    return tiny.initialised(model, loss_fn=loss_fn), max(counts)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_factors_and_still_saves_memory(reentrant):
    results = []
    for checkpointing in (False, True):
        base = tiny.llama()
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        results.append(most_inputs_alive(base, [block.mlp.down_proj for block in base.model.layers]))
    oracle.assert_same_tensors(results[0][0], results[1][0])
    assert [alive for _, alive in results] == [2, 0]  # and 2, not 8: no batch outlives its pass


@pytest.mark.parametrize("form", ["encoding", "extra columns", "tuples", "loader", "accelerate"])
def test_forms_of_batches(form, batches):
    loss_fn, loader = None, DataLoader(batches, batch_size=None)
    if form == "tuples":
        batches = [(batch["input_ids"], batch["labels"]) for batch in batches]

        def loss_fn(model, batch):
            return model(batch[0], labels=batch[1]).loss
    elif form == "encoding":
        batches = list(map(BatchEncoding, batches))
    elif form == "extra columns":
        batches = [{**batch, "text": ["a", "b"], "row_id": torch.arange(2)} for batch in batches]
    else:
        batches = loader if form == "loader" else Accelerator(cpu=True).prepare(loader)
    oracle.assert_same_tensors(tiny.initialised(data=batches, loss_fn=loss_fn), tiny.initialised())


def test_an_endless_loader_is_read_exactly_iters_times_and_one_at_a_time(batches):
    events = []

    def endless():
        for batch in itertools.cycle(batches):
            events.append("read")
            yield batch

    loraga.init(tiny.llama(), endless(), 6, loss_fn=lambda model, b: events.append("run") or model(**b).loss)
    assert events == ["read", "run"] * 6


def test_a_short_loader_is_used_and_announced(batches):
    with pytest.warns(loraga.LoraGAWarning, match="ended after 4 batches"):
        model = loraga.init(tiny.llama(), batches, lora_config=tiny.lora())
    oracle.assert_same_tensors(model, tiny.initialised())


def test_a_batch_without_a_supervised_token_is_skipped_and_counted(batches):
    masked = {**batches[0], "labels": torch.full_like(batches[0]["labels"], -100)}
    model = tiny.initialised(data=[masked, *batches])
    assert (loraga.report(model).batches_used, loraga.report(model).batches_skipped) == (4, 1)
    oracle.assert_same_tensors(model, tiny.initialised())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_switched_off(context, batches):
    base = tiny.llama()
    with context():
        model = tiny.initialised(base, batches)
    oracle.assert_same_tensors(tiny.train(model, batches), tiny.train(tiny.initialised(), batches))


def test_old_gradients_batch_norm_and_the_random_state_are_neither_used_nor_changed():
    def make():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.Dropout(), nn.Linear(30, 20))
        return get_peft_model(layers, tiny.lora(target_modules=["0", "3"])).eval()

    def loss_fn(model, x):
        return (model(x) - x).square().mean()

    data, clean, model = list(torch.randn(3, 40, 20)), make(), make()
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 7)
    random_state = torch.get_rng_state()
    loraga.init(model, data, 3, loss_fn=loss_fn)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all((parameter.grad == 7).all() for parameter in model.parameters())
    norm = model.get_base_model()[1]
    assert not norm.training and norm.num_batches_tracked == 0 and not norm.running_mean.any()
    oracle.assert_same_tensors(model, loraga.init(clean, data, 3, loss_fn=loss_fn))


@pytest.mark.parametrize("progress", [True, False])
def test_long_work_shows_a_progress_bar(progress, batches, capsys):
    def slow():
        time.sleep(2.1)
        yield from batches

    loraga.init(tiny.llama(), slow(), 4, progress=progress)
    assert ("loraga: gradient" in capsys.readouterr().err) == progress


def test_a_loss_fn_may_take_the_batch_apart(batches):
    def loss_fn(model, batch):
        return model(labels=batch.pop("labels"), **batch).loss

    popped = tiny.initialised(tiny.llama().half(), batches, loss_fn=loss_fn)  # fp16 runs a batch twice
    oracle.assert_same_tensors(popped, tiny.initialised(tiny.llama().half(), batches))


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.t5])
def test_the_same_rows_give_the_same_factors_however_they_are_batched(make):
    rows = [tiny.batches(1, seed, rows=1, length=length)[0] for seed, length in enumerate([40, 2, 3, 30])]
    rows = [row | {"attention_mask": torch.ones_like(row["labels"])} for row in rows]
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    together = {key: pad_sequence([row[key][0] for row in rows], True, fill) for key, fill in fills.items()}
    models = (tiny.initialised(make(), data, estimator="exact") for data in (rows, [together]))
    oracle.assert_same_subspaces(*models, 0.9999)


def test_blocks_that_are_compiled_in_place_are_not_compiled_during_the_init():
    graphs, base = [], tiny.llama()
    for block in base.model.layers:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    oracle.assert_same_tensors(tiny.initialised(base), tiny.initialised())
    assert graphs == []


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_later_batch_s_factorisations_and_reads_do_not_grow_with_the_blocks(recipe):
    def calls(blocks):
        watcher, data = Watching(), tiny.batches(10)

        def loader():
            yield from data[:8]
            watcher.calls.clear()
            yield data[8]
            found.update(watcher.calls)

        found = {}
        with watcher, pytest.warns(loraga.LoraGAWarning, match="ended after 9"):
            loraga.init(tiny.llama(num_hidden_layers=blocks), loader(), 10, recipe=recipe)
        return [found.get(name, 0) for name in ("linalg_cholesky_ex", "linalg_qr", "_local_scalar_dense")]

    few = calls(1)
    assert calls(3) == few and few[0] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_loss_s_own_tensors_keep_their_gradients(dtype):
    temperature, bias = nn.Parameter(torch.ones(())), torch.zeros(tiny.VOCABULARY, requires_grad=True)
    bias.grad = earlier = torch.full_like(bias, 7)

    def loss(model, batch):
        return (model(**batch).logits * temperature + bias).logsumexp(-1).mean()

    tiny.initialised(tiny.llama().to(dtype), loss_fn=loss)
    assert temperature.grad is None and bias.grad is earlier and (earlier == 7).all()


def solves_in(data, iters):
    return counted(lambda: loraga.init(tiny.llama(), data, iters, lora_config=tiny.lora()))["solves"]


def test_early_batches_are_iterated_twice_unless_many_are_sure_to_come():
    data = tiny.batches(64, rows=1, length=4)
    many = solves_in(data, 64)
    for short in (solves_in(data, 63), solves_in(iter(data), 64)):
        assert short > 2 * many
    with pytest.warns(loraga.LoraGAWarning, match="ended after 8 batches"):
        assert solves_in(data[:8], 64) == solves_in(data, 8)


def test_in_a_long_init_a_layer_that_the_first_batch_misses_is_found_as_in_a_short_one():
    def two_layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 100))

    def rare_layer(count):
        rows = torch.randn(200, 100, generator=torch.Generator().manual_seed(0))
        model = tiny.initialised(
            two_layers(),
            [0] * (count - 1) + [1],
            tiny.lora(target_modules=["0", "1"]),
            loss_fn=lambda model, layer: model.get_base_model()[layer](rows).sin().sum(),
        )
        return model.get_base_model()[1]

    oracle.assert_close(*(rare_layer(count).lora_A["default"].weight for count in (64, 2)), 1e-6)


def test_a_long_init_captures_the_gradient_as_a_short_one_does():
    base, data = partial(tiny.llama, hidden_size=128, intermediate_size=256), tiny.batches(64)
    assert oracle.worst_capture(tiny.initialised(base(), data), base(), data) >= 0.99


def test_in_fp16_a_batch_of_one_label_may_follow_one_of_thousands():
    (many,), (few,) = tiny.batches(1, rows=32, length=129), tiny.batches(1, seed=1, rows=1)
    few["labels"] = few["labels"].masked_fill(torch.arange(few["labels"].shape[1]) != 5, -100)
    options = {"data": [many, few], "loss_fn": lambda model, batch: model(**batch).loss}
    model = tiny.initialised(tiny.llama().half(), **options)
    oracle.assert_same_subspaces(model, tiny.initialised(**options), 0.99)


def test_under_fp16_autocast_the_loss_is_scaled_for_an_embedding_too():
    def loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            return model(**batch).loss * 1e-5

    config = tiny.lora(target_modules=["embed_tokens"])
    expected = tiny.initialised(config=config, loss_fn=lambda model, batch: model(**batch).loss)
    oracle.assert_same_subspaces(tiny.initialised(config=config, loss_fn=loss), expected, 0.99)


def test_sums_that_overfill_a_stack_give_the_same_factors(monkeypatch):
    def factorisations():
        with torch.profiler.profile() as profile:
            model = tiny.initialised(data=tiny.batches(2), recipe="whitened")
        return model, sum(event.name == "aten::linalg_cholesky_ex" for event in profile.events())

    whole, few = factorisations()
    monkeypatch.setattr("loraga.maths.sketches.MOST_STACKED_ENTRIES", 1)
    apart, many = factorisations()
    assert many > few
    torch.testing.assert_close(apart.state_dict(), whole.state_dict(), atol=1e-3, rtol=0)
