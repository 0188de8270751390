"""The init on a real GPU, beside autograd and beside the same init on the host."""

from contextlib import contextmanager

import pytest
import torch
from peft import get_peft_model
from transformers import LlamaForCausalLM

import loraga
from loraga.statistics.sums import Sums
from tests import oracle, tiny
from tests.optim.test_descent import terrain

pytestmark = pytest.mark.gpu
RECIPES = ["lora-ga", "whitened"]
WIDER = {"hidden_size": 256, "intermediate_size": 688}


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def in_precision(name, data, **options):
    base = tiny.llama(**WIDER).cuda()
    if name == "tf32":
        with tf32():
            return tiny.initialised(base, data, **options)
    how, _, dtype = name.partition(" ")
    with torch.autocast("cuda", getattr(torch, dtype), enabled=how == "autocast"):
        return tiny.initialised(base.to(getattr(torch, dtype)) if how == "weights" else base, data, **options)


PRECISIONS = ["weights float32", "tf32", "weights bfloat16", "weights float16"]
PRECISIONS += ["autocast bfloat16", "autocast float16"]


@pytest.mark.parametrize("estimator", ["streaming", "exact"])
@pytest.mark.parametrize("offload", [False, True])
def test_host_batches_reach_a_model_on_the_gpu(estimator, offload, batches):
    model = tiny.initialised(tiny.llama().cuda(), estimator=estimator, offload=offload)
    assert oracle.worst_capture(model, tiny.llama(), batches) >= 0.99
    usage = loraga.report(model).memory
    assert (usage["host"].estimator > 0, usage["cuda:0"].estimator > 0) == (offload, not offload)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("data", [tiny.batches(24), tiny.batches(1) * 24], ids=["varied", "low rank"])
def test_lora_ga_captures_the_gradient_in_every_precision(precision, data):
    model = in_precision(precision, data)
    assert oracle.worst_capture(model, tiny.llama(**WIDER), data) >= 0.99
    for a, _ in oracle.factors(model).values():
        oracle.assert_close(a @ a.T / a[0].square().sum(), torch.eye(len(a), dtype=a.dtype), 2e-3)


def test_tf32_s_rounding_is_not_amplified_where_the_gradient_s_rank_is_low():
    data = tiny.batches(1) * 40
    assert oracle.worst_capture(in_precision("tf32", data), tiny.llama(**WIDER), data) >= 0.9999


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_whitened_init_is_the_host_s_in_every_precision(precision):
    data = tiny.batches(8, rows=16, length=32)
    ours = in_precision(precision, data, recipe="whitened")
    host = tiny.initialised(tiny.llama(**WIDER), data, recipe="whitened")
    assert terrain(ours).steepness == pytest.approx(terrain(host).steepness, rel=0.03)
    assert terrain(ours).descent == pytest.approx(terrain(host).descent, rel=0.03)
    starts = ([a.detach().cpu().T for n, a in m.named_parameters() if "lora_A" in n] for m in (ours, host))
    assert torch.tensor(list(map(oracle.overlap, *starts))).mean() > 0.97


def test_weights_mode_names_tf32_s_rounding(batches):
    model = tiny.initialised(tiny.llama().cuda(), offset="weights", strict=True)
    with tf32():
        with pytest.warns(loraga.LoraGAWarning, match="to TF32"):
            model(batches[0]["input_ids"].cuda())
        with pytest.raises(loraga.LoraGAError, match="to TF32"):
            tiny.initialised(tiny.llama().cuda(), offset="weights", strict=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gradient_of_low_rank_is_reported_as_that(recipe):
    data = tiny.batches(1, rows=1, length=4) * 2  # three supervised tokens
    with pytest.warns(loraga.LoraGAWarning, match="rank is below"):
        layers = loraga.report(in_precision("weights float32", data, recipe=recipe)).layers
    assert max(len(layer.singular_values) for layer in layers) == 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_seed_alone_decides_and_the_random_state_is_kept(recipe):
    def start(seed):
        model = get_peft_model(tiny.llama(attention_dropout=0.3).cuda(), tiny.lora())
        torch.manual_seed(seed)
        before = torch.cuda.get_rng_state()
        loraga.init(model, tiny.batches(), 4, recipe=recipe)
        assert torch.equal(torch.cuda.get_rng_state(), before)
        return model

    oracle.assert_same_tensors(start(1), start(2))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sums_never_wait_for_the_gpu(recipe, dtype, monkeypatch):
    def without_waiting(method):
        def checked(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                method(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return checked

    with pytest.raises(RuntimeError, match="synchronizing"):
        without_waiting(float)(torch.ones((), device="cuda"))
    for name in ("add", "settle"):
        monkeypatch.setattr(Sums, name, without_waiting(getattr(Sums, name)))
    tiny.initialised(tiny.llama().to("cuda", dtype), tiny.batches(10), recipe=recipe)


def test_running_out_of_memory_leaves_the_model_as_it_was(batches):
    def greedy(model, batch):
        return model(**batch).loss + torch.ones(2**40, device="cuda")[0]

    model = tiny.llama().cuda()
    with oracle.unchanged(model), pytest.raises(torch.OutOfMemoryError, match="gradient checkpointing"):
        loraga.init(model, batches, 4, loss_fn=greedy)


def test_a_device_map_over_two_gpus(batches, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tiny.llama().save_pretrained(tmp_path)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    model = tiny.initialised(LlamaForCausalLM.from_pretrained(tmp_path, device_map=places, use_kernels=False))
    assert oracle.worst_capture(model, tiny.llama(), batches) >= 0.99
