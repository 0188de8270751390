import pytest
import torch
from transformers import LlamaForCausalLM

import loraga
from tests import oracle, tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("estimator", ["streaming", "exact"])
@pytest.mark.parametrize("offload", [False, True])
def test_host_batches_reach_a_model_on_the_gpu(estimator, offload, batches):
    model = tiny.initialised(tiny.llama().cuda(), estimator=estimator, offload=offload)
    assert oracle.worst_capture(model, tiny.llama(), batches) >= 0.99
    usage = loraga.report(model).memory
    assert (usage["host"].estimator > 0, usage["cuda:0"].estimator > 0) == (offload, not offload)


def test_saving_adds_no_device_memory(tmp_path):
    model = tiny.initialised(tiny.llama().cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.save_pretrained(tmp_path)
    assert torch.cuda.max_memory_allocated() == before


def test_a_device_map_over_two_gpus(batches, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tiny.llama().save_pretrained(tmp_path)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.norm": 1, "lm_head": 1}
    model = tiny.initialised(LlamaForCausalLM.from_pretrained(tmp_path, device_map=places))
    assert oracle.worst_capture(model, tiny.llama(), batches) >= 0.99
